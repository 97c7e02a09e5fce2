use std::time::Duration;

use crate::{Access, DiskConfig, Env, Result, Transport, error::invalid};

/// How to start a [`Client`](crate::Client).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Config {
    /// The masters' addresses, separated by commas. `None` runs a private master inside this process.
    pub masters: Option<String>,
    /// Bytes of DRAM that this process lends. What is stored only there vanishes when the client closes.
    pub memory: u64,
    /// Where objects go that the lent memory has no room for.
    pub disk: Option<DiskConfig>,
    /// The space of keys and models to use. `None` is the one called `default`.
    pub namespace: Option<String>,
    /// Where the lent memory is served, as `HOST:PORT`.
    pub listen: String,
    /// The `HOST` or `HOST:PORT` at which others reach it, if not `listen`.
    pub advertise: Option<String>,
    /// Its token and TLS settings. An embedded store needs none.
    pub access: Access,
    /// The lent memory's node name. The default is its address.
    pub name: Option<String>,
    /// The lent memory's failure domain. The default is `SHARDWELL_DOMAIN`, or else its address's host.
    pub domain: Option<String>,
    /// The limit for starting, and for each call.
    pub timeout: Duration,
    /// `None` takes it from `SHARDWELL_TRANSPORT`.
    pub transport: Option<Transport>,
    /// `auto`, `none`, or a list like `mlx5_0,mlx5_1:1:3` of devices, ports and GID indices. `None` takes it from
    /// `SHARDWELL_RDMA_DEVICES`, and else uses all.
    pub rdma_devices: Option<String>,
    /// Whether `masters` is instead the address of a node, which is asked for them.
    #[doc(hidden)]
    pub through_node: bool,
    #[doc(hidden)]
    pub env: Env,
}

impl Config {
    /// Joins a cluster, given one or more of its masters' addresses, separated by commas.
    pub fn cluster(masters: impl Into<String>) -> Self {
        Self { masters: Some(masters.into()), ..Self::embedded(0) }
    }

    /// A store inside this process, with no server, port or file.
    pub fn embedded(memory: u64) -> Self {
        Self {
            masters: None,
            memory,
            disk: None,
            namespace: None,
            listen: "127.0.0.1:0".into(),
            advertise: None,
            access: Access::default(),
            name: None,
            domain: None,
            timeout: Duration::from_secs(30),
            transport: None,
            rdma_devices: None,
            through_node: false,
            env: Env::default(),
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.timeout.is_zero() {
            return Err(invalid!("the timeout must be longer than zero"));
        }
        if self.disk.is_some() && self.memory == 0 {
            return Err(invalid!("a disk takes what memory has no room for, so it needs some memory"));
        }
        if self.masters.is_none() && self.memory == 0 {
            return Err(invalid!("an embedded store needs some memory"));
        }
        Ok(())
    }
}
