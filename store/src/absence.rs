//! Decides what becomes of silent nodes. It is the leader's, and is not replicated.
//!
//! A node that may be alive is set aside with its objects, and one that is known to be dead is given up.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    Medium, Millis, NodeId, NodeInfo,
    catalog::{Catalog, Command, NodeState},
};

const PROBE_EVERY: Millis = 1000;
const MAX_PROBES_AT_ONCE: usize = 64;

/// How long a silence may last.
#[derive(Debug, Clone, Copy)]
pub struct Patience {
    /// Until a node is avoided.
    pub suspect: Millis,
    /// Until a node's replicas stop counting.
    pub node: Millis,
    /// From then on, until a node's memory is given up.
    pub rejoin: Millis,
    /// Until a disk that is away is given up.
    pub disk: Millis,
    /// Until a client's session ends and its unfinished writes are abandoned.
    pub client: Millis,
}

#[derive(Debug, Default)]
pub(crate) struct Absences {
    /// For each silent node: when it was last probed, and whether its host said that nothing listens there.
    probes: BTreeMap<NodeId, (Millis, bool)>,
    /// When most nodes fell silent, if they still are.
    outage_began: Option<Millis>,
    /// The last moment at which that excused every silence.
    excused: Millis,
}

impl Absences {
    pub fn heard(&mut self, node: NodeId) {
        self.probes.remove(&node);
    }

    pub fn probed(&mut self, node: NodeId, is_refused: bool) {
        self.probes.entry(node).and_modify(|(_, was_refused)| *was_refused |= is_refused);
    }

    pub fn is_in_outage(&self) -> bool {
        self.outage_began.is_some()
    }

    /// Silent nodes that may be dead, with their addresses. A memory file outlasts its process, so its node is not asked.
    pub fn due_probes(
        &mut self,
        catalog: &Catalog,
        is_silent: impl Fn(NodeId) -> bool,
        now: Millis,
    ) -> Vec<(NodeId, String)> {
        self.probes.retain(|node, _| catalog.is_kept(*node));
        let is_due = |(node, info, _): &(NodeId, &NodeInfo, NodeState)| {
            let is_fresh = |(at, is_refused): &(Millis, bool)| *is_refused || now < at + PROBE_EVERY;
            info.medium != Medium::Disk
                && is_silent(*node)
                && catalog.is_kept(*node)
                && !catalog.is_persistent(*node)
                && !self.probes.get(node).is_some_and(is_fresh)
        };
        let due = catalog.nodes().filter(is_due).take(MAX_PROBES_AT_ONCE);
        let due: Vec<_> = due.map(|(node, info, _)| (node, info.address.clone())).collect();
        self.probes.extend(due.iter().map(|(node, _)| (*node, (now, false))));
        due
    }

    /// The commands for the nodes whose time is up. `silence` says how long each has been silent.
    pub fn judge(
        &mut self,
        catalog: &Catalog,
        patience: Patience,
        silence: impl Fn(NodeId) -> Millis,
        now: Millis,
    ) -> Vec<Command> {
        let nodes = || catalog.nodes().filter(|(.., state)| !matches!(state, NodeState::Expired { .. }));
        let is_silent = |node| silence(node) > patience.suspect;
        if !nodes().any(|(node, ..)| is_silent(node)) {
            self.outage_began = None;
            return Vec::new();
        }
        let heard = nodes().filter(|(node, ..)| catalog.is_member(*node) && !is_silent(*node));
        let taken: BTreeSet<_> = heard.map(|(_, info, _)| &info.address).collect();
        // Its port is closed, or another node has it.
        let is_dead = |node, info: &NodeInfo| {
            let is_refused = self.probes.get(&node).is_some_and(|(_, is_refused)| *is_refused);
            info.medium != Medium::Disk && is_silent(node) && (is_refused || taken.contains(&info.address))
        };

        let serving = nodes().filter(|(node, info, state)| {
            *state == NodeState::Serving && info.medium == Medium::Dram && !is_dead(*node, info)
        });
        let (silent, heard): (Vec<_>, Vec<_>) = serving.partition(|(node, ..)| is_silent(*node));
        let is_outage = silent.len() > heard.len().max(1);
        self.outage_began = is_outage.then(|| self.outage_began.unwrap_or(now));
        if self.outage_began.is_some_and(|began| now - began < patience.rejoin) {
            self.excused = now;
        }

        let can_rejoin = patience.rejoin > 0 && catalog.cluster_version() >= 2;
        let verdict = |(node, info, state): (NodeId, &NodeInfo, NodeState)| {
            let (all, unexcused) = (silence(node), silence(node).min(now - self.excused));
            let (is_due, command) = match (state, info.medium) {
                (NodeState::Away, Medium::Disk) => (all > patience.disk, Command::Expire(node)),
                (_, Medium::Disk) => (unexcused > patience.node, Command::Park(node)),
                (NodeState::Draining { .. }, _) => (all > patience.node, Command::Expire(node)),
                _ if is_dead(node, info) => {
                    (all > patience.node || state == NodeState::Away, Command::Expire(node))
                }
                (NodeState::Away, _) => {
                    (!is_outage && all > patience.node.saturating_add(patience.rejoin), Command::Expire(node))
                }
                _ => (
                    unexcused > patience.node,
                    if can_rejoin { Command::Park(node) } else { Command::Expire(node) },
                ),
            };
            is_due.then_some(command)
        };
        nodes().filter_map(verdict).collect()
    }
}
