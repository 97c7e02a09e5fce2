//! Disks. Each is a node of its own, in the process of the node whose memory it backs. The catalog is a disk's
//! index, and keeps its extents while that process is down.

use std::{collections::BTreeSet, iter::from_fn};

use super::{Catalog, Freed, NodeState, Outcome, Victim, lookahead::Lookahead, table::Place};
use crate::{AllocationId, Entry, Extent, Found, GroupId, Medium, NodeId, NodeInfo, Object};

impl Catalog {
    /// Of a disk that may resume: the generation up to which its ids can no longer be committed.
    pub fn floor(&self, disk: NodeId) -> Option<u32> {
        self.kept(disk).filter(|node| node.info.medium == Medium::Disk).map(|node| node.slots.floor)
    }

    /// The extents in up to `limit` of a node's slots from `from` on, and the slot to go on from, if any.
    pub fn extents_on(&self, node: NodeId, from: u32, limit: u32) -> (Vec<Extent>, Option<u32>) {
        let Some(slots) = self.kept(node).map(|node| &node.slots) else { return (Vec::new(), None) };
        let end = from.saturating_add(limit).min(slots.len());
        let mut seen = BTreeSet::new();
        let entries = (from..end).filter_map(|slot| slots.get(slot).1);
        let of_entries =
            entries.filter(|entry| seen.insert(entry.version())).flat_map(|entry| entry.extents());
        let mut extents: Vec<_> = of_entries
            .filter(|extent| extent.node == node && (from..end).contains(&extent.id.slot()))
            .copied()
            .collect();
        extents.sort_unstable_by_key(|extent| extent.id.slot());
        (extents, (end < slots.len()).then_some(end))
    }

    /// The entry without its copies on a node, if each of them is cached, or its object lives on in another tier.
    pub(crate) fn shed(&self, entry: &Entry, node: NodeId) -> Option<Found> {
        let is_disk = |node| self.info(node).is_some_and(|info| info.medium == Medium::Disk);
        let mut found = self.retained(entry)?;
        for part in
            found.parts.iter_mut().filter(|part| part.extents.iter().any(|extent| extent.node == node))
        {
            if let Some(kept) = self.without_cached(part, node) {
                *part = kept;
                continue;
            }
            let mut kept = part.surviving(|other| other != node)?;
            kept.extents
                .iter()
                .find(|extent| is_disk(extent.node) || (is_disk(node) && self.is_member(extent.node)))?;
            if self.copies(&kept, |_| true) < self.copies(part, |_| true) {
                kept.want_one_replica_fewer();
            }
            *part = kept;
        }
        Some(found)
    }

    /// The replicas that lie on nodes which count. Those in one process die together, so they count as one.
    pub(crate) fn copies(&self, object: &Object, counts: impl Fn(NodeId) -> bool) -> u8 {
        let counted = object.replicas().filter(|replica| replica.iter().all(|extent| counts(extent.node)));
        let mut processes: smallvec::SmallVec<[u64; 4]> =
            counted.filter_map(|replica| Some(self.kept(replica[0].node)?.info.process)).collect();
        processes.sort_unstable();
        processes.dedup();
        processes.len() as u8
    }

    pub(super) fn evict_all(&mut self, victims: Vec<Victim>, freed: &mut Freed) -> Vec<Outcome> {
        let mut victims = Lookahead::new(victims, |victim| &victim.key);
        from_fn(|| victims.next(self).map(|(victim, place)| self.evict(victim, place, freed))).collect()
    }

    fn evict(
        &mut self,
        Victim { key, version, only_on }: Victim,
        place: Place,
        freed: &mut Freed,
    ) -> Outcome {
        let Some(entry) =
            self.index.table.get(place, key.as_bytes()).filter(|entry| entry.version() == version)
        else {
            return Outcome::Missing;
        };
        match only_on.map(|node| self.shed(entry, node)) {
            Some(Some(found)) => self.install(entry.rearranged(found), freed),
            // The other copy has gone meanwhile, so the choice no longer stands.
            Some(None) => return Outcome::Missing,
            None => {
                self.history.evicted(place.hash, entry.usage.stamp(), self.key_count());
                self.discard_at(place, key.as_bytes(), freed);
            }
        }
        Outcome::Done
    }

    pub(super) fn evict_group(
        &mut self,
        group: GroupId,
        newest: u64,
        only_on: Option<NodeId>,
        freed: &mut Freed,
    ) -> Vec<Outcome> {
        let is_due = |member: &&Entry| {
            let is_here = |node| member.extents().any(|extent| extent.node == node);
            member.version() <= newest && only_on.is_none_or(is_here)
        };
        let victim = |member: &Entry| Victim { key: member.to_key(), version: member.version(), only_on };
        let victims: Vec<_> =
            self.index.groups.get(&group).into_iter().flatten().filter(is_due).map(victim).collect();
        self.evict_all(victims, freed)
    }

    /// Of two attempts that saw the same floor only the first counts, so a dead process's cannot come late.
    pub(super) fn resume(&mut self, disk: NodeId, floor: u32, info: NodeInfo) -> Outcome {
        let resumes = self.floor(disk) == Some(floor) && info.medium == Medium::Disk;
        let Some(node) = self.nodes.get_mut(&disk).filter(|_| resumes) else { return Outcome::Conflict };
        node.slots.raise_floor();
        let (before, after) = (node.info.process, info.process);
        if before != after || node.state == NodeState::Away {
            node.state = NodeState::Serving;
        }
        node.info = info;
        // A disk has one user at a time, so whatever else the last one lent is gone.
        for node in self.nodes.values_mut().filter(|node| before != after && node.info.process == before) {
            if !matches!(node.state, NodeState::Expired { .. }) {
                node.state = NodeState::Expired { swept: 0 };
            }
        }
        Outcome::Done
    }

    /// Drops the replicas that have these extents, which can no longer be read.
    pub(super) fn lose(&mut self, node: NodeId, ids: &[AllocationId], freed: &mut Freed) {
        let damaged = BTreeSet::from_iter(ids);
        for id in ids {
            let Some(entry) = self.member(node).and_then(|node| node.slots.holder(*id)).cloned() else {
                continue;
            };
            let found = entry.found();
            let parts = found.parts.iter().filter_map(|part| {
                let is_damaged =
                    part.extents.iter().any(|extent| extent.node == node && damaged.contains(&extent.id));
                part.surviving(|other| self.kept(other).is_some() && !(is_damaged && other == node))
            });
            let left = found.with_parts(parts);
            self.rearrange(&entry, left, freed);
        }
    }
}
