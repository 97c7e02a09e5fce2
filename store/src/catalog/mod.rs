//! The replicated state machine: nodes, sessions, and every key with the places of its bytes.

mod apply;
mod command;
mod index;
mod replicas;
mod reservations;
mod shards;
mod slots;
mod snapshot;

use std::{
    collections::BTreeMap,
    ops::Bound,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

pub use command::{Command, Mode, Outcome, Put, Removal, Reply, RequestId, Reserved};
use serde::{Deserialize, Serialize};
pub use slots::Standing;
pub use snapshot::{Image, Record};

use self::{index::Index, reservations::Reservations, slots::Slots};
use crate::{
    AllocationId, Entry, Found, Key, Millis, NodeId, NodeInfo, SessionId, Ticket, Touch,
    models::{self, Models},
};

/// Extents that no object refers to any more, and that their nodes should free.
pub type Freed = Vec<(NodeId, AllocationId)>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeState {
    Serving,
    /// Still read, but no longer written. With `cache`, even what may be evicted is moved off it.
    Draining {
        cache: bool,
    },
    /// Gone; the slots before `swept` are cleared.
    Expired {
        swept: u32,
    },
}

#[derive(Debug, Clone)]
struct Node {
    info: NodeInfo,
    state: NodeState,
    slots: Slots,
}

/// The last sequence number and answer of each lane.
type Session = BTreeMap<u8, (u64, Vec<Outcome>)>;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    identities: u32,
    versions: u64,
}

#[derive(Debug)]
pub struct Catalog {
    index: Index,
    nodes: BTreeMap<NodeId, Node>,
    sessions: imbl::OrdMap<SessionId, Session>,
    reservations: Reservations,
    models: Models,
    counters: Counters,
    /// Orders accesses for eviction. Like `clock`, it is not replicated.
    ticks: AtomicU64,
    clock: AtomicU64,
}

/// A lease was asked for on a key whose eviction is in flight. Ask again when that has settled.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EvictionInFlight;

impl Catalog {
    /// `seed` only varies the hashing of keys, which no result depends on.
    pub fn new(seed: u64) -> Self {
        Self {
            index: Index::new(seed),
            nodes: BTreeMap::new(),
            sessions: imbl::OrdMap::new(),
            counters: Counters::default(),
            reservations: Reservations::default(),
            models: Models::default(),
            ticks: AtomicU64::new(0),
            clock: AtomicU64::new(0),
        }
    }

    /// Dates the writes that are applied from now on, for their soft pins.
    pub fn set_clock(&self, now: Millis) {
        self.clock.store(now, Relaxed);
    }

    /// The tickets that have reserved keys, or are publishing or reading a version.
    pub fn holders(&self) -> impl Iterator<Item = Ticket> {
        self.reservations.holders().chain(self.models.holders())
    }

    pub fn models(&self) -> &Models {
        &self.models
    }

    /// Keys, counting those of an expired node until it is swept.
    pub fn key_count(&self) -> u64 {
        self.index.ordered.len() as u64
    }

    pub fn nodes(&self) -> impl Iterator<Item = (NodeId, &NodeInfo, NodeState)> {
        self.nodes.iter().map(|(id, node)| (*id, &node.info, node.state))
    }

    pub fn is_member(&self, node: NodeId) -> bool {
        self.member(node).is_some()
    }

    pub fn is_serving(&self, node: NodeId) -> bool {
        self.nodes.get(&node).is_some_and(|node| node.state == NodeState::Serving)
    }

    /// The entries after `after` that have fewer replicas than their writer asked for.
    pub fn lacking_replicas<'a>(&'a self, after: Option<&'a Key>) -> impl Iterator<Item = &'a Entry> {
        let start = after.map_or(Bound::Unbounded, |key| Bound::Excluded(key.as_bytes()));
        self.index.lacking.range::<_, [u8]>((start, Bound::Unbounded))
    }

    pub fn sessions(&self) -> impl Iterator<Item = SessionId> {
        self.sessions.keys().copied()
    }

    pub fn has_session(&self, session: SessionId) -> bool {
        self.sessions.contains_key(&session)
    }

    /// `None` if the node is not a member.
    pub fn standing(&self, node: NodeId, id: AllocationId) -> Option<Standing> {
        self.member(node).map(|node| node.slots.standing(id))
    }

