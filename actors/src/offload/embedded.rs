//! A store for one engine that has no cluster. The engine's workers may be other processes, so it listens on loopback,
//! behind a secret of its own.

use std::sync::Arc;

use shardwell_raft::disk::MemoryDisk;
use tokio::runtime::{Builder, Runtime};

use crate::{
    Access, Config, Env, Error, Result, Token, Transport,
    server::{Master, MasterConfig, Node, NodeConfig},
};

/// Its objects end with it.
pub struct EmbeddedStore {
    address: String,
    servers: Option<(Node, Master, Runtime)>,
}

impl EmbeddedStore {
    /// Takes the memory and the disk from `config`.
    pub fn start(config: &Config, token: &str) -> Result<Self> {
        let token = Token::new(token).map_err(Error::InvalidArgument)?;
        let env =
            Env::default().secured(&Access { token: Some(token), tls: Some(false), ..Access::default() })?;
        let runtime =
            Builder::new_multi_thread().worker_threads(2).thread_name("shardwell").enable_all().build()?;
        let (master, node) = runtime.block_on(async {
            let master = MasterConfig { env: env.clone(), ..MasterConfig::new("127.0.0.1:0") };
            let master = Master::start_on(master, Arc::new(MemoryDisk::default())).await?;
            let node = NodeConfig {
                listen: "127.0.0.1:0".into(),
                disk: config.disk.clone(),
                transport: Some(Transport::Auto),
                rdma_devices: Some("none".into()),
                env,
                ..NodeConfig::new(master.address(), config.memory)
            };
            Node::start(node).await.map(|node| (master, node))
        })?;
        Ok(Self { address: master.address().into(), servers: Some((node, master, runtime)) })
    }

    pub fn address(&self) -> &str {
        &self.address
    }
}

impl Drop for EmbeddedStore {
    fn drop(&mut self) {
        if let Some((node, master, runtime)) = self.servers.take() {
            let entered = runtime.enter();
            drop((node, master, entered));
            runtime.shutdown_background();
        }
    }
}
