//! The leader's actor that evicts when a node asks for room.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use shardwell_store::{
    NodeId,
    eviction::{self, Choice, Hand, Need, Protection},
};
use tokio::{sync::oneshot::Sender, task::JoinSet};

use super::Core;
use crate::{protocol::Room, supervise::Role};

pub(super) struct MakeRoom {
    pub node: NodeId,
    pub need: Need,
    pub reply: Sender<Room<()>>,
}

pub(super) struct Evictor {
    core: Arc<Core>,
    hands: BTreeMap<NodeId, Hand>,
    proposals: JoinSet<()>,
}

impl Evictor {
    pub fn new(core: Arc<Core>) -> Self {
        Self { core, hands: BTreeMap::new(), proposals: JoinSet::new() }
    }
}

impl Role for Evictor {
    type Message = MakeRoom;
    const NAME: &'static str = "master's evictor";

    async fn handle(&mut self, MakeRoom { node, need, reply }: MakeRoom) {
        while self.proposals.try_join_next().is_some() {}
        let choice = {
            let catalog = self.core.replica.catalog();
            if !self.hands.contains_key(&node) {
                self.hands.retain(|node, _| catalog.is_member(*node));
            }
            let protection = Protection {
                now: self.core.now(),
                since: self.core.leading_since.load(Relaxed),
                soft_pin_ttl: self.core.soft_pin_ttl,
                soft_pins_yield: self.core.soft_pins_yield,
                holds: &self.core.holds.lock(),
            };
            eviction::choose(&catalog, node, need, protection, self.hands.entry(node).or_default())
        };
        match choice {
            Choice::Later => drop(reply.send(Room::Later)),
            Choice::Impossible { evictable } => drop(reply.send(Room::Impossible { evictable })),
            Choice::Evict(victims) => {
                let replica = self.core.replica.clone();
                // Waiting for the log here would make every node queue behind this one.
                self.proposals.spawn(async move {
                    if replica.propose(&victims.command()).await.is_ok() {
                        reply.send(Room::Made(())).ok();
                    }
                });
            }
        }
    }
}
