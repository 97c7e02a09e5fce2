//! Explicit leases. While one lasts its object is not evicted, and its extents are not freed even if the key
//! is removed. They live on the leader, outside the log; no guarantee rests on them.

use std::collections::{BTreeMap, btree_map};

use crate::{
    AllocationId, Extent, Found, Millis, NodeId, Ticket,
    catalog::{Catalog, Freed},
    limits::MAX_HELD_EXTENTS,
    namespace,
};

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
    /// With its namespace, if a reader will need the leader's word on that after the key is removed.
    owned: Option<Box<(Extent, Box<[u8]>)>>,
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

    /// Remembers the namespace of a value that is held.
    pub fn note_namespace(&mut self, found: &Found, namespace: &[u8]) {
        for extent in found.extents() {
            if let Some(held) = self.extents.get_mut(&(extent.node, extent.id)) {
                held.owned.get_or_insert_with(|| Box::new((*extent, namespace.into())));
            }
        }
    }

    /// The namespace of the value, stored or noted here, that has all of a range in one extent. `range` has that extent's id.
    pub fn namespace_of<'a>(&'a self, catalog: &'a Catalog, range: &Extent) -> Option<&'a [u8]> {
        let has_range = |extent: &Extent| {
            let end = range.offset.checked_sub(extent.offset).and_then(|start| start.checked_add(range.len));
            (extent.node, extent.id) == (range.node, range.id) && end.is_some_and(|end| end <= extent.len)
        };
        let stored = catalog.entries_on(range.node, range.id.slot()).next().and_then(|(_, entry)| entry);
        if let Some(entry) = stored.filter(|entry| entry.extents().any(has_range)) {
            return Some(namespace::split(entry.key()).0);
        }
        let (extent, namespace) = self.extents.get(&(range.node, range.id))?.owned.as_deref()?;
        has_range(extent).then_some(namespace)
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