    /// Where each key's bytes are. Keys are touched only as the iterator reaches them.
    pub fn lookup<'a>(
        &'a self,
        keys: &'a [Key],
        touch: Touch,
        now: Millis,
        ttl: Millis,
    ) -> impl Iterator<Item = Result<Option<Found>, EvictionInFlight>> {
        let staged = |key| {
            self.reservations.by_key.get(key).map(|reserved| Found::staged(reserved.version, reserved.size))
        };
        let touched = self.touch(keys, touch, now, ttl).zip(keys);
        touched.map(move |(entry, key)| {
            Ok(entry?.and_then(|entry| self.surviving(entry)).or_else(|| staged(key)))
        })
    }

    /// Whether a whole value can be read under each key.
    pub fn exists(
        &self,
        keys: &[Key],
        touch: Touch,
        now: Millis,
        ttl: Millis,
    ) -> Result<Vec<bool>, EvictionInFlight> {
        let complete = |entry: &Entry| match self.is_intact(entry) {
            true => entry.found.is_complete(),
            false => self.surviving(entry).is_some_and(|found| found.is_complete()),
        };
        self.touch(keys, touch, now, ttl).map(|entry| Ok(entry?.is_some_and(complete))).collect()
    }

    /// Whether each key, or another of its group, was looked up within the lease time.
    pub fn watched(&self, keys: &[Key], now: Millis) -> Vec<bool> {
        let mut groups = BTreeMap::new();
        let mut watched = |entry: &Entry| {
            let any = || self.with_its_group(entry).any(|member| member.usage.watched_until() > now);
            entry.found.group().map_or_else(any, |group| *groups.entry(group).or_insert_with(any))
        };
        keys.iter().map(|key| self.index.get(key.as_bytes()).is_some_and(&mut watched)).collect()
    }

    /// Whether this master knows that the session wrote the key.
    pub fn is_by(&self, key: &Key, author: SessionId) -> bool {
        self.index.get(key.as_bytes()).is_some_and(|entry| entry.usage.is_by(author))
    }

    /// The keys with this prefix that come after `after`, in order, each with whether to show it: a key is
    /// hidden if nothing of it survives, or if it belongs to a version.
    pub fn list<'a>(
        &'a self,
        prefix: &'a [u8],
        after: Option<&'a Key>,
    ) -> impl Iterator<Item = (&'a [u8], bool)> {
        let after = after.map(Key::as_bytes).filter(|after| *after >= prefix);
        self.index
            .starting_at(after.map_or(Bound::Included(prefix), Bound::Excluded))
            .take_while(move |entry| entry.key().starts_with(prefix))
            .map(|entry| (entry.key(), self.survives(entry) && models::parse_key(entry.key()).is_none()))
    }

    /// Checks that the index and the nodes' slots describe the same extents.
    pub fn validate(&self) -> Result<(), String> {
        let mut referenced = 0;
        for entry in self.index.starting_at(Bound::Unbounded) {
            let same = |other: &Entry| entry.is(other);
            let linked = entry.found.extents().all(|extent| {
                let slot = self.nodes.get(&extent.node).and_then(|node| node.slots.get(extent.id.slot()));
                slot.is_some_and(|slot| {
                    slot.generation == extent.id.generation() && slot.entry.iter().any(same)
                })
            });
            if !linked || !self.index.get(entry.key()).is_some_and(same) {
                return Err(format!("key {entry:?} and its slots disagree"));
            }
            if !entry.found.is_well_formed() {
                return Err(format!("key {entry:?} has a malformed object"));
            }
            if !self.with_its_group(entry).any(same) {
                return Err(format!("key {entry:?} is not in its group"));
            }
            referenced += entry.found.extents().count();
        }
        let pages = self.nodes.values().flat_map(|node| node.slots.pages.iter().flatten());
        match pages.flat_map(|page| page.iter()).filter(|slot| slot.entry.is_some()).count() {
            occupied if occupied == referenced => Ok(()),
            occupied => Err(format!("{occupied} slots are occupied, but keys refer to {referenced}")),
        }
    }

    /// The members of an entry's group, or the entry alone.
    pub(crate) fn with_its_group<'a>(&'a self, entry: &'a Entry) -> impl Iterator<Item = &'a Entry> {
        let group = entry.found.group().and_then(|group| self.index.groups.get(&group));
        group.into_iter().flatten().chain(entry.found.group().is_none().then_some(entry))
    }

    pub(crate) fn slot_count(&self, node: NodeId) -> usize {
        self.member(node).map_or(0, |node| node.slots.len() as usize)
    }

    /// The entries in a member's slots, starting at slot `from` and wrapping round, each with its slot.
    pub(crate) fn entries_on(&self, node: NodeId, from: u32) -> impl Iterator<Item = (u32, Option<&Entry>)> {
        self.member(node).into_iter().flat_map(move |node| {
            let from = from.min(node.slots.len());
            let order = (from..node.slots.len()).chain(0..from);
            order.map(|slot| (slot, node.slots.get(slot).and_then(|slot| slot.entry.as_ref())))
        })
    }

    fn touch<'a>(
        &'a self,
        keys: &'a [Key],
        touch: Touch,
        now: Millis,
        ttl: Millis,
    ) -> impl Iterator<Item = Result<Option<&'a Entry>, EvictionInFlight>> {
        keys.iter().zip(self.take_ticks(keys.len())).map(move |(key, tick)| {
            match self.index.get(key.as_bytes()) {
                Some(entry) if !entry.usage.record(touch, tick, now, ttl) => Err(EvictionInFlight),
                entry => Ok(entry),
            }
        })
    }

    /// Ticks for a batch, descending: the tail of a prefix chain is useless without its head, so it goes first.
    fn take_ticks(&self, count: usize) -> impl Iterator<Item = u64> + use<> {
        let start = self.ticks.fetch_add(count as u64, Relaxed) + 1;
        (start..start + count as u64).rev()
    }

    fn member(&self, node: NodeId) -> Option<&Node> {
        self.nodes.get(&node).filter(|node| !matches!(node.state, NodeState::Expired { .. }))
    }

    fn is_intact(&self, entry: &Entry) -> bool {
        entry.found.extents().all(|extent| self.is_member(extent.node))
    }

    fn survives(&self, entry: &Entry) -> bool {
        self.is_intact(entry) || self.surviving(entry).is_some()
    }

    /// The entry without what was on expired nodes.
    pub(crate) fn surviving(&self, entry: &Entry) -> Option<Found> {
        let parts = entry.found.parts.iter().filter_map(|part| part.surviving(|node| self.is_member(node)));
        entry.found.with_parts(parts)
    }
}
