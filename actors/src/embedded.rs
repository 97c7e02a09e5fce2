//! The master and the node that a client may run inside its own process.

use std::{sync::Arc, time::Duration};

use shardwell_raft::disk::MemoryDisk;
use shardwell_transport::net::InProcess;

use crate::{
    Config, Env, Result, Transport,
    cluster::LocalNode,
    master::{Master, MasterConfig},
    node::{Node, NodeConfig, Stop},
};

const LONGEST_FAREWELL: Duration = Duration::from_secs(3);

/// Dropping it stops both abruptly.
#[derive(Default)]
pub(crate) struct Embedded {
    node: Option<Node>,
    master: Option<Master>,
}

impl Embedded {
    /// Starts a master on a network that only this process has. Returns that network and the master's address.
    pub async fn start_master(&mut self, seed: u64) -> Result<(Env, String)> {
        let env = Env::new(Arc::new(InProcess::default()), None, seed);
        let config = MasterConfig { env: env.clone(), ..MasterConfig::new("embedded:1") };
        let master = self.master.insert(Master::start_on(config, Arc::new(MemoryDisk::default())).await?);
        Ok((env, master.address().into()))
    }

    /// Lends the configured memory to the cluster of `masters`.
    pub async fn start_node(
        &mut self,
        config: &Config,
        masters: &str,
        transport: Transport,
        env: Env,
    ) -> Result<Arc<dyn LocalNode>> {
        let Config { memory, listen, advertise, name, domain, disk, rdma_devices, timeout, .. } =
            config.clone();
        let config = NodeConfig {
            listen,
            advertise,
            name,
            domain,
            disk,
            transport: Some(transport),
            rdma_devices,
            join_timeout: timeout,
            env,
            ..NodeConfig::new(masters, memory)
        };
        Ok(self.node.insert(Node::start(config).await?).as_local())
    }

    /// Saves the node's pinned and replicated objects to other nodes or to its disk, within `timeout`.
    pub async fn withdraw_node(&mut self, timeout: Duration) {
        if let (Some(node), None) = (self.node.take(), &self.master) {
            let farewell = LONGEST_FAREWELL.min(timeout / 2);
            let stop = Stop { cache: false, grace: timeout - farewell, farewell };
            node.withdraw(stop).await.unwrap_or_else(|loss| tracing::error!("{loss}"));
        }
    }

    pub async fn stop_master(self) {
        if let Some(master) = self.master {
            master.stop().await;
        }
    }
}
