//! Bytes and tensors under keys.

use std::{pin::pin, time::Duration};

use futures::{Stream, TryStreamExt, stream};
use shardwell_store::Key;
use shardwell_tensor::Selection;
use shardwell_transport::Buffer;

use super::Client;
use crate::{
    Error, Result,
    client::{
        Fill, Get, Got, Lease, Presence, Put, PutOptions, Removal, Shard, Staged, StartedPut, Stat, Tensor,
        TensorSource, keys, lease,
        lifetime::ClientCore,
        read::read,
        relocate::relocate,
        write::{staged, write},
    },
    error::invalid,
    protocol::{Page, Spared},
};

impl Client {
    /// Stores bytes unless the key exists, and says whether it stored them.
    pub async fn put(&self, key: impl Into<Key>, bytes: &[u8]) -> Result<bool> {
        only(self.write(&[Put::bytes(key, bytes)], &PutOptions::default()).await)
    }

    /// Stores bytes in place of whatever the key holds.
    pub async fn upsert(&self, key: impl Into<Key>, bytes: &[u8]) -> Result<()> {
        only(self.write(&[Put::bytes(key, bytes)], &PutOptions::upsert()).await).map(drop)
    }

    /// Begins a put of at most 16 MiB of bytes, and returns once it has copied them aside. Started puts are committed in batches, and those of one
    /// key in order. Other calls are sure to see a value only once its put has ended. This waits while 64 MiB are queued.
    pub async fn start_put(&self, put: &Put<'_>, options: &PutOptions) -> Result<StartedPut> {
        self.core.pipeline().submit(self.core.begin(1)?, put, options.clone()).await
    }

    /// Stores a whole tensor unless the key exists, and says whether it stored it.
    pub async fn put_tensor(&self, key: impl Into<Key>, tensor: TensorSource<'_>) -> Result<bool> {
        only(self.write(&[Put::tensor(key, tensor)], &PutOptions::default()).await)
    }

    /// Adds one rank's shard to the tensor under a key, and says whether that shard was new.
    pub async fn put_shard(
        &self,
        key: impl Into<Key>,
        tensor: TensorSource<'_>,
        shard: Shard,
    ) -> Result<bool> {
        only(self.write(&[Put::shard(key, tensor, shard)], &PutOptions::default()).await)
    }

    /// Reads a key's bytes.
    pub async fn get(&self, key: impl Into<Key>) -> Result<Buffer> {
        let got = only(self.read(&mut [Get::bytes(key)]).await)?;
        got.buffer.ok_or_else(|| invalid!("the read had a target of its own"))
    }

    /// Reads part or all of a tensor, from whichever shards hold it.
    pub async fn get_tensor(&self, key: impl Into<Key>, selection: Selection) -> Result<Tensor> {
        let got = only(self.read(&mut [Get::tensor(key, selection)]).await)?;
        got.into_tensor().ok_or_else(|| invalid!("the read had a target of its own"))
    }

