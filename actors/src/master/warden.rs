//! The leader's actor for the roster: it hears heartbeats, gives nodes their orders, and ends the silent.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use shardwell_store::{
    Millis, NodeId, Ticket,
    catalog::{Catalog, Command, Freed, NodeState},
    repair::{Drain, Job, Repairs},
    roster::{Cursor, Roster, WriteState},
};
use tokio::{sync::oneshot::Sender, task::JoinSet};

use super::Core;
use crate::{
    protocol::{BEAT_HOLD, ClientBeat, NodeBeat, NodeReport, Orders},
    supervise::Role,
};

const TICK: Duration = Duration::from_millis(50);

/// A master that does not lead drops them all.
pub(super) enum Message {
    Freed(Freed),
    Release(Vec<(Ticket, u64)>, Sender<()>),
    /// With `hold`, the answer waits a while for something to free.
    NodeBeat {
        beat: NodeBeat,
        hold: bool,
        reply: Sender<Orders>,
    },
    /// A disk is back. Nothing was queued for it to free while it was away.
    Resuming(NodeId, Sender<()>),
    ClientBeat(ClientBeat, Sender<()>),
    TakeRepairs(NodeId, Sender<Vec<Job>>),
    Nodes(Sender<Vec<NodeReport>>),
    WriteStates(Vec<Option<Ticket>>, Sender<Vec<WriteState>>),
}

pub(super) struct Warden {
    core: Arc<Core>,
    reign: Option<Reign>,
}

/// What lasts for one term as leader.
struct Reign {
    term: u64,
    roster: Roster,
    repairs: Repairs,
    /// Heartbeats that wait for news, each with the time to answer it anyway.
    held: BTreeMap<NodeId, (Millis, Sender<Orders>)>,
    /// Yields whether this master still had a quorum.
    expiring: JoinSet<bool>,
    sweeping: JoinSet<()>,
}

impl Warden {
    pub fn new(core: Arc<Core>) -> Self {
        Self { core, reign: None }
    }

    /// Starts afresh whenever what was known can no longer be trusted.
    fn refresh(&mut self) {
        let (term, frees_lost) =
            (self.core.replica.leading_term(), self.core.frees_lost.swap(false, Relaxed));
        self.reign.take_if(|reign| Some(reign.term) != term || frees_lost);
        if let (Some(term), None) = (term, &self.reign) {
            tracing::info!(term, master = self.core.address, "leading");
            self.core.leading_since.store(self.core.now(), Relaxed);
            let roster = Roster::new(self.core.patience, self.core.now(), self.core.env.random());
            self.reign = Some(Reign {
                term,
                roster,
                repairs: Repairs::default(),
                held: BTreeMap::new(),
                expiring: JoinSet::new(),
                sweeping: JoinSet::new(),
            });
        }
    }
}

impl Reign {
    fn orders(&mut self, core: &Core, node: NodeId) -> Orders {
        let drain = self.drain(&core.replica.catalog(), node);
        Orders {
            frees: self.roster.frees(node, core.now()),
            repairs: self.repairs.has_work(node),
            drain,
            masters: core.master_addresses(),
        }
    }

    fn drain(&self, catalog: &Catalog, node: NodeId) -> Option<Drain> {
        (catalog.is_member(node) && !catalog.is_serving(node)).then(|| self.repairs.drain(node))
    }

    fn free(&mut self, core: &Core, freed: Freed) {
        let now = core.now();
        freed.iter().for_each(|(node, id)| self.roster.queue_free(*node, *id, now));
        freed.iter().for_each(|(node, _)| self.answer_held(core, *node));
    }

    fn answer_held(&mut self, core: &Core, node: NodeId) {
        if let Some((_, reply)) = self.held.remove(&node) {
            reply.send(self.orders(core, node)).ok();
        }
    }
}

impl Role for Warden {
    type Message = Message;
    const NAME: &'static str = "master's warden";

