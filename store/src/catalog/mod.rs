//! The replicated state machine: nodes, sessions, and every key with the places of its bytes.

mod apply;
mod bounds;
mod cached;
mod command;
mod descriptions;
mod events;
mod feed;
mod index;
mod joining;
mod lookahead;
mod quotas;
mod rejoining;
mod replicas;
mod reservations;
mod restorer;
mod revision;
mod shards;
mod slots;
mod snapshot;
mod table;
mod tiers;
mod unsaved;

use std::{
    collections::BTreeMap,
    ops::Bound,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

pub use cached::CACHING_STOPS_AT;
pub use command::{
    Command, Copied, Mode, NEWEST_VERSION, Outcome, Purpose, Put, Removal, Reply, RequestId, Reserved,
    Victim, check_version,
};
pub use events::{Cursor, EventPage, Interest, KeyEvent, Placed};
pub use index::Account;
pub use quotas::Demand;
pub use restorer::Restorer;
use serde::{Deserialize, Serialize};
pub use slots::Standing;
pub use snapshot::{Image, Record};
pub use unsaved::Unsaved;

use self::{descriptions::Descriptions, feed::Feed, index::Index, reservations::Reservations, slots::Slots};
use crate::{
    AllocationId, Entry, Found, Key, Millis, Namespace, NodeId, NodeInfo, SessionId, Ticket, Touch,
    eviction::{history::History, stamp::Stamp},
    key_format::{PAST_PREFIX, PREFIX},
    models::{self, Models},
    sizing::recorder::Recorder,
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
    /// A disk whose process is down, or memory that may come back. Its replicas are kept, but count for nothing.
    Away,
}

#[derive(Debug, Clone)]
struct Node {
    info: NodeInfo,
    state: NodeState,
    slots: Slots,
    /// For memory in a file, how many processes have had it. Otherwise 0.
    epoch: u64,
}

/// The last sequence number and answer of each request slot.
type Session = BTreeMap<u8, (u64, Vec<Outcome>)>;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    identities: u32,
    versions: u64,
}

#[derive(Debug)]
pub struct Catalog {
    index: Index,
    descriptions: Descriptions,
    nodes: BTreeMap<NodeId, Node>,
    sessions: imbl::OrdMap<SessionId, Session>,
    reservations: Reservations,
    models: Models,
    counters: Counters,
    cluster_version: u16,
    quotas: BTreeMap<Namespace, u64>,
    /// It costs nothing until the first reader comes. Its numbers are replicated, and its history is not.
    feed: Option<Feed>,
    /// Rises whenever a shard of a version goes with its last replica. It is not replicated.
    pub(crate) shard_losses: u64,
    /// Like `clock`, it is not replicated.
    pub(crate) history: History,
    /// Nor is this.
    pub(crate) recorder: Recorder,
    clock: AtomicU64,
}

/// A lease was asked for on a key whose eviction is in flight. Ask again when that has settled.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EvictionInFlight;

impl Catalog {
    /// `seed` only varies the hashing of keys, which no command's result depends on.
    pub fn new(seed: u64) -> Self {
        Self {
            index: Index::new(seed),
            descriptions: Descriptions::default(),
            nodes: BTreeMap::new(),
            sessions: imbl::OrdMap::new(),
            counters: Counters::default(),
            cluster_version: 1,
            reservations: Reservations::default(),
            models: Models::default(),
            quotas: BTreeMap::new(),
            feed: None,
            shard_losses: 0,
            history: History::default(),
            recorder: Recorder::default(),
            clock: AtomicU64::new(0),
        }
    }

    /// The newest version whose commands may be logged.
    pub fn cluster_version(&self) -> u16 {
        self.cluster_version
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

    /// Keys, counting those on nodes that are away, and those of an expired node until it is swept.
    pub fn key_count(&self) -> u64 {
        self.index.table.len() as u64
    }

    pub fn nodes(&self) -> impl Iterator<Item = (NodeId, &NodeInfo, NodeState)> {
        self.nodes.iter().map(|(id, node)| (*id, &node.info, node.state))
    }

    pub fn is_member(&self, node: NodeId) -> bool {
        self.member(node).is_some()
    }

    /// Whether it is a member, or away.
    pub fn is_kept(&self, node: NodeId) -> bool {
        self.kept(node).is_some()
    }

    /// `None` if the node is not a member.
    pub fn info(&self, node: NodeId) -> Option<&NodeInfo> {
        self.member(node).map(|node| &node.info)
    }

    pub fn is_serving(&self, node: NodeId) -> bool {
        self.nodes.get(&node).is_some_and(|node| node.state == NodeState::Serving)
    }

    /// The entries after `after` that have fewer replicas than their writer asked for.
    pub fn lacking_replicas<'a>(&'a self, after: Option<&'a Key>) -> impl Iterator<Item = &'a Entry> {
        let start = after.map_or(Bound::Unbounded, |key| Bound::Excluded(key.as_bytes()));
        self.index.lacking.range::<_, [u8]>((start, Bound::Unbounded))
    }

    pub fn count_lacking_replicas(&self) -> u64 {
        self.index.lacking.len() as u64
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
            let entry = entry?;
            let away = || entry.and_then(|entry| self.retained(entry)).map(|_| Found::away());
            Ok(entry.and_then(|entry| self.surviving(entry)).or_else(away).or_else(|| staged(key)))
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
            true => entry.is_complete(),
            false => self.surviving(entry).is_some_and(|found| found.is_complete()),
        };
        let mut sharded = BTreeMap::new();
        let mut once = |entry: &Entry| match entry.part_count() {
            1 => complete(entry),
            _ => *sharded.entry(entry.version()).or_insert_with(|| complete(entry)),
        };
        self.touch(keys, touch, now, ttl).map(|entry| Ok(entry?.is_some_and(&mut once))).collect()
    }

