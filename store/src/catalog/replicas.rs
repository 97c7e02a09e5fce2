//! The commands that change where a value's copies are, and not the value.

use std::collections::{BTreeMap, BTreeSet};

use super::{Catalog, Freed, Node, NodeState, Outcome, revision::Revision};
use crate::{
    Entry, Found, NodeId, Object,
    limits::MAX_KEY_EXTENTS,
    models,
    repair::{Copied, Purpose},
};

/// Slots cleared by one `Sweep`. Replaying a log depends on it, so it is part of the stored format.
const SWEEP_SLOTS: u32 = 256;

impl Catalog {
    /// The copies are all of one key.
    pub(super) fn add_replicas(&mut self, copies: &[Copied], freed: &mut Freed) -> Vec<Outcome> {
        let entry = self.index.get(copies[0].key.as_bytes());
        let Some((entry, found)) = entry.and_then(|entry| Some((entry, self.retained(entry)?))) else {
            let refuse = |copy: &Copied| {
                self.claim(&copy.extents, freed, |_| Err(Outcome::Missing)).unwrap_or_else(|outcome| outcome)
            };
            return copies.iter().map(refuse).collect();
        };
        let parts = found.parts.iter().enumerate();
        let mut positions: BTreeMap<_, _> = parts
            .flat_map(|(position, part)| {
                part.extents.iter().map(move |extent| ((extent.node, extent.id), position))
            })
            .collect();
        let (mut revision, mut outcomes) = (Revision::of(entry, found), Vec::with_capacity(copies.len()));
        for copy in copies {
            let extend = |catalog: &Self| {
                let position = *positions.get(&(copy.source.node, copy.source.id)).ok_or(Outcome::Missing)?;
                Ok((position, catalog.with_replica(&revision, position, copy)?))
            };
            outcomes.push(match self.claim(&copy.extents, freed, extend) {
                Ok((position, object)) => {
                    positions.extend(copy.extents.iter().map(|extent| ((extent.node, extent.id), position)));
                    self.revise(&mut revision, position, Some(object), freed);
                    Outcome::Done
                }
                Err(outcome) => outcome,
            });
        }
        let usage = revision.usage();
        self.finish(revision, usage, freed);
        outcomes
    }

    fn with_replica(&self, revision: &Revision, position: usize, copy: &Copied) -> Result<Object, Outcome> {
        let old = revision
            .part(position)
            .filter(|part| part.extents.contains(&copy.source))
            .ok_or(Outcome::Missing)?;
        match (copy.purpose, copy.extents.first()) {
            (Purpose::Cache, Some(new)) => self.check_caching(old, new)?,
            (Purpose::Cache, None) => {
                return self.without_cached(old, copy.source.node).ok_or(Outcome::Missing);
            }
            _ => {}
        }
        let needless = copy.purpose == Purpose::Restore && self.staying(old) >= old.policy.replicas;
        // A repair replaces the replicas in memory that is away. They would be too many if it came back.
        let is_replaced = |node| copy.purpose == Purpose::Restore && self.is_absent_memory(node);
        let mut object = old.surviving(|node| !is_replaced(node)).unwrap_or_else(|| old.clone());
        let holders = BTreeSet::from_iter(object.extents.iter().map(|extent| extent.node));
        if needless || copy.extents.iter().any(|new| holders.contains(&new.node)) {
            return Err(Outcome::Exists);
        }
        object.extents.extend_from_slice(&copy.extents);
        if !object.is_well_formed() || revision.extent_count + copy.extents.len() > MAX_KEY_EXTENTS {
            return Err(Outcome::Malformed);
        }
        match copy.purpose {
            Purpose::Restore | Purpose::ChangeTier | Purpose::Cache => {}
            Purpose::Add => object.policy.replicas = object.policy.replicas.max(self.staying(&object)),
            Purpose::Move => {
                let moved = object.surviving(|node| node != copy.source.node);
                object = moved.filter(|moved| self.staying(moved) > 0).ok_or(Outcome::Missing)?;
                if copy.extents.is_empty() {
                    object.want_one_replica_fewer();
                }
            }
        }
        self.check_revised(revision, old.charge(), object.charge()).map(|()| object)
    }

    /// The replicas that are on no draining node.
    pub(super) fn staying(&self, object: &Object) -> u8 {
        self.copies(object, |node| self.is_serving(node))
    }

    /// Drops the replicas that lie on a node, and the key if it has no others.
    pub(super) fn vacate(&mut self, entry: &Entry, node: NodeId, freed: &mut Freed) -> Outcome {
        let lies_there = |part: &Object| part.extents.iter().any(|extent| extent.node == node);
        let Some(found) = self.retained(entry).filter(|found| found.parts.iter().any(lies_there)) else {
            return Outcome::Missing;
        };
        let keep = |part: &Object| {
            // A cached replica must not keep the key alive.
            let part = &if lies_there(part) { self.without_any_cached(part) } else { part.clone() };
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
            if let Some(entry) = self.nodes[&id].slots.get(slot).1.cloned() {
                self.rearrange(&entry, self.retained(&entry), freed);
            }
        }
        self.set_state(id, NodeState::Expired { swept: end });
        if end >= total
            && let Some(node) = self.nodes.remove(&id)
            && let Some(feed) = &mut self.feed
        {
            feed.note_departure(id, node.info);
        }
    }

    pub(super) fn rearrange(&mut self, entry: &Entry, left: Option<Found>, freed: &mut Freed) {
        match left {
            Some(found) => self.install(entry.rearranged(found), freed),
            None => {
                self.shard_losses += u64::from(models::parse_key(entry.key()).is_some());
                self.recorder.removed(entry.key(), self.index.hash(entry.key()));
                self.discard(entry.key(), freed);
            }
        }
    }
}
