use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use shardwell_store::{Millis, NodeId, Ticket, catalog::Freed, liveness::WriteState, repair::Job};
use tokio::{sync::oneshot::Sender, time::timeout};

use crate::{
    protocol::{Answer, BEAT_HOLD, ClientBeat, MasterError, NodeBeat, NodeReport, Orders, Pulse},
    supervise::Mailbox,
};

const MAILBOX: usize = 4096;

/// A master that does not lead drops them all.
pub(in crate::master) enum Message {
    Freed(Freed),
    Release(Vec<(Ticket, u64)>, Sender<()>),
    NodeBeat { beat: NodeBeat, hold: bool, reply: Sender<Orders> },
    KeptWaiting(NodeId),
    Returning(NodeId, Sender<()>),
    ClientBeat { beat: ClientBeat, wants_map: bool, reply: Sender<(Pulse, bool)> },
    TakeRepairs(NodeId, Sender<Vec<Job>>),
    Nodes(Sender<Vec<NodeReport>>),
    WriteStates(Vec<Option<Ticket>>, Sender<Vec<WriteState>>),
}

/// The way to the leader's actor. On a master that does not lead, every question gives `NotLeader`.
#[derive(Clone)]
pub(in crate::master) struct LeaderHandle {
    pub(super) mailbox: Mailbox<Message>,
    /// Set when the mailbox had no room for orphaned extents.
    pub(super) frees_lost: Arc<AtomicBool>,
    pub(super) leading_since: Arc<AtomicU64>,
}

impl LeaderHandle {
    pub fn new() -> Self {
        Self { mailbox: Mailbox::new(MAILBOX), frees_lost: Arc::default(), leading_since: Arc::default() }
    }

    /// Takes the extents that a command has orphaned. The state machine calls this, so it never waits.
    pub fn free(&self, freed: Freed) {
        if !self.mailbox.offer(Message::Freed(freed)) {
            self.frees_lost.store(true, Relaxed);
        }
    }

    pub fn leading_since(&self) -> Millis {
        self.leading_since.load(Relaxed)
    }

    pub async fn release(&self, leases: Vec<(Ticket, u64)>) -> Answer<()> {
        self.ask(|reply| Message::Release(leases, reply)).await
    }

    /// With `hold`, the answer waits a while for something to free.
    pub async fn hear_node(&self, beat: NodeBeat, hold: bool) -> Answer<Orders> {
        self.ask(|reply| Message::NodeBeat { beat, hold, reply }).await
    }

    /// Runs what delays the answer to a node's heartbeat, and counts none of that time as the node's silence.
    pub async fn keep_waiting<T>(&self, node: NodeId, delay: impl Future<Output = T>) -> T {
        let mut delay = pin!(delay);
        loop {
            if let Ok(result) = timeout(BEAT_HOLD, &mut delay).await {
                return result;
            }
            self.mailbox.offer(Message::KeptWaiting(node));
        }
    }

    /// Restarts the timer of a node that is back, and makes the node compare its inventory.
    pub async fn hear_return(&self, node: NodeId) -> Answer<()> {
        self.ask(|reply| Message::Returning(node, reply)).await
    }

    /// With whether the client may have the whole map.
    pub async fn hear_client(&self, beat: ClientBeat, wants_map: bool) -> Answer<(Pulse, bool)> {
        self.ask(|reply| Message::ClientBeat { beat, wants_map, reply }).await
    }

    pub async fn take_repairs(&self, node: NodeId) -> Answer<Vec<Job>> {
        self.ask(|reply| Message::TakeRepairs(node, reply)).await
    }

    pub async fn nodes(&self) -> Answer<Vec<NodeReport>> {
        self.ask(Message::Nodes).await
    }

    pub async fn write_states(&self, tickets: Vec<Option<Ticket>>) -> Answer<Vec<WriteState>> {
        self.ask(|reply| Message::WriteStates(tickets, reply)).await
    }

    async fn ask<T>(&self, question: impl FnOnce(Sender<T>) -> Message) -> Answer<T> {
        self.mailbox.ask(question).await.ok_or(MasterError::NotLeader)
    }
}