    /// Whether each key, or another of its group, was looked up within the lease time.
    pub fn watched(&self, keys: &[Key], now: Millis) -> Vec<bool> {
        let mut groups = BTreeMap::new();
        let mut watched = |entry: &Entry| {
            let any = || self.with_its_group(entry).any(|member| member.usage.watched_until() > now);
            entry.group().map_or_else(any, |group| *groups.entry(group).or_insert_with(any))
        };
        keys.iter().map(|key| self.index.get(key.as_bytes()).is_some_and(&mut watched)).collect()
    }

    /// Whether this master knows that the session wrote the key.
    pub fn is_by(&self, key: &Key, author: SessionId) -> bool {
        self.index.get(key.as_bytes()).is_some_and(|entry| entry.usage.is_by(author))
    }

    /// The keys with this prefix that come after `after`, in order, each with whether to show it: a key is
    /// hidden if it is lost, or belongs to a version. One on a node that is away is shown, so that it can be removed.
    pub fn list<'a>(
        &'a self,
        prefix: &'a [u8],
        after: Option<&'a Key>,
    ) -> impl Iterator<Item = (&'a [u8], bool)> {
        let after = after.map(Key::as_bytes).filter(|after| *after >= prefix);
        self.index
            .with_prefix(prefix, after.map_or(Bound::Included(prefix), Bound::Excluded))
            .map(|entry| (entry.key(), self.is_retained(entry) && models::parse_key(entry.key()).is_none()))
    }

    /// Checks that the index and the nodes' slots describe the same extents.
    pub fn validate(&self) -> Result<(), String> {
        let (mut referenced, mut accounts) = (0, BTreeMap::<Box<[u8]>, Account>::new());
        let mut hard_pinned = BTreeMap::<Box<[u8]>, u64>::new();
        for entry in self.index.table.starting_at(Bound::Unbounded) {
            let same = |other: &Entry| entry.is(other);
            let linked = entry.extents().all(|extent| {
                self.nodes.get(&extent.node).and_then(|node| node.slots.holder(extent.id)).is_some_and(same)
            });
            if !linked || !self.index.get(entry.key()).is_some_and(same) {
                return Err(format!("key {entry:?} and its slots disagree"));
            }
            if !entry.found().is_well_formed() {
                return Err(format!("key {entry:?} has a malformed object"));
            }
            if !self.with_its_group(entry).any(same) {
                return Err(format!("key {entry:?} is not in its group"));
            }
            referenced += entry.extents().count();
            let name = crate::namespace::split(entry.key()).0;
            if entry.is_hard_pinned() && entry.charge() > 0 {
                *hard_pinned.entry(name.into()).or_default() += entry.charge();
            }
            let account = accounts.entry(name.into()).or_default();
            *account = Account { keys: account.keys + 1, bytes: account.bytes + entry.charge() };
        }
        if accounts != self.index.accounts {
            return Err("the namespaces' accounts do not match their keys".into());
        }
        if hard_pinned != self.index.hard_pinned {
            return Err("the namespaces' hard-pinned bytes do not match their keys".into());
        }
        let imaged = self.image().entries().count() as u64;
        if imaged != self.key_count() {
            return Err(format!("a snapshot would have {imaged} of the {} keys", self.key_count()));
        }
        match self.nodes.values().flat_map(|node| node.slots.occupied()).count() {
            occupied if occupied == referenced => Ok(()),
            occupied => Err(format!("{occupied} slots are occupied, but keys refer to {referenced}")),
        }
    }

    /// The members of an entry's group, or the entry alone.
    pub(crate) fn with_its_group<'a>(&'a self, entry: &'a Entry) -> impl Iterator<Item = &'a Entry> {
        let group = entry.group().and_then(|group| self.index.groups.get(&group));
        group.into_iter().flatten().chain(entry.group().is_none().then_some(entry))
    }

    pub(crate) fn entry(&self, key: &[u8]) -> Option<&Entry> {
        self.index.get(key)
    }

    pub(crate) fn slot_count(&self, node: NodeId) -> usize {
        self.kept(node).map_or(0, |node| node.slots.len() as usize)
    }

    /// The entries in a node's slots, starting at slot `from` and wrapping round, each with its slot.
    pub(crate) fn entries_on(&self, node: NodeId, from: u32) -> impl Iterator<Item = (u32, Option<&Entry>)> {
        self.kept(node).into_iter().flat_map(move |node| {
            let from = from.min(node.slots.len());
            let order = (from..node.slots.len()).chain(0..from);
            order.map(|slot| (slot, node.slots.get(slot).1))
        })
    }

    /// The entries of one namespace or of all, starting after a key and wrapping round.
    pub(crate) fn entries_in<'a, 'k>(
        &'a self,
        namespace: Option<&Namespace>,
        after: Option<&'k Key>,
    ) -> impl Iterator<Item = &'a Entry> + use<'a, 'k> {
        let prefix = namespace.map(|namespace| namespace.add_namespace(Key::default()));
        let ranges: Vec<(Vec<u8>, Option<Vec<u8>>)> = match prefix.as_ref().map(Key::as_bytes) {
            None => vec![(Vec::new(), None)],
            Some([]) => vec![(Vec::new(), Some(PREFIX.into())), (PAST_PREFIX.into(), None)],
            // The prefix ends in a zero byte.
            Some(prefix) => vec![(prefix.into(), Some([&prefix[..prefix.len() - 1], &[1]].concat()))],
        };
        let after = after.map_or(&[][..], Key::as_bytes);
        let from = move |(start, end): (Vec<u8>, Option<Vec<u8>>), after: &[u8]| {
            let start = if after < &start[..] { Bound::Included(&start[..]) } else { Bound::Excluded(after) };
            let entries = self.index.table.starting_at(start);
            entries.take_while(move |entry| end.as_ref().is_none_or(|end| entry.key() < end))
        };
        let earlier = ranges.clone().into_iter().flat_map(move |range| from(range, &[]));
        let later = ranges.into_iter().flat_map(move |range| from(range, after));
        later.chain(earlier.take_while(move |entry| entry.key() <= after))
    }

    fn touch<'a>(
        &'a self,
        keys: &'a [Key],
        touch: Touch,
        now: Millis,
        ttl: Millis,
    ) -> impl Iterator<Item = Result<Option<&'a Entry>, EvictionInFlight>> {
        let (mut tally, asks) = (self.recorder.tally(keys), matches!(touch, Touch::Lease(_) | Touch::Ask(_)));
        // A missing key goes by the last one found.
        let mut was_asked_for = false;
        let places = keys
            .chunks(table::LOOKAHEAD)
            .flat_map(|keys| self.index.table.locate_all(keys.iter().map(Key::as_bytes)));
        keys.iter().zip(places).zip(self.history.batch(keys.len())).map(move |((key, place), access)| {
            let hash = place.hash;
            let restamp = |old: Stamp| {
                was_asked_for = old.is_asked_for();
                match touch {
                    Touch::Renew(_) => self.history.renewed(hash, old, access),
                    _ if asks => self.history.used(hash, old, access).asked_for(),
                    _ => self.history.used(hash, old, access),
                }
            };
            let entry = self.index.table.get(place, key.as_bytes());
            if entry.is_some_and(|entry| !entry.usage.record(touch, restamp, now, ttl)) {
                tally.cancel();
                return Err(EvictionInFlight);
            }
            if asks || (matches!(touch, Touch::Read(_) | Touch::Hold(..)) && !was_asked_for) {
                let is_readable = || entry.is_some_and(|entry| self.survives(entry));
                tally.count(hash, access, entry, is_readable);
            }
            Ok(entry)
        })
    }

    fn member(&self, node: NodeId) -> Option<&Node> {
        self.kept(node).filter(|node| node.state != NodeState::Away)
    }

    /// A member, or a node that is away.
    fn kept(&self, node: NodeId) -> Option<&Node> {
        self.nodes.get(&node).filter(|node| !matches!(node.state, NodeState::Expired { .. }))
    }

    fn is_intact(&self, entry: &Entry) -> bool {
        entry.extents().all(|extent| self.is_member(extent.node))
    }

    fn survives(&self, entry: &Entry) -> bool {
        self.is_intact(entry) || self.surviving(entry).is_some()
    }

    pub(crate) fn is_retained(&self, entry: &Entry) -> bool {
        self.is_intact(entry) || self.retained(entry).is_some()
    }

    /// The entry without what was on expired nodes.
    fn retained(&self, entry: &Entry) -> Option<Found> {
        let found = entry.found();
        found.with_parts(
            found.parts.iter().filter_map(|part| part.surviving(|node| self.kept(node).is_some())),
        )
    }

    /// What can be read of the entry: also without what is on nodes that are away.
    pub(crate) fn surviving(&self, entry: &Entry) -> Option<Found> {
        let found = entry.found();
        if self.is_intact(entry) {
            return Some(found.into_owned());
        }
        found.with_parts(found.parts.iter().filter_map(|part| part.surviving(|node| self.is_member(node))))
    }
}
