//! The control messages of protocol version 1. Payload bytes never pass through here.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardwell_raft::{MasterInfo, NotLeader};
use shardwell_store::{
    AllocationId, Extent, Extents, Found, Key, Millis, Namespace, NodeId, NodeInfo, Object, SessionId,
    Ticket, Touch, WriterId,
    catalog::{Account, Mode, Outcome, Put, Reply, RequestId, Reserved},
    eviction::Need,
    ledger::{Claim, Verdict},
    models,
    repair::{Copied, Drain, Job},
    roster::{Cursor, Frees, Progress},
};

use crate::{batch::Batch, monitor::Sample};

/// How long the leader holds a heartbeat, or a question about versions, when it has nothing to say.
pub(crate) const BEAT_HOLD: Duration = Duration::from_millis(250);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Refusal {
    /// Find the leader and ask again.
    NotLeader,
    Invalid(String),
}

impl From<NotLeader> for Refusal {
    fn from(NotLeader: NotLeader) -> Self {
        Self::NotLeader
    }
}

pub(crate) type Answer<T> = Result<T, Refusal>;

#[tarpc::service]
pub(crate) trait MasterRpc {
    /// The only call that a follower answers.
    async fn locate() -> Whereabouts;
    async fn cluster_map() -> Answer<ClusterMap>;

    async fn open_session(nonce: u32) -> Answer<SessionId>;
    async fn client_beat(beat: ClientBeat, wants_map: bool) -> Answer<Option<ClusterMap>>;
    async fn close_session(beat: ClientBeat) -> Answer<()>;
    /// Answers for as many of the first keys as fit in one reply.
    async fn lookup(keys: Batch<Key>, touch: Touch) -> Answer<Vec<Option<Found>>>;
    async fn exists(keys: Batch<Key>, touch: Touch) -> Answer<Vec<bool>>;
    async fn list(prefix: Key, after: Option<Key>) -> Answer<Page>;
    async fn put(request: RequestId, puts: Batch<Put>) -> Answer<Reply>;
    async fn remove(request: RequestId, keys: Batch<Key>, spared: Spared) -> Answer<Reply>;
    async fn reserve(holder: Ticket, keys: Batch<(Key, u64)>, mode: Mode) -> Answer<Vec<Reserved>>;
    async fn unreserve(keys: Batch<(Ticket, Option<Key>)>) -> Answer<()>;
    /// Ends the leases that these tickets have on these versions.
    async fn release(leases: Batch<(Ticket, u64)>) -> Answer<()>;

    async fn change_model(change: models::Change) -> Answer<models::Answer>;
    /// With the revision. If that is the one `seen`, the answer waits a moment for the next.
    async fn versions(model: Option<String>, seen: Option<u64>) -> Answer<(u64, Vec<models::Summary>)>;
    async fn shards(version: u64, after: Option<Key>) -> Answer<ShardPage>;

    async fn join(nonce: u32, info: NodeInfo) -> Answer<NodeId>;
    /// `None` if the incarnation has ended.
    async fn node_beat(beat: NodeBeat) -> Answer<Option<Orders>>;
    async fn judge(node: NodeId, claims: Batch<Claim>) -> Answer<Vec<Verdict>>;
    /// With what the node should copy to its disk, so that it can be evicted.
    async fn make_room(beat: NodeBeat, need: Need) -> Answer<(Room<Frees>, Vec<Job>)>;
    async fn take_repairs(node: NodeId) -> Answer<Vec<Job>>;
    async fn add_replicas(copies: Batch<Copied>) -> Answer<Vec<Outcome>>;
    async fn drain(node: NodeId, cache: bool) -> Answer<()>;
    async fn leave(node: NodeId) -> Answer<()>;
    async fn remove_master(address: String) -> Answer<()>;

    /// `None` if there is no such disk to resume.
    async fn floor(disk: NodeId) -> Answer<Option<u32>>;
    async fn resume(disk: NodeId, floor: u32, info: NodeInfo) -> Answer<Outcome>;
    /// From a slot on, and with the slot to go on from.
    async fn extents(disk: NodeId, from: u32) -> Answer<(Vec<Extent>, Option<u32>)>;
    async fn lose(disk: NodeId, ids: Batch<AllocationId>) -> Answer<()>;
    async fn park(disk: NodeId) -> Answer<()>;

    async fn namespaces() -> Answer<Vec<(Namespace, Account, Option<u64>)>>;
    async fn set_quota(namespace: Namespace, quota: Option<u64>) -> Answer<()>;

    async fn history() -> Answer<Vec<Sample>>;
    /// The last log entry that any answer may have rested on.
    async fn applied() -> Answer<u64>;
}

#[tarpc::service]
pub(crate) trait NodeRpc {
    /// `None` if this is not that incarnation, or the request exceeds a limit.
    async fn allocate(request: Allocate) -> Option<Allocated>;
    async fn copy(job: Job) -> Result<Outcome, Setback>;
    async fn masters() -> Vec<String>;
    async fn promote(jobs: Batch<Job>);
}

/// What a removal leaves alone.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Spared {
    pub leased: bool,
    /// Keys that another session wrote.
    pub foreign: bool,
    /// Replicas on any node but this one.
    pub outside: Option<NodeId>,
}

/// Why a node has no copy to offer the catalog.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Setback {
    NoRoom,
    /// The source, or the leader.
    Unreachable,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Whereabouts {
    pub term: u64,
    pub leader: Option<String>,
    /// Whether the leader is the master that answered.
    pub here: bool,
    pub masters: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ClusterMap {
    pub leader: String,
    pub masters: Vec<MasterInfo>,
    pub nodes: Vec<NodeReport>,
    /// Disks whose process is down.
    pub away: Vec<(NodeId, NodeInfo)>,
    pub keys: u64,
    pub lease_ttl: Millis,
}

impl ClusterMap {
    pub fn master_addresses(&self) -> Vec<String> {
        self.masters.iter().map(|master| master.address.clone()).collect()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct NodeReport {
    pub id: NodeId,
    pub info: NodeInfo,
    pub used: u64,
    pub suspect: bool,
    pub drain: Option<Drain>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ClientBeat {
    pub session: SessionId,
    pub writer: WriterId,
    pub progress: Progress,
    pub report: Report,
}

/// What a client has counted since the last report that was acknowledged.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Report {
    /// How many were acknowledged before.
    pub round: u64,
    pub growth: Batch<(u8, u64)>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct NodeBeat {
    pub node: NodeId,
    pub used: u64,
    pub freed: Cursor,
}

/// The answer to a node's heartbeat.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Orders {
    pub frees: Frees,
    /// Whether the node should ask for repair jobs.
    pub repairs: bool,
    pub drain: Option<Drain>,
    pub masters: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Page {
    pub keys: Vec<Key>,
    /// Where the next page begins, unless this is the last.
    pub after: Option<Key>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ShardPage {
    pub shards: Vec<(Key, Object)>,
    /// Where the next page begins, unless this is the last.
    pub after: Option<Key>,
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
