//! The actor that makes the replicas which the leader assigns to this node.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use shardwell_store::{catalog::Outcome, repair::Job};
use tokio::time::{Instant, sleep_until};

use super::{Core, ERRAND_TIMEOUT, NodeConfig};
use crate::{Client, Config, Result, masters::ask, protocol::Setback, supervise::Role};

/// After a batch in which nothing could be copied. The leader will assign it again.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);

/// The leader has jobs for this node.
pub(super) struct Wake;

pub(super) struct Repairer(pub Arc<Core>);

impl Core {
    /// Boxed, because starting a client can start a node, which has a repairer.
    pub(super) fn client(&self) -> BoxFuture<'_, Result<&Client>> {
        Box::pin(self.client.get_or_try_init(async || {
            let config = Config::cluster(self.masters.addresses().join(","));
            let NodeConfig { transport, rdma_devices, env, .. } = self.config.clone();
            let config = Config { timeout: ERRAND_TIMEOUT, transport, rdma_devices, env, ..config };
            let client = Client::start(config).await?;
            client.adopt(self.memory.clone());
            self.disk.iter().for_each(|disk| client.adopt(disk.memory.clone()));
            Ok(client)
        }))
    }

    /// Makes a replica that a client has asked for. The client waits, so it is not held to the repair rate.
    pub(super) async fn copy(&self, job: Job) -> Result<Outcome, Setback> {
        let ends = async { self.client().await?.replicate(&self.memory, &[job]).await };
        ends.await.map_err(|_| Setback::Unreachable)?[0]
    }
}

impl Repairer {
    async fn work(&self) -> Result<()> {
        let core = &*self.0;
        while let Some(node) = core.memory.incarnation() {
            let client = core.client().await?;
            let jobs = ask!(core.masters, Instant::now() + ERRAND_TIMEOUT, take_repairs(node))?;
            if jobs.is_empty() {
                break;
            }
            let began = Instant::now();
            let ends = client.replicate(&core.memory, &jobs).await?;
            let copied = jobs.iter().zip(ends).filter(|(_, end)| end.is_ok());
            let pause = match copied.map(|(job, _)| job.source.size).sum::<u64>() {
                0 => PAUSE_AFTER_FAILURE,
                bytes => Duration::from_secs_f64(bytes as f64 / core.config.repair_rate as f64),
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
            tracing::warn!(%error, "repair is held up");
            sleep_until(Instant::now() + PAUSE_AFTER_FAILURE).await;
        }
    }
}
