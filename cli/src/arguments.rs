use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, ValueEnum};
use shardwell::{DEFAULT_MASTER, Transport, parse_size};

const VERSION: &str = match shardwell::HAS_RDMA {
    true => env!("CARGO_PKG_VERSION"),
    false => concat!(env!("CARGO_PKG_VERSION"), " (built without RDMA)"),
};

/// A distributed store for tensors.
#[derive(Parser)]
#[command(name = "shardwell", bin_name = "shardwell", version = VERSION)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a local cluster in the foreground. It keeps nothing when it stops.
    Up(Up),
    /// Run a master, which keeps the index of keys. It also takes the flags of Mooncake's master.
    Master(Master),
    /// Run a node, which lends memory.
    Node(Node),
    /// Show the masters, the nodes and their fill.
    Status(Status),
    /// List the versions of all models, or the tensors of one.
    Ls(Ls),
    /// Publish a safetensors file, or a folder of them, as a version of a model.
    Import(Import),
    /// Write a version of a model to a safetensors file, or a folder of them.
    Export(Export),
    /// Move a node's objects to other nodes, and stop it.
    Drain(Drain),
    /// Measure writes and reads against a running cluster.
    Bench(Bench),
    /// Limit the bytes in a namespace, and shelter that much of it from eviction.
    Quota(Quota),
    /// Change the set of masters. A new one adds itself with `master --join`.
    #[command(subcommand)]
    Members(Members),
    /// Run a command with Shardwell in place of Mooncake Store and MemCache.
    Run(Run),
}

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
}

#[derive(Args)]
pub struct Master {
    /// Where to listen. With --peers it must be one of them.
    #[arg(long, default_value = DEFAULT_MASTER, value_name = "HOST:PORT")]
    pub listen: String,
    /// Where to keep the log and snapshots [default: ~/.local/state/shardwell/master-PORT]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// Where to serve HTTP, or `off` [default: port 9003 for a master on port 50051, else off]
    #[arg(long, value_name = "HOST:PORT")]
    pub http: Option<String>,
    /// Where to host the metadata of Mooncake's Transfer Engine, for engines that use it themselves.
    #[arg(long, value_name = "HOST:PORT")]
    pub engine_metadata: Option<String>,
    /// Every master's --listen address, this one's included: 1, 3 or 5.
    #[arg(long, value_name = "A,B,C")]
    pub peers: Option<String>,
    /// Instead of --peers: masters of a running cluster to join.
    #[arg(long, value_name = "A,B,C", conflicts_with = "peers")]
    pub join: Option<String>,
    /// How long `exists` keeps a key from being evicted [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub lease_ttl: Option<Duration>,
    /// How long a node may be silent before its data counts as lost [default: 8s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub node_ttl: Option<Duration>,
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
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Eviction {
    /// Those with the fewest hits to expect, as learned from the workload.
    Adaptive,
    /// The least recently used.
    Lru,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Sync {
    /// Before answering with several masters; within 10 ms of answering with one.
    Auto,
    /// Always before answering.
    Always,
}

#[derive(Args)]
pub struct Cluster {
    /// The masters' addresses.
    #[arg(long, env = "SHARDWELL_MASTERS", default_value = DEFAULT_MASTER, value_name = "A,B,C")]
    pub masters: String,
}

#[derive(Args)]
pub struct Paths {
    /// auto, tcp, or rdma to refuse anything else [default: SHARDWELL_TRANSPORT, or auto]
    #[arg(long, value_name = "NAME")]
    pub transport: Option<Transport>,
    /// none, or a list like mlx5_0,mlx5_1:1:3 with ports and GID indices [default: SHARDWELL_RDMA_DEVICES, or all]
    #[arg(long, value_name = "LIST")]
    pub rdma_devices: Option<String>,
}

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    pub space: Space,
    #[command(flatten)]
    pub paths: Paths,
    /// Bytes in each object.
    #[arg(long, default_value = "2MiB", value_name = "SIZE", value_parser = parse_size)]
    pub size: u64,
    /// Objects in each call.
    #[arg(long, default_value_t = 32, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    pub batch: u32,
    /// Calls at a time, each on a thread of its own.
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=32))]
    pub threads: u32,
    /// Measured calls of each kind on each thread. One more comes first, to warm up.
    #[arg(long, default_value_t = 20, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    pub rounds: u32,
    /// Copies of each object.
    #[arg(long, default_value_t = 1, value_name = "N")]
    pub replicas: u8,
    /// The node to write to [default: as any client would choose]
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// Print JSON instead of a table.
    #[arg(long)]
    pub json: bool,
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
    /// Where to listen. Clients must be able to reach it; port 0 picks a free one.
    #[arg(long, default_value = "127.0.0.1:0", value_name = "HOST:PORT")]
    pub listen: String,
    /// What writers call this node when they prefer it [default: its address]
    #[arg(long)]
    pub name: Option<String>,
    /// Its failure domain, such as a rack [default: the host it listens on]
    #[arg(long)]
    pub domain: Option<String>,
    /// How much it copies a second for repairs and drains [default: 512MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub repair_rate: Option<u64>,
    /// How long it moves objects to other nodes after SIGTERM or SIGINT.
    #[arg(long, default_value = "25s", value_name = "TIME", value_parser = parse_duration)]
    pub grace: Duration,
}

