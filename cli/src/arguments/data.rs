//! The commands for keys and models.

use std::{ffi::OsString, path::PathBuf};

use clap::{ArgGroup, Args, ValueEnum};
use shardwell::parse_size;

use super::shared::Space;

#[derive(Args)]
pub struct Put {
    /// The key.
    pub key: OsString,
    /// The file to store [default: standard input]
    pub file: Option<PathBuf>,
    /// Replace what the key holds. Without this, a key that exists is an error.
    #[arg(long)]
    pub replace: bool,
    /// Copies, on different nodes.
    #[arg(long, default_value_t = 1, value_name = "N")]
    pub replicas: u8,
    /// How firmly it resists eviction.
    #[arg(long, ignore_case = true)]
    pub pin: Option<Pin>,
    /// Print JSON instead of text.
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub space: Space,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Pin {
    /// Evicted only when a put would otherwise fail.
    Soft,
    /// Never evicted.
    Hard,
}

#[derive(Args)]
pub struct Get {
    /// The key.
    pub key: OsString,
    /// The file to write, which appears whole or not at all [default: standard output]
    pub file: Option<PathBuf>,
    /// Print JSON about it. The bytes then need a file.
    #[arg(long, requires = "file")]
    pub json: bool,
    #[command(flatten)]
    pub space: Space,
}

#[derive(Args)]
pub struct Ls {
    /// What the keys and models start with. For a model's whole name, its tensors are listed too.
    pub prefix: Option<OsString>,
    /// The step whose tensors to list [default: the latest]
    #[arg(long, requires = "prefix")]
    pub step: Option<u64>,
    /// The most keys to list.
    #[arg(long, default_value_t = 1000, value_name = "N")]
    pub limit: usize,
    /// Print JSON instead of text.
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub space: Space,
}

#[derive(Args)]
#[command(group(ArgGroup::new("what").required(true).args(["keys", "prefix", "model"])))]
pub struct Rm {
    /// The keys.
    pub keys: Vec<OsString>,
    /// Instead: every key that starts with this.
    #[arg(long, value_name = "TEXT")]
    pub prefix: Option<OsString>,
    /// Instead: the versions of this model.
    #[arg(long, value_name = "NAME")]
    pub model: Option<String>,
    /// Only this step of it.
    #[arg(long, requires = "model", conflicts_with_all = ["keys", "prefix"])]
    pub step: Option<u64>,
    /// Print JSON instead of text.
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub space: Space,
}

#[derive(Args)]
pub struct Stat {
    /// The keys.
    #[arg(required = true)]
    pub keys: Vec<OsString>,
    /// Print JSON instead of text.
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub space: Space,
}

#[derive(Args)]
pub struct Import {
    /// A safetensors file, an index of such files, or a folder.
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
pub struct Events {
    /// Only keys that start with this.
    pub prefix: Option<OsString>,
    /// Go on after the event with this number, if the masters still have all that followed it.
    #[arg(long, value_name = "NUMBER", conflicts_with = "zmq")]
    pub after: Option<u64>,
    /// Follow every namespace.
    #[arg(long)]
    pub all_namespaces: bool,
    /// Print nothing, and serve the events there as Mooncake's ZeroMQ stream.
    #[arg(long, value_name = "HOST:PORT")]
    pub zmq: Option<String>,
    /// What that stream calls this cluster.
    #[arg(long, default_value = "shardwell", value_name = "NAME", requires = "zmq")]
    pub backend_id: String,
    #[command(flatten)]
    pub space: Space,
}
