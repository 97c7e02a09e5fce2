//! KV that its host has packed into objects of its own, as LMCache does. Each object is found, loaded and saved whole, and
//! whatever becomes of the others.

use std::{
    any::Any,
    ops::Range,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use shardwell_store::{Found, Key, Touch};
use shardwell_transport::Alias;

use super::{
    KvJob, Offload,
    config::{BYTES_PER_TIMEOUT, SAVE_PART_BYTES},
    connection::Connection,
    counts::Operation,
    finish,
    job::Running,
};
use crate::{
    Blocking, Client, Error, Get, Put, PutOptions, Result, Target,
    batch::cut,
    client::Call,
    cluster::{Peer, has_replicas},
    error::invalid,
};

/// It keeps these keys apart from those of chunks whose layout is known.
const KEY_CONTEXT: &str = "shardwell kv object 1";

/// Objects in the host's memory.
pub struct PackedObjects {
    keys: Vec<Key>,
    memory: Vec<Target<'static>>,
    _owner: Box<dyn Any + Send + Sync>,
}

impl PackedObjects {
    /// A name must cover all that the object's bytes depend on. `owner` is kept for as long as the memory may be touched.
    pub fn new(
        names: &[impl AsRef<[u8]>],
        memory: Vec<Target<'static>>,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        if names.len() != memory.len() {
            return Err(invalid!("{} names were given with {} objects", names.len(), memory.len()));
        }
        Ok(Self { keys: keys_of(names), memory, _owner: Box::new(owner) })
    }

    /// Runs `work` on parts of about `part_bytes` in turn, and gives up the rest once the store has failed one.
    fn in_parts(
        &self,
        (connection, store): (&Connection, &Blocking),
        job: &Running,
        part_bytes: u64,
        work: impl AsyncFn(&Client, Range<usize>) -> Vec<Result<u64>>,
    ) {
        let size = |position: &usize| self.memory[*position].len();
        for positions in cut(0..self.keys.len(), part_bytes, usize::MAX, size) {
            let part = positions[0]..positions[0] + positions.len();
            let timeout = connection.config.timeout_for(positions.iter().map(size).sum());
            let run = async |client: &Client| Ok(work(&client.with_timeout(timeout), part.clone()).await);
            let results = store.run_unless(run, || job.is_cancelled());
            let is_trouble = |error: &&Error| !matches!(error, Error::NotFound(_));
            let errors = results.iter().flatten().filter_map(|result| result.as_ref().err());
            let trouble = errors.chain(results.as_ref().err()).find(is_trouble).cloned();
            job.record(part.clone(), results);
            if let Some(error) = trouble {
                return job.fail_from(part.end, &error);
            }
        }
    }
}

/// Calls on packed objects. A job has a result for each object, which for a missing one is [`Error::NotFound`].
pub struct ObjectCalls {
    offload: Arc<Offload>,
    ends: mpsc::Sender<u64>,
    ended: Mutex<mpsc::Receiver<u64>>,
}

/// Tells of a job's end when it is dropped, so also after a panic.
struct EndNotice(mpsc::Sender<u64>, u64);

impl Drop for EndNotice {
    fn drop(&mut self) {
        self.0.send(self.1).ok();
    }
}

impl ObjectCalls {
    pub fn new(offload: Arc<Offload>) -> Self {
        let (ends, ended) = mpsc::channel();
        Self { offload, ends, ended: ended.into() }
    }

    /// The `id` of a job that is done, if one is within `patience`. Each is given once.
    pub fn next_ended(&self, patience: Duration) -> Option<u64> {
        self.ended.lock().recv_timeout(patience).ok()
    }

    pub fn lookup(&self, id: u64, names: &[impl AsRef<[u8]>]) -> KvJob {
        let (keys, began) = (keys_of(names), Instant::now());
        self.submit(id, Operation::Lookup, keys.len(), move |connection, store, job| {
            let found = store.and_then(|store| {
                let found = store.run(async |client| {
                    let call = client.begin_within(connection.config.lookup_timeout())?;
                    let found = find_usable(call, &keys).await?;
                    call.prefetch(
                        keys.iter().zip(&found).filter_map(|(key, found)| Some((key, found.as_ref()?))),
                    );
                    Ok(found)
                });
                connection.conclude(Operation::Lookup, found.as_ref().err());
                found
            });
            connection.counts.lock().add_call(Operation::Lookup, began.elapsed(), 0, found.is_err());
            let result =
                |(key, found): (&Key, Option<Found>)| found.map(|_| 0).ok_or(Error::NotFound(key.clone()));
            job.record(0..keys.len(), found.map(|found| keys.iter().zip(found).map(result).collect()));
        })
    }

