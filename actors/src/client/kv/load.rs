//! Fills an engine's blocks from the chunks of a prefix.

use std::{ops::Range, time::Duration};

use shardwell_store::{Found, Key, limits::MAX_TTL};

use super::{
    HashedPrompt, KvCache, KvNames, Pages, Prompt, by_chunk,
    fill::{Wanted, fill, fill_from_fp8},
    lookup::{find_chunks, longest_prefix, needed},
    pages::Planes,
};
use crate::{
    Error, Lease, Result, TensorTarget,
    client::{Call, lease, read::Locations, targets::TargetClaim},
    error::invalid,
    statistics::Counter,
};

/// A prefix that is loaded in parts has this long, if the client's timeout is shorter.
const SHORTEST_HOLD: Duration = Duration::from_secs(60);

/// The longest cached prefix of a prompt, held against eviction until it is released or dropped.
#[derive(Debug)]
pub struct KvPrefix {
    tokens: usize,
    /// One for each key.
    leases: Vec<Result<Lease>>,
    names: KvNames,
}

impl KvPrefix {
    /// Its length, which is a number of whole chunks.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    pub(crate) fn check(
        &self,
        cache: &KvCache,
        tensors: &[TensorTarget<'_>],
        tables: &[&[i64]],
    ) -> Result<()> {
        if self.names != cache.names {
            return Err(invalid!("the prefix was found for another model or layout"));
        }
        cache.check_targets(tensors, tables, self.tokens / cache.chunk_tokens())
    }
}

/// Where the keys of a prefix of `chunks` chunks are.
#[derive(Clone, Copy)]
enum Chunks<'a> {
    Found { keys: &'a [Key], found: &'a [Option<Found>], chunks: usize },
    Held(&'a KvPrefix),
}

