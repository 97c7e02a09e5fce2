//! The catalog as a stream of bounded records.

use std::{borrow::Cow, collections::BTreeMap};

use serde::{Deserialize, Serialize};
use serde_bytes::Bytes;

use super::{Catalog, Counters, Node, NodeState, Session, reservations::Reservation, slots::PAGE};
use crate::{
    Entry, Found, Key, Namespace, NodeId, NodeInfo, SessionId,
    models::{Models, Provenance, Reliance, Version},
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
    empty: imbl::OrdSet<Entry>,
    key_count: usize,
    reservations: imbl::OrdMap<Key, Reservation>,
    models: Models,
    quotas: BTreeMap<Namespace, u64>,
    feed: Option<(u64, u32)>,
}

impl Image {
    /// Each at the slot of its first extent, and then those that have none.
    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry> {
        let placed = self.nodes.iter().flat_map(|(&id, node)| {
            let is_first = move |(slot, entry): &(u32, &Entry)| {
                entry.extents().next().is_some_and(|first| (first.node, first.id.slot()) == (id, *slot))
            };
            node.slots.occupied().filter(is_first).map(|(_, entry)| entry)
        });
        placed.chain(&self.empty)
    }

    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        let sessions = self.sessions.iter().map(|(id, session)| Record::Session(*id, Cow::Borrowed(session)));
        let nodes = self.nodes.iter().flat_map(|(&id, node)| {
            let pages = node.slots.pages.iter().enumerate().filter_map(move |(number, page)| {
                let generations = page.as_ref()?.generations.to_vec();
                Some(Record::Generations { node: id, first_slot: (number * PAGE) as u32, generations })
            });
            [Record::Node(id, Cow::Borrowed(&node.info), node.state, node.slots.floor)]
                .into_iter()
                .chain((node.epoch > 0).then_some(Record::Epoch(id, node.epoch)))
                .chain(pages)
        });
        let entries = self.entries().map(|entry| Record::Entry(Bytes::new(entry.key()), entry.found()));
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
        [Record::Counters(self.counters, self.key_count)]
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
            empty: self.index.empty.clone(),
            key_count: self.index.table.len(),
            reservations: self.reservations.by_key.clone(),
            models: self.models.clone(),
            quotas: self.quotas.clone(),
            feed: self.feed_state(),
        }
    }
}
