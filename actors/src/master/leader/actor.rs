//! The actor that hears heartbeats, gives nodes their orders, and ends the silent.

use std::{
    collections::BTreeMap,
    io::ErrorKind,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use shardwell_raft::Replica;
use shardwell_store::{
    Millis, NodeId, Ticket,
    catalog::{Command, Freed, NodeState},
    leases::LeaseTable,
    liveness::{Patience, WriteState},
    models::{Change, Summary},
};
use tokio::{sync::oneshot::Sender, task::JoinSet};

use super::{
    handle::{LeaderHandle, Message},
    state::LeaderState,
};
use crate::{
    Env, Result,
    master::{activity::Activity, clock::Clock, proposer::Proposer},
    protocol::Orders,
    supervise::{Role, Supervised},
};

const TICK: Duration = Duration::from_millis(50);
const PROBE_TIMEOUT: Duration = Duration::from_millis(900);

/// What the actor keeps across terms and restarts.
#[derive(Clone)]
pub(in crate::master) struct LeaderSetup {
    pub handle: LeaderHandle,
    pub replica: Replica,
    pub proposer: Arc<Proposer>,
    pub leases: Arc<Mutex<LeaseTable>>,
    pub activity: Arc<Mutex<Activity>>,
    pub clock: Clock,
    pub patience: Patience,
    pub env: Env,
}

pub(in crate::master) struct LeaderActor {
    setup: LeaderSetup,
    term: Option<Term>,
}

/// One term as leader, and the work that is in flight for it.
struct Term {
    number: u64,
    state: LeaderState,
    /// Heartbeats that wait for news, each with the time to answer it anyway.
    held: BTreeMap<NodeId, (Millis, Sender<Orders>)>,
    /// Yields whether this master still had a quorum.
    expiring: JoinSet<bool>,
    sweeping: JoinSet<()>,
    losing: JoinSet<()>,
    /// Yields whether the node's port was closed.
    probing: JoinSet<(NodeId, bool)>,
}

impl LeaderActor {
    pub async fn start(setup: LeaderSetup) -> Result<Supervised> {
        setup.handle.mailbox.clone().supervise(move || Self { setup: setup.clone(), term: None }).await
    }

    /// Begins or ends a term as Raft does.
    fn follow_raft(&mut self) {
        let LeaderSetup { handle, replica, clock, patience, env, .. } = &self.setup;
        let leading = replica.leading_term();
        self.term.take_if(|term| Some(term.number) != leading);
        if let (Some(number), None) = (leading, &self.term) {
            tracing::info!(term = number, master = replica.leader().unwrap_or_default().1, "leading");
            handle.leading_since.store(clock.now(), Relaxed);
            let state = LeaderState::new(*patience, clock.now(), env.random());
            self.term = Some(Term {
                number,
                state,
                held: BTreeMap::new(),
                expiring: JoinSet::new(),
                sweeping: JoinSet::new(),
                losing: JoinSet::new(),
                probing: JoinSet::new(),
            });
        }
        if let (true, Some(term)) = (handle.frees_lost.swap(false, Relaxed), &mut self.term) {
            term.state.frees.retain(|_| false);
        }
    }
}

impl Term {
    fn orders(&mut self, replica: &Replica, node: NodeId) -> Orders {
        let masters = replica.master_addresses();
        self.state.orders(&replica.catalog(), node, masters)
    }

    fn free(&mut self, replica: &Replica, freed: Freed) {
        freed.iter().for_each(|(node, id)| self.state.frees.push(*node, *id));
        freed.iter().for_each(|(node, _)| self.answer_held(replica, *node));
    }

    fn probe_silent_nodes(&mut self, replica: &Replica, env: &Env, now: Millis) {
        while let Some(Ok((node, is_refused))) = self.probing.try_join_next() {
            self.state.liveness.probed(node, is_refused);
        }
        for (node, address) in self.state.liveness.due_probes(&replica.catalog(), now) {
            let network = env.network.clone();
            self.probing.spawn(async move {
                let connected = tokio::time::timeout(PROBE_TIMEOUT, network.connect(&address)).await;
                (node, matches!(connected, Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused))
            });
        }
    }

    fn answer_held(&mut self, replica: &Replica, node: NodeId) {
        if let Some((_, reply)) = self.held.remove(&node) {
            reply.send(self.orders(replica, node)).ok();
        }
    }
}

impl Role for LeaderActor {
    type Message = Message;
    const NAME: &'static str = "master's leader actor";

    async fn handle(&mut self, message: Message) {
        self.follow_raft();
        let Some(term) = &mut self.term else { return };
        let LeaderSetup { replica, leases, clock, .. } = &self.setup;
        let now = clock.now();
        match message {
            Message::Freed(mut freed) => {
                leases.lock().defer(&mut freed);
                term.free(replica, freed);
            }
            Message::Release(ended, reply) => {
                let freed = leases.lock().release(&ended);
                term.free(replica, freed);
                reply.send(()).ok();
            }
            Message::NodeBeat { beat, hold, reply } => {
                let due = term.state.hear_node(beat, now);
                let orders = term.orders(replica, beat.node);
                if hold && orders.frees.cursor == beat.freed {
                    term.held.insert(beat.node, (due, reply));
                } else {
                    reply.send(orders).ok();
                }
            }
            Message::KeptWaiting(node) => term.state.liveness.excuse_node(node, now),
            Message::Returning(node, reply) => {
                term.state.liveness.heard_node(node, 0, now);
                term.state.frees.retain(|other| other != node);
                reply.send(()).ok();
            }
            Message::ClientBeat { beat, wants_map, reply } => {
                reply.send(term.state.hear_client(&replica.catalog(), beat, wants_map, now)).ok();
            }
            Message::TakeRepairs(node, reply) => drop(reply.send(term.state.repairs.take(node))),
            Message::Nodes(reply) => drop(reply.send(term.state.nodes(&replica.catalog(), now))),
            Message::WriteStates(tickets, reply) => {
                let state = |ticket: Option<Ticket>| {
                    ticket.map_or(WriteState::Finished, |ticket| term.state.liveness.write_state(ticket, now))
                };
                reply.send(tickets.into_iter().map(state).collect()).ok();
            }
        }
    }

    async fn tick(&mut self) -> Option<Duration> {
        // Without a quorum the silence may have been this master's own, so everybody's time starts again.
        self.term.take_if(|term| matches!(term.expiring.try_join_next(), Some(Ok(false))));
        self.follow_raft();
        let LeaderSetup { replica, proposer, leases, activity, clock, env, .. } = &self.setup;
        let Some(term) = &mut self.term else {
            leases.lock().expire(0, |_| true);
            return Some(TICK);
        };

        let now = clock.now();
        replica.catalog().set_clock(now);
        activity.lock().tick(now);
        let is_over = |ticket| term.state.liveness.write_state(ticket, now) != WriteState::Running;
        let freed = leases.lock().expire(now, is_over);
        term.free(replica, freed);
        term.probe_silent_nodes(replica, env, now);
        let was_in_outage = term.state.liveness.is_in_outage();
        let commands = term.state.tick(&replica.catalog(), now, env.random());
        if term.state.liveness.is_in_outage() && !was_in_outage {
            tracing::warn!(
                "most nodes are silent; their time does not run, since the fault may be on the masters' side"
            );
        }

        let horizon = now + TICK.as_millis() as Millis;
        let due = term.held.iter().filter(|(node, (due, _))| *due <= horizon || term.state.has_news(**node));
        let due: Vec<_> = due.map(|(node, _)| *node).collect();
        due.into_iter().for_each(|node| term.answer_held(replica, node));

        if !commands.is_empty() && term.expiring.is_empty() {
            term.expiring.spawn(expire(replica.clone(), proposer.clone(), commands));
        }
        term.sweeping.try_join_next();
        if term.sweeping.is_empty() && next_to_sweep(replica).is_some() {
            term.sweeping.spawn(sweep(replica.clone(), proposer.clone()));
        }
        term.losing.try_join_next();
        if term.losing.is_empty()
            && let Some(version) = term.state.find_lost_version(&replica.catalog())
        {
            term.losing.spawn(lose(proposer.clone(), activity.clone(), version));
        }
        Some(TICK)
    }
}

async fn lose(proposer: Arc<Proposer>, activity: Arc<Mutex<Activity>>, Summary { id, terms, .. }: Summary) {
    if proposer.change_model(Change::Lose(id)).await.is_ok() {
        tracing::error!(model = terms.name(), step = terms.step, "a published version is lost with its node");
        activity.lock().versions_lost += 1;
    }
}

async fn expire(replica: Replica, proposer: Arc<Proposer>, commands: Vec<Command>) -> bool {
    if replica.barrier().await.is_err() {
        return false;
    }
    for command in commands {
        match command {
            Command::Expire(node) => {
                tracing::warn!(?node, "a node has been silent for too long; its replicas are lost")
            }
            Command::Park(node) => {
                tracing::warn!(?node, "a node is silent; its replicas are kept until it is back")
            }
            _ => {}
        }
        if proposer.commit(command).await.is_err() {
            return false;
        }
    }
    true
}

fn next_to_sweep(replica: &Replica) -> Option<NodeId> {
    replica
        .catalog()
        .nodes()
        .find(|(.., state)| matches!(state, NodeState::Expired { .. }))
        .map(|(id, ..)| id)
}

async fn sweep(replica: Replica, proposer: Arc<Proposer>) {
    while let Some(node) = next_to_sweep(&replica)
        && proposer.commit(Command::Sweep(node)).await.is_ok()
    {
        // Lookups get the catalog between slices.
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}
