//! Routing queries for prompts.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::{OptionFuture, try_join_all};
use parking_lot::Mutex;
use shardwell_store::{Key, Namespace};
use shardwell_transport::codec;
use tokio::time::Instant;

use super::{KvCache, KvModel, KvNames, Prompt, names::longest};
use crate::{
    Error, Result,
    client::{
        Call, Route,
        routing::{self, Chain},
    },
};

/// Engines report as often.
const FRESH_FOR: Duration = Duration::from_secs(2);
/// A new leader knows no engine for a moment, so what the last one said is used for this long.
const USABLE_FOR: Duration = Duration::from_secs(30);

/// How the running engines name their chunks, by namespace and model, with when the leader said so.
#[derive(Default)]
pub(in crate::client) struct KnownModels(Mutex<BTreeMap<(Namespace, String), Known>>);

type Known = (Instant, Arc<[KvModel]>);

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
    let name = (call.catalog.namespace().clone(), model.to_owned());
    let usable = known.0.lock().get(&name).filter(|(heard, _)| heard.elapsed() < USABLE_FOR).cloned();
    let (heard, kinds) = match usable {
        Some(usable) => usable,
        None => known.fetch(call, &name).await?,
    };
    // The refresh runs beside the lookups, so that the query still takes one trip.
    let refresh = OptionFuture::from((heard.elapsed() > FRESH_FOR).then(|| known.fetch(call, &name)));
    let (routes, _) =
        futures::join!(try_join_all(kinds.iter().map(|kind| route_kind(call, kind, prompt))), refresh);
    routes?.into_iter().rev().max_by_key(|route| route.cached).ok_or_else(Error::mismatched_answer)
}

impl KnownModels {
    async fn fetch(&self, call: Call<'_>, name: &(Namespace, String)) -> Result<Known> {
        let described = call.catalog.engine_kinds(&name.1, call.deadline).await?;
        let is_sound =
            |kind: &KvModel| !kind.stages.is_empty() && kind.stages.iter().all(|stage| stage.stacks() > 0);
        let kinds: Arc<[_]> =
            described.iter().filter_map(|bytes| codec::decode(bytes).ok()).filter(is_sound).collect();
        if kinds.is_empty() {
            return Err(Error::Unavailable(format!(
                "no running engine in namespace {} has reported a model called {:?}, with keys that follow from tokens",
                name.0, name.1
            )));
        }
        let (mut models, known) = (self.0.lock(), (Instant::now(), kinds));
        models.retain(|_, (heard, _)| heard.elapsed() < USABLE_FOR);
        models.insert(name.clone(), known.clone());
        Ok(known)
    }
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
