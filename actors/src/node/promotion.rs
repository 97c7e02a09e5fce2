//! Brings objects into a node's memory for readers that wait or are about to come: from its disk, or hot ones from other nodes.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use shardwell_store::{
    AllocationId,
    repair::{Job, PROMOTION_SHARE},
};
use tokio::sync::watch;

use super::replicator::Replicator;

/// Those in progress, by their first extent. Each has its size, and a channel that closes when it ends.
#[derive(Default)]
pub(super) struct Promotions(Mutex<BTreeMap<AllocationId, (u64, watch::Receiver<()>)>>);

struct Running<'a> {
    promotions: &'a Promotions,
    jobs: Vec<Job>,
    _ended: watch::Sender<()>,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let mut promotions = self.promotions.0.lock();
        self.jobs.iter().for_each(|job| drop(promotions.remove(&job.source.extents[0].id)));
    }
}

impl Promotions {
    /// `capacity` is the memory's. The reader's next lookup shows what came of the jobs.
    pub async fn promote(&self, replicator: &Replicator, capacity: u64, mut jobs: Vec<Job>) {
        let (ended, mut others) = (watch::Sender::new(()), Vec::new());
        {
            let mut promotions = self.0.lock();
            let taken: u64 = promotions.values().map(|(size, _)| size).sum();
            let mut room = (capacity / PROMOTION_SHARE).saturating_sub(taken);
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
        let running = Running { promotions: self, jobs, _ended: ended };
        if !running.jobs.is_empty() {
            replicator.promote(&running.jobs).await.ok();
        }
        drop(running);
        for mut other in others {
            other.changed().await.ok();
        }
    }
}
