use std::{path::PathBuf, sync::Arc, time::Duration};

use shardwell_transport::{MemoryFile, disk::Volume};

use crate::{Access, Env, Transport};

/// How to run a node.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct NodeConfig {
    /// The masters' addresses, separated by commas. One is enough to learn the others.
    pub masters: String,
    /// Bytes of DRAM to lend.
    pub memory: u64,
    /// A directory on tmpfs or hugetlbfs, in which the memory outlasts this process. The next node that is given it comes back
    /// with the objects.
    pub memory_dir: Option<PathBuf>,
    /// Takes the place of `memory_dir`.
    #[doc(hidden)]
    pub memory_file: Option<MemoryFile>,
    /// Where objects go that the memory has no room for. It is served on a free port of the same host.
    pub disk: Option<DiskConfig>,
    /// Takes the place of `disk`.
    #[doc(hidden)]
    pub volume: Option<Arc<dyn Volume>>,
    /// `HOST:PORT`. Port 0 picks a free one.
    pub listen: String,
    /// The `HOST` or `HOST:PORT` at which clients reach it, if not `listen`.
    pub advertise: Option<String>,
    /// Its token and TLS settings.
    pub access: Access,
    /// Whether other users' processes on this host may map its memory, if they have the token.
    pub any_user: bool,
    /// What writers call it when they prefer it. The default is its address.
    pub name: Option<String>,
    /// Replicas go to different failure domains where there are enough. The default is `SHARDWELL_DOMAIN`, or else
    /// its address's host.
    pub domain: Option<String>,
    /// Bytes a second that this node copies from others, to restore replicas and to drain them.
    pub repair_rate: u64,
    /// How it copies from others. `Tcp` also keeps it from serving RDMA, and `Rdma` from starting without it.
    /// `None` takes it from `SHARDWELL_TRANSPORT`.
    pub transport: Option<Transport>,
    /// As in a client's [`Config`](crate::Config).
    pub rdma_devices: Option<String>,
    /// How long to wait for the masters at the start.
    pub join_timeout: Duration,
    #[doc(hidden)]
    pub env: Env,
}

impl NodeConfig {
    /// A node on a free loopback port, which waits for its masters for as long as it takes.
    pub fn new(masters: impl Into<String>, memory: u64) -> Self {
        Self {
            masters: masters.into(),
            memory,
            memory_dir: None,
            memory_file: None,
            disk: None,
            volume: None,
            listen: "127.0.0.1:0".into(),
            advertise: None,
            access: Access::default(),
            any_user: false,
            name: None,
            domain: None,
            repair_rate: 512 << 20,
            transport: None,
            rdma_devices: None,
            join_timeout: Duration::MAX,
            env: Env::default(),
        }
    }
}

/// A directory for what a node's memory has no room for.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct DiskConfig {
    /// It is created if need be. One node at a time can use it.
    pub directory: PathBuf,
    /// In bytes. The default is the size that it had, and at first eight times the memory.
    pub size: Option<u64>,
}

impl DiskConfig {
    /// With the default size.
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self { directory: directory.into(), size: None }
    }
}
