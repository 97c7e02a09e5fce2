//! The actor that makes the replicas which the leader assigns to this node.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use tokio::time::{Instant, sleep_until};

use super::{Core, ERRAND_TIMEOUT};
use crate::{Client, Config, Result, Transport, masters::ask, supervise::Role};

/// After a batch in which nothing could be copied. The leader will assign it again.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);

/// The leader has jobs for this node.
pub(super) struct Wake;

pub(super) struct Repairer {
    core: Arc<Core>,
    /// Started by the first job, since most nodes never get one.
    client: Option<Client>,
}

impl Repairer {
    pub fn new(core: Arc<Core>) -> Self {
        Self { core, client: None }
    }

    /// Boxed, because starting a client can start a node, which has a repairer.
    fn connect(core: &Core) -> BoxFuture<'_, Result<Client>> {
        let config = Config::cluster(core.masters.addresses().join(","));
        let config = Config {
            timeout: ERRAND_TIMEOUT,
            transport: Some(Transport::Auto),
            env: core.env.clone(),
            ..config
        };
        Box::pin(
            async move { Client::start(config).await.inspect(|client| client.adopt(core.memory.clone())) },
        )
    }

    async fn work(&mut self) -> Result<()> {
        while let Some(node) = self.core.memory.incarnation() {
            let client = match &self.client {
                Some(client) => client,
                None => self.client.insert(Self::connect(&self.core).await?),
            };
            let jobs = ask!(self.core.masters, Instant::now() + ERRAND_TIMEOUT, take_repairs(node))?;
            if jobs.is_empty() {
                break;
            }
            let began = Instant::now();
            let pause = match client.replicate(&self.core.memory, jobs).await? {
                0 => PAUSE_AFTER_FAILURE,
                bytes => Duration::from_secs_f64(bytes as f64 / self.core.repair_rate as f64),
            };
            sleep_until(began + pause).await;
        }
        Ok(())
    }
}

impl Role for Repairer {
    type Message = Wake;
    const NAME: &'static str = "node's repairer";

    async fn handle(&mut self, _: Wake) {
        if let Err(error) = self.work().await {
            tracing::warn!("repair is held up: {error}");
            sleep_until(Instant::now() + PAUSE_AFTER_FAILURE).await;
        }
    }
}
