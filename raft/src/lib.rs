//! Replicates the catalog with openraft: a durable log, snapshots, and a network over tarpc.

pub mod disk;
mod log_store;
mod machine;
mod membership;
#[cfg(test)]
mod membership_tests;
mod network;
mod replica;
mod snapshot;
pub mod stored;

pub use replica::{MasterInfo, NotLeader, RaftState, Replica, ReplicaConfig, SyncMode};

openraft::declare_raft_types!(pub(crate) Types: D = stored::Proposal, R = shardwell_store::catalog::Reply);

type Raft = openraft::Raft<Types, machine::Machine>;

#[cfg(test)]
mod storage_tests;
