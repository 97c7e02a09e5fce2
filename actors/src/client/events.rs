//! Follows the catalog's feed of events.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::Serialize;
use shardwell_store::{
    Key, NodeId, NodeInfo,
    catalog::{Cursor, EventPage, Interest, KeyEvent, Placed},
    namespace,
};
use tokio::time::Instant;

use super::lifetime::ClientCore;
use crate::{Error, Result, address::host_of, deadline::deadline_after};

/// Which events to read, and from where on.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct EventOptions {
    /// The number of the last event that was read, or a [`position`](Events::position). `None` begins with a reset.
    pub after: Option<u64>,
    /// Only keys that start with this.
    pub prefix: Key,
    /// Whether a reset is followed by a `Stored` for each key that is there.
    pub list: bool,
    /// Whether to follow every namespace, and not only the client's.
    pub all_namespaces: bool,
}

impl Default for EventOptions {
    fn default() -> Self {
        Self { after: None, prefix: Key::default(), list: true, all_namespaces: false }
    }
}

/// What an [`Event`] says.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    /// Events were missed, or this is the start. The reader has to forget what it knows. The event has no key.
    Reset,
    /// The key has a new whole value.
    Stored,
    /// The same value lies on other nodes or tiers.
    Moved,
    /// The key has no whole value any more: it was removed, evicted or lost.
    Removed,
}

impl EventKind {
    /// `reset`, `stored`, `moved` or `removed`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Reset => "reset",
            Self::Stored => "stored",
            Self::Moved => "moved",
            Self::Removed => "removed",
        }
    }
}

/// A node that has some of a value's bytes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Location {
    /// Its name.
    pub node: Arc<str>,
    /// The host in its address.
    pub host: Arc<str>,
    /// `gpu`, `dram` or `disk`.
    pub tier: &'static str,
}

/// One change to a key.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// Numbers rise, and skip what the reader does not follow. A reset and the listing after it have none.
    pub number: Option<u64>,
    /// What happened.
    pub kind: EventKind,
    /// The key's namespace.
    pub namespace: String,
    /// The key within that.
    pub key: Key,
    /// Of the value that the key has, or of the one that went.
    pub version: u64,
    /// That value's bytes, in all its shards.
    pub size: u64,
    /// Where the value lies now.
    pub locations: Vec<Location>,
    /// Where the key's value lay before.
    pub previous: Vec<Location>,
}

/// A reader's place in the feed. It holds nothing in the cluster, and outlasts elections and disconnections.
pub struct Events {
    core: ClientCore,
    interest: Interest,
    cursor: Option<Cursor>,
}

impl Events {
    pub(super) fn new(core: ClientCore, options: EventOptions) -> Result<Self> {
        let EventOptions { after, prefix, list, all_namespaces } = options;
        if !prefix.as_bytes().is_empty() {
            prefix.check().map_err(Error::InvalidArgument)?;
        }
        let namespace = (!all_namespaces).then(|| core.connection.catalog.namespace().clone());
        let cursor = after.map(|last| Cursor { last, listed: None });
        Ok(Self { core, interest: Interest { namespace, prefix, lists: list }, cursor })
    }

    /// The next events, or none if there are none within `wait`. A call that fails or is dropped loses no event.
    pub async fn poll(&mut self, wait: Duration) -> Result<Vec<Event>> {
        let core = self.core.clone();
        self.poll_over(&core, wait).await
    }

    /// Where a later reader can go on, once all that was returned has been used. `None` until a listing has ended.
    pub fn position(&self) -> Option<u64> {
        self.cursor.as_ref().filter(|cursor| cursor.listed.is_none()).map(|cursor| cursor.last)
    }

    pub(super) async fn poll_over(&mut self, core: &ClientCore, wait: Duration) -> Result<Vec<Event>> {
        let (end, latest) = (deadline_after(wait), deadline_after(wait.saturating_add(core.timeout)));
        loop {
            let (call, wait) = (core.begin(0)?, end.saturating_duration_since(Instant::now()));
            let (interest, cursor) = (self.interest.clone(), self.cursor.clone());
            let (wait, nonce) = (wait.min(call.timeout / 4), call.env.random() as u32);
            let page = call.catalog.events(interest, cursor, wait, nonce, call.deadline).await?;
            let (has_more, (events, cursor)) = (page.has_more, describe(page)?);
            self.cursor = Some(cursor);
            if !events.is_empty() || Instant::now() >= if has_more { latest } else { end } {
                return Ok(events);
            }
        }
    }
}

fn describe(EventPage { resets, events, nodes, cursor, .. }: EventPage) -> Result<(Vec<Event>, Cursor)> {
    let locate = |(id, info): (NodeId, NodeInfo)| {
        let host = host_of(&info.address).unwrap_or(&info.address).into();
        (id, Location { node: info.name.into(), host, tier: info.medium.name() })
    };
    let nodes: BTreeMap<_, _> = nodes.into_iter().map(locate).collect();
    let locations = |value: &Option<Placed>| -> Option<Vec<_>> {
        value.iter().flat_map(|value| &value.nodes).map(|node| nodes.get(node).cloned()).collect()
    };
    let describe = |KeyEvent { number, key, old, new }| {
        let (kind, Placed { version, size, .. }) = match (&old, &new) {
            (Some(old), Some(new)) if old.version == new.version => (EventKind::Moved, new),
            (_, Some(new)) => (EventKind::Stored, new),
            (old, None) => (EventKind::Removed, old.as_ref()?),
        };
        let (space, key) = namespace::split(key.as_bytes());
        Some(Event {
            number,
            kind,
            namespace: str::from_utf8(space).ok()?.parse::<namespace::Namespace>().ok()?.to_string(),
            key: key.into(),
            version: *version,
            size: *size,
            locations: locations(&new)?,
            previous: locations(&old)?,
        })
    };
    let reset = resets.then(|| Event {
        number: None,
        kind: EventKind::Reset,
        namespace: String::new(),
        key: Key::default(),
        version: 0,
        size: 0,
        locations: Vec::new(),
        previous: Vec::new(),
    });
    let events: Option<_> = reset.map(Some).into_iter().chain(events.into_iter().map(describe)).collect();
    Ok((events.ok_or_else(Error::mismatched_answer)?, cursor))
}