    async fn handle(&mut self, message: Message) {
        self.refresh();
        let (Some(reign), now) = (&mut self.reign, self.core.now()) else { return };
        match message {
            Message::Freed(mut freed) => {
                self.core.holds.lock().defer(&mut freed);
                reign.free(&self.core, freed);
            }
            Message::Release(leases, reply) => {
                let freed = self.core.holds.lock().release(&leases);
                reign.free(&self.core, freed);
                reply.send(()).ok();
            }
            Message::NodeBeat { beat, hold, reply } => {
                reign.roster.heard_node(beat.node, beat.used, beat.freed, now);
                let orders = reign.orders(&self.core, beat.node);
                if hold && orders.frees.cursor == beat.freed {
                    reign.held.insert(beat.node, (now + BEAT_HOLD.as_millis() as Millis, reply));
                } else {
                    reply.send(orders).ok();
                }
            }
            Message::Resuming(disk, reply) => {
                reign.roster.heard_node(disk, 0, Cursor::default(), now);
                reign.roster.forget_frees(disk);
                reply.send(()).ok();
            }
            Message::ClientBeat(beat, reply) => {
                reign.roster.heard_client(beat.session, beat.writer, beat.progress, now);
                reply.send(()).ok();
            }
            Message::TakeRepairs(node, reply) => drop(reply.send(reign.repairs.take(node))),
            Message::Nodes(reply) => {
                let catalog = self.core.replica.catalog();
                let members =
                    catalog.nodes().filter(|(id, ..)| catalog.is_member(*id)).map(|(id, info, _)| {
                        let (used, suspect) = reign.roster.node_health(id, now);
                        NodeReport { id, info: info.clone(), used, suspect, drain: reign.drain(&catalog, id) }
                    });
                reply.send(members.collect()).ok();
            }
            Message::WriteStates(tickets, reply) => {
                let state = |ticket: Option<Ticket>| {
                    ticket.map_or(WriteState::Finished, |ticket| reign.roster.write_state(ticket, now))
                };
                reply.send(tickets.into_iter().map(state).collect()).ok();
            }
        }
    }

    async fn tick(&mut self) -> Option<Duration> {
        // Without a quorum the silence may have been this master's own, so everybody's time starts again.
        self.reign.take_if(|reign| matches!(reign.expiring.try_join_next(), Some(Ok(false))));
        self.refresh();
        let (Some(reign), now) = (&mut self.reign, self.core.now()) else {
            self.core.holds.lock().expire(0, |_| true);
            return Some(TICK);
        };

        self.core.replica.catalog().set_clock(now);
        self.core.activity.lock().tick(now);
        let is_over = |ticket| reign.roster.write_state(ticket, now) != WriteState::Running;
        let freed = self.core.holds.lock().expire(now, is_over);
        reign.free(&self.core, freed);
        reign.repairs.plan(
            &self.core.replica.catalog(),
            |node| reign.roster.node_health(node, now),
            self.core.env.random(),
        );
        let horizon = now + TICK.as_millis() as Millis;
        let has_news = |node| reign.repairs.has_work(node) || reign.repairs.drain(node) == Drain::Done;
        let due: Vec<_> = reign
            .held
            .iter()
            .filter(|(node, (due, _))| *due <= horizon || has_news(**node))
            .map(|(node, _)| *node)
            .collect();
        due.into_iter().for_each(|node| reign.answer_held(&self.core, node));

        let commands = reign.roster.tick(&self.core.replica.catalog(), now);
        if !commands.is_empty() && reign.expiring.is_empty() {
            reign.expiring.spawn(expire(self.core.clone(), commands));
        }
        reign.sweeping.try_join_next();
        if reign.sweeping.is_empty() && next_to_sweep(&self.core).is_some() {
            reign.sweeping.spawn(sweep(self.core.clone()));
        }
        Some(TICK)
    }
}

async fn expire(core: Arc<Core>, commands: Vec<Command>) -> bool {
    if core.replica.barrier().await.is_err() {
        return false;
    }
    for command in commands {
        match command {
            Command::Expire(node) => {
                tracing::warn!(?node, "a node has been silent for too long; its replicas are lost")
            }
            Command::Park(disk) => {
                tracing::warn!(?disk, "a disk is silent; its replicas are kept until it is back")
            }
            _ => {}
        }
        if core.propose_for_models(&command).await.is_err() {
            return false;
        }
    }
    true
}

fn next_to_sweep(core: &Core) -> Option<NodeId> {
    core.replica
        .catalog()
        .nodes()
        .find(|(.., state)| matches!(state, NodeState::Expired { .. }))
        .map(|(id, ..)| id)
}

async fn sweep(core: Arc<Core>) {
    while let Some(node) = next_to_sweep(&core)
        && core.replica.propose(&Command::Sweep(node)).await.is_ok()
    {
        // Lookups get the catalog between slices.
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}
