//! What a reader of the feed sees: whole values that appear, change their places and go.
//!
//! A reader without a place in the history lists the keys first. Each page of that listing comes with the changes since
//! the page before, so the reader holds exactly the catalog's keys up to the last one listed, and no listing is too long
//! for the history.

use std::{collections::BTreeMap, ops::Bound};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{
    Catalog,
    feed::{Change, Feed, weight_of},
};
use crate::{
    Entry, Key, Namespace, NodeId, NodeInfo,
    limits::{MAX_REQUEST_KEYS, REQUEST_BYTES_TARGET},
    models, namespace,
};

/// The keys that a reader follows.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Interest {
    /// `None` for all of them.
    pub namespace: Option<Namespace>,
    pub prefix: Key,
    /// Whether a reset is followed by the keys that are stored.
    pub lists: bool,
}

/// How far a reader has come.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// The number of the last change that it has seen.
    pub last: u64,
    /// During a listing, the catalog's last key that it has seen.
    pub listed: Option<Key>,
}

/// A whole value.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placed {
    pub version: u64,
    pub size: u64,
    /// Those with any of its bytes, in order.
    pub nodes: SmallVec<[NodeId; 2]>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyEvent {
    /// `None` if a reader cannot resume after it, as during a listing.
    pub number: Option<u64>,
    /// With its namespace.
    pub key: Key,
    pub old: Option<Placed>,
    pub new: Option<Placed>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventPage {
    /// Whether the reader has to forget what it knows, before it reads these events.
    pub resets: bool,
    pub events: Vec<KeyEvent>,
    /// Every node that the events name.
    pub nodes: BTreeMap<NodeId, NodeInfo>,
    pub cursor: Cursor,
    /// Whether the page is full, which it may be of what the reader does not follow.
    pub has_more: bool,
}

impl Interest {
    fn covers(&self, key: &[u8]) -> bool {
        let (space, name) = namespace::split(key);
        self.namespace.as_ref().is_none_or(|wanted| std::borrow::Borrow::<[u8]>::borrow(wanted) == space)
            && name.starts_with(self.prefix.as_bytes())
    }
}

impl Placed {
    fn of(entry: &Entry) -> Option<Self> {
        let found = Some(entry.found()).filter(|found| found.is_complete())?;
        let mut nodes: SmallVec<_> = found.extents().map(|extent| extent.node).collect();
        nodes.sort_unstable();
        nodes.dedup();
        Some(Self { version: found.version, size: found.parts.iter().map(|part| part.size).sum(), nodes })
    }
}

/// Bounds the work for one page, which is done under the catalog's lock.
struct Budget {
    entries: usize,
    bytes: u64,
}

impl Budget {
    /// Returns whether anything is left.
    fn spend(&mut self, bytes: u64) -> bool {
        (self.entries, self.bytes) = (self.entries - 1, self.bytes.saturating_sub(bytes));
        self.entries > 0 && self.bytes > 0
    }
}

impl Catalog {
    /// The number of the latest change and the length of the history, once a reader has had the feed started.
    pub fn feed_state(&self) -> Option<(u64, u32)> {
        self.feed.as_ref().map(|feed| (feed.last, feed.limit))
    }

    /// What follows a cursor. `None` until the feed is started.
    pub fn events(&self, interest: &Interest, cursor: Option<&Cursor>) -> Option<EventPage> {
        let feed = self.feed.as_ref()?;
        let known = cursor.filter(|cursor| feed.after(cursor.last).is_some());
        let start = || Cursor { last: feed.last, listed: interest.lists.then(Key::default) };
        let (mut cursor, mut events) = (known.cloned().unwrap_or_else(start), Vec::new());
        let mut budget = Budget { entries: MAX_REQUEST_KEYS, bytes: REQUEST_BYTES_TARGET as u64 };
        if read_changes(feed, interest, &mut cursor, &mut events, &mut budget) {
            self.continue_listing(interest, &mut cursor, &mut events, &mut budget);
        }

        let mut nodes = BTreeMap::new();
        let values = events.iter().flat_map(|event| event.old.iter().chain(&event.new));
        for &node in values.flat_map(|value| &value.nodes) {
            if !nodes.contains_key(&node)
                && let Some(info) =
                    self.nodes.get(&node).map(|node| &node.info).or_else(|| feed.departed(node))
            {
                nodes.insert(node, info.clone());
            }
        }
        let has_more = cursor.listed.is_some() || cursor.last < feed.last;
        Some(EventPage { has_more, resets: known.is_none(), events, nodes, cursor })
    }

    fn continue_listing(
        &self,
        interest: &Interest,
        cursor: &mut Cursor,
        events: &mut Vec<KeyEvent>,
        budget: &mut Budget,
    ) {
        let Some(listed) = cursor.listed.take() else { return };
        let prefix = interest.namespace.as_ref().map(|namespace| namespace.add_to_prefix(&interest.prefix));
        let entries: Box<dyn Iterator<Item = &Entry>> = match prefix.as_ref().map(Key::as_bytes) {
            None => Box::new(self.index.table.starting_at(Bound::Excluded(listed.as_bytes()))),
            Some(prefix) if listed.as_bytes() < prefix => {
                Box::new(self.index.with_prefix(prefix, Bound::Included(prefix)))
            }
            Some(prefix) => Box::new(self.index.with_prefix(prefix, Bound::Excluded(listed.as_bytes()))),
        };
        for entry in entries {
            if is_public(entry.key())
                && interest.covers(entry.key())
                && let new @ Some(_) = Placed::of(entry)
            {
                events.push(KeyEvent { number: None, key: entry.to_key(), old: None, new });
            }
            if !budget.spend(weight_of(entry)) {
                cursor.listed = Some(entry.to_key());
                return;
            }
        }
    }

    /// The numbers begin at random, so that a position from another cluster is not taken for one of this.
    pub(super) fn keep_events(&mut self, nonce: u32, limit: u32) {
        self.feed.get_or_insert_with(|| Feed::new(u64::from(nonce) << 20, limit)).limit = limit;
    }

    pub(super) fn record_change(&mut self, old: Option<&Entry>, new: Option<&Entry>) {
        if let Some(feed) = &mut self.feed
            && old.or(new).is_some_and(|entry| is_public(entry.key()))
        {
            feed.push(Change { old: old.cloned(), new: new.cloned() });
        }
    }
}

/// Returns whether the reader has caught up, with some of the budget left.
fn read_changes(
    feed: &Feed,
    interest: &Interest,
    cursor: &mut Cursor,
    events: &mut Vec<KeyEvent>,
    budget: &mut Budget,
) -> bool {
    for (number, change) in feed.after(cursor.last).into_iter().flatten() {
        cursor.last = number;
        let is_listed = cursor.listed.as_ref().is_none_or(|listed| change.key() <= listed.as_bytes());
        if is_listed && interest.covers(change.key()) {
            let [old, new] = [&change.old, &change.new].map(|entry| entry.as_ref().and_then(Placed::of));
            if old != new {
                let number = cursor.listed.is_none().then_some(number);
                events.push(KeyEvent { number, key: change.key().into(), old, new });
            }
        }
        if !budget.spend(change.weight()) {
            return false;
        }
    }
    true
}

/// The shards of a model's versions are not keys to their users.
fn is_public(key: &[u8]) -> bool {
    models::parse_key(key).is_none()
}