/// Finds the longest prefix and loads it. Returns its length in tokens.
pub(in crate::client) async fn restore(
    call: Call<'_>,
    cache: &KvCache,
    tensors: &[TensorTarget<'_>],
    prompt: Prompt<'_>,
    tables: &[&[i64]],
) -> Result<usize> {
    let (keys, layers) = (cache.keys(prompt)?, 0..cache.layers());
    let found = find_chunks(call, keys.clone()).await?;
    let chunks = longest_prefix(call, cache, found.iter().map(Option::as_ref));
    cache.check_targets(tensors, tables, chunks)?;
    let source = Chunks::Found { keys: &keys, found: &found, chunks };
    match all_filled(fill_blocks(call, cache, tensors, source, tables, 0..chunks, &layers).await?) {
        // Holding a prefix costs a second trip, so it is left for when a chunk has gone in between.
        Err(Error::Unavailable(_)) => {}
        filled => {
            count_misses(call, cache, chunks, keys.len());
            return filled.map(|()| chunks * cache.chunk_tokens());
        }
    }
    let prefix = open(call, cache, prompt).await?;
    let loaded = load(call, cache, tensors, &prefix, tables, layers).await;
    release(call, &prefix).await.ok();
    loaded.map(|()| prefix.tokens)
}

pub(in crate::client) async fn open(call: Call<'_>, cache: &KvCache, prompt: Prompt<'_>) -> Result<KvPrefix> {
    let keys = cache.keys(prompt)?;
    let leases = hold_chunks(call, keys.clone()).await?;
    let found = || leases.iter().map(|lease| lease.as_ref().ok()?.found());
    let chunks = longest_prefix(call, cache, found());
    call.prefetch(needed(&cache.names, chunks, keys.iter().zip(found())));
    count_misses(call, cache, chunks, leases.len());
    Ok(KvPrefix { tokens: chunks * cache.chunk_tokens(), leases, names: cache.names.clone() })
}

/// Holds what there is of a whole prompt. A chunk that is missing fails when it is loaded.
pub(crate) async fn open_hashed(call: Call<'_>, cache: &KvCache, prompt: &HashedPrompt) -> Result<KvPrefix> {
    let leases = hold_chunks(call, cache.names.keys(prompt)?).await?;
    Ok(KvPrefix { tokens: prompt.hashes.len() * cache.chunk_tokens(), leases, names: cache.names.clone() })
}

pub(in crate::client) async fn load(
    call: Call<'_>,
    cache: &KvCache,
    tensors: &[TensorTarget<'_>],
    prefix: &KvPrefix,
    tables: &[&[i64]],
    layers: Range<usize>,
) -> Result<()> {
    prefix.check(cache, tensors, tables)?;
    let chunks = 0..prefix.tokens / cache.chunk_tokens();
    all_filled(load_chunks(call, cache, tensors, prefix, tables, chunks, &layers).await?)
}

/// Returns the bytes that it loaded of each of `chunks`. The caller has [checked](KvPrefix::check) the prefix.
pub(crate) async fn load_chunks(
    call: Call<'_>,
    cache: &KvCache,
    tensors: &[TensorTarget<'_>],
    prefix: &KvPrefix,
    tables: &[&[i64]],
    chunks: Range<usize>,
    layers: &Range<usize>,
) -> Result<Vec<Result<u64>>> {
    fill_blocks(call, cache, tensors, Chunks::Held(prefix), tables, chunks, layers).await
}

pub(crate) async fn release(call: Call<'_>, prefix: &KvPrefix) -> Result<()> {
    lease::release(call, &Vec::from_iter(prefix.leases.iter().flatten())).await
}

async fn hold_chunks(call: Call<'_>, keys: Vec<Key>) -> Result<Vec<Result<Lease>>> {
    lease::take(call, keys, call.timeout.clamp(SHORTEST_HOLD, MAX_TTL)).await
}

/// Each key that is loaded counts as a hit, so each key beyond a prefix of `chunks` chunks counts as a miss.
fn count_misses(call: Call<'_>, cache: &KvCache, chunks: usize, keys: usize) {
    call.counters.add(Counter::Misses, (keys - chunks * cache.stacks.len()) as u64);
}

async fn fill_blocks(
    call: Call<'_>,
    cache: &KvCache,
    tensors: &[TensorTarget<'_>],
    source: Chunks<'_>,
    tables: &[&[i64]],
    chunks: Range<usize>,
    layers: &Range<usize>,
) -> Result<Vec<Result<u64>>> {
    let prefix_chunks = match source {
        Chunks::Found { chunks, .. } => chunks,
        Chunks::Held(prefix) => prefix.tokens / cache.chunk_tokens(),
    };
    let planes = cache.stacks.iter().map(|stack| Planes::new(stack, tensors, layers));
    let planes = planes.collect::<Result<Vec<_>>>()?;
    let (mut wanted, mut missing) = (Vec::new(), Vec::new());
    for (number, (stack, planes)) in cache.stacks.iter().zip(&planes).enumerate() {
        let is_counted = stack.planes.iter().all(|(layer, _)| *layer >= layers.start);
        for chunk in chunks.clone().filter(|chunk| cache.names.needs(number, *chunk, prefix_chunks)) {
            let pages = Pages { planes, blocks: stack.blocks(tables[stack.table], chunk) };
            let position = chunk * cache.stacks.len() + number;
            let (key, locations) = match source {
                _ if pages.bytes() == 0 => continue,
                Chunks::Found { keys, found, .. } => {
                    (&keys[position], Locations::FirstAttempt(&found[position..=position]))
                }
                Chunks::Held(prefix) => match &prefix.leases[position] {
                    Ok(lease) => (lease.key(), Locations::Leased(lease)),
                    Err(error) => {
                        missing.push((chunk, Err(error.clone())));
                        continue;
                    }
                },
            };
            let stored = &cache.stored_stacks()[number];
            wanted.push(Wanted { chunk, key, locations, is_counted, stored, pages });
        }
    }
    let _claim = TargetClaim::on(tensors).wait(call.deadline).await?;
    let filled = match cache.is_fp8() {
        true => Box::pin(fill_from_fp8(call, &wanted)).await?,
        false => fill(call, wanted.iter().map(|wanted| (wanted, Pages { ..wanted.pages })).collect()).await,
    };
    Ok(by_chunk(chunks, wanted.iter().map(|wanted| wanted.chunk).zip(filled).chain(missing)))
}

fn all_filled(chunks: Vec<Result<u64>>) -> Result<()> {
    chunks.into_iter().try_for_each(|bytes| bytes.map(drop))
}
