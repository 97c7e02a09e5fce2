//! The leader's actor that evicts when a node or a commit asks for room.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use shardwell_store::{
    catalog::{Outcome, Reply},
    eviction::{Choice, Chooser, Hand, Need, Protection, Scope},
    repair::Job,
};
use tokio::{sync::oneshot::Sender, task::JoinSet};

use super::Core;
use crate::{protocol::Room, supervise::Role};

pub(super) struct MakeRoom {
    pub scope: Scope,
    pub need: Need,
    pub reply: Sender<(Room<()>, Vec<Job>)>,
}

pub(super) struct Evictor {
    core: Arc<Core>,
    hands: BTreeMap<Scope, Hand>,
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

    async fn handle(&mut self, MakeRoom { scope, need, reply }: MakeRoom) {
        while self.proposals.try_join_next().is_some() {}
        let (choice, saves) = {
            let catalog = self.core.replica.catalog();
            if !self.hands.contains_key(&scope) {
                self.hands.retain(|scope, _| match scope {
                    Scope::Node(node) => catalog.is_member(*node),
                    Scope::Namespace(namespace) => catalog.account(namespace).keys > 0,
                    Scope::Keys => true,
                });
            }
            let protection = Protection {
                now: self.core.now(),
                since: self.core.leading_since.load(Relaxed),
                soft_pin_ttl: self.core.soft_pin_ttl,
                soft_pins_yield: self.core.soft_pins_yield,
                holds: &self.core.holds.lock(),
            };
            let chooser =
                Chooser { catalog: &catalog, policy: self.core.eviction, protection, scope: &scope, need };
            chooser.choose(self.hands.entry(scope.clone()).or_default())
        };
        match choice {
            Choice::Later => drop(reply.send((Room::Later, saves))),
            Choice::Impossible { evictable } => drop(reply.send((Room::Impossible { evictable }, saves))),
            Choice::Evict(victims) => {
                let core = self.core.clone();
                // Waiting for the log here would make every node queue behind this one.
                self.proposals.spawn(async move {
                    if let Ok(Reply::Outcomes(outcomes)) = core.replica.propose(&victims.command()).await {
                        let mut activity = core.activity.lock();
                        let evicted = victims
                            .stay_in_another_tier()
                            .zip(outcomes)
                            .filter(|(_, outcome)| *outcome == Outcome::Done);
                        evicted.for_each(|(stays, _)| activity.evicted(&scope, stays));
                        reply.send((Room::Made(()), saves)).ok();
                    }
                });
            }
        }
    }
}
