//! Finds the longest cached prefix of a prompt.

use shardwell_store::{Found, Key, Touch, catalog::Mode};
use shardwell_tensor::{Selection, assemble, kv::Stack};

use super::{HashedPrompt, KvCache, KvNames, Prompt, names::longest};
use crate::{
    Error, Result,
    client::Call,
    cluster::{Peer, has_replicas},
    statistics::Counter,
};

/// What a lookup by an engine's hashes found.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct KvHit {
    /// The length of the longest prefix that can be loaded.
    pub chunks: usize,
    /// Whether some chunk was passed over for its age.
    pub saw_old: bool,
}

/// Whether a key has these heads of a stack's chunk.
pub(super) fn covers(stack: &Stack, found: Option<&Found>, heads: &Selection) -> bool {
    let parts = found.filter(|found| !found.is_staged()).into_iter().flat_map(|found| &found.parts);
    let shards: Vec<_> = parts.filter_map(|part| part.tensor.as_deref()).collect();
    shards.iter().all(|shard| stack.matches(shard)) && assemble(&shards, heads).is_ok()
}

/// In chunks, on nodes that can be read.
pub(super) fn longest_prefix<'f>(
    call: Call<'_>,
    cache: &KvCache,
    found: impl Iterator<Item = Option<&'f Found>>,
) -> usize {
    let doubted = call.view.has_doubts().then(|| call.view.peers());
    let is_readable =
        |found: &&Found| doubted.as_ref().is_none_or(|peers| has_replicas(found, peers, Peer::is_readable));
    let stored = cache
        .stored_stacks()
        .iter()
        .cycle()
        .zip(found)
        .map(|(stack, found)| covers(stack, found.filter(is_readable), &Selection::default()));
    longest(&cache.names.whole_prefixes(&stored.collect::<Vec<_>>()))
}

/// The tokens in the longest prefix that has the heads of all ranks.
pub(in crate::client) async fn lookup(call: Call<'_>, cache: &KvCache, prompt: Prompt<'_>) -> Result<usize> {
    let keys = cache.keys(prompt)?;
    let found = find_chunks(call, keys.clone()).await?;
    let chunks = longest_prefix(call, cache, found.iter().map(Option::as_ref));
    call.prefetch(needed(&cache.names, chunks, keys.iter().zip(found.iter().map(Option::as_ref))));
    count_lookup(call, chunks * cache.stacks.len(), found.len());
    Ok(chunks * cache.chunk_tokens())
}

/// The longest prefix that all pipeline stages have, on nodes that answer, in values from `oldest_version` on.
pub(crate) async fn lookup_hashed(
    call: Call<'_>,
    stages: &[KvNames],
    prompt: &HashedPrompt,
    oldest_version: u64,
) -> Result<KvHit> {
    let keys = stages.iter().map(|stage| stage.keys(prompt)).collect::<Result<Vec<_>>>()?.concat();
    let (found, peers) = call.locate(keys.clone(), Touch::Read(call.catalog.writer()), call.deadline).await?;
    let is_usable = |found: &Found| {
        found.version >= oldest_version && found.is_complete() && has_replicas(found, &peers, Peer::answers)
    };
    let stored: Vec<_> = found.iter().map(|found| found.as_ref().is_some_and(is_usable)).collect();
    let (mut whole, mut rest) = (vec![true; prompt.hashes.len()], &stored[..]);
    for stage in stages {
        let own = rest.split_off(..stage.stacks() * whole.len()).ok_or_else(Error::mismatched_answer)?;
        whole.iter_mut().zip(stage.whole_prefixes(own)).for_each(|(all, this)| *all &= this);
    }
    let saw_old = found.iter().flatten().any(|found| found.version < oldest_version);
    let (chunks, mut values) = (longest(&whole), keys.iter().zip(found.iter().map(Option::as_ref)));
    let mut wanted = Vec::new();
    for stage in stages.iter().filter(|_| call.view.has_disks()) {
        wanted.extend(needed(stage, chunks, values.by_ref().take(stage.stacks() * whole.len())));
    }
    call.prefetch(wanted.into_iter());
    count_lookup(call, chunks * stages.iter().map(KvNames::stacks).sum::<usize>(), found.len());
    Ok(KvHit { chunks, saw_old })
}

/// Those of a prompt's keys and values that a load of its first `chunks` chunks reads.
pub(super) fn needed<'f>(
    names: &KvNames,
    chunks: usize,
    values: impl Iterator<Item = (&'f Key, Option<&'f Found>)>,
) -> impl Iterator<Item = (&'f Key, &'f Found)> {
    let is_needed =
        move |position: usize| names.needs(position % names.stacks(), position / names.stacks(), chunks);
    values
        .enumerate()
        .filter_map(move |(position, (key, found))| Some((key, found.filter(|_| is_needed(position))?)))
}

/// A version above that of every value so far, and below that of any later one. Nothing is stored.
pub(crate) async fn next_version(call: Call<'_>) -> Result<u64> {
    let (ticket, key) = (call.catalog.tickets().open(), format!("kv/clock/{:x}", call.env.random()));
    let reserved = call
        .catalog
        .reserve(ticket.ticket, vec![(key.into(), 1)], Mode::Create, call.deadline)
        .await
        .swap_remove(0)?;
    call.catalog.unreserve(vec![(ticket.ticket, None)], call.deadline).await?;
    Some(reserved.version).filter(|version| *version > 0).ok_or_else(Error::mismatched_answer)
}

/// This counts as a use of the chunks, in which the first are the last to be evicted.
pub(crate) async fn find_chunks(call: Call<'_>, keys: Vec<Key>) -> Result<Vec<Option<Found>>> {
    call.catalog.lookup(keys, Touch::Read(call.catalog.writer()), call.deadline).await
}

/// A lookup counts as `exists` does. A key beyond the usable prefix is absent, whatever it holds.
fn count_lookup(call: Call<'_>, usable_keys: usize, keys: usize) {
    call.counters.add(Counter::Found, usable_keys as u64);
    call.counters.add(Counter::Absent, (keys - usable_keys) as u64);
}
