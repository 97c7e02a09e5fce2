//! Which nodes and clients the leader has heard from, and which writes are still running. It is not replicated.
//!
//! A new leader knows nothing, so it counts every silence from the start of its term.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use crate::absence::Patience;
use crate::{
    Millis, NodeId, SessionId, Ticket, WriterId,
    absence::Absences,
    catalog::{Catalog, Command},
    models::{Change, Failure},
};

/// Tickets that one tick releases.
const MAX_RELEASES: usize = 1024;
/// A gap between ticks that shows the leader itself was stalled.
const STALL: Millis = 1000;
/// Sessions are many, and none needs ending to the tick.
const CLIENT_SWEEP: Millis = 500;
/// The longest that a failed draft is kept for ranks yet to come.
const FAILURE_KEPT: Millis = 3_600_000;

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

#[derive(Debug)]
struct NodeWatch {
    heard: Millis,
    used: u64,
}

#[derive(Debug)]
pub struct Liveness {
    patience: Patience,
    /// Silence before this moment counts for nothing.
    since: Millis,
    last_tick: Millis,
    nodes: BTreeMap<NodeId, NodeWatch>,
    absences: Absences,
    sessions: BTreeMap<SessionId, Millis>,
    writers: BTreeMap<WriterId, (Millis, Progress)>,
    clients_swept: Millis,
    /// Since when each draft has lacked ranks.
    gathering: BTreeMap<u64, Millis>,
}

impl Liveness {
    pub fn new(patience: Patience, now: Millis) -> Self {
        let (nodes, absences, sessions, writers, gathering) = Default::default();
        Self {
            patience,
            since: now,
            last_tick: now,
            nodes,
            absences,
            sessions,
            writers,
            clients_swept: now,
            gathering,
        }
    }

    pub fn heard_node(&mut self, node: NodeId, used: u64, now: Millis) {
        self.nodes.insert(node, NodeWatch { heard: now, used });
        self.absences.heard(node);
    }

    /// The silent nodes whose ports to try now, to tell the dead from those that are cut off or frozen.
    pub fn due_probes(&mut self, catalog: &Catalog, now: Millis) -> Vec<(NodeId, String)> {
        let mut absences = std::mem::take(&mut self.absences);
        let due = absences.due_probes(catalog, |node| self.node_health(node, now).1, now);
        self.absences = absences;
        due
    }

    pub fn probed(&mut self, node: NodeId, is_refused: bool) {
        self.absences.probed(node, is_refused);
    }

    /// Whether most nodes are silent, which is more likely the masters' fault than theirs.
    pub fn is_in_outage(&self) -> bool {
        self.absences.is_in_outage()
    }

    /// A node cannot beat while the leader owes it an answer, so that time is no silence.
    pub fn excuse_node(&mut self, node: NodeId, now: Millis) {
        self.nodes.entry(node).and_modify(|watch| watch.heard = watch.heard.max(now));
    }

    pub fn heard_client(&mut self, session: SessionId, writer: WriterId, progress: Progress, now: Millis) {
        self.sessions.insert(session, now);
        self.writers.insert(writer, (now, progress));
    }

    pub fn session_count(&self) -> usize {
        self.sessions.len()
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
        } else if self.is_silent(ticket.writer, now) {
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
        self.nodes.retain(|node, _| catalog.is_kept(*node));
        for (node, ..) in catalog.nodes().filter(|(node, ..)| catalog.is_kept(*node)) {
            self.nodes.entry(node).or_insert(NodeWatch { heard: now, used: 0 });
        }

        let mut absences = std::mem::take(&mut self.absences);
        let silence = |node| self.nodes.get(&node).map_or(0, |watch| self.silence(watch.heard, now));
        let mut commands = absences.judge(catalog, self.patience, silence, now);
        self.absences = absences;
        if now >= self.clients_swept + CLIENT_SWEEP {
            self.clients_swept = now;
            commands.extend(self.end_sessions(catalog, now));
            commands.extend(self.end_drafts(catalog, now).into_iter().map(Command::Model));
        }
        let over = catalog.holders().filter(|ticket| self.write_state(*ticket, now) != WriteState::Running);
        let releases: Vec<_> = over.take(MAX_RELEASES).map(|ticket| (ticket, None)).collect();
        commands.extend((!releases.is_empty()).then_some(Command::Release(releases)));
        commands.extend(catalog.is_untidy().then_some(Command::Model(Change::Tidy)));
        commands
    }

    fn end_sessions(&mut self, catalog: &Catalog, now: Millis) -> Option<Command> {
        self.sessions.retain(|session, _| catalog.has_session(*session));
        let horizon = now.saturating_sub(2 * self.patience.client);
        self.writers.retain(|_, (heard, _)| self.since.max(*heard) >= horizon);
        let mut silent: Vec<_> = catalog.sessions().collect();
        silent.retain(|session| {
            let heard = *self.sessions.entry(*session).or_insert(now);
            self.silence(heard, now) > self.patience.client
        });
        (!silent.is_empty()).then_some(Command::CloseSessions(silent))
    }

    /// Fails the drafts that wait for a rank which is gone, and lets go of failures that no rank came to hear.
    fn end_drafts(&mut self, catalog: &Catalog, now: Millis) -> Vec<Change> {
        let (earlier, mut changes) = (std::mem::take(&mut self.gathering), Vec::new());
        let since = |id| earlier.get(&id).copied().unwrap_or(now);
        for (id, absent) in catalog.models().expected_ranks() {
            self.gathering.insert(id, since(id));
            // The rank may have closed one client, and be about to come with another.
            let is_overdue = self.silence(since(id), now) > self.patience.client;
            if let Some((rank, _)) =
                absent.into_iter().find(|(_, writer)| is_overdue && self.is_silent(*writer, now))
            {
                let cause = "it has died or left since the last step".into();
                changes.push(Change::Report { id, failure: Failure { rank, cause } });
            }
        }
        for (id, wait) in catalog.models().unheard_failures() {
            self.gathering.insert(id, since(id));
            changes.extend((now - since(id) > wait.min(FAILURE_KEPT)).then(|| Change::Retire(vec![id])));
        }
        changes
    }

    fn is_silent(&self, writer: WriterId, now: Millis) -> bool {
        self.silence(self.writers.get(&writer).map_or(0, |(heard, _)| *heard), now) > self.patience.client
    }

    fn silence(&self, heard: Millis, now: Millis) -> Millis {
        // Until the next tick notices a stall, the time since the last one is the leader's own silence.
        now.min(self.last_tick).saturating_sub(heard.max(self.since))
    }
}
