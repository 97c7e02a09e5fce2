mod data;
mod servers;
mod shared;

use std::ffi::OsString;

use clap::{Args, Parser, Subcommand};
use shardwell::parse_size;

pub use self::{data::*, servers::*, shared::*};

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
    /// Check this host's GPUs, RDMA and limits, and whether the cluster can be reached from it.
    Doctor(Doctor),
    /// Store a file under a key.
    Put(Put),
    /// Fetch a key's bytes.
    Get(Get),
    /// List keys and the versions of models, or a model's tensors.
    Ls(Ls),
    /// Remove keys, or versions of a model.
    Rm(Rm),
    /// Show what keys hold, and where.
    Stat(Stat),
    /// Print the keys, and then each store, move and removal, as lines of JSON.
    Events(Events),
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
    /// List the masters, or remove one. A new one adds itself with `master --join`.
    Members(Members),
    /// Run a command with Shardwell in place of Mooncake Store and MemCache.
    Run(Run),
    /// Print a script that makes a shell complete these commands.
    Completions {
        /// The shell.
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

impl Command {
    pub fn common(&self) -> Option<&Common> {
        let leader = match self {
            Self::Run(_) | Self::Completions { .. } => return None,
            Self::Up(Up { common, .. }) | Self::Master(Master { common, .. }) => return Some(common),
            Self::Node(node) => return Some(&node.cluster.common),
            Self::Status(Status { leader, .. })
            | Self::Doctor(Doctor { leader, .. })
            | Self::Drain(Drain { leader, .. })
            | Self::Quota(Quota { leader, .. })
            | Self::Members(Members { change: Some(Change::Remove { leader, .. }), .. })
            | Self::Members(Members { list: Status { leader, .. }, .. }) => leader,
            Self::Put(Put { space, .. })
            | Self::Get(Get { space, .. })
            | Self::Ls(Ls { space, .. })
            | Self::Rm(Rm { space, .. })
            | Self::Stat(Stat { space, .. })
            | Self::Events(Events { space, .. })
            | Self::Import(Import { space, .. })
            | Self::Export(Export { space, .. })
            | Self::Bench(Bench { space, .. }) => &space.leader,
        };
        Some(&leader.cluster.common)
    }
}

#[derive(Args)]
pub struct Doctor {
    #[command(flatten)]
    pub leader: Leader,
    #[command(flatten)]
    pub paths: Paths,
    /// Print JSON instead of text.
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    pub space: Space,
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
pub struct Status {
    #[command(flatten)]
    pub leader: Leader,
    /// Print JSON instead of tables.
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Drain {
    /// The node's name, address or id.
    pub node: String,
    /// Print JSON instead of text.
    #[arg(long)]
    pub json: bool,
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

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Members {
    #[command(subcommand)]
    pub change: Option<Change>,
    #[command(flatten)]
    pub list: Status,
}

#[derive(Subcommand)]
pub enum Change {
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
    /// What a copy at a bare GPU address waits for: `device`, all work on the GPU, or `stream`, what cudaMemcpy
    /// waits for. The default is SHARDWELL_GPU_WAIT, or else `device`.
    #[arg(long, value_name = "WAIT")]
    pub gpu_wait: Option<shardwell_transport::GpuWait>,
    /// A space of keys for the command's stores alone. Give each model its own, so that one engine's cache reset
    /// removes nothing of another's.
    #[arg(long, value_name = "NAME")]
    pub namespace: Option<String>,
    /// Give the command Shardwell's `mooncake.engine` even if Mooncake is installed. All of its peers need it too.
    #[arg(long)]
    pub replace_engine: bool,
    /// The command and its arguments.
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    pub command: Vec<OsString>,
}
