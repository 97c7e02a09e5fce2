//! Calls that concern only the catalog: exists, stat, list and remove.

use std::sync::Arc;

use shardwell_store::{Found, Key, Object, Pin, Touch, catalog::Outcome};
use shardwell_tensor::TensorMeta;
use tokio::time::Instant;

use super::{Client, cluster::Peers, request_ranges};
use crate::{Error, Result, masters::ask, protocol::Page};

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
    /// False while shards are missing.
    pub complete: bool,
    /// One object, or each shard.
    pub parts: Vec<Part>,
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
    /// Which elements of which tensor it holds.
    pub tensor: Option<TensorMeta>,
}

/// The keys of each request that a batch needs. One request takes them without copying.
fn requests(keys: Vec<Key>) -> Vec<Arc<[Key]>> {
    let ranges = request_ranges(keys.iter().map(|key| key.as_bytes().len()));
    let mut keys = keys.into_iter();
    ranges.into_iter().map(|range| keys.by_ref().take(range.len()).collect()).collect()
}

fn short_answer() -> Error {
    Error::Incompatible("a master's answer does not match the request".into())
}

impl Client {
    /// Whether each key holds a whole value. Those that do are leased: they are not evicted until this
    /// client reads them or the master's lease time passes.
    pub async fn exists(&self, keys: impl IntoIterator<Item = impl Into<Key>>) -> Result<Vec<bool>> {
        let (keys, deadline) = self.begin_keys(keys)?;
        let (mut answers, touch) =
            (Vec::with_capacity(keys.len()), Touch::Lease(self.shared.session.tickets.writer));
        for keys in requests(keys) {
            let found = ask!(self.links.masters, deadline, exists(keys.clone(), touch))?;
            answers.extend(Some(found).filter(|found| found.len() == keys.len()).ok_or_else(short_answer)?);
        }
        Ok(answers)
    }

    /// Describes each key, without leasing it or counting as a use.
    pub async fn stat(&self, keys: impl IntoIterator<Item = impl Into<Key>>) -> Result<Vec<Option<Stat>>> {
        let (keys, deadline) = self.begin_keys(keys)?;
        let (found, peers) = self.locate(keys, Touch::Peek, deadline).await?;
        let describe = |object: &Object| {
            let nodes = |replica: &[shardwell_store::Extent]| {
                let holders = replica
                    .chunk_by(|a, b| a.node == b.node)
                    .filter_map(|extents| peers.get(&extents[0].node));
                holders.map(|peer| peer.info.name.clone()).collect()
            };
            let (replicas, tensor) =
                (object.replicas().map(nodes).collect(), object.tensor.as_deref().cloned());
            Part { size: object.size, pin: object.policy.pin, replicas, tensor }
        };
        let stat = |found: Found| Stat {
            version: found.version,
            complete: found.is_complete(),
            parts: found.parts.iter().map(describe).collect(),
        };
        Ok(found.into_iter().map(|found| found.map(stat)).collect())
    }

    /// The keys that start with `prefix`, in order. A long list is fetched in pages, each with its own
    /// timeout, so it may or may not show changes made meanwhile.
    pub async fn list(&self, prefix: impl Into<Key>) -> Result<Vec<Key>> {
        let (prefix, mut keys, mut after) = (prefix.into(), Vec::new(), None);
        loop {
            let page = self.page(&prefix, after).await?;
            keys.extend(page.keys);
            after = page.after;
            if after.is_none() {
                return Ok(keys);
            }
        }
    }

    /// Removes each key with all its shards, and says whether it existed.
    pub async fn remove(
        &self,
        keys: impl IntoIterator<Item = impl Into<Key>>,
        removal: Removal,
    ) -> Result<Vec<Result<bool>>> {
        let (keys, deadline) = self.begin_keys(keys)?;
        let (mut results, spare) = (Vec::with_capacity(keys.len()), removal == Removal::UnlessLeased);
        for keys in requests(keys) {
            let send = async |master: crate::protocol::MasterRpcClient, context, request| {
                master.remove(context, request, keys.clone(), spare).await
            };
            let outcomes = self
                .shared
                .session
                .change(&self.links.masters, &self.shared.env, deadline, keys.len(), send)
                .await;
            results.extend(keys.iter().enumerate().map(|(position, key)| {
                match outcomes.as_ref().map(|all| all[position]) {
                    Ok(Outcome::Leased) => Err(Error::Leased(key.clone())),
                    Ok(outcome) => Ok(outcome == Outcome::Done),
                    Err(error) => Err(error.clone()),
                }
            }));
        }
        Ok(results)
    }

    /// Removes the keys that start with `prefix`, a page at a time, and returns how many it removed.
    pub async fn remove_prefix(&self, prefix: impl Into<Key>, removal: Removal) -> Result<u64> {
        let (prefix, mut removed, mut after) = (prefix.into(), 0, None);
        loop {
            let page = self.page(&prefix, after).await?;
            for result in self.remove(page.keys, removal).await? {
                removed += u64::from(!matches!(result, Err(Error::Leased(_))) && result?);
            }
            after = page.after;
            if after.is_none() {
                return Ok(removed);
            }
        }
    }

    async fn page(&self, prefix: &Key, after: Option<Key>) -> Result<Page> {
        if !prefix.as_bytes().is_empty() {
            prefix.check().map_err(Error::InvalidArgument)?;
        }
        ask!(self.links.masters, self.begin(0)?, list(prefix.clone(), after.clone()))
    }

    fn begin_keys(&self, keys: impl IntoIterator<Item = impl Into<Key>>) -> Result<(Vec<Key>, Instant)> {
        let keys: Vec<Key> = keys.into_iter().map(Into::into).collect();
        let deadline = self.begin(keys.len())?;
        keys.iter().try_for_each(Key::check).map_err(Error::InvalidArgument)?;
        Ok((keys, deadline))
    }

    pub(super) async fn lookup(
        &self,
        keys: Vec<Key>,
        touch: Touch,
        deadline: Instant,
    ) -> Result<Vec<Option<Found>>> {
        let mut answers = Vec::with_capacity(keys.len());
        for mut keys in requests(keys) {
            loop {
                let found = ask!(self.links.masters, deadline, lookup(keys.clone(), touch))?;
                let sound =
                    |found: &Found| !found.parts.is_empty() && found.parts.iter().all(Object::is_well_formed);
                if !(1..=keys.len()).contains(&found.len()) || !found.iter().flatten().all(sound) {
                    return Err(short_answer());
                }
                let rest = &keys[found.len()..];
                answers.extend(found);
                if rest.is_empty() {
                    break;
                }
                keys = rest.into();
            }
        }
        Ok(answers)
    }

    /// Looks keys up, and returns a map of the cluster that is at least as new as the answer.
    pub(super) async fn locate(
        &self,
        keys: Vec<Key>,
        touch: Touch,
        deadline: Instant,
    ) -> Result<(Vec<Option<Found>>, Peers)> {
        let found = self.lookup(keys, touch, deadline).await?;
        let mut peers = self.shared.cluster.peers();
        if !found.iter().flatten().flat_map(Found::extents).all(|extent| peers.contains_key(&extent.node)) {
            Box::pin(self.refresh_map(deadline)).await?;
            peers = self.shared.cluster.peers();
        }
        Ok((found, peers))
    }
}
