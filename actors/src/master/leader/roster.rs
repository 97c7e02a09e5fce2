//! Remembers when each node's part of the cluster map last changed, so that a heartbeat brings only what is new.

use std::collections::{BTreeMap, VecDeque};

use shardwell_store::{NodeId, NodeInfo};

use crate::protocol::{MapChanges, MapRevision, NodeHealth, NodeReport};

/// A client that has missed more departures than this gets the whole map.
const REMEMBERED_DEPARTURES: usize = 1024;

pub(super) struct Roster {
    revision: MapRevision,
    nodes: BTreeMap<NodeId, Listed>,
    /// Each with the number of its revision.
    departures: VecDeque<(u64, NodeId)>,
    /// The oldest revision whose later departures are all remembered.
    oldest: u64,
}

struct Listed {
    info: NodeInfo,
    health: NodeHealth,
    /// The numbers of the revisions that last changed those two, and that last saw the node.
    joined: u64,
    changed: u64,
    seen: u64,
}

impl Roster {
    /// `series` must be random: it keeps these revisions apart from any other leader's.
    pub fn new(series: u64) -> Self {
        let revision = MapRevision { series, number: 0 };
        Self { revision, nodes: BTreeMap::new(), departures: VecDeque::new(), oldest: 1 }
    }

    pub fn refresh<'a>(&mut self, members: impl Iterator<Item = (NodeId, &'a NodeInfo, NodeHealth)>) {
        self.revision.number += 1;
        let now = self.revision.number;
        for (id, info, health) in members {
            match self.nodes.get_mut(&id).filter(|listed| listed.info == *info) {
                Some(listed) if listed.health == health => listed.seen = now,
                Some(listed) => (listed.health, listed.changed, listed.seen) = (health, now, now),
                None => {
                    drop(self.nodes.insert(
                        id,
                        Listed { info: info.clone(), health, joined: now, changed: now, seen: now },
                    ))
                }
            }
        }
        self.departures
            .extend(self.nodes.extract_if(.., |_, listed| listed.seen < now).map(|(id, _)| (now, id)));
        while self.departures.len() > REMEMBERED_DEPARTURES {
            self.oldest = self.departures.pop_front().map_or(now, |(number, _)| number);
        }
    }

    pub fn changes_since(&self, known: MapRevision) -> MapChanges {
        let is_whole = known.series != self.revision.series
            || !(self.oldest..=self.revision.number).contains(&known.number);
        let since = if is_whole { 0 } else { known.number };
        let departures = self.departures.iter().rev().take_while(|(number, _)| !is_whole && *number > since);
        let departed = departures.map(|(_, id)| *id).collect();
        let mut changes = MapChanges { revision: self.revision, is_whole, departed, ..MapChanges::default() };
        for (&id, listed) in self.nodes.iter().filter(|(_, listed)| listed.changed > since) {
            match listed.joined > since {
                true => changes.joined.push(NodeReport::new(id, listed.info.clone(), listed.health)),
                false => changes.changed.push((id, listed.health)),
            }
        }
        changes
    }
}

#[cfg(test)]
mod tests {
    use shardwell_store::Medium;

    use super::*;

    #[test]
    fn clients_of_any_age_reach_the_leaders_map_and_hear_nothing_twice() {
        let mut rng = fastrand::Rng::with_seed(0);
        let (mut roster, mut members) = (Roster::new(1), BTreeMap::new());
        let mut clients = vec![(MapRevision::default(), BTreeMap::new()); 4];
        for step in 0..8000 {
            let (id, (name, address, host, domain)) = (NodeId(rng.u64(..8)), Default::default());
            let (medium, process) = (Medium::Disk, rng.u64(..5) / 4);
            let info =
                NodeInfo { name, address, host, domain, socket: None, capacity: 9, nics: 0, medium, process };
            let health = NodeHealth {
                used: rng.u64(..3),
                suspect: false,
                drain: None,
                keeps_own_writes: false,
                is_busy: false,
            };
            if rng.bool() {
                members.insert(id, (info, health))
            } else {
                members.remove(&id)
            };
            if step == 100 {
                roster = Roster::new(2);
            }
            roster.refresh(members.iter().map(|(id, (info, health))| (*id, info, *health)));
            for ((known, nodes), _) in
                clients.iter_mut().zip([1, 7, 300, 7000]).filter(|(_, every)| step % every == 101 % every)
            {
                let changes = roster.changes_since(*known);
                *known = changes.revision;
                changes.apply_to(nodes);
                let has = nodes.values().map(|node| (node.id, &node.info, node.used));
                assert!(
                    has.eq(members.iter().map(|(id, (info, health))| (*id, info, health.used))),
                    "step {step}"
                );
                let MapChanges { joined, changed, departed, .. } = roster.changes_since(*known);
                assert_eq!(joined.len() + changed.len() + departed.len(), 0);
            }
        }
        assert!(roster.oldest > 101);
    }
}
