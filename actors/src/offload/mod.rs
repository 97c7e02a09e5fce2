//! What an inference engine's connector needs: lookups, loads and saves that are submitted and then polled, and that
//! fail at once while the store is in trouble. It is not a stable interface.
//!
//! No method here waits for the network. Each kind of call has threads of its own, so a load never queues behind a save.
#![allow(missing_docs)]

mod breaker;
mod config;
mod connection;
mod counts;
mod embedded;
mod job;
mod load;
mod objects;
mod parts;
mod save;
mod tensors;
mod watch;

use std::{
    collections::BTreeMap,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

pub use config::OffloadConfig;
pub use embedded::EmbeddedStore;
pub use job::KvJob;
pub use load::{LayerLoader, LoadOrder};
pub use objects::{ObjectCalls, PackedObjects};
use rayon_core::ThreadPool;
pub use save::Save;
use shardwell_store::limits::MAX_NAME_BYTES;
pub use tensors::KvTensors;
pub use watch::{ChunkChange, ChunkWatch, Residence};

use self::{
    connection::Connection,
    counts::Operation,
    job::Running,
    load::Load,
    parts::{slices, thread_pool},
};
pub use crate::client::kv::{HashedPrompt, KvHit, KvModel, KvNames, SHARED_MODEL_PREFIX, chunk_hashes};
use crate::{
    Blocking, Error, Result,
    client::kv::{load::open_hashed, lookup::lookup_hashed},
    error::invalid,
};

/// How long a save waits for the step that computes its blocks.
const LONGEST_STEP: Duration = Duration::from_secs(600);
/// How long an engine's start waits for a cluster.
const START_PATIENCE: Duration = Duration::from_secs(5);
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);
/// Unfinished calls of one kind. More fail at once.
const MAX_QUEUED: usize = 1 << 14;

/// One process's share of an engine's use of the store.
pub struct Offload {
    connection: Arc<Connection>,
    /// By operation.
    queues: [Queue; 3],
}

struct Queue {
    threads: ThreadPool,
    /// Each unfinished call has a clone.
    calls: Arc<()>,
}

impl Queue {
    fn len(calls: &Arc<()>) -> usize {
        Arc::strong_count(calls) - 1
    }
}

/// A lookup in progress.
pub struct Lookup {
    answer: mpsc::Receiver<KvHit>,
    deadline: Instant,
}

impl Lookup {
    /// Gives the answer once, after waiting at most `patience`. A lookup that failed or is late found nothing.
    pub fn poll(&self, patience: Duration) -> Option<KvHit> {
        match self.answer.recv_timeout(patience) {
            Err(mpsc::RecvTimeoutError::Timeout) if Instant::now() < self.deadline => None,
            answer => Some(answer.unwrap_or_default()),
        }
    }
}

impl Offload {
    /// Fails if the settings are wrong. A cluster that does not answer is joined later.
    pub fn start(mut config: OffloadConfig) -> Result<Self> {
        if config.timeout.is_zero() || config.timeout > MAX_TIMEOUT {
            return Err(invalid!("the timeout must be above zero, and at most an hour"));
        }
        config.put.check(0)?;
        config.model.truncate(config.model.floor_char_boundary(MAX_NAME_BYTES));
        config.gpu.map(shardwell_transport::prepare_gpu).transpose()?;
        let queue = |name, threads| {
            Ok::<_, Error>(Queue { threads: thread_pool(name, threads)?, calls: Arc::default() })
        };
        let queues = [queue("shardwell-look", 2)?, queue("shardwell-load", 4)?, queue("shardwell-save", 2)?];
        Ok(Self { connection: Connection::open(config, START_PATIENCE)?, queues })
    }

    /// Finds the longest prefix that every pipeline stage can load.
    pub fn lookup(&self, stages: Arc<[KvNames]>, prompt: HashedPrompt) -> Lookup {
        let (sender, answer) = mpsc::channel();
        let (began, timeout) = (Instant::now(), self.connection.config.lookup_timeout());
        self.submit(Operation::Lookup, move |connection, store| {
            let hit = store.and_then(|store| {
                let hit = store.run(async |client| {
                    let call = client.begin_within(timeout)?;
                    lookup_hashed(call, &stages, &prompt, connection.oldest_version(call).await?).await
                });
                connection.conclude(Operation::Lookup, hit.as_ref().err());
                if hit.as_ref().is_ok_and(|hit| hit.saw_old) {
                    connection.note_old_value();
                }
                hit
            });
            connection.counts.lock().add_call(Operation::Lookup, began.elapsed(), 0, hit.is_err());
            sender.send(hit.unwrap_or_default()).ok();
        });
        Lookup { answer, deadline: began + timeout }
    }

