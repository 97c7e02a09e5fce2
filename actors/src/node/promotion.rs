//! Brings objects from a node's disk back into its memory, for readers that wait.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use shardwell_store::{AllocationId, repair::Job};
use tokio::sync::watch;

use super::Core;

/// Promotions take at most one part in this many of the memory at a time, so that they do not push each other
/// out. What is beyond that is read from the disk.
const MEMORY_SHARE: u64 = 4;

/// Those in progress, by their first extent. Each has its size, and a channel that closes when it ends.
pub(super) type Promotions = Mutex<BTreeMap<AllocationId, (u64, watch::Receiver<()>)>>;

struct Running<'a> {
    promotions: &'a Promotions,
    jobs: Vec<Job>,
    _ended: watch::Sender<()>,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let mut promotions = self.promotions.lock();
        self.jobs.iter().for_each(|job| drop(promotions.remove(&job.source.extents[0].id)));
    }
}

impl Core {
    /// The reader's next lookup shows what came of it.
    pub(super) async fn promote(&self, mut jobs: Vec<Job>) {
        let Some(disk) = &self.disk else { return };
        let (ended, mut others) = (watch::Sender::new(()), Vec::new());
        {
            let mut promotions = self.promotions.lock();
            let taken: u64 = promotions.values().map(|(size, _)| size).sum();
            let mut room = (self.info.capacity / MEMORY_SHARE).saturating_sub(taken);
            jobs.retain(|Job { source, .. }| {
                let Some(first) = source.extents.first() else { return false };
                if let Some((_, other)) = promotions.get(&first.id) {
                    others.push(other.clone());
                    return false;
                }
                let Some(rest) = room.checked_sub(source.size) else { return false };
                room = rest;
                promotions.insert(first.id, (source.size, ended.subscribe())).is_none()
            });
        }
        let running = Running { promotions: &self.promotions, jobs, _ended: ended };
        if !running.jobs.is_empty()
            && let Ok(client) = self.client().await
        {
            client.replicate(&self.memory, &running.jobs).await.ok();
            disk.report_damage().await;
        }
        drop(running);
        for mut other in others {
            other.changed().await.ok();
        }
    }
}