    /// Writes a batch, and says of each item whether it was stored: false means that it already existed.
    /// Each item succeeds or fails alone, and becomes visible only when all its replicas are in place.
    pub async fn write(&self, puts: &[Put<'_>], options: &PutOptions) -> Vec<Result<bool>> {
        match self.core.begin(puts.len()) {
            Ok(call) => write(call, puts, options).await,
            Err(error) => fail_all(puts.len(), error),
        }
    }

    /// Reads a batch. Each item succeeds or fails alone, and a success is exactly one committed value.
    pub async fn read(&self, gets: &mut [Get<'_>]) -> Vec<Result<Got>> {
        match self.core.begin(gets.len()) {
            Ok(call) => read(call, gets).await,
            Err(error) => fail_all(gets.len(), error),
        }
    }

    /// Sets room aside for values of the given sizes. Readers find each key incomplete until it is
    /// [committed](Self::commit), and of several writers of one key the first to commit wins.
    pub async fn stage(&self, items: &[(Key, u64)], options: &PutOptions) -> Vec<Result<Staged>> {
        match self.core.begin(items.len()) {
            Ok(call) => staged::stage(call, items, options).await,
            Err(error) => fail_all(items.len(), error),
        }
    }

    /// Copies bytes into staged values, and returns how many each item had. After a failed fill, its value
    /// can no longer be committed.
    pub async fn fill(&self, fills: &[Fill<'_>]) -> Vec<Result<u64>> {
        match self.core.begin(fills.len()) {
            Ok(call) => staged::fill(call, fills).await,
            Err(error) => fail_all(fills.len(), error),
        }
    }

    /// Fills whatever has not been written with zeros.
    #[doc(hidden)]
    pub async fn pad(&self, staged: &[&Staged]) {
        if let Ok(call) = self.core.begin(staged.len()) {
            staged::pad(call, staged).await;
        }
    }

    /// Publishes staged values, and says of each whether it was stored: false means that the key already
    /// existed. One with bytes that were never written is refused. Either way they have ended.
    pub async fn commit(&self, staged: &[&Staged]) -> Vec<Result<bool>> {
        match self.core.begin(staged.len()) {
            Ok(call) => staged::commit(call, staged).await,
            Err(error) => fail_all(staged.len(), error),
        }
    }

    /// Discards staged values. Unlike dropping them, it frees their keys before it returns. Their memory
    /// comes back once every value that was staged in the same call has ended.
    pub async fn abort(&self, staged: &[&Staged]) -> Result<()> {
        let reserved = staged::discard(staged);
        staged::unreserve(self.core.begin(staged.len())?, reserved).await
    }

    /// Leases what each key holds now, for `ttl` or else the master's lease time.
    pub async fn lease(
        &self,
        keys: impl IntoIterator<Item = impl Into<Key>>,
        ttl: Option<Duration>,
    ) -> Result<Vec<Result<Lease>>> {
        let (call, keys) = self.core.begin_with_keys(keys)?;
        lease::take(call, keys, ttl.unwrap_or_else(|| call.view.lease_ttl())).await
    }

    /// Ends leases now.
    pub async fn release(&self, leases: &[&Lease]) -> Result<()> {
        lease::release(self.core.begin(leases.len())?, leases).await
    }

    /// Whether each key holds a whole value, on nodes that answer. Those that do are leased: they are not evicted until this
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
        Ok(self
            .presence(keys, lease)
            .await?
            .into_iter()
            .map(|presence| presence == Presence::Readable)
            .collect())
    }

    /// Like `probe`, but it tells a missing key from one that is out of reach.
    #[doc(hidden)]
    pub async fn presence(
        &self,
        keys: impl IntoIterator<Item = impl Into<Key>>,
        lease: bool,
    ) -> Result<Vec<Presence>> {
        let (call, keys) = self.core.begin_with_keys(keys)?;
        keys::presence(call, keys, lease, false).await
    }

    /// Like `exists`, and what is on disks starts moving to memory.
    #[doc(hidden)]
    pub async fn exists_and_prefetch(
        &self,
        keys: impl IntoIterator<Item = impl Into<Key>>,
    ) -> Result<Vec<bool>> {
        let (call, keys) = self.core.begin_with_keys(keys)?;
        let answers = keys::presence(call, keys, true, true).await?;
        Ok(answers.into_iter().map(|presence| presence == Presence::Readable).collect())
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
        let (call, keys) = self.core.begin_with_keys(keys)?;
        keys::stat(call, keys, lease).await
    }

    /// The keys that start with `prefix`, in order. A long list is fetched in pages, each with its own
    /// timeout, so it may or may not show changes made meanwhile.
    pub async fn list(&self, prefix: impl Into<Key>) -> Result<Vec<Key>> {
        self.pages(prefix.into()).try_concat().await
    }

    /// Like `list`, but a page at a time.
    #[doc(hidden)]
    pub fn pages(&self, prefix: Key) -> impl Stream<Item = Result<Vec<Key>>> + use<> {
        stream::try_unfold(Some((self.core.clone(), prefix, None)), async |next| {
            let Some((client, prefix, after)): Option<(ClientCore, Key, Option<Key>)> = next else {
                return Ok(None);
            };
            if !prefix.as_bytes().is_empty() {
                prefix.check().map_err(Error::InvalidArgument)?;
            }
            let call = client.begin(0)?;
            let Page { keys, after } = call.catalog.list(&prefix, after, call.deadline).await?;
            Ok(Some((keys, after.map(|after| (client, prefix, Some(after))))))
        })
    }

    /// Removes each key with all its shards, and says whether it existed.
    pub async fn remove(
        &self,
        keys: impl IntoIterator<Item = impl Into<Key>>,
        removal: Removal,
    ) -> Result<Vec<Result<bool>>> {
        let (call, keys) = self.core.begin_with_keys(keys)?;
        Ok(keys::remove(call, keys, Spared { leased: removal == Removal::UnlessLeased, ..Spared::default() })
            .await)
    }

    /// Removes those of the keys that this client wrote and nobody has leased, or only their replicas on
    /// one node.
    #[doc(hidden)]
    pub async fn remove_own(
        &self,
        keys: impl IntoIterator<Item = impl Into<Key>>,
        node: Option<&str>,
    ) -> Result<Vec<Result<bool>>> {
        let (call, keys) = self.core.begin_with_keys(keys)?;
        let peers = call.view.peers();
        let named = |name| {
            peers
                .values()
                .find(|peer| peer.info.name == name)
                .ok_or_else(|| invalid!("no node is called {name:?}"))
        };
        let outside = node.map(named).transpose()?.map(|peer| peer.id);
        Ok(keys::remove(call, keys, Spared { leased: true, foreign: true, outside }).await)
    }

    /// Removes the keys that start with `prefix`, a page at a time, and returns how many it removed.
    pub async fn remove_prefix(&self, prefix: impl Into<Key>, removal: Removal) -> Result<u64> {
        let (mut pages, mut removed) = (pin!(self.pages(prefix.into())), 0);
        let remove_all = async {
            while let Some(page) = pages.try_next().await? {
                for result in self.remove(page, removal).await? {
                    removed += u64::from(!matches!(result, Err(Error::Leased(_))) && result?);
                }
            }
            Ok::<_, Error>(())
        };
        match remove_all.await {
            Err(error) if removed > 0 => Err(error.after_change()),
            ended => ended.map(|()| removed),
        }
    }

    /// Gives a key one more replica, on the node with this name, unless it has one there.
    pub async fn copy_to(&self, key: impl Into<Key>, node: &str) -> Result<()> {
        let (call, mut keys) = self.core.begin_with_keys([key])?;
        relocate(call, keys.swap_remove(0), None, node).await
    }

    /// Moves a key's replica from one named node to another. The key stays readable throughout.
    pub async fn move_to(&self, key: impl Into<Key>, from: &str, to: &str) -> Result<()> {
        if from == to {
            return Err(invalid!("a replica cannot be moved from node {from:?} to itself"));
        }
        let (call, mut keys) = self.core.begin_with_keys([key])?;
        relocate(call, keys.swap_remove(0), Some(from), to).await
    }
}

/// The result of a batch of one.
fn only<T>(mut results: Vec<Result<T>>) -> Result<T> {
    results.swap_remove(0)
}

fn fail_all<T>(count: usize, error: Error) -> Vec<Result<T>> {
    (0..count).map(|_| Err(error.clone())).collect()
}