    /// Fills the blocks of a whole prompt, but for those of -1. It follows no GPU work: the engine has no use for them yet.
    pub fn load(
        &self,
        tensors: Arc<KvTensors>,
        prompt: HashedPrompt,
        tables: Vec<Vec<i64>>,
        order: LoadOrder,
    ) -> KvJob {
        let (job, running) = KvJob::start(prompt.hashes.len(), tensors.cache.layers());
        let began = Instant::now();
        self.submit(Operation::Load, move |connection, store| {
            let (config, cache, tables) = (&connection.config, &tensors.cache, slices(&tables));
            let is_admitted = store.is_ok();
            let opened = store.and_then(|store| {
                let open = async |client: &crate::Client| {
                    open_hashed(client.begin_within(config.timeout)?, cache, &prompt).await
                };
                Ok((store, store.run_unless(open, || running.is_cancelled())?))
            });
            let plan = order.plan(cache, prompt.hashes.len());
            let timeout = config.timeout_for(plan.part_bytes);
            let load = opened.as_ref().map(|(store, prefix)| Load {
                store,
                tensors: &tensors,
                prefix,
                tables: &tables,
                timeout,
            });
            match &load {
                Ok(load) => load.run(&plan.parts, plan.helpers, &running),
                Err(error) => running.fail_from(0, error),
            }
            finish(connection, Operation::Load, is_admitted, began, running);
            load.iter().for_each(Load::release);
        });
        job
    }

    pub fn save(&self, tensors: Arc<KvTensors>, save: Save) -> KvJob {
        let (job, running) = KvJob::start(save.prompt.hashes.len(), 0);
        let loads = Arc::downgrade(&self.queues[Operation::Load as usize].calls);
        self.submit(Operation::Save, move |connection, store| {
            let is_admitted = store.is_ok();
            let computed = store.and_then(|store| {
                save.after.iter().try_for_each(|fence| fence.wait(Instant::now() + LONGEST_STEP))?;
                Ok(store)
            });
            let (began, is_loading) = (Instant::now(), || loads.strong_count() > 1);
            let saved = computed.and_then(|store| {
                save::run(store, &connection.config, &tensors, &save, &running, is_loading)
            });
            saved.unwrap_or_else(|error| running.fail_from(0, &error));
            finish(connection, Operation::Save, is_admitted, began, running);
        });
        job
    }

    /// Starts to follow the catalog's events, for chunks that the engine then names.
    pub fn watch(&self) -> Result<ChunkWatch> {
        ChunkWatch::start(self.connection.clone())
    }

    /// Hides all that is stored now from this engine's lookups. Other engines still find it.
    pub fn reset(&self) {
        self.connection.reset();
    }

    /// Says how the engine names its chunks from now on.
    pub fn describe(&self, model: Option<KvModel>) {
        *self.connection.model.lock() = model;
    }

    /// The last description.
    pub fn model(&self) -> Option<KvModel> {
        self.connection.model.lock().clone()
    }

    /// Counts what only the engine knows, such as `hit_tokens`.
    pub fn count(&self, name: &'static str, amount: u64) {
        self.connection.counts.lock().add(name, amount);
    }

    /// What has been counted since the last call.
    pub fn take_counts(&self) -> BTreeMap<&'static str, u64> {
        self.connection.counts.lock().take()
    }

    /// Later calls fail at once. Dropping does the same.
    pub fn close(&self) {
        self.connection.close();
    }

    /// Gives `call` the store, or the reason to do without. If that is known now, `call` runs on this thread.
    fn submit(
        &self,
        operation: Operation,
        call: impl FnOnce(&Connection, Result<&Blocking>) + Send + 'static,
    ) {
        let Queue { threads, calls } = &self.queues[operation as usize];
        if Queue::len(calls) >= MAX_QUEUED {
            let full = Error::Unavailable(format!(
                "{MAX_QUEUED} {} are queued, which is the limit",
                operation.plural()
            ));
            return call(&self.connection, Err(full));
        }
        if let Err(skipped) = self.connection.admit(operation) {
            return call(&self.connection, Err(skipped));
        }
        let (connection, queued) = (self.connection.clone(), calls.clone());
        threads.spawn_fifo(move || {
            call(&connection, connection.admit(operation));
            drop(queued);
        });
    }
}

impl Drop for Offload {
    fn drop(&mut self) {
        self.close();
    }
}

fn finish(connection: &Connection, operation: Operation, was_admitted: bool, began: Instant, job: Running) {
    let failure = job.first_failure().map(|(_, error)| error);
    if was_admitted {
        connection.conclude(operation, failure.as_ref());
    }
    connection.counts.lock().add_call(operation, began.elapsed(), job.bytes(), failure.is_some());
}
