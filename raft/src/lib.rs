//! Replicates the catalog with openraft: a durable log, snapshots, and a network over tarpc.

pub mod disk;
#[cfg(test)]
#[path = "../../golden/check.rs"]
mod golden;
#[cfg(test)]
mod golden_tests;
mod log_store;
mod machine;
mod membership;
#[cfg(test)]
mod membership_tests;
mod network;
mod quorum;
mod replica;
mod server;
mod snapshot;
pub mod stored;
mod timing;
mod types;
mod upgrade;

use machine::Raft;
pub use quorum::Receipt;
pub use replica::{MasterInfo, NotLeader, ProposeError, RaftState, Replica, ReplicaConfig, SyncMode};
pub use server::serve_peer;
use types::Types;

#[cfg(test)]
mod storage_tests;
