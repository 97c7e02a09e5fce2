//! A node: it owns a segment, serves transfers, and alone decides when a byte of it is reused.

mod allotments;
mod auditor;
mod cached;
mod config;
mod disk;
mod heartbeat;
mod messages;
mod monitor;
mod predecessors;
mod promotion;
mod reclaimer;
mod repairer;
mod replicator;
mod server;
mod service;
mod spanning;
mod state;
mod stop;
mod storage;
mod tenants;

pub use config::{DiskConfig, NodeConfig};
pub use monitor::NodeMonitor;
pub use server::Node;
pub(crate) use stop::Stop;

/// How long a background request may look for the leader before its actor moves on.
const REQUEST_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(5);
