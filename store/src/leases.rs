//! Explicit leases. While one lasts its object is not evicted, and its extents are not freed even if the key
//! is removed. They live on the leader, outside the log; no guarantee rests on them.

use std::collections::{BTreeMap, btree_map};

use crate::{AllocationId, Found, Millis, NodeId, Ticket, catalog::Freed, limits::MAX_HELD_EXTENTS};

type Place = (NodeId, AllocationId);

#[derive(Debug, Default)]
pub struct LeaseTable {
    batches: BTreeMap<Ticket, Batch>,
    extents: BTreeMap<Place, Held>,
}

/// The leases that one call took.
#[derive(Debug, Default)]
struct Batch {
    until: Millis,
    by_version: BTreeMap<u64, Vec<Place>>,
}

#[derive(Debug, Default)]
struct Held {
    leases: u32,
    /// No object refers to it any more, so its last lease frees it.
    orphaned: bool,
}

impl LeaseTable {
    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.extents.len() >= MAX_HELD_EXTENTS
    }

    pub fn covers(&self, node: NodeId, id: AllocationId) -> bool {
        self.extents.contains_key(&(node, id))
    }

    /// The catalog must not have changed since `found` came from it. Repeating this is harmless.
    pub fn hold(&mut self, ticket: Ticket, found: &Found, until: Millis) {
        let batch = self.batches.entry(ticket).or_default();
        batch.until = batch.until.max(until);
        if let btree_map::Entry::Vacant(vacant) = batch.by_version.entry(found.version) {
            let places = vacant.insert(found.extents().map(|extent| (extent.node, extent.id)).collect());
            places.iter().for_each(|place| self.extents.entry(*place).or_default().leases += 1);
        }
    }

    /// Takes the extents that are held out of `freed`, until their leases end.
    pub fn defer(&mut self, freed: &mut Freed) {
        freed.retain(|place| self.extents.get_mut(place).map(|held| held.orphaned = true).is_none());
    }

    /// Ends single leases, and returns what can now be freed.
    pub fn release(&mut self, leases: &[(Ticket, u64)]) -> Freed {
        let take =
            |(ticket, version): &(Ticket, u64)| self.batches.get_mut(ticket)?.by_version.remove(version);
        let places = leases.iter().filter_map(take).flatten().collect();
        self.let_go(places)
    }

    /// Ends the leases whose time has passed or whose ticket `is_over`, and returns what can now be freed.
    pub fn expire(&mut self, now: Millis, is_over: impl Fn(Ticket) -> bool) -> Freed {
        let ended = self.batches.extract_if(.., |ticket, batch| batch.until <= now || is_over(*ticket));
        let places = ended.flat_map(|(_, batch)| batch.by_version.into_values()).flatten().collect();
        self.let_go(places)
    }

    fn let_go(&mut self, mut places: Vec<Place>) -> Freed {
        places.retain(|place| {
            let btree_map::Entry::Occupied(mut held) = self.extents.entry(*place) else { return false };
            held.get_mut().leases -= 1;
            held.get().leases == 0 && held.remove().orphaned
        });
        places
    }
}
