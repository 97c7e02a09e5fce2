//! `up`, `master` and `node`. All flags of the last two are settings.

use std::{path::PathBuf, time::Duration};

use clap::{Args, ValueEnum};
use shardwell::{DEFAULT_MASTER, parse_size};

use super::shared::{Cluster, Common, Paths, parse_duration};

#[derive(Args)]
pub struct Up {
    /// How many masters: 1, 3 or 5.
    #[arg(long, default_value_t = 3, value_name = "N")]
    pub masters: u8,
    /// How many nodes.
    #[arg(long, default_value_t = 2, value_name = "N")]
    pub nodes: u8,
    /// Memory for each node.
    #[arg(long, default_value = "512MiB", value_name = "SIZE", value_parser = parse_size)]
    pub memory: u64,
    /// The first master's port; 0 picks a free one. Everything else takes free ports.
    #[arg(long, default_value_t = 50051)]
    pub port: u16,
    /// Where to serve the status page and metrics, or `off` [default: port 9003 with the default --port, else off]
    #[arg(long, value_name = "HOST:PORT")]
    pub http: Option<String>,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Master {
    /// Where to listen. Beyond loopback it needs a token, or --insecure.
    #[arg(long, default_value = DEFAULT_MASTER, value_name = "HOST:PORT")]
    pub listen: String,
    /// Where others reach it, if not at --listen. Without a port, that stays the same.
    #[arg(long, value_name = "HOST[:PORT]")]
    pub advertise: Option<String>,
    /// Where to keep the log and snapshots [default: ~/.local/state/shardwell/master-PORT]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// Where to serve the status page, metrics and health routes, or `off` [default: port 9003 for a master on port 50051, else off]
    #[arg(long, value_name = "HOST:PORT")]
    pub http: Option<String>,
    /// A certificate for --http, which then speaks only HTTPS.
    #[arg(long, value_name = "FILE", requires = "http_key")]
    pub http_cert: Option<PathBuf>,
    /// That certificate's key.
    #[arg(long, value_name = "FILE", requires = "http_cert")]
    pub http_key: Option<PathBuf>,
    /// Where to host the metadata of Mooncake's Transfer Engine, for engines that use it themselves.
    #[arg(long, value_name = "HOST:PORT")]
    pub engine_metadata: Option<String>,
    /// Where to serve the events of keys as Mooncake's ZeroMQ stream.
    #[arg(long, value_name = "HOST:PORT")]
    pub events: Option<String>,
    /// What that stream calls this cluster.
    #[arg(long, default_value = "shardwell", value_name = "NAME")]
    pub events_backend_id: String,
    /// How many changes a reader of events may fall behind before it has to list the keys again [default: 1000000]
    #[arg(long, value_name = "N")]
    pub event_history: Option<u32>,
    /// Every master's address as others reach it, this one's included: 1, 3 or 5.
    #[arg(long, value_name = "A,B,C")]
    pub peers: Option<String>,
    /// Instead of --peers: masters of a running cluster to join.
    #[arg(long, value_name = "A,B,C", conflicts_with = "peers")]
    pub join: Option<String>,
    /// How long `exists` keeps a key from being evicted [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub lease_ttl: Option<Duration>,
    /// How long a node may be silent before its replicas are restored elsewhere [default: 8s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub node_ttl: Option<Duration>,
    /// How long its objects are kept for it after that, unless it is known to be dead [default: 30m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub rejoin_ttl: Option<Duration>,
    /// How long the objects on a node's disk are kept for it while it is down [default: 24h]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub disk_ttl: Option<Duration>,
    /// Which keys are evicted first.
    #[arg(long, default_value = "adaptive", ignore_case = true)]
    pub eviction: Eviction,
    /// The most keys to hold; beyond that some are evicted [default: 100000000]
    #[arg(long, value_name = "N")]
    pub max_keys: Option<u64>,
    /// How long a soft pin outlasts its key's last use [default: 30m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub soft_pin_ttl: Option<Duration>,
    /// Refuse a put rather than evict a soft-pinned key for it.
    #[arg(long)]
    pub keep_soft_pins: bool,
    /// When to sync the log.
    #[arg(long, default_value = "auto", ignore_case = true)]
    pub sync: Sync,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Eviction {
    /// Those with the fewest hits to expect, as learned from the workload.
    Adaptive,
    /// The least recently used.
    Lru,
    /// None: a put that finds no room is refused. Objects still move to disks.
    Off,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Sync {
    /// Before answering with several masters; within 10 ms of answering with one.
    Auto,
    /// Always before answering.
    Always,
}

#[derive(Args)]
pub struct Node {
    #[command(flatten)]
    pub cluster: Cluster,
    #[command(flatten)]
    pub paths: Paths,
    /// How much DRAM to lend, like 2GiB.
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub memory: u64,
    /// A directory on tmpfs or hugetlbfs, in which that memory and its objects outlast this process.
    #[arg(long, value_name = "DIR")]
    pub memory_dir: Option<PathBuf>,
    /// A directory for what the memory has no room for. Its objects outlast a restart.
    #[arg(long, value_name = "DIR")]
    pub disk: Option<PathBuf>,
    /// How much of that disk to use [default: as before, and at first 8 times the memory]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, requires = "disk")]
    pub disk_size: Option<u64>,
    /// How much of each GPU's memory to lend as well.
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub gpu_memory: Option<u64>,
    /// The numbers of those GPUs, separated by commas.
    #[arg(long, default_value = "0", value_name = "N", value_delimiter = ',', requires = "gpu_memory",
          value_parser = |text: &str| text.trim().parse::<u32>())]
    pub gpus: Vec<u32>,
    /// Where to listen; port 0 picks a free one. Beyond loopback it needs a token, or --insecure.
    #[arg(long, default_value = "127.0.0.1:0", value_name = "HOST:PORT")]
    pub listen: String,
    /// Where others reach it, if not at --listen. Without a port, that stays the same.
    #[arg(long, value_name = "HOST[:PORT]")]
    pub advertise: Option<String>,
    /// Where to serve health routes and metrics [default: off]
    #[arg(long, value_name = "HOST:PORT")]
    pub http: Option<String>,
    /// Let other users' processes on this host map its memory too, if they have the token.
    #[arg(long)]
    pub any_user: bool,
    /// What writers call this node when they prefer it [default: its address]
    #[arg(long)]
    pub name: Option<String>,
    /// Its failure domain, such as a rack [default: the host in its address]
    #[arg(long)]
    pub domain: Option<String>,
    /// How much it copies a second for repairs and drains, unless a node is stopping [default: 512MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub repair_rate: Option<u64>,
    /// How long it moves objects to other nodes after SIGTERM or SIGINT.
    #[arg(long, default_value = "25s", value_name = "TIME", value_parser = parse_duration)]
    pub grace: Duration,
}
