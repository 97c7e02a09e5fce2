//! The commands that change where a value's copies are, and not the value.

use super::{Catalog, Freed, Node, NodeState, Outcome};
use crate::{
    Entry, Found, NodeId, Object,
    limits::MAX_KEY_EXTENTS,
    models,
    repair::{Copied, Purpose},
};

/// Slots cleared by one `Sweep`. Replaying a log depends on it, so it is part of the stored format.
const SWEEP_SLOTS: u32 = 256;

impl Catalog {
    pub(super) fn add_replica(&mut self, copy: Copied, freed: &mut Freed) -> Outcome {
        let extend = |catalog: &Self| {
            let old = catalog.index.get(copy.key.as_bytes()).ok_or(Outcome::Missing)?;
            let mut found = catalog.retained(old).ok_or(Outcome::Missing)?;
            let extent_count = found.extents().count() + copy.extents.len();
            let object = found
                .parts
                .iter_mut()
                .find(|part| part.extents.contains(&copy.source))
                .ok_or(Outcome::Missing)?;
            let needless =
                copy.purpose == Purpose::Restore && catalog.staying(object) >= object.policy.replicas;
            let shares_node =
                object.extents.iter().any(|old| copy.extents.iter().any(|new| new.node == old.node));
            if needless || shares_node {
                return Err(Outcome::Exists);
            }
            object.extents.extend_from_slice(&copy.extents);
            if !object.is_well_formed() || extent_count > MAX_KEY_EXTENTS {
                return Err(Outcome::Malformed);
            }
            match copy.purpose {
                Purpose::Restore | Purpose::ChangeTier => {}
                Purpose::Add => object.policy.replicas = object.policy.replicas.max(catalog.staying(object)),
                Purpose::Move => {
                    let moved = object.surviving(|node| node != copy.source.node);
                    *object = moved.filter(|moved| catalog.staying(moved) > 0).ok_or(Outcome::Missing)?;
                    if copy.extents.is_empty() {
                        object.want_one_replica_fewer();
                    }
                }
            }
            catalog.check_limits(old.key(), Some(old), found.charge(), u64::MAX)?;
            Ok(old.rearranged(found))
        };
        self.claim(&copy.extents, freed, extend)
            .map(|entry| self.install(entry, freed))
            .err()
            .unwrap_or(Outcome::Done)
    }

    /// The replicas that are on no draining node.
    fn staying(&self, object: &Object) -> u8 {
        self.copies(object, |node| self.is_serving(node))
    }

    /// Drops the replicas that lie on a node, and the key if it has no others.
    pub(super) fn vacate(&mut self, entry: &Entry, node: NodeId, freed: &mut Freed) -> Outcome {
        let lies_there = |part: &Object| part.extents.iter().any(|extent| extent.node == node);
        let Some(found) = self.retained(entry).filter(|found| found.parts.iter().any(lies_there)) else {
            return Outcome::Missing;
        };
        let keep = |part: &Object| {
            let mut kept = part.surviving(|other| other != node)?;
            if lies_there(part) {
                kept.want_one_replica_fewer();
            }
            Some(kept)
        };
        self.rearrange(entry, found.with_parts(found.parts.iter().filter_map(keep)), freed);
        Outcome::Done
    }

    pub(super) fn sweep(&mut self, id: NodeId, freed: &mut Freed) {
        let Some(Node { state: NodeState::Expired { swept }, slots, .. }) = self.nodes.get(&id) else {
            return;
        };
        let (start, end, total) = (*swept, swept + SWEEP_SLOTS, slots.len());
        for slot in start..end {
            if let Some(entry) = self.nodes[&id].slots.get(slot).and_then(|slot| slot.entry.clone()) {
                self.rearrange(&entry, self.retained(&entry), freed);
            }
        }
        self.set_state(id, NodeState::Expired { swept: end });
        if end >= total {
            self.nodes.remove(&id);
        }
    }

    pub(super) fn rearrange(&mut self, entry: &Entry, left: Option<Found>, freed: &mut Freed) {
        match left {
            Some(found) => self.install(entry.rearranged(found), freed),
            None => {
                self.shard_losses += u64::from(models::parse_key(entry.key()).is_some());
                self.discard(entry.key(), freed);
            }
        }
    }
}