    /// After a failure, an object's memory is undefined.
    pub fn load(&self, id: u64, objects: PackedObjects) -> KvJob {
        let began = Instant::now();
        self.submit(id, Operation::Load, objects.keys.len(), move |connection, store, job| {
            let PackedObjects { keys, memory, .. } = &objects;
            let read = async |client: &Client, part: Range<usize>| {
                let get = |at: usize| Get::bytes(keys[at].clone()).into_pieces(vec![memory[at].reborrow()]);
                let gots = client.read(&mut Vec::from_iter(part.clone().map(get))).await;
                let filled = |(at, size): (usize, Result<u64>)| match (size?, memory[at].len()) {
                    (size, wanted) if size == wanted => Ok(size),
                    (size, wanted) => Err(invalid!("key {:?} has {size} bytes, and not {wanted}", keys[at])),
                };
                part.zip(gots.into_iter().map(|got| got.map(|got| got.size))).map(filled).collect()
            };
            match &store {
                Ok(store) => objects.in_parts((connection, store), &job, BYTES_PER_TIMEOUT, read),
                Err(error) => job.fail_from(0, error),
            }
            finish(connection, Operation::Load, store.is_ok(), began, job);
        })
    }

    /// Leaves out what the store has.
    pub fn save(&self, id: u64, objects: PackedObjects) -> KvJob {
        self.submit(id, Operation::Save, objects.keys.len(), move |connection, store, job| {
            let (is_admitted, began) = (store.is_ok(), Instant::now());
            let saved = store.and_then(|store| save(connection, store, &objects, &job));
            saved.unwrap_or_else(|error| job.fail_from(0, &error));
            finish(connection, Operation::Save, is_admitted, began, job);
        })
    }

    fn submit(
        &self,
        id: u64,
        operation: Operation,
        objects: usize,
        call: impl FnOnce(&Connection, Result<&Blocking>, Running) + Send + 'static,
    ) -> KvJob {
        let ((job, running), notice) = (KvJob::start(objects, 0), EndNotice(self.ends.clone(), id));
        self.offload.submit(operation, move |connection, store| {
            let _notice = notice;
            call(connection, store, running);
        });
        job
    }
}

fn save(connection: &Connection, store: &Blocking, objects: &PackedObjects, job: &Running) -> Result<()> {
    let (config, PackedObjects { keys, memory, .. }) = (&connection.config, objects);
    let find = || {
        let find = async |client: &Client| find_usable(client.begin_within(config.timeout)?, keys).await;
        store.run_unless(find, || job.is_cancelled())
    };
    // Replacing brings back an object whose node is silent.
    let (found, options) = (find()?, PutOptions { replace: true, ..config.put.clone() });
    let write = async |client: &Client, part: Range<usize>| {
        let missing: Vec<_> = part.clone().filter(|at| found[*at].is_none()).collect();
        let put = |at: &usize| Put::pieces(keys[*at].clone(), vec![memory[*at].as_source()]);
        let written = client.write(&Vec::from_iter(missing.iter().map(put)), &options).await;
        let mut results = vec![Ok(0); part.len()];
        for (at, written) in missing.into_iter().zip(written) {
            results[at - part.start] = written.map(|_| memory[at].len());
        }
        results
    };
    objects.in_parts((connection, store), job, SAVE_PART_BYTES, write);
    // The last part is now the newest. Using all again makes it the first to be evicted.
    if job.bytes() > SAVE_PART_BYTES && job.first_failure().is_none() {
        find().ok();
    }
    Ok(())
}

/// The values that are whole, on nodes that answer. This counts as a use, in which the first are the last to be evicted.
async fn find_usable(call: Call<'_>, keys: &[Key]) -> Result<Vec<Option<Found>>> {
    let (found, peers) =
        call.locate(keys.to_vec(), Touch::Read(call.catalog.writer()), call.deadline).await?;
    let is_usable = |found: &Found| !found.is_staged() && has_replicas(found, &peers, Peer::answers);
    Ok(found.into_iter().map(|found| found.filter(is_usable)).collect())
}

fn keys_of(names: &[impl AsRef<[u8]>]) -> Vec<Key> {
    let root = blake3::Hasher::new_derive_key(KEY_CONTEXT);
    let key = |name: &[u8]| format!("kv/{}/0", &root.clone().update(name).finalize().to_hex()[..40]).into();
    names.iter().map(|name| key(name.as_ref())).collect()
}