#[derive(Args)]
pub struct Leader {
    #[command(flatten)]
    pub cluster: Cluster,
    /// How long to look for the leader.
    #[arg(long, default_value = "5s", value_name = "TIME", value_parser = parse_duration)]
    pub timeout: Duration,
}

impl Leader {
    pub fn admin(&self) -> shardwell::Result<shardwell::Admin> {
        shardwell::Admin::new(&self.cluster.masters, self.timeout)
    }
}

#[derive(Args)]
pub struct Space {
    #[command(flatten)]
    pub leader: Leader,
    /// The space of keys and models to use [default: default]
    #[arg(long, value_name = "NAME")]
    pub namespace: Option<String>,
}

#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    pub leader: Leader,
    /// Print JSON instead of tables.
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Ls {
    /// The model whose tensors to list.
    pub model: Option<String>,
    /// Its step [default: the latest]
    #[arg(long, requires = "model")]
    pub step: Option<u64>,
    #[command(flatten)]
    pub space: Space,
    /// Print JSON instead of a table.
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Import {
    /// The file or folder.
    pub path: PathBuf,
    /// The model's name [default: the file's or folder's]
    #[arg(long)]
    pub model: Option<String>,
    /// The version's step [default: one more than the model's highest, or 0]
    #[arg(long)]
    pub step: Option<u64>,
    /// How many of the model's versions stay, the new one included.
    #[arg(long, default_value_t = 2, value_name = "N")]
    pub keep: u32,
    /// Copies of each tensor, on different nodes.
    #[arg(long, default_value_t = 1, value_name = "N")]
    pub replicas: u8,
    #[command(flatten)]
    pub space: Space,
}

#[derive(Args)]
pub struct Export {
    /// The model's name.
    pub model: String,
    /// A new file that ends in .safetensors, or else a new or empty folder.
    pub path: PathBuf,
    /// The version's step [default: the latest]
    #[arg(long)]
    pub step: Option<u64>,
    /// The size at which a folder gets another file.
    #[arg(long, default_value = "5GiB", value_name = "SIZE", value_parser = parse_size)]
    pub max_file_size: u64,
    #[command(flatten)]
    pub space: Space,
}

#[derive(Args)]
pub struct Drain {
    /// The node's name, address or id.
    pub node: String,
    #[command(flatten)]
    pub leader: Leader,
}

#[derive(Args)]
pub struct Quota {
    /// The namespace; `default` is that of clients which name none.
    pub namespace: String,
    /// The limit, like 100GiB, or `none`.
    #[arg(value_parser = parse_limit)]
    pub size: Limit,
    #[command(flatten)]
    pub leader: Leader,
}

#[derive(Clone, Copy)]
pub struct Limit(pub Option<u64>);

fn parse_limit(text: &str) -> Result<Limit, String> {
    (!text.trim().eq_ignore_ascii_case("none")).then(|| parse_size(text)).transpose().map(Limit)
}

#[derive(Subcommand)]
pub enum Members {
    /// Take a master out of the cluster. Stop its process afterwards.
    Remove {
        /// The master's address.
        address: String,
        #[command(flatten)]
        leader: Leader,
    },
}

#[derive(Args)]
pub struct Run {
    /// The command and its arguments.
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    pub command: Vec<OsString>,
}

fn parse_duration(text: &str) -> Result<Duration, String> {
    let parsed = humantime::parse_duration(&text.trim().to_ascii_lowercase());
    parsed.map_err(|_| format!("{text:?} is not a time; write it with a unit, like 500ms or 10s"))
}
