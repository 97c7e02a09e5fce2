//! The progress of a load or a save that runs in the background.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

use crate::{Error, Result};

/// A handle to poll or wait on. Dropping it does not stop the job.
#[derive(Debug, Clone)]
pub struct KvJob(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    progress: Mutex<Progress>,
    advanced: Condvar,
    is_cancelled: AtomicBool,
}

#[derive(Debug)]
struct Progress {
    /// The bytes that have been moved of each chunk, or why it failed.
    chunks: Vec<Result<u64>>,
    /// For each layer, whether it is in place in every chunk.
    layers: Vec<bool>,
    is_done: bool,
}

impl KvJob {
    /// The job is done when the second result is dropped.
    pub(super) fn start(chunks: usize, layers: usize) -> (Self, Running) {
        let progress = Progress { chunks: vec![Ok(0); chunks], layers: vec![false; layers], is_done: false };
        let shared =
            Shared { progress: progress.into(), advanced: Condvar::new(), is_cancelled: false.into() };
        let job = Self(Arc::new(shared));
        (job.clone(), Running(job))
    }

    /// Whether it has stopped touching the tensors.
    pub fn is_done(&self) -> bool {
        self.0.progress.lock().is_done
    }

    /// How many of a layer-by-layer load's first layers are in place.
    pub fn layers_loaded(&self) -> usize {
        self.0.progress.lock().layers_loaded()
    }

    /// For each chunk, the bytes moved so far or its failure. A load gives up the chunks after one that failed.
    pub fn results(&self) -> Vec<Result<u64>> {
        self.0.progress.lock().chunks.clone()
    }

    /// Waits until it is done, or so many layers are in place. Returns false if `limit` passed first.
    pub fn wait(&self, layers: Option<usize>, limit: Duration) -> bool {
        let is_pending = |progress: &mut Progress| {
            !progress.is_done && layers.is_none_or(|layers| progress.layers_loaded() < layers)
        };
        let mut progress = self.0.progress.lock();
        self.0.advanced.wait_while_for(&mut progress, is_pending, limit);
        !is_pending(&mut progress)
    }

    /// Asks it to give up. It still has to become done.
    pub fn cancel(&self) {
        self.0.is_cancelled.store(true, Relaxed);
    }
}

impl Progress {
    fn layers_loaded(&self) -> usize {
        self.layers.iter().take_while(|is_loaded| **is_loaded).count()
    }
}

/// The side of a job that does the work.
#[derive(Debug)]
pub(super) struct Running(KvJob);

impl Running {
    pub fn is_cancelled(&self) -> bool {
        self.0.0.is_cancelled.load(Relaxed)
    }

    /// The first chunk that has failed.
    pub fn first_failure(&self) -> Option<(usize, Error)> {
        let progress = self.0.0.progress.lock();
        progress.chunks.iter().enumerate().find_map(|(chunk, bytes)| Some((chunk, bytes.clone().err()?)))
    }

    pub fn bytes(&self) -> u64 {
        self.0.0.progress.lock().chunks.iter().flatten().sum()
    }

    /// Adds the results of one call for some chunks.
    pub fn record(&self, chunks: Range<usize>, results: Result<Vec<Result<u64>>>) {
        let results = results.unwrap_or_else(|error| vec![Err(error); chunks.len()]);
        for (known, new) in self.0.0.progress.lock().chunks[chunks].iter_mut().zip(results) {
            if let Ok(so_far) = *known {
                *known = new.map(|bytes| so_far + bytes);
            }
        }
    }

    /// Fails the chunks from `first` on that have not failed yet.
    pub fn fail_from(&self, first: usize, error: &Error) {
        let mut progress = self.0.0.progress.lock();
        progress.chunks[first..]
            .iter_mut()
            .filter(|bytes| bytes.is_ok())
            .for_each(|bytes| *bytes = Err(error.clone()));
    }

    pub fn mark_loaded(&self, layers: Range<usize>) {
        self.0.0.progress.lock().layers[layers].fill(true);
        self.0.0.advanced.notify_all();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.fail_from(0, &Error::System("a KV transfer panicked".into()));
        }
        self.0.0.progress.lock().is_done = true;
        self.0.0.advanced.notify_all();
    }
}
