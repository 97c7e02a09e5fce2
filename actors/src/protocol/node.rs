//! What a node asks of the leader. An operator may ask for a drain or a departure on a node's behalf.

use serde::{Deserialize, Serialize};
use shardwell_store::{
    AllocationId, Extent, Namespace, NodeId, NodeInfo,
    catalog::{Outcome, Unsaved},
    eviction::Need,
    frees::{Cursor, Frees},
    ledger::{Claim, Verdict},
    repair::{Drain, Job, Worth},
};

use super::Answer;
use crate::batch::Batch;

#[tarpc::service(derive = [Clone, Serialize, Deserialize])]
pub(crate) trait NodeControlRpc {
    async fn join(nonce: u32, info: NodeInfo) -> Answer<NodeId>;
    /// `None` if the node is away, or its incarnation has ended.
    async fn heartbeat(beat: NodeBeat) -> Answer<Option<Orders>>;
    async fn audit_extents(node: NodeId, claims: Batch<Claim>) -> Answer<Vec<Verdict>>;
    /// With what the node should copy to its disk, so that it can be evicted.
    async fn make_room(beat: NodeBeat, need: Need) -> Answer<(Room<Frees>, Vec<Job>)>;
    async fn take_repairs(node: NodeId) -> Answer<Vec<Job>>;
    async fn drain(node: NodeId, cache: bool) -> Answer<()>;
    /// From a slot on, and with the objects of one worth.
    async fn unsaved(node: NodeId, from: u32, wanted: Option<Worth>) -> Answer<Unsaved>;
    async fn leave(node: NodeId) -> Answer<()>;

    /// `None` if there is no such disk to resume.
    async fn floor(disk: NodeId) -> Answer<Option<u32>>;
    async fn resume(disk: NodeId, floor: u32, info: NodeInfo) -> Answer<Outcome>;
    /// From a slot on, and with the slot to go on from.
    async fn extents(disk: NodeId, from: u32) -> Answer<(Vec<Extent>, Option<u32>)>;
    async fn report_damage(disk: NodeId, ids: Batch<AllocationId>) -> Answer<()>;
    async fn mark_disk_offline(disk: NodeId) -> Answer<()>;

    /// Takes memory back into use. `Missing` if the cluster has given it up.
    async fn rejoin(node: NodeId, epoch: u64, info: NodeInfo) -> Answer<Outcome>;

    /// Says of each range whether it lies within an extent of a value, stored or leased, in one of the namespaces.
    async fn readable(namespaces: Batch<Namespace>, ranges: Batch<Extent>) -> Answer<Vec<bool>>;
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct NodeBeat {
    pub node: NodeId,
    pub used: u64,
    /// The bytes that its process has handed out so far.
    pub allocated: u64,
    pub freed: Cursor,
    /// Whether the node drains against a deadline.
    pub is_stopping: bool,
    /// How many times as long as usual the answer may be held.
    pub slowdown: u8,
}

/// The answer to a node's heartbeat.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Orders {
    pub frees: Frees,
    /// Whether the node should ask for repair jobs.
    pub repairs: bool,
    /// Whether some node is stopping, so that the repair rate does not hold.
    pub is_urgent: bool,
    pub drain: Option<Drain>,
    pub masters: Vec<String>,
    /// How many times as rarely the node should beat and audit, so that the leader's load stays the same.
    pub slowdown: u8,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Room<T> {
    Made(T),
    Later,
    /// Evicting all that can be evicted would free only this many bytes.
    Impossible {
        evictable: u64,
    },
}
