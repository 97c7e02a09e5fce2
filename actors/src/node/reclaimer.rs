//! The actor that asks the leader for evictions, one request at a time so that none is made twice.

use std::{sync::Arc, time::Duration};

use shardwell_store::eviction::{Need, headroom};
use tokio::{sync::oneshot::Sender, time::Instant};

use super::{Core, ERRAND_TIMEOUT};
use crate::{masters::ask, protocol::Room, supervise::Role};

/// How long a node that is full of pinned data goes without asking for its headroom again.
const HEADROOM_PAUSE: Duration = Duration::from_millis(250);

pub(super) enum Message {
    /// Allocations of these sizes failed when `free` bytes were free.
    MakeRoom {
        smallest: u64,
        total: u64,
        free: u64,
        reply: Sender<Room<()>>,
    },
    RestoreHeadroom,
}

pub(super) struct Reclaimer {
    core: Arc<Core>,
    resting_until: Instant,
}

impl Reclaimer {
    pub fn new(core: Arc<Core>) -> Self {
        core.memory.headroom_handled();
        Self { core, resting_until: Instant::now() }
    }

    async fn make_room(&self, need: Need) -> Room<()> {
        let Some(beat) = self.core.memory.beat() else { return Room::Later };
        match ask!(self.core.masters, Instant::now() + ERRAND_TIMEOUT, make_room(beat, need)) {
            Ok(Room::Made(frees)) => {
                self.core.memory.apply_frees(&frees);
                Room::Made(())
            }
            Ok(Room::Impossible { evictable }) => Room::Impossible { evictable },
            Ok(Room::Later) | Err(_) => Room::Later,
        }
    }
}

impl Role for Reclaimer {
    type Message = Message;
    const NAME: &'static str = "node's reclaimer";

    async fn handle(&mut self, message: Message) {
        let memory = &self.core.memory;
        let (free_now, headroom) = (memory.ledger().free_bytes(), headroom(memory.segment.capacity()));
        match message {
            Message::MakeRoom { reply, .. } if reply.is_closed() => {}
            Message::MakeRoom { free, reply, .. } if free_now > free => drop(reply.send(Room::Made(()))),
            Message::MakeRoom { smallest, total, reply, .. } => {
                // Free space too scattered to use lacks no bytes, and still needs an eviction.
                let required = smallest.saturating_sub(free_now).max(1);
                let wanted =
                    total.saturating_sub(free_now).max(if free_now < smallest { 0 } else { headroom });
                reply.send(self.make_room(Need { required, wanted }).await).ok();
            }
            Message::RestoreHeadroom => {
                let due = free_now < headroom / 2 && Instant::now() >= self.resting_until;
                if due
                    && self.make_room(Need { required: 0, wanted: headroom - free_now }).await
                        != Room::Made(())
                {
                    self.resting_until = Instant::now() + HEADROOM_PAUSE;
                }
                memory.headroom_handled();
            }
        }
    }
}
