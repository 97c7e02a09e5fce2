//! The leader's actor that evicts when a node or a commit asks for room.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use shardwell_raft::Replica;
use shardwell_store::{
    Millis,
    catalog::Outcome,
    eviction::{Choice, Chooser, Eviction, Hand, Need, Protection, Scope, Victims},
    leases::LeaseTable,
    repair::Job,
};
use tokio::{sync::oneshot::Sender, task::JoinSet};

use super::{activity::Activity, clock::Clock, leader::LeaderHandle, proposer::Proposer};
use crate::{
    Result,
    protocol::{Answer, MasterError, Room},
    supervise::{Mailbox, Role, Supervised},
};

const MAILBOX: usize = 4096;

/// What the actor keeps across restarts.
#[derive(Clone)]
pub(super) struct EvictorSetup {
    pub replica: Replica,
    pub proposer: Arc<Proposer>,
    pub leader: LeaderHandle,
    pub leases: Arc<Mutex<LeaseTable>>,
    pub activity: Arc<Mutex<Activity>>,
    pub clock: Clock,
    pub policy: Eviction,
    pub soft_pin_ttl: Millis,
    pub soft_pins_yield: bool,
}

#[derive(Clone)]
pub(super) struct EvictorHandle(Mailbox<MakeRoom>);

impl EvictorHandle {
    pub async fn start(setup: EvictorSetup) -> Result<(Self, Supervised)> {
        let mailbox = Mailbox::new(MAILBOX);
        let fresh =
            move || Evictor { setup: setup.clone(), hands: BTreeMap::new(), proposals: JoinSet::new() };
        let actor = mailbox.supervise(fresh).await?;
        Ok((Self(mailbox), actor))
    }

    /// With what the need's disk should copy, so that it can be evicted next.
    pub async fn make_room(&self, scope: Scope, need: Need) -> Answer<(Room<()>, Vec<Job>)> {
        self.0.ask(|reply| MakeRoom { scope, need, reply }).await.ok_or(MasterError::NotLeader)
    }
}

struct MakeRoom {
    scope: Scope,
    need: Need,
    reply: Sender<(Room<()>, Vec<Job>)>,
}

struct Evictor {
    setup: EvictorSetup,
    hands: BTreeMap<Scope, Hand>,
    proposals: JoinSet<()>,
}

/// Releases the victims however their proposal ends.
struct InFlight(Victims, Replica);

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.release(&self.1.catalog());
    }
}

impl Evictor {
    fn choose(&mut self, scope: &Scope, need: Need) -> (Choice, Vec<Job>) {
        let setup = &self.setup;
        let catalog = setup.replica.catalog();
        if !self.hands.contains_key(scope) {
            self.hands.retain(|scope, _| match scope {
                Scope::Node(node) => catalog.is_member(*node),
                Scope::Namespace(namespace) => catalog.account(namespace).keys > 0,
                Scope::Keys => true,
            });
        }
        let protection = Protection {
            now: setup.clock.now(),
            since: setup.leader.leading_since(),
            soft_pin_ttl: setup.soft_pin_ttl,
            soft_pins_yield: setup.soft_pins_yield,
            leases: &setup.leases.lock(),
        };
        let chooser = Chooser { catalog: &catalog, policy: setup.policy, protection, scope, need };
        chooser.choose(self.hands.entry(scope.clone()).or_default())
    }
}

impl Role for Evictor {
    type Message = MakeRoom;
    const NAME: &'static str = "master's evictor";

    async fn handle(&mut self, MakeRoom { scope, need, reply }: MakeRoom) {
        while self.proposals.try_join_next().is_some() {}
        let (choice, saves) = self.choose(&scope, need);
        match choice {
            Choice::Later => drop(reply.send((Room::Later, saves))),
            Choice::Impossible { evictable } => drop(reply.send((Room::Impossible { evictable }, saves))),
            Choice::Evict(victims) => {
                let EvictorSetup { replica, proposer, activity, .. } = self.setup.clone();
                let mut in_flight = InFlight(victims, replica);
                // Waiting for the log here would make every node queue behind this one.
                self.proposals.spawn(async move {
                    let Ok(outcomes) = proposer.evict(&in_flight.0).await else { return };
                    for (stays, outcome) in in_flight.0.stay_in_another_tier().zip(&outcomes) {
                        if *outcome == Outcome::Done {
                            activity.lock().evicted(&scope, stays);
                        }
                    }
                    in_flight.0.forget_removed(&outcomes);
                    drop(in_flight);
                    reply.send((Room::Made(()), saves)).ok();
                });
            }
        }
    }
}
