//! A node's volume, behind bounded queues.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use shardwell_store::NodeId;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Volume, label};

/// Calls on the volume at a time, each with a thread and a staging buffer. A call that hangs keeps its place.
pub(super) const READS: usize = 16;
pub(super) const WRITES: usize = 4;
/// Bytes that are gathered for answers over the network at a time.
const ANSWER_BYTES: usize = 128 << 20;

#[derive(Debug)]
pub struct DiskStore {
    volume: Arc<dyn Volume>,
    /// The node that the checksums are made for.
    pub(super) node: AtomicU64,
    pub(super) reads: Arc<Semaphore>,
    pub(super) writes: Arc<Semaphore>,
    pub(crate) answers: Semaphore,
}

impl DiskStore {
    pub fn new(volume: Arc<dyn Volume>) -> Self {
        let [reads, writes] = [READS, WRITES].map(|places| Arc::new(Semaphore::new(places)));
        Self { volume, node: AtomicU64::new(0), reads, writes, answers: Semaphore::new(ANSWER_BYTES) }
    }

    pub fn capacity(&self) -> u64 {
        self.volume.capacity()
    }

    /// The node that it was last, if any.
    pub async fn label(&self) -> io::Result<Option<NodeId>> {
        let node = self.call(place_in(&self.reads).await?, label::read).await?.0?;
        self.node.store(node.map_or(0, |node| node.0), Relaxed);
        Ok(node)
    }

    /// Makes it another node, and so empty.
    pub async fn relabel(&self, node: NodeId) -> io::Result<()> {
        self.node.store(node.0, Relaxed);
        self.call(place_in(&self.writes).await?, move |volume| label::write(volume, node)).await?.0
    }

    /// Whether a write is under way, which may be one that was given up.
    pub fn is_writing(&self) -> bool {
        self.writes.available_permits() < WRITES
    }

    pub(super) async fn call<T: Send + 'static>(
        &self,
        place: OwnedSemaphorePermit,
        work: impl FnOnce(&dyn Volume) -> T + Send + 'static,
    ) -> io::Result<(T, OwnedSemaphorePermit)> {
        let volume = self.volume.clone();
        let Some(latency) = volume.pretended_latency() else {
            return Ok(tokio::task::spawn_blocking(move || (work(&*volume), place)).await?);
        };
        tokio::time::sleep(latency).await;
        Ok((work(&*volume), place))
    }
}

pub(super) async fn place_in(queue: &Arc<Semaphore>) -> io::Result<OwnedSemaphorePermit> {
    queue.clone().acquire_owned().await.map_err(io::Error::other)
}
