//! What a client remembers of how the running engines name their chunks.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use shardwell_store::Namespace;
use shardwell_transport::codec;
use tokio::time::Instant;

use super::KvModel;
use crate::{Error, Result, cluster::CatalogClient};

/// Engines report as often.
const FRESH_FOR: Duration = Duration::from_secs(2);
/// A new leader knows no engine for a moment, so what the last one said is used for this long.
const USABLE_FOR: Duration = Duration::from_secs(30);

/// The kinds of engine by namespace and model, with when the leader named them.
#[derive(Default)]
pub(in crate::client) struct KnownModels(Mutex<BTreeMap<(Namespace, String), (Instant, Kinds)>>);

type Kinds = Arc<[KvModel]>;

impl KnownModels {
    /// With whether they are fresh.
    pub(super) fn recall(&self, catalog: &CatalogClient, model: &str) -> Option<(Kinds, bool)> {
        let (heard, kinds) = self.0.lock().get(&(catalog.namespace().clone(), model.to_owned()))?.clone();
        (heard.elapsed() < USABLE_FOR).then(|| (kinds, heard.elapsed() <= FRESH_FOR))
    }

    pub(super) async fn fetch(
        &self,
        catalog: &CatalogClient,
        model: &str,
        deadline: Instant,
    ) -> Result<Kinds> {
        let (namespace, described) = (catalog.namespace(), catalog.engine_kinds(model, deadline).await?);
        let is_sound =
            |kind: &KvModel| !kind.stages.is_empty() && kind.stages.iter().all(|stage| stage.stacks() > 0);
        let kinds: Kinds =
            described.iter().filter_map(|bytes| codec::decode(bytes).ok()).filter(is_sound).collect();
        if kinds.is_empty() {
            return Err(Error::Unavailable(format!(
                "no running engine in namespace {namespace} has reported a model called {model:?}, with keys that follow \
                 from tokens"
            )));
        }
        let mut models = self.0.lock();
        models.retain(|_, (heard, _)| heard.elapsed() < USABLE_FOR);
        models.insert((namespace.clone(), model.to_owned()), (Instant::now(), kinds.clone()));
        Ok(kinds)
    }
}
