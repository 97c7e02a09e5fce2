//! What a router needs: the catalog's events, and where a prefix lies.

use std::time::Duration;

use shardwell_store::Key;

use super::Client;
use crate::{
    Result,
    client::{
        Event, EventOptions, Events, KvCache, Prompt, Route,
        kv::route::{route_cache, route_model},
        routing::{self, PlainChain},
    },
};

impl Client {
    /// Follows the stores, moves and removals of keys. Nothing is asked until the first [`poll`](Events::poll).
    pub fn events(&self, options: EventOptions) -> Result<Events> {
        Events::new(self.core.clone(), options)
    }

    /// [`Events::poll`] over this clone's connections, which a blocking caller's runtime needs.
    #[doc(hidden)]
    pub async fn poll_events(&self, events: &mut Events, wait: Duration) -> Result<Vec<Event>> {
        events.poll_over(&self.core, wait).await
    }

    /// For a chain of keys, each of which needs all before it: how long a prefix is stored, and what each host holds of
    /// it. It takes one trip, and neither leases a key nor makes it recent.
    pub async fn route(&self, keys: impl IntoIterator<Item = impl Into<Key>>) -> Result<Route> {
        let (call, keys) = self.core.begin_with_keys(keys)?;
        routing::route(call, keys, &PlainChain).await
    }

    /// Likewise in tokens, for a prompt to the running engines that serve a model under this name.
    pub async fn route_prompt(&self, model: &str, prompt: Prompt<'_>) -> Result<Route> {
        route_model(self.core.begin(0)?, self.core.known_models(), model, prompt).await
    }

    /// Likewise in tokens, for what [`save_kv`](Self::save_kv) has stored.
    pub async fn route_kv(&self, cache: &KvCache, prompt: Prompt<'_>) -> Result<Route> {
        route_cache(self.core.begin(0)?, cache, prompt).await
    }
}
