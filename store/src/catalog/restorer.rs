//! Makes a catalog from the records of an image.

use super::{Catalog, Node, Record, command::check_version, feed::Feed, slots::Slots, table::LOOKAHEAD};
use crate::{AllocationId, Entry, Key, eviction::stamp::Stamp, limits::MAX_SLOTS, usage::Usage};

#[derive(Debug)]
pub struct Restorer {
    catalog: Catalog,
    /// They are indexed at the end, when it is known how their keys are spread.
    entries: Vec<Entry>,
}

impl Restorer {
    /// `seed` is as for [`Catalog::new`].
    pub fn new(seed: u64) -> Self {
        Self { catalog: Catalog::new(seed), entries: Vec::new() }
    }

    pub fn add(&mut self, record: Record<'_>) -> Result<(), String> {
        let catalog = &mut self.catalog;
        match record {
            Record::Counters(counters, _) => {
                catalog.counters = counters;
                catalog.history.start_at(Stamp::at(counters.versions).tick());
            }
            Record::ClusterVersion(version) => catalog.cluster_version = check_version(version)?,
            Record::Session(id, session) => drop(catalog.sessions.insert(id, session.into_owned())),
            Record::Node(id, info, state, floor) => {
                let mut slots = Slots::default();
                slots.floor = floor;
                catalog.nodes.insert(id, Node { info: info.into_owned(), state, slots, epoch: 0 });
            }
            Record::Epoch(node, epoch) => {
                catalog.nodes.get_mut(&node).ok_or("the epoch of an unknown node")?.epoch = epoch
            }
            Record::Generations { node, first_slot, generations } => {
                let in_range = first_slot as usize + generations.len() <= MAX_SLOTS as usize;
                let node =
                    catalog.nodes.get_mut(&node).filter(|_| in_range).ok_or("slots of an unknown node")?;
                for (slot, generation) in (first_slot..).zip(generations) {
                    node.slots.set(AllocationId::new(slot, generation), None);
                }
            }
            Record::Entry(key, found) => {
                if !found.is_well_formed() {
                    return Err(format!("key {:?} has a malformed object", Key::from(key)));
                }
                // Access times are not stored; the order of writing is the best guess at them.
                let usage = Usage::used_at(found.version);
                let mut found = found.into_owned();
                found.parts.iter_mut().for_each(|part| catalog.descriptions.share(part));
                let entry = Entry::new(key, found, usage);
                catalog.link(&entry);
                self.entries.push(entry);
            }
            Record::Quota(name, quota) => drop(catalog.quotas.insert(name.into_owned(), quota)),
            Record::Feed(last, limit) => catalog.feed = Some(Feed::new(last, limit)),
            Record::ModelRevision(revision) => catalog.models.revision = revision,
            Record::Version(id, version) => drop(catalog.models.versions.insert(id, version.into_owned())),
            Record::Provenance(id, provenance) => {
                let version =
                    catalog.models.versions.get_mut(&id).ok_or("the ranks of an unknown version")?;
                version.provenance = Some(provenance.into_owned());
            }
            Record::Reliance(id, reliance) => {
                let version =
                    catalog.models.versions.get_mut(&id).ok_or("the bases of an unknown version")?;
                version.reliance = Some(reliance.into_owned());
            }
            Record::Reservation(key, reserved) => {
                catalog.reservations.insert(key.into_owned(), reserved.into_owned())
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Catalog, String> {
        let Self { mut catalog, entries } = self;
        catalog.index.table.prepare_for(&entries);
        for batch in entries.chunks(LOOKAHEAD) {
            for (entry, place) in
                batch.iter().zip(catalog.index.table.locate_all(batch.iter().map(Entry::key)))
            {
                if catalog.index.insert(place, entry, catalog.lacks_replicas(entry)).is_some() {
                    return Err(format!("key {entry:?} is there twice"));
                }
            }
        }
        Ok(catalog)
    }
}
