//! Routing queries for prompts.

use futures::future::{OptionFuture, try_join_all};
use shardwell_store::Key;

use super::{KnownModels, KvCache, KvModel, KvNames, Prompt, names::longest};
use crate::{
    Error, Result,
    client::{
        Call, Route,
        routing::{self, Chain},
    },
};

/// A link is a chunk, with a key for each stack of each stage.
struct Chunks {
    names: KvNames,
    tokens: usize,
}

impl Chain for Chunks {
    fn link(&self) -> (usize, usize) {
        (self.names.stacks(), self.tokens)
    }

    fn longest(&self, present: &[bool]) -> usize {
        longest(&self.names.whole_prefixes(present))
    }

    fn needs(&self, position: usize, links: usize) -> bool {
        self.names.needs(position % self.names.stacks(), position / self.names.stacks(), links)
    }
}

pub(in crate::client) async fn route_cache(
    call: Call<'_>,
    cache: &KvCache,
    prompt: Prompt<'_>,
) -> Result<Route> {
    let chunks = Chunks { names: cache.names.clone(), tokens: cache.chunk_tokens() };
    routing::route(call, cache.keys(prompt)?, &chunks).await
}

/// Engines of one name may differ, as during a weight update. The answer is for those that have the longest prefix.
pub(in crate::client) async fn route_model(
    call: Call<'_>,
    known: &KnownModels,
    model: &str,
    prompt: Prompt<'_>,
) -> Result<Route> {
    let (kinds, is_fresh) = match known.recall(&call.catalog, model) {
        Some(recalled) => recalled,
        None => (known.fetch(&call.catalog, model, call.deadline).await?, true),
    };
    // The refresh runs beside the lookups, so that the query still takes one trip.
    let refresh = OptionFuture::from((!is_fresh).then(|| known.fetch(&call.catalog, model, call.deadline)));
    let (routes, _) =
        futures::join!(try_join_all(kinds.iter().map(|kind| route_kind(call, kind, prompt))), refresh);
    routes?.into_iter().rev().max_by_key(|route| route.cached).ok_or_else(Error::mismatched_answer)
}

async fn route_kind(call: Call<'_>, kind: &KvModel, prompt: Prompt<'_>) -> Result<Route> {
    let (prompt, names) = (kind.prompt(prompt)?, KvNames::of_all(&kind.stages));
    names.check_len(prompt.hashes.len())?;
    let by_stage = kind.stages.iter().map(|stage| stage.keys(&prompt)).collect::<Result<Vec<_>>>()?;
    let of_chunk = |chunk: usize| {
        let stages = kind.stages.iter().zip(&by_stage);
        stages.flat_map(move |(stage, keys)| keys[chunk * stage.stacks()..][..stage.stacks()].iter().cloned())
    };
    let keys: Vec<Key> = (0..prompt.hashes.len()).flat_map(of_chunk).collect();
    routing::route(call, keys, &Chunks { names, tokens: kind.chunk_tokens as usize }).await
}
