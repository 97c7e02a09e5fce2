use std::str::FromStr;

use crate::{Error, Result, error::invalid};

/// Which paths a client may use for bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory for nodes on this host. For the rest RDMA where it works, and else TCP.
    #[default]
    Auto,
    /// TCP for every node.
    Tcp,
    /// RDMA for every node. A transfer that it cannot make fails.
    Rdma,
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "" | "auto" => Ok(Self::Auto),
            "tcp" => Ok(Self::Tcp),
            "rdma" => Ok(Self::Rdma),
            _ => Err(invalid!("transport {text:?} is not one of auto, tcp, rdma")),
        }
    }
}
