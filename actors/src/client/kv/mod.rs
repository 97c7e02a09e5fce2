//! Saves and restores an engine's paged KV cache by token ids and block ids.

mod cache;
mod pages;

use std::{ops::Range, time::Duration};

pub use cache::{KvCache, KvOptions, Prompt};
pub(super) use pages::Pages;
use pages::Planes;
use shardwell_store::{Found, Key, Touch, limits::MAX_TTL};
use shardwell_tensor::{Selection, assemble, kv::Stack};

use super::{Client, Get, Lease, Put, PutOptions, TensorSource, TensorTarget};
use crate::{Error, Result, error::invalid};

/// A prefix that is loaded layer by layer has this long, if the client's timeout is shorter.
const SHORTEST_HOLD: Duration = Duration::from_secs(60);

/// The longest cached prefix of a prompt, held against eviction until it is released or dropped.
#[derive(Debug)]
pub struct KvPrefix {
    tokens: usize,
    /// One for each key.
    leases: Vec<Option<Lease>>,
    cache: blake3::Hash,
}

impl KvPrefix {
    /// Its length, which is a number of whole chunks.
    pub fn tokens(&self) -> usize {
        self.tokens
    }
}

/// What says where a chunk is.
enum Source<'a> {
    Found(&'a [Option<Found>]),
    Leased(&'a Lease),
}

fn covers(stack: &Stack, found: Option<&Found>, heads: &Selection) -> bool {
    let parts = found.filter(|found| !found.is_staged()).into_iter().flat_map(|found| &found.parts);
    let shards: Vec<_> = parts.filter_map(|part| part.tensor.as_deref()).collect();
    shards.iter().all(|shard| stack.matches(shard)) && assemble(&shards, heads).is_ok()
}

impl Client {
    /// How many of a prompt's first tokens are cached, with the heads of all ranks. It takes one trip.
    pub async fn lookup_kv(&self, cache: &KvCache, prompt: Prompt<'_>) -> Result<usize> {
        let found = self.find_chunks(cache.keys(prompt)?).await?;
        Ok(longest_prefix(cache, found.iter().map(Option::as_ref)) * cache.chunk_tokens())
    }

    /// Stores this rank's heads of a prompt's whole chunks, and returns how many tokens that added. It leaves out
    /// what is stored already, and chunks that have a block of -1. `tables` has each engine group's block ids.
    pub async fn save_kv(
        &self,
        cache: &KvCache,
        tensors: &[TensorSource<'_>],
        prompt: Prompt<'_>,
        tables: &[&[i64]],
        options: &PutOptions,
    ) -> Result<usize> {
        let (keys, stacks) = (cache.keys(prompt)?, &cache.stacks);
        cache.check(tensors, tables, keys.len() / stacks.len())?;
        let planes = stacks.iter().map(|stack| Planes::new(stack, tensors, &(0..cache.layers())));
        let (planes, found) = (planes.collect::<Result<Vec<_>>>()?, self.find_chunks(keys.clone()).await?);

        // Replacing clears away what ranks of another tensor-parallel size left half done.
        let mut options = PutOptions { replace: true, groups: Vec::new(), ..options.clone() };
        let (mut puts, mut chunks) = (Vec::new(), Vec::new());
        for (position, (key, found)) in keys.iter().zip(&found).enumerate() {
            let (chunk, number) = (position / stacks.len(), position % stacks.len());
            let (stack, blocks) =
                (&stacks[number], stacks[number].blocks(tables[stacks[number].table], chunk));
            if blocks.contains(&-1) || covers(stack, found.as_ref(), &Selection::of(&stack.shard.region)) {
                continue;
            }
            let mut fellows =
                (0..stacks.len()).filter(|other| stacks[*other].object_group == stack.object_group);
            let group = fellows.next().filter(|_| fellows.next().is_some());
            options
                .groups
                .push(group.map_or_else(|| "".into(), |first| keys[position - number + first].clone()));
            puts.push(Put::pages(key.clone(), Pages { planes: &planes[number], blocks }));
            chunks.push(chunk);
        }
        self.write(&puts, &options).await.into_iter().try_for_each(|written| written.map(drop))?;
        chunks.dedup();
        Ok(chunks.len() * cache.chunk_tokens())
    }

    /// Fills the blocks of the prefix that [`lookup_kv`](Self::lookup_kv) counts, as [`load_kv`](Self::load_kv)
    /// does, and returns its length in tokens.
    pub async fn restore_kv(
        &self,
        cache: &KvCache,
        tensors: &[TensorTarget<'_>],
        prompt: Prompt<'_>,
        tables: &[&[i64]],
    ) -> Result<usize> {
        let (keys, layers) = (cache.keys(prompt)?, 0..cache.layers());
        let found = self.find_chunks(keys.clone()).await?;
        let chunks = longest_prefix(cache, found.iter().map(Option::as_ref));
        let source = |position: usize| Some((&keys[position], Source::Found(&found[position..=position])));
        match self.fill_blocks(cache, tensors, chunks, tables, &layers, source).await {
            // Holding a prefix costs a second trip, so it is left for when a chunk has gone in between.
            Err(Error::Unavailable(_)) => {}
            filled => return filled.map(|()| chunks * cache.chunk_tokens()),
        }
        let prefix = self.open_kv(cache, prompt).await?;
        let loaded = self.load_kv(cache, tensors, &prefix, tables, layers).await;
        self.release_kv(&prefix).await.ok();
        loaded.map(|()| prefix.tokens)
    }

    /// Finds the prefix that [`lookup_kv`](Self::lookup_kv) counts, and holds it for loading.
    pub async fn open_kv(&self, cache: &KvCache, prompt: Prompt<'_>) -> Result<KvPrefix> {
        let leases = self.lease(cache.keys(prompt)?, Some(self.shared.timeout.clamp(SHORTEST_HOLD, MAX_TTL)));
        let leases: Vec<_> = leases.await?.into_iter().map(Result::ok).collect();
        let chunks = longest_prefix(cache, leases.iter().map(|lease| lease.as_ref()?.found()));
        Ok(KvPrefix { tokens: chunks * cache.chunk_tokens(), leases, cache: cache.identity() })
    }

    /// Fills the prefix's blocks in a range of layers. Blocks of -1 are left out, and so are chunks that a sliding
    /// window has left behind. After a failure the blocks' contents are undefined.
    pub async fn load_kv(
        &self,
        cache: &KvCache,
        tensors: &[TensorTarget<'_>],
        prefix: &KvPrefix,
        tables: &[&[i64]],
        layers: Range<usize>,
    ) -> Result<()> {
        if prefix.cache != cache.identity() {
            return Err(invalid!("the prefix was found for another model or layout"));
        }
        let source = |position: usize| {
            prefix.leases[position].as_ref().map(|lease| (lease.key(), Source::Leased(lease)))
        };
        self.fill_blocks(cache, tensors, prefix.tokens / cache.chunk_tokens(), tables, &layers, source).await
    }

    /// `source` takes a key's position.
    async fn fill_blocks<'s>(
        &self,
        cache: &KvCache,
        tensors: &[TensorTarget<'_>],
        chunks: usize,
        tables: &[&[i64]],
        layers: &Range<usize>,
        source: impl Fn(usize) -> Option<(&'s Key, Source<'s>)>,
    ) -> Result<()> {
        cache.check(tensors, tables, chunks)?;
        let planes = cache.stacks.iter().map(|stack| Planes::new(stack, tensors, layers));
        let (planes, mut gets) = (planes.collect::<Result<Vec<_>>>()?, Vec::new());
        for (number, (stack, planes)) in cache.stacks.iter().zip(&planes).enumerate() {
            let mut filled = vec![false; stack.page.shape()[0] as usize];
            for chunk in (0..chunks).filter(|chunk| cache.needs(stack, *chunk, chunks)) {
                let blocks = stack.blocks(tables[stack.table], chunk);
                let again =
                    |block: &&i64| **block >= 0 && std::mem::replace(&mut filled[**block as usize], true);
                if let Some(twice) = blocks.iter().find(again) {
                    return Err(invalid!(
                        "block {twice} would be filled twice; give -1 for blocks to leave out"
                    ));
                }
                let Some((key, source)) =
                    source(chunk * cache.stacks.len() + number).filter(|_| !planes.is_empty())
                else {
                    continue;
                };
                let get = Get::pages(key.clone(), Pages { planes, blocks });
                gets.push(match source {
                    Source::Found(found) => get.looked_up(found),
                    Source::Leased(lease) => get.under(lease),
                });
            }
        }
        self.read(&mut gets).await.into_iter().try_for_each(|got| got.map(drop))
    }

    /// Lets a prefix go now. Dropping it does the same, a moment later.
    pub async fn release_kv(&self, prefix: &KvPrefix) -> Result<()> {
        self.release(&Vec::from_iter(prefix.leases.iter().flatten())).await
    }

    async fn find_chunks(&self, keys: Vec<Key>) -> Result<Vec<Option<Found>>> {
        let deadline = self.begin(keys.len())?;
        self.lookup(keys, Touch::Read(self.shared.session.tickets.writer), deadline).await
    }
}

/// In chunks.
fn longest_prefix<'f>(cache: &KvCache, found: impl Iterator<Item = Option<&'f Found>>) -> usize {
    let stored = cache
        .stacks
        .iter()
        .cycle()
        .zip(found)
        .map(|(stack, found)| covers(stack, found, &Selection::default()));
    cache.longest_prefix(&stored.collect::<Vec<_>>())
}
