//! Loads a prefix in parts, several at a time, so that one is planned while others are copied.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use rayon_core::ThreadPool;
use shardwell_transport::Fence;

use super::{
    KvJob, KvTensors,
    config::BYTES_PER_TIMEOUT,
    job::Running,
    parts::{cut, slices, thread_pool},
};
use crate::{
    Blocking, Error, KvCache, KvPrefix, Result,
    client::kv::load::{load_chunks, release},
    error::invalid,
};

const LAYER_THREADS: usize = 8;
/// A layer is small, and it takes four to keep the link busy through a long kernel of the engine's.
const LAYER_HELPERS: usize = 3;
const MAX_QUEUED_LOADS: usize = 1 << 16;

pub(super) struct Load<'a> {
    pub store: &'a Blocking,
    pub tensors: &'a KvTensors,
    pub prefix: &'a KvPrefix,
    pub tables: &'a [&'a [i64]],
    /// The limit for each part.
    pub timeout: Duration,
}

/// Some layers of some chunks.
pub(super) struct Part {
    pub chunks: Range<usize>,
    pub layers: Range<usize>,
}

/// What an engine's load fills first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LoadOrder {
    ByChunk,
    ByLayer,
}

pub(super) struct LoadPlan {
    pub parts: Vec<Part>,
    /// What a part's timeout is measured by.
    pub part_bytes: u64,
    pub helpers: usize,
}

impl LoadOrder {
    pub(super) fn plan(self, cache: &KvCache, chunks: usize) -> LoadPlan {
        let (layers, chunk_bytes) = (cache.layers(), cache.chunk_bytes());
        if self == Self::ByLayer {
            let parts = (0..layers).map(|layer| Part { chunks: 0..chunks, layers: layer..layer + 1 });
            let part_bytes = chunk_bytes.saturating_mul(chunks as u64) / layers as u64;
            return LoadPlan { parts: parts.collect(), part_bytes, helpers: LAYER_HELPERS };
        }
        let parts =
            cut(0..chunks, chunk_bytes, BYTES_PER_TIMEOUT).map(|chunks| Part { chunks, layers: 0..layers });
        LoadPlan { parts: parts.collect(), part_bytes: chunk_bytes, helpers: 1 }
    }
}

impl Load<'_> {
    /// It must be called on a thread of a pool, and up to `helpers` idle ones take parts too.
    pub fn run(&self, parts: &[Part], helpers: usize, job: &Running) {
        let KvTensors { cache, targets, .. } = self.tensors;
        if let Err(error) = self.prefix.check(cache, targets, self.tables) {
            return job.fail_from(0, &error);
        }
        let (next, all) = (AtomicUsize::new(0), 0..self.prefix.tokens() / cache.chunk_tokens());
        let work = || {
            while let Some(Part { chunks, layers }) = parts.get(next.fetch_add(1, Relaxed)) {
                let failed = job.first_failure().map(|(chunk, _)| chunk);
                let chunks = chunks.start..chunks.end.min(failed.unwrap_or(usize::MAX)).max(chunks.start);
                let results = self.load(chunks.clone(), layers, job);
                let is_whole = results.as_ref().is_ok_and(|results| results.iter().all(Result::is_ok));
                job.record(chunks.clone(), results);
                if is_whole && chunks == all {
                    job.mark_loaded(layers.clone());
                }
            }
        };
        rayon_core::in_place_scope(|scope| {
            (0..helpers).for_each(|_| scope.spawn(|_| work()));
            work();
        });
        // A chunk is of no use without those before it, so the rest were given up.
        job.first_failure().into_iter().for_each(|(chunk, error)| job.fail_from(chunk, &error));
    }

    fn load(&self, chunks: Range<usize>, layers: &Range<usize>, job: &Running) -> Result<Vec<Result<u64>>> {
        if chunks.is_empty() {
            return Ok(Vec::new());
        }
        if job.is_cancelled() {
            return Err(Error::Interrupted);
        }
        let KvTensors { cache, targets, .. } = self.tensors;
        self.store.run_unless(
            async |client| {
                self.tensors.register(client);
                let call = client.begin_within(self.timeout)?;
                load_chunks(call, cache, targets, self.prefix, self.tables, chunks, layers).await
            },
            || job.is_cancelled(),
        )
    }

    pub fn release(&self) {
        self.store.run(async |client| release(client.begin_within(self.timeout)?, self.prefix).await).ok();
    }
}

/// Loads prefixes in the background, first layer first.
pub struct LayerLoader {
    store: Arc<Blocking>,
    threads: ThreadPool,
    /// Each unfinished load has a clone.
    queued: Arc<()>,
}

impl LayerLoader {
    pub fn new(store: Arc<Blocking>) -> Result<Self> {
        Ok(Self { store, threads: thread_pool("shardwell-kv", LAYER_THREADS)?, queued: Arc::default() })
    }

    /// Starts to fill the prefix's blocks, once `after` has passed, and releases the prefix at the end.
    pub fn submit(
        &self,
        tensors: Arc<KvTensors>,
        prefix: KvPrefix,
        tables: Vec<Vec<i64>>,
        layers_at_once: usize,
        after: Option<Arc<Fence>>,
    ) -> Result<KvJob> {
        if layers_at_once == 0 {
            return Err(invalid!("layers_at_once cannot be 0"));
        }
        if Arc::strong_count(&self.queued) > MAX_QUEUED_LOADS {
            return Err(Error::Unavailable(format!(
                "{MAX_QUEUED_LOADS} loads are queued, which is the limit"
            )));
        }
        let (chunks, layers) = (prefix.tokens() / tensors.cache.chunk_tokens(), tensors.cache.layers());
        let part = |first: usize| Part {
            chunks: 0..chunks,
            layers: first..layers.min(first.saturating_add(layers_at_once)),
        };
        let parts: Vec<_> = (0..layers).step_by(layers_at_once).map(part).collect();
        let (store, queued) = (self.store.clone(), self.queued.clone());
        let timeout = store.run(async |client| Ok(client.timeout()))?;
        let (job, running) = KvJob::start(chunks, layers);
        self.threads.spawn_fifo(move || {
            let load =
                Load { store: &store, tensors: &tensors, prefix: &prefix, tables: &slices(&tables), timeout };
            match after.map_or(Ok(()), |fence| store.run(async |client| client.wait_for_fence(&fence))) {
                Ok(()) => load.run(&parts, LAYER_HELPERS, &running),
                Err(error) => running.fail_from(0, &error),
            }
            drop((running, queued));
            load.release();
        });
        Ok(job)
    }
}
