//! What a client asks of a node. These messages are the same in every protocol version, so they use frozen types.

use serde::{Deserialize, Serialize};
use shardwell_store::{Extent, Extents, NodeId, Ticket};

use super::v1::types::{Job, Outcome};
use crate::batch::Batch;

#[tarpc::service]
pub(crate) trait NodeRpc {
    /// `None` if this is not that incarnation, or the request exceeds a limit.
    async fn allocate(request: Allocate) -> Option<Allocated>;
    async fn copy(job: Job) -> Result<Outcome, CopyError>;
    async fn masters() -> Vec<String>;
    async fn promote(jobs: Batch<Job>);
    /// For the leader, since version 2. Says of each extent whether the tenant was given just that one, and has written it.
    async fn vouch(tenant: String, extents: Batch<Extent>) -> Vec<bool>;
    /// Since version 2. Has the node keep cached replicas of hot objects, whatever the jobs name as their purpose.
    async fn cache(jobs: Batch<Job>);
}

/// Why a node has no copy to offer the catalog.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum CopyError {
    NoRoom,
    /// The node could not reach the source, or had no answer from the leader.
    Unreachable,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Allocate {
    pub node: NodeId,
    pub ticket: Ticket,
    pub sizes: Vec<u64>,
    pub urgency: Urgency,
}

/// What a node may do to make room.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Urgency {
    FreeRoomOnly,
    Evict,
    /// Victims are dropped, since the writer can no longer wait for a disk to take them.
    EvictAtOnce,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Allocated {
    pub extents: Vec<Result<Extents, Shortage>>,
    pub free: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Shortage {
    /// Room may come soon: writes are in progress, or leases are about to end.
    Busy,
    Full,
}
