//! A client's lifetime, and the admission of its calls.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use shardwell_store::{Key, limits::MAX_BATCH};
use tokio::time::Instant;

use super::{
    Call, Config, call::CallState, kv::KnownModels, opened::OpenedSteps, read::Prefetcher,
    weights::state::WeightsState, write::Pipeline,
};
use crate::{
    Error, Result, Transport,
    cluster::{LeaderClient, masters_of_node},
    data::{Connection, Heartbeat},
    deadline::deadline_after,
    embedded::Embedded,
    error::invalid,
    supervise::Supervised,
};

/// What a [`Client`](crate::Client) is behind its methods. The last clone stops the background work.
#[derive(Clone)]
pub(super) struct ClientCore {
    pub connection: Arc<Connection>,
    /// The limit for each call.
    pub timeout: Duration,
    lifetime: Arc<Lifetime>,
}

struct Lifetime {
    is_closed: AtomicBool,
    opened_steps: OpenedSteps,
    known_models: KnownModels,
    weights: WeightsState,
    call_state: Arc<CallState>,
    pipeline: Pipeline,
    background: Mutex<Option<(Heartbeat, Embedded, [Supervised; 2])>>,
}

impl ClientCore {
    /// Boxed, so that this is compiled here, and not again in each crate that starts a client.
    #[inline(never)]
    pub fn start(config: Config) -> BoxFuture<'static, Result<Self>> {
        Box::pin(Self::connect(config))
    }

    async fn connect(config: Config) -> Result<Self> {
        let chosen = config.transport.or(config.masters.is_none().then_some(Transport::Auto));
        let devices = if config.masters.is_some() { config.rdma_devices.as_deref() } else { Some("none") };
        let (transport, nics) = config.env.paths(chosen, devices)?;
        config.check()?;
        let namespace =
            config.namespace.as_deref().unwrap_or_default().parse().map_err(Error::InvalidArgument)?;

        let mut embedded = Embedded::default();
        let weights = WeightsState::new(&config, transport);
        let (env, mut masters) = match &config.masters {
            Some(masters) => (config.env.clone().secured(&config.access)?, masters.clone()),
            None => embedded.start_master(config.env.random()).await?,
        };
        let deadline = deadline_after(config.timeout);
        if config.through_node {
            masters = masters_of_node(env.network.clone(), &masters, deadline).await?;
        }
        // The session comes first: it fails fast on a wrong address, before any memory is set aside.
        let leader = LeaderClient::new(env.network.clone(), &masters)?;
        let (connection, heartbeat) =
            Connection::open(leader, namespace, (transport, nics), env.clone(), deadline).await?;
        if config.memory > 0 {
            connection.view.adopt(embedded.start_node(&config, &masters, transport, env).await?);
        }
        if config.memory > 0 || connection.view.peers().is_empty() {
            let own_link = connection.catalog.reconnected();
            connection.view.update(&own_link.cluster_map(deadline_after(config.timeout)).await?);
        }
        let (prefetcher, prefetching) = Prefetcher::start(&connection).await?;
        let call_state = Arc::new(CallState { last_write_repeated: false.into(), prefetcher });
        let (pipeline, pipelining) = Pipeline::start(&connection, call_state.clone()).await?;
        let lifetime = Lifetime {
            is_closed: false.into(),
            opened_steps: OpenedSteps::default(),
            known_models: KnownModels::default(),
            weights,
            call_state,
            pipeline,
            background: Mutex::new(Some((heartbeat, embedded, [prefetching, pipelining]))),
        };
        Ok(Self { connection: Arc::new(connection), timeout: config.timeout, lifetime: Arc::new(lifetime) })
    }

    pub async fn close(&self, timeout: Duration) {
        self.lifetime.is_closed.store(true, Relaxed);
        let background = self.lifetime.background.lock().take();
        let Some((heartbeat, mut embedded, actors)) = background else { return };
        let deadline = deadline_after(timeout);
        self.lifetime.pipeline.close(deadline).await;
        drop(actors);
        let timeout = deadline.saturating_duration_since(Instant::now());
        self.lifetime.weights.close().await;
        futures::join!(self.connection.close(heartbeat, timeout), embedded.withdraw_node(timeout));
        embedded.stop_master().await;
    }

    pub fn opened_steps(&self) -> &OpenedSteps {
        &self.lifetime.opened_steps
    }

    pub fn known_models(&self) -> &KnownModels {
        &self.lifetime.known_models
    }

    pub fn pipeline(&self) -> &Pipeline {
        &self.lifetime.pipeline
    }

    pub fn weights(&self) -> &WeightsState {
        &self.lifetime.weights
    }

    /// The same client over another view of its session.
    pub fn over(&self, connection: Connection) -> Self {
        Self { connection: Arc::new(connection), ..self.clone() }
    }

    /// Admits a call of `items` items.
    pub fn begin(&self, items: usize) -> Result<Call<'_>> {
        self.begin_within(items, self.timeout)
    }

    pub fn begin_within(&self, items: usize, timeout: Duration) -> Result<Call<'_>> {
        if self.lifetime.is_closed.load(Relaxed) {
            return Err(Error::Closed);
        }
        if items > MAX_BATCH {
            return Err(invalid!("a batch has {items} items; the limit is {MAX_BATCH}"));
        }
        Ok(Call::new(&self.connection, &self.lifetime.call_state, deadline_after(timeout), timeout))
    }

    /// Admits a call that one bad key fails as a whole.
    pub fn begin_with_keys(
        &self,
        keys: impl IntoIterator<Item = impl Into<Key>>,
    ) -> Result<(Call<'_>, Vec<Key>)> {
        let keys: Vec<Key> = keys.into_iter().map(Into::into).collect();
        let call = self.begin(keys.len())?;
        keys.iter().try_for_each(Key::check).map_err(Error::InvalidArgument)?;
        Ok((call, keys))
    }
}
