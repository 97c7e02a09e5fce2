//! The flags that many commands have. Each is a setting: it may come from the environment or a file too.

use std::{path::PathBuf, time::Duration};

use clap::{Args, ValueEnum};
use shardwell::{Access, Admin, Config, DEFAULT_MASTER, Transport};

pub const SETTINGS: &str = "Shared settings";

#[derive(Args)]
pub struct Common {
    /// A TOML file of settings. Flags come first, then variables like SHARDWELL_TOKEN_FILE, then this file.
    #[arg(long, value_name = "FILE", help_heading = SETTINGS)]
    pub config: Option<PathBuf>,
    /// A file with this process's token, and on further lines others that count as it. SHARDWELL_TOKEN may hold it instead.
    #[arg(long, value_name = "FILE", help_heading = SETTINGS)]
    token_file: Option<PathBuf>,
    /// For masters and nodes: a TOML file of other tokens to accept, with their roles and namespaces.
    #[arg(long, value_name = "FILE", help_heading = SETTINGS)]
    grants: Option<PathBuf>,
    /// Encrypt control messages and TCP data. All members and clients must agree.
    #[arg(long, value_name = "BOOL", help_heading = SETTINGS)]
    tls: Option<bool>,
    /// The authorities that servers' certificates must come from. Without it, the token alone vouches for them.
    #[arg(long, value_name = "FILE", help_heading = SETTINGS)]
    tls_ca: Option<PathBuf>,
    /// With --tls-ca: the certificate to serve with.
    #[arg(long, value_name = "FILE", help_heading = SETTINGS)]
    tls_cert: Option<PathBuf>,
    /// That certificate's key.
    #[arg(long, value_name = "FILE", help_heading = SETTINGS)]
    tls_key: Option<PathBuf>,
    /// Listen beyond loopback even where no token guards the way in.
    #[arg(long, value_name = "BOOL", help_heading = SETTINGS)]
    insecure: Option<bool>,
    /// A level such as debug, or a filter such as shardwell=info,openraft=warn.
    #[arg(long, default_value = "info", value_name = "LEVEL", help_heading = SETTINGS,
          value_parser = crate::logging::parse_filter)]
    pub log: String,
    /// How the log is written to standard error.
    #[arg(long, default_value = "text", ignore_case = true, value_name = "NAME", help_heading = SETTINGS)]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

impl Common {
    pub fn access(&self) -> shardwell::Result<Access> {
        let mut access = Access::default();
        self.token_file.iter().try_for_each(|path| access.read_token(path))?;
        (access.tls, access.insecure, access.tls_ca) = (self.tls, self.insecure, self.tls_ca.clone());
        (access.tls_cert, access.tls_key) = (self.tls_cert.clone(), self.tls_key.clone());
        access.grants = self.grants.clone();
        access.completed()
    }
}

#[derive(Args)]
pub struct Cluster {
    /// The masters' addresses.
    #[arg(long, default_value = DEFAULT_MASTER, value_name = "A,B,C", help_heading = SETTINGS)]
    pub masters: String,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Paths {
    /// auto, tcp, or rdma to refuse anything else [default: auto]
    #[arg(long, value_name = "NAME", help_heading = SETTINGS)]
    pub transport: Option<Transport>,
    /// none, or a list like mlx5_0,mlx5_1:1:3 with ports and GID indices [default: all]
    #[arg(long, value_name = "LIST", help_heading = SETTINGS)]
    pub rdma_devices: Option<String>,
}

#[derive(Args)]
pub struct Leader {
    #[command(flatten)]
    pub cluster: Cluster,
    /// How long to look for the leader.
    // A name server that is silent costs 5 s for the first master's name, and as much for the leader's.
    #[arg(long, default_value = "12s", value_name = "TIME", value_parser = parse_duration, help_heading = SETTINGS)]
    pub timeout: Duration,
}

impl Leader {
    pub fn admin(&self) -> shardwell::Result<Admin> {
        Admin::with_access(&self.cluster.masters, self.timeout, &self.cluster.common.access()?)
    }
}

#[derive(Args)]
pub struct Space {
    #[command(flatten)]
    pub leader: Leader,
    #[command(flatten)]
    paths: Paths,
    /// The space of keys and models to use [default: default]
    #[arg(long, value_name = "NAME", help_heading = SETTINGS)]
    namespace: Option<String>,
}

impl Space {
    pub fn config(&self) -> shardwell::Result<Config> {
        let mut config = Config::cluster(&self.leader.cluster.masters);
        (config.namespace, config.access) = (self.namespace.clone(), self.leader.cluster.common.access()?);
        (config.transport, config.rdma_devices) = (self.paths.transport, self.paths.rdma_devices.clone());
        Ok(config)
    }
}

pub(super) fn parse_duration(text: &str) -> Result<Duration, String> {
    let parsed = humantime::parse_duration(&text.trim().to_ascii_lowercase());
    parsed.map_err(|_| format!("{text:?} is not a time; write it with a unit, like 500ms or 10s"))
}
