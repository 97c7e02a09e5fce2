//! The actor that asks the leader for evictions, one request at a time so that none is made twice. With a disk, it
//! first has the victims copied there.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use shardwell_store::{NodeId, catalog::Outcome, eviction::Need, placement::headroom, repair::Job};
use tokio::{
    task::JoinSet,
    time::{Instant, timeout},
};

use super::{REQUEST_TIMEOUT, messages::Reclaim, state::NodeState};
use crate::{
    cluster::LocalNode,
    deadline::deadline_after,
    protocol::{CopyError, Room, request},
    supervise::Role,
};

/// How long a node that is full of pinned data goes without asking for its headroom again.
const HEADROOM_PAUSE: Duration = Duration::from_millis(250);
/// How long one request waits for the disk before others get their turn.
const DISK_PATIENCE: Duration = Duration::from_millis(250);
/// How long victims are dropped after the disk has failed or stalled.
const DISK_PAUSE: Duration = Duration::from_secs(10);

/// How a batch of copies to the disk ended.
enum Saved {
    All,
    /// The leader would choose the same victims again, so its next choice has to do without the disk.
    Some,
    DiskFailed,
}

pub(super) struct Reclaimer {
    state: Arc<NodeState>,
    resting_until: Instant,
    /// At most one batch.
    saving: JoinSet<Saved>,
    skips_disk: bool,
    disk_rests_until: Instant,
}

impl Reclaimer {
    pub fn new(state: Arc<NodeState>) -> Self {
        state.storage.headroom_handled();
        let now = Instant::now();
        Self { state, resting_until: now, saving: JoinSet::new(), skips_disk: false, disk_rests_until: now }
    }

    /// With `wait`, a copy to the disk that ends soon counts as room made, so that the caller asks again.
    async fn make_room(&mut self, required: u64, wanted: u64, disk: Option<NodeId>, wait: bool) -> Room<()> {
        let Some(beat) = self.state.storage.beat() else { return Room::Later };
        let need = Need { required, wanted, disk };
        let Ok((room, saves)) = self
            .state
            .leader
            .call(request!(Node::MakeRoom { beat, need }), deadline_after(REQUEST_TIMEOUT))
            .await
        else {
            return Room::Later;
        };
        if !saves.is_empty() && self.saving.is_empty() {
            self.saving.spawn(save(self.state.clone(), saves));
        }
        match room {
            Room::Made(frees) => self.state.storage.apply_frees(&frees),
            Room::Impossible { evictable } => return Room::Impossible { evictable },
            Room::Later if !wait || disk.is_none() => return Room::Later,
            Room::Later => match timeout(DISK_PATIENCE, self.saving.join_next()).await {
                Ok(Some(saved)) => self.note(saved.ok()),
                _ => return Room::Later,
            },
        }
        Room::Made(())
    }

    /// The disk, if it can be counted on for the next choice.
    fn disk(&mut self) -> Option<NodeId> {
        if let Some(saved) = self.saving.try_join_next() {
            self.note(saved.ok());
        }
        let storage = &self.state.disk.as_ref()?.storage;
        let hangs = self.saving.is_empty() && storage.segment.disk_store()?.is_writing();
        let usable =
            !std::mem::take(&mut self.skips_disk) && !hangs && Instant::now() >= self.disk_rests_until;
        storage.incarnation().filter(|_| usable)
    }

    fn note(&mut self, saved: Option<Saved>) {
        match saved {
            Some(Saved::All) => {}
            Some(Saved::Some) => self.skips_disk = true,
            Some(Saved::DiskFailed) | None => {
                tracing::warn!("the disk has failed or is too slow; evicted objects are dropped for a while");
                self.disk_rests_until = Instant::now() + DISK_PAUSE;
            }
        }
    }
}

async fn save(state: Arc<NodeState>, jobs: Vec<Job>) -> Saved {
    let Ok(ends) = state.replicator.demote(&jobs).await else { return Saved::Some };
    // A key that was removed or copied meanwhile needs nothing more.
    let settled = |end: &_| matches!(end, Ok(Outcome::Done | Outcome::Missing | Outcome::Exists));
    match ends.contains(&Err(CopyError::Unreachable)) {
        true => Saved::DiskFailed,
        false if ends.iter().all(settled) => Saved::All,
        false => Saved::Some,
    }
}

impl Role for Reclaimer {
    type Message = Reclaim;
    const NAME: &'static str = "node's reclaimer";

    async fn handle(&mut self, message: Reclaim) {
        let storage = self.state.storage.clone();
        let (free_now, headroom) = (storage.ledger().free_bytes(), headroom(storage.segment.capacity()));
        match message {
            Reclaim::MakeRoom { reply, .. } if reply.is_closed() => {}
            Reclaim::MakeRoom { free, reply, .. } if free_now > free => drop(reply.send(Room::Made(()))),
            Reclaim::MakeRoom { smallest, hurry, reply, .. } => {
                let total = storage.awaited.load(Relaxed);
                // Free space too scattered to use lacks no bytes, and still needs an eviction.
                let required = smallest.saturating_sub(free_now).max(1);
                let wanted =
                    total.saturating_sub(free_now).max(if free_now < smallest { 0 } else { headroom });
                let disk = self.disk().filter(|_| !hurry);
                reply.send(self.make_room(required, wanted, disk, true).await).ok();
            }
            Reclaim::RestoreHeadroom => {
                if free_now < headroom / 2 && Instant::now() >= self.resting_until {
                    let disk = self.disk();
                    if self.make_room(0, headroom - free_now, disk, false).await != Room::Made(()) {
                        self.resting_until = Instant::now() + HEADROOM_PAUSE;
                    }
                }
                storage.headroom_handled();
            }
        }
    }
}
