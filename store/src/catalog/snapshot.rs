//! The catalog as a stream of bounded records.

use std::{borrow::Cow, collections::BTreeMap};

use serde::{Deserialize, Serialize};
use serde_bytes::Bytes;

use super::{
    Catalog, Counters, Node, NodeState, Session,
    command::check_version,
    feed::Feed,
    reservations::Reservation,
    slots::{PAGE, Slots},
};
use crate::{
    AllocationId, Entry, Found, Key, Namespace, NodeId, NodeInfo, SessionId,
    eviction::stamp::Stamp,
    limits::MAX_SLOTS,
    models::{Models, Provenance, Reliance, Version},
    usage::Usage,
    v1,
};

/// A stored format: only append variants. A node comes before its generations, and those before entries.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Record<'a> {
    /// With the number of entries to come.
    Counters(Counters, usize),
    Session(SessionId, Cow<'a, Session>),
    /// With its floor.
    Node(NodeId, #[serde(with = "v1")] Cow<'a, NodeInfo>, NodeState, u32),
    Generations {
        node: NodeId,
        first_slot: u32,
        generations: Vec<u32>,
    },
    Entry(#[serde(borrow)] &'a Bytes, #[serde(with = "v1")] Cow<'a, Found>),
    Reservation(Cow<'a, Key>, Cow<'a, Reservation>),
    ModelRevision(u64),
    Version(u64, Cow<'a, Version>),
    Quota(Cow<'a, Namespace>, u64),
    /// Absent at version 1, so that a master of that version can still read the snapshot.
    ClusterVersion(u16),
    /// It follows its version. Since cluster version 2.
    Provenance(u64, Cow<'a, Provenance>),
    /// Likewise.
    Reliance(u64, Cow<'a, Reliance>),
    /// The number of the latest event, and the length of the history. It follows the entries. Since cluster version 2.
    Feed(u64, u32),
    /// It follows its node, if that has its memory in a file. Since cluster version 2.
    Epoch(NodeId, u64),
}

/// The catalog at one moment. It shares memory with the live one, so taking it stalls nothing.
#[derive(Debug)]
pub struct Image {
    counters: Counters,
    cluster_version: u16,
    sessions: imbl::OrdMap<SessionId, Session>,
    nodes: BTreeMap<NodeId, Node>,
    entries: imbl::OrdSet<Entry>,
    reservations: imbl::OrdMap<Key, Reservation>,
    models: Models,
    quotas: BTreeMap<Namespace, u64>,
    feed: Option<(u64, u32)>,
}

impl Image {
    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        let sessions = self.sessions.iter().map(|(id, session)| Record::Session(*id, Cow::Borrowed(session)));
        let nodes = self.nodes.iter().flat_map(|(&id, node)| {
            let pages = node.slots.pages.iter().enumerate().filter_map(move |(number, page)| {
                let generations = page.as_ref()?.iter().map(|slot| slot.generation).collect();
                Some(Record::Generations { node: id, first_slot: (number * PAGE) as u32, generations })
            });
            [Record::Node(id, Cow::Borrowed(&node.info), node.state, node.slots.floor)]
                .into_iter()
                .chain((node.epoch > 0).then_some(Record::Epoch(id, node.epoch)))
                .chain(pages)
        });
        let entries = self
            .entries
            .iter()
            .map(|entry| Record::Entry(Bytes::new(entry.key()), Cow::Borrowed(&entry.found)));
        let reservations = self
            .reservations
            .iter()
            .map(|(key, reserved)| Record::Reservation(Cow::Borrowed(key), Cow::Borrowed(reserved)));
        let versions = self.models.versions.iter().flat_map(|(&id, version)| {
            let provenance =
                version.provenance.iter().map(move |of| Record::Provenance(id, Cow::Borrowed(of)));
            let reliance = version.reliance.iter().map(move |of| Record::Reliance(id, Cow::Borrowed(of)));
            [Record::Version(id, Cow::Borrowed(version))].into_iter().chain(provenance).chain(reliance)
        });
        [Record::Counters(self.counters, self.entries.len())]
            .into_iter()
            .chain((self.cluster_version > 1).then_some(Record::ClusterVersion(self.cluster_version)))
            .chain(sessions)
            .chain(nodes)
            .chain(entries)
            .chain(reservations)
            .chain(self.quotas.iter().map(|(name, quota)| Record::Quota(Cow::Borrowed(name), *quota)))
            .chain([Record::ModelRevision(self.models.revision)])
            .chain(versions)
            .chain(self.feed.map(|(last, limit)| Record::Feed(last, limit)))
    }
}

impl Catalog {
    pub fn image(&self) -> Image {
        Image {
            counters: self.counters,
            cluster_version: self.cluster_version,
            sessions: self.sessions.clone(),
            nodes: self.nodes.clone(),
            entries: self.index.ordered.clone(),
            reservations: self.reservations.by_key.clone(),
            models: self.models.clone(),
            quotas: self.quotas.clone(),
            feed: self.feed_state(),
        }
    }

    /// Adds the next record of an image to a new catalog.
    pub fn restore(&mut self, record: Record<'_>) -> Result<(), String> {
        match record {
            Record::Counters(counters, entries) => {
                self.index.reserve(entries);
                self.counters = counters;
                self.history.start_at(Stamp::at(counters.versions).tick());
            }
            Record::ClusterVersion(version) => self.cluster_version = check_version(version)?,
            Record::Session(id, session) => drop(self.sessions.insert(id, session.into_owned())),
            Record::Node(id, info, state, floor) => {
                let mut slots = Slots::default();
                slots.floor = floor;
                self.nodes.insert(id, Node { info: info.into_owned(), state, slots, epoch: 0 });
            }
            Record::Epoch(node, epoch) => {
                self.nodes.get_mut(&node).ok_or("the epoch of an unknown node")?.epoch = epoch
            }
            Record::Generations { node, first_slot, generations } => {
                let in_range = first_slot as usize + generations.len() <= MAX_SLOTS as usize;
                let node =
                    self.nodes.get_mut(&node).filter(|_| in_range).ok_or("slots of an unknown node")?;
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
                self.install(Entry::new(key, found.into_owned(), usage), &mut Vec::new());
            }
            Record::Quota(name, quota) => drop(self.quotas.insert(name.into_owned(), quota)),
            Record::Feed(last, limit) => self.feed = Some(Feed::new(last, limit)),
            Record::ModelRevision(revision) => self.models.revision = revision,
            Record::Version(id, version) => drop(self.models.versions.insert(id, version.into_owned())),
            Record::Provenance(id, provenance) => {
                let version = self.models.versions.get_mut(&id).ok_or("the ranks of an unknown version")?;
                version.provenance = Some(provenance.into_owned());
            }
            Record::Reliance(id, reliance) => {
                let version = self.models.versions.get_mut(&id).ok_or("the bases of an unknown version")?;
                version.reliance = Some(reliance.into_owned());
            }
            Record::Reservation(key, reserved) => {
                self.reservations.insert(key.into_owned(), reserved.into_owned())
            }
        }
        Ok(())
    }
}
