//! What the program's HTTP side shows of a master or node. It is not a stable interface.
#![allow(missing_docs)]

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
pub use shardwell_raft::RaftState;
pub use shardwell_store::{
    catalog::NEWEST_VERSION,
    sizing::{Curve, FACTORS},
};

use crate::Statistics;
pub use crate::node::NodeMonitor;

/// What one master knows without asking another.
pub struct MasterFigures {
    pub raft: RaftState,
    /// What clients have reported while it led.
    pub statistics: Statistics,
    /// Keys, by cause and by what became of them.
    pub evictions: Vec<([&'static str; 2], u64)>,
    pub versions_lost: u64,
    pub keys_lacking_replicas: u64,
    pub sessions: u64,
    /// The newest version whose commands may be logged.
    pub cluster_version: u16,
    /// Predicted hit ratios, while it leads.
    pub curves: Vec<Curve>,
    /// How many answers have waited for a sync of the log, by what they carried.
    pub sync_waits: Vec<(&'static str, u64)>,
}

pub struct NodeFigures {
    /// Whether its heartbeat still runs, with or without an answer.
    pub is_live: bool,
    /// Whether it is a member and takes writes.
    pub is_ready: bool,
}

/// The leader's totals at one moment.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Sample {
    /// Since that master started.
    pub millis: u64,
    pub hits: u64,
    pub misses: u64,
    pub found: u64,
    pub absent: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
}

/// What the engines that serve one model have counted.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelActivity {
    pub model: String,
    /// By name, so that a later release can add some.
    pub counts: BTreeMap<String, u64>,
}
