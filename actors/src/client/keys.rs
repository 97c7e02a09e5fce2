//! Calls that concern only the catalog: exists, stat, list and remove.

use std::pin::pin;

use futures::{Stream, TryStreamExt, stream};
use shardwell_store::{Found, Key, Medium, Object, Pin, Touch, catalog::Outcome, namespace::disclose};
use shardwell_tensor::TensorMeta;
use tokio::time::Instant;

use super::{Client, cluster::Peers};
use crate::{
    Error, Result,
    batch::{Batch, requests},
    error::invalid,
    masters::ask,
    protocol::{Page, Spared},
    statistics::{Call, Counter},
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

pub(super) fn short_answer() -> Error {
    Error::Incompatible("a master's answer does not match the request".into())
}

impl Client {
    /// Whether each key holds a whole value. Those that do are leased: they are not evicted until this
    /// client reads them or the master's lease time passes.
    pub async fn exists(&self, keys: impl IntoIterator<Item = impl Into<Key>>) -> Result<Vec<bool>> {
        self.probe(keys, true).await
    }

    /// Like `exists`, but without `lease` it leaves no trace.
    #[doc(hidden)]
    pub async fn probe(
        &self,
        keys: impl IntoIterator<Item = impl Into<Key>>,
        lease: bool,
    ) -> Result<Vec<bool>> {
        let _timed = self.shared.counters.time(Call::Exists);
        let (keys, deadline) = self.begin_keys(keys)?;
        let (mut answers, touch) = (Vec::with_capacity(keys.len()), self.touch(lease));
        for keys in self.requests(keys) {
            let found = ask!(self.links.masters, deadline, exists(keys.clone(), touch))?;
            answers.extend(Some(found).filter(|found| found.len() == keys.len()).ok_or_else(short_answer)?);
        }
        let found = answers.iter().filter(|found| **found).count() as u64;
        self.shared.counters.add(Counter::Found, found);
        self.shared.counters.add(Counter::Absent, answers.len() as u64 - found);
        Ok(answers)
    }

    /// Describes each key, without leasing it or counting as a use.
    pub async fn stat(&self, keys: impl IntoIterator<Item = impl Into<Key>>) -> Result<Vec<Option<Stat>>> {
        self.describe(keys, false).await
    }

    /// Like `stat`, but with `lease` it leases what it finds, as `exists` does.
    #[doc(hidden)]
    pub async fn describe(
        &self,
        keys: impl IntoIterator<Item = impl Into<Key>>,
        lease: bool,
    ) -> Result<Vec<Option<Stat>>> {
        let (keys, deadline) = self.begin_keys(keys)?;
        let (found, peers) = self.locate(keys, self.touch(lease), deadline).await?;
        let describe = |object: &Object| {
            let nodes = |replica: &[shardwell_store::Extent]| {
                let holders = replica
                    .chunk_by(|a, b| a.node == b.node)
                    .filter_map(|extents| peers.get(&extents[0].node));
                holders.map(|peer| peer.info.name.clone()).collect()
            };
            let (replicas, tensor) =
                (object.replicas().map(nodes).collect(), object.tensor.as_deref().cloned());
            let medium = |node| peers.get(&node).map_or(Medium::Dram, |peer| peer.info.medium);
            let tiers = object.replicas().map(|replica| medium(replica[0].node).name()).collect();
            Part { size: object.size, pin: object.policy.pin, replicas, tiers, tensor }
        };
        let stat = |found: Found| Stat {
            version: found.version,
            complete: found.is_complete(),
            parts: found.parts.iter().map(describe).collect(),
        };
        Ok(found.into_iter().map(|found| found.filter(|found| !found.is_away()).map(stat)).collect())
    }

    /// The keys that start with `prefix`, in order. A long list is fetched in pages, each with its own
    /// timeout, so it may or may not show changes made meanwhile.
    pub async fn list(&self, prefix: impl Into<Key>) -> Result<Vec<Key>> {
        self.pages(prefix.into()).try_concat().await
    }

    /// Removes each key with all its shards, and says whether it existed.
    pub async fn remove(
        &self,
        keys: impl IntoIterator<Item = impl Into<Key>>,
        removal: Removal,
    ) -> Result<Vec<Result<bool>>> {
        self.remove_sparing(keys, Spared { leased: removal == Removal::UnlessLeased, ..Spared::default() })
            .await
    }

    /// Removes those of the keys that this client wrote and nobody has leased, or only their replicas on
    /// one node.
    #[doc(hidden)]
    pub async fn remove_own(
        &self,
        keys: impl IntoIterator<Item = impl Into<Key>>,
        node: Option<&str>,
    ) -> Result<Vec<Result<bool>>> {
        let peers = self.shared.cluster.peers();
        let named = |name| {
            peers
                .values()
                .find(|peer| peer.info.name == name)
                .ok_or_else(|| invalid!("no node is called {name:?}"))
        };
        let outside = node.map(named).transpose()?.map(|peer| peer.id);
        self.remove_sparing(keys, Spared { leased: true, foreign: true, outside }).await
    }

    async fn remove_sparing(
        &self,
        keys: impl IntoIterator<Item = impl Into<Key>>,
        spared: Spared,
    ) -> Result<Vec<Result<bool>>> {
        let _timed = self.shared.counters.time(Call::Remove);
        let (keys, deadline) = self.begin_keys(keys)?;
        let mut results = Vec::with_capacity(keys.len());
        for keys in self.requests(keys) {
            let send = async |master: crate::protocol::MasterRpcClient, context, request| {
                master.remove(context, request, keys.clone(), spared).await
            };
            let outcomes = self
                .shared
                .session
                .change(&self.links.masters, &self.shared.env, deadline, keys.len(), send)
                .await;
            results.extend(keys.iter().enumerate().map(|(position, key)| {
                match outcomes.as_ref().map(|all| all[position]) {
                    Ok(Outcome::Leased) => Err(Error::Leased(disclose(key.clone()))),
                    Ok(outcome) => Ok(outcome == Outcome::Done),
                    Err(error) => Err(error.clone()),
                }
            }));
        }
        Ok(results)
    }

    /// Removes the keys that start with `prefix`, a page at a time, and returns how many it removed.
    pub async fn remove_prefix(&self, prefix: impl Into<Key>, removal: Removal) -> Result<u64> {
        let (mut pages, mut removed) = (pin!(self.pages(prefix.into())), 0);
        while let Some(page) = pages.try_next().await? {
            for result in self.remove(page, removal).await? {
                removed += u64::from(!matches!(result, Err(Error::Leased(_))) && result?);
            }
        }
        Ok(removed)
    }

    /// Like `list`, but a page at a time.
    #[doc(hidden)]
    pub fn pages(&self, prefix: Key) -> impl Stream<Item = Result<Vec<Key>>> + use<> {
        stream::try_unfold(Some((self.clone(), prefix, None)), async |next| {
            let Some((client, prefix, after)): Option<(Self, Key, Option<Key>)> = next else {
                return Ok(None);
            };
            if !prefix.as_bytes().is_empty() {
                prefix.check().map_err(Error::InvalidArgument)?;
            }
            let enclosed = client.namespace.enclose_prefix(&prefix);
            let Page { keys, after } =
                ask!(client.links.masters, client.begin(0)?, list(enclosed.clone(), after.clone()))?;
            Ok(Some((
                keys.into_iter().map(disclose).collect(),
                after.map(|after| (client, prefix, Some(after))),
            )))
        })
    }

    /// The keys of each request that a batch needs, as the catalog knows them.
    fn requests(&self, keys: Vec<Key>) -> Vec<Batch<Key>> {
        requests(keys.into_iter().map(|key| self.namespace.enclose(key)), |key| key.as_bytes().len())
    }

    fn touch(&self, lease: bool) -> Touch {
        if lease { Touch::Lease(self.shared.session.tickets.writer) } else { Touch::Peek }
    }

    pub(super) fn begin_keys(
        &self,
        keys: impl IntoIterator<Item = impl Into<Key>>,
    ) -> Result<(Vec<Key>, Instant)> {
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
        for mut keys in self.requests(keys) {
            loop {
                let found = ask!(self.links.masters, deadline, lookup(keys.clone(), touch))?;
                let sound = |found: &Found| {
                    found.is_well_formed() || (found.is_staged() && found.extents().next().is_none())
                };
                if !(1..=keys.len()).contains(&found.len()) || !found.iter().flatten().all(sound) {
                    return Err(short_answer());
                }
                let rest = &keys[found.len()..];
                answers.extend(found);
                if rest.is_empty() {
                    break;
                }
                keys = rest.to_vec().into();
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
