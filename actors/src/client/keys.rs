//! Calls that concern only the catalog: exists, stat and remove.

use shardwell_store::{Extent, Found, Key, Medium, Object, Pin, Touch, catalog::Outcome};
use shardwell_tensor::TensorMeta;

use super::Call;
use crate::{
    Error, Result,
    cluster::{Peer, Peers, has_replicas},
    protocol::Spared,
    statistics::{CallKind, Counter},
};

/// Whether a removal respects leases.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Removal {
    /// Readers in progress still get the old value or an error, never other bytes.
    #[default]
    Always,
    /// Spares a key that was read or found within the master's lease time.
    UnlessLeased,
}

/// What a key holds.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stat {
    /// Changes whenever the value does.
    pub version: u64,
    /// False while shards are missing, or a staged write is not committed.
    pub complete: bool,
    /// One object, or each shard.
    pub parts: Vec<Part>,
}

impl Stat {
    /// The value's cluster-wide address.
    #[doc(hidden)]
    pub fn address(&self) -> u64 {
        Found::address(self.version)
    }
}

/// One stored object in a [`Stat`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Part {
    /// Bytes in one replica.
    pub size: u64,
    /// How firmly it resists eviction.
    pub pin: Pin,
    /// For each replica, the names of the nodes that it lies on: one, unless no node could take it whole.
    pub replicas: Vec<Vec<String>>,
    /// For each replica, `dram`, `gpu` or `disk`. An object may be both in a node's memory and on its disk.
    pub tiers: Vec<&'static str>,
    /// Which elements of which tensor it holds.
    pub tensor: Option<TensorMeta>,
}

impl Part {
    fn of(object: &Object, peers: &Peers) -> Self {
        let nodes = |replica: &[Extent]| {
            let holders =
                replica.chunk_by(|a, b| a.node == b.node).filter_map(|extents| peers.get(&extents[0].node));
            holders.map(|peer| peer.info.name.clone()).collect()
        };
        let medium = |node| peers.get(&node).map_or(Medium::Dram, |peer| peer.info.medium);
        Self {
            size: object.size,
            pin: object.policy.pin,
            replicas: object.replicas().map(nodes).collect(),
            tiers: object.replicas().map(|replica| medium(replica[0].node).name()).collect(),
            tensor: object.tensor.as_deref().cloned(),
        }
    }
}

/// Whether a key holds a whole value, and whether this client could read that now.
#[doc(hidden)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Absent,
    /// It lies on a node that does not answer.
    Unreachable,
    Readable,
}

pub(super) async fn presence(
    call: Call<'_>,
    keys: Vec<Key>,
    lease: bool,
    prefetch: bool,
) -> Result<Vec<Presence>> {
    let _timed = call.counters.time(CallKind::Exists);
    let answers: Vec<_> = if call.view.has_doubts() || (prefetch && call.view.has_disks()) {
        let (found, peers) = Box::pin(call.locate(keys.clone(), touch(call, lease), call.deadline)).await?;
        if prefetch {
            call.prefetch(keys.iter().zip(&found).filter_map(|(key, found)| Some((key, found.as_ref()?))));
        }
        let presence = |found: Option<Found>| match found.filter(Found::is_complete) {
            None => Presence::Absent,
            Some(found) if has_replicas(&found, &peers, Peer::is_readable) => Presence::Readable,
            Some(_) => Presence::Unreachable,
        };
        found.into_iter().map(presence).collect()
    } else {
        let exist = call.catalog.exists(keys, touch(call, lease), call.deadline).await?;
        exist.into_iter().map(|exists| if exists { Presence::Readable } else { Presence::Absent }).collect()
    };
    let found = answers.iter().filter(|presence| **presence == Presence::Readable).count() as u64;
    call.counters.add(Counter::Found, found);
    call.counters.add(Counter::Absent, answers.len() as u64 - found);
    Ok(answers)
}

pub(super) async fn stat(call: Call<'_>, keys: Vec<Key>, lease: bool) -> Result<Vec<Option<Stat>>> {
    let (found, peers) = call.locate(keys, touch(call, lease), call.deadline).await?;
    let stat = |found: Found| Stat {
        version: found.version,
        complete: found.is_complete(),
        parts: found.parts.iter().map(|object| Part::of(object, &peers)).collect(),
    };
    Ok(found.into_iter().map(|found| found.filter(|found| !found.is_away()).map(stat)).collect())
}

/// Says of each key whether it existed.
pub(super) async fn remove(call: Call<'_>, keys: Vec<Key>, spared: Spared) -> Vec<Result<bool>> {
    let _timed = call.counters.time(CallKind::Remove);
    let outcomes = call.catalog.remove(keys.clone(), spared, call.deadline).await;
    let result = |(key, outcome): (Key, Result<Outcome>)| match outcome? {
        Outcome::Leased => Err(Error::Leased(key)),
        outcome => Ok(outcome == Outcome::Done),
    };
    keys.into_iter().zip(outcomes).map(result).collect()
}

/// What a lookup found, if that has any bytes yet.
pub(super) fn readable<'f>(key: &Key, found: Option<&'f Found>) -> Result<&'f Found> {
    match found {
        None => Err(Error::NotFound(key.clone())),
        Some(found) if found.is_away() => Err(Error::Unavailable(format!(
            "key {key:?} is in the memory or on the disk of a node that is down or cut off"
        ))),
        Some(found) if found.is_staged() => {
            Err(Error::Incomplete(format!("key {key:?} is still being written")))
        }
        Some(found) => Ok(found),
    }
}

fn touch(call: Call<'_>, lease: bool) -> Touch {
    if lease { Touch::Lease(call.catalog.writer()) } else { Touch::Peek }
}
