//! What the leader knows outside the log: who has been heard from, and what each node has yet to free.
//!
//! A new leader starts with an empty roster, which gives everybody a full term of grace.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use crate::{
    AllocationId, Medium, Millis, NodeId, SessionId, Ticket, WriterId,
    catalog::{Catalog, Command, NodeState},
    models::Change,
};

/// Frees kept for one node. Beyond this the node is told to compare its whole inventory instead.
const MAX_QUEUED_FREES: usize = 1 << 20;
const MAX_FREES_PER_REPLY: usize = 1 << 16;
/// Tickets that one tick releases.
const MAX_RELEASES: usize = 1024;
/// A gap between ticks that shows the leader itself was stalled.
const STALL: Millis = 1000;

/// How long a silence may last.
#[derive(Debug, Clone, Copy)]
pub struct Patience {
    /// Until a node is avoided.
    pub suspect: Millis,
    /// Until a node's incarnation ends.
    pub node: Millis,
    /// Until a disk that is away is given up.
    pub disk: Millis,
    /// Until a client's session ends and its unfinished writes are abandoned.
    pub client: Millis,
}

/// Which of a writer's tickets are finished: all below `next`, except those in `open`. Finished is for ever.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub next: u64,
    /// Ascending.
    pub open: Vec<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WriteState {
    Running,
    Finished,
    /// Its writer has not been heard from.
    Silent,
}

/// A position in one leader's list of frees for one node.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// Changes whenever frees may have been lost.
    pub list: u64,
    pub position: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frees {
    pub ids: Vec<AllocationId>,
    /// What to acknowledge once they are freed.
    pub cursor: Cursor,
}

#[derive(Debug, Default)]
struct NodeWatch {
    heard: Millis,
    used: u64,
    frees: VecDeque<AllocationId>,
    /// The position of the first of `frees`.
    front: Cursor,
}

#[derive(Debug)]
pub struct Roster {
    patience: Patience,
    /// Silence before this moment counts for nothing.
    since: Millis,
    last_tick: Millis,
    next_list: u64,
    nodes: BTreeMap<NodeId, NodeWatch>,
    sessions: BTreeMap<SessionId, Millis>,
    writers: BTreeMap<WriterId, (Millis, Progress)>,
}

impl Roster {
    /// `seed` must be random: it keeps this roster's cursors apart from any other's.
    pub fn new(patience: Patience, now: Millis, seed: u64) -> Self {
        let (nodes, sessions, writers) = Default::default();
        Self { patience, since: now, last_tick: now, next_list: seed, nodes, sessions, writers }
    }

    pub fn heard_node(&mut self, node: NodeId, used: u64, acknowledged: Cursor, now: Millis) {
        let watch = self.watch(node, now);
        (watch.heard, watch.used) = (now, used);
        if acknowledged.list == watch.front.list {
            let done =
                acknowledged.position.saturating_sub(watch.front.position).min(watch.frees.len() as u64);
            watch.frees.drain(..done as usize);
            watch.front.position += done;
        }
    }

    pub fn heard_client(&mut self, session: SessionId, writer: WriterId, progress: Progress, now: Millis) {
        self.sessions.insert(session, now);
        self.writers.insert(writer, (now, progress));
    }

    pub fn queue_free(&mut self, node: NodeId, id: AllocationId, now: Millis) {
        if self.watch(node, now).frees.len() == MAX_QUEUED_FREES {
            self.forget_frees(node);
        }
        self.watch(node, now).frees.push_back(id);
    }

    /// Drops a node's list, which makes the node compare its inventory.
    pub fn forget_frees(&mut self, node: NodeId) {
        let front = self.new_list();
        self.nodes.entry(node).and_modify(|watch| (watch.frees, watch.front) = (VecDeque::new(), front));
    }

    /// The oldest frees that the node has not acknowledged.
    pub fn frees(&mut self, node: NodeId, now: Millis) -> Frees {
        let watch = self.watch(node, now);
        let ids: Vec<_> = watch.frees.iter().copied().take(MAX_FREES_PER_REPLY).collect();
        Frees { cursor: Cursor { position: watch.front.position + ids.len() as u64, ..watch.front }, ids }
    }

    /// The bytes that a node last reported in use, and whether it is suspect.
    pub fn node_health(&self, node: NodeId, now: Millis) -> (u64, bool) {
        let health = |watch: &NodeWatch| (watch.used, self.silence(watch.heard, now) > self.patience.suspect);
        self.nodes.get(&node).map_or((0, false), health)
    }

    pub fn write_state(&self, ticket: Ticket, now: Millis) -> WriteState {
        let known = self.writers.get(&ticket.writer);
        let finished =
            |done: &Progress| ticket.number < done.next && done.open.binary_search(&ticket.number).is_err();
        if known.is_some_and(|(_, progress)| finished(progress)) {
            WriteState::Finished
        } else if self.silence(known.map_or(0, |(heard, _)| *heard), now) > self.patience.client {
            WriteState::Silent
        } else {
            WriteState::Running
        }
    }

    /// The commands that end whoever has been silent for too long, and what was left unfinished. Call it several times a second.
    pub fn tick(&mut self, catalog: &Catalog, now: Millis) -> Vec<Command> {
        if now.saturating_sub(self.last_tick) > STALL {
            self.since = now;
        }
        self.last_tick = now;
        self.nodes.retain(|node, _| catalog.is_member(*node) || catalog.floor(*node).is_some());
        self.sessions.retain(|session, _| catalog.has_session(*session));
        let horizon = now.saturating_sub(2 * self.patience.client);
        self.writers.retain(|_, (heard, _)| self.since.max(*heard) >= horizon);

        let mut commands = Vec::new();
        for (node, info, state) in catalog.nodes() {
            let (patience, end) = match state {
                NodeState::Expired { .. } => continue,
                NodeState::Away => (self.patience.disk, Command::Expire(node)),
                _ if info.medium == Medium::Disk => (self.patience.node, Command::Park(node)),
                _ => (self.patience.node, Command::Expire(node)),
            };
            let heard = self.watch(node, now).heard;
            commands.extend((self.silence(heard, now) > patience).then_some(end));
        }
        let mut silent: Vec<_> = catalog.sessions().collect();
        silent.retain(|session| {
            let heard = *self.sessions.entry(*session).or_insert(now);
            self.silence(heard, now) > self.patience.client
        });
        commands.extend((!silent.is_empty()).then_some(Command::CloseSessions(silent)));
        let over = catalog.holders().filter(|ticket| self.write_state(*ticket, now) != WriteState::Running);
        let releases: Vec<_> = over.take(MAX_RELEASES).map(|ticket| (ticket, None)).collect();
        commands.extend((!releases.is_empty()).then_some(Command::Release(releases)));
        commands.extend(catalog.is_untidy().then_some(Command::Model(Change::Tidy)));
        commands
    }

    fn silence(&self, heard: Millis, now: Millis) -> Millis {
        // Until the next tick notices a stall, the time since the last one is the leader's own silence.
        now.min(self.last_tick).saturating_sub(heard.max(self.since))
    }

    fn new_list(&mut self) -> Cursor {
        self.next_list = self.next_list.wrapping_add(1);
        Cursor { list: self.next_list, position: 0 }
    }

    fn watch(&mut self, node: NodeId, now: Millis) -> &mut NodeWatch {
        let front = if self.nodes.contains_key(&node) { Cursor::default() } else { self.new_list() };
        self.nodes.entry(node).or_insert_with(|| NodeWatch { heard: now, front, ..NodeWatch::default() })
    }
}
