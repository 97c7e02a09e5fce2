//! What a client asks of the leader. A node's replicator is such a client too.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use shardwell_raft::{MasterInfo, Receipt};
use shardwell_store::{
    Found, Key, Millis, Namespace, NodeId, NodeInfo, Object, SessionId, Ticket, Touch, WriterId,
    catalog::{Copied, Cursor, EventPage, Interest, Mode, Outcome, Put, RequestId, Reserved},
    liveness::Progress,
    models,
    repair::Drain,
};

use super::Answer;
use crate::{batch::Batch, monitor::ModelActivity};

#[tarpc::service(derive = [Clone, Serialize, Deserialize])]
pub(crate) trait ClientRpc {
    /// The only call that a follower answers.
    async fn locate() -> Whereabouts;
    async fn cluster_map() -> Answer<ClusterMap>;

    async fn open_session(nonce: u32) -> Answer<SessionId>;
    async fn heartbeat(beat: ClientBeat, wants_map: bool) -> Answer<Pulse>;
    async fn close_session(beat: ClientBeat) -> Answer<()>;
    /// An engine's process reports its totals so far, and how it names its chunks. Only clients read that description.
    async fn report_engine(
        reporter: WriterId,
        activity: ModelActivity,
        kind: Option<(Namespace, Vec<u8>)>,
    ) -> Answer<()>;
    /// The descriptions that a model's engines have reported, the commonest first.
    async fn engine_kinds(namespace: Namespace, model: String) -> Answer<Vec<Vec<u8>>>;

    /// Answers for as many of the first keys as fit in one reply.
    async fn lookup(keys: Batch<Key>, options: LookupOptions) -> Answer<Located>;
    /// Whether an early answer stands.
    async fn confirm(receipt: Receipt) -> Answer<bool>;
    async fn exists(keys: Batch<Key>, touch: Touch) -> Answer<Vec<bool>>;
    async fn list(prefix: Key, after: Option<Key>) -> Answer<Page>;
    /// Ends the leases that these tickets have on these versions.
    async fn release(leases: Batch<(Ticket, u64)>) -> Answer<()>;

    async fn put(request: RequestId, puts: Batch<Put>) -> Answer<Applied>;
    async fn remove(request: RequestId, keys: Batch<Key>, spared: Spared) -> Answer<Applied>;
    async fn reserve(holder: Ticket, keys: Batch<(Key, u64)>, mode: Mode) -> Answer<Vec<Reserved>>;
    async fn unreserve(keys: Batch<(Ticket, Option<Key>)>) -> Answer<()>;
    async fn add_replicas(copies: Batch<Copied>) -> Answer<Vec<Outcome>>;

    async fn change_model(change: models::Change) -> Answer<models::Answer>;
    /// With the revision. If that is the one `seen`, the answer waits a moment for the next.
    async fn versions(model: Option<String>, seen: Option<u64>) -> Answer<(u64, Vec<models::Summary>)>;
    async fn shards(version: u64, after: Option<Key>) -> Answer<ShardPage>;

    /// The answer waits for a change, for `wait` or a moment. `nonce` is for starting the feed.
    async fn events(
        interest: Interest,
        cursor: Option<Cursor>,
        wait: Duration,
        nonce: u32,
    ) -> Answer<EventPage>;
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct LookupOptions {
    pub touch: Touch,
    /// Whether the leader may answer before it knows that it still leads.
    pub may_be_early: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Located {
    pub found: Vec<Option<Found>>,
    /// Present if the answer is early. Nothing that follows from it may reach a user before this is confirmed.
    pub receipt: Option<Receipt>,
}

/// What became of a change that takes effect at most once.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Applied {
    /// One for each key.
    Outcomes(Vec<Outcome>),
    /// The session has ended. This attempt changed nothing.
    UnknownSession,
    /// The request's slot has a later request, so nobody waits for this answer.
    Superseded,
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
    /// Disks whose process is down, and memory that may come back.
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
    /// Whether it should take the writes of its host even when it is full.
    pub keeps_own_writes: bool,
    /// Whether it has far more than its share of the network's traffic.
    pub is_busy: bool,
}

/// The part of a [`NodeReport`] that changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct NodeHealth {
    pub used: u64,
    pub suspect: bool,
    pub drain: Option<Drain>,
    pub keeps_own_writes: bool,
    pub is_busy: bool,
}

impl NodeReport {
    pub fn new(id: NodeId, info: NodeInfo, health: NodeHealth) -> Self {
        let NodeHealth { used, suspect, drain, keeps_own_writes, is_busy } = health;
        Self { id, info, used, suspect, drain, keeps_own_writes, is_busy }
    }
}

/// One state of one leader's cluster map. The default is no state at all.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MapRevision {
    /// Random for each term.
    pub series: u64,
    pub number: u64,
}

/// What takes a client from the map that it has to the leader's.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct MapChanges {
    pub revision: MapRevision,
    /// Whether they start from an empty map instead.
    pub is_whole: bool,
    pub joined: Vec<NodeReport>,
    pub changed: Vec<(NodeId, NodeHealth)>,
    pub departed: Vec<NodeId>,
    pub masters: Vec<String>,
    pub lease_ttl: Millis,
}

impl MapChanges {
    pub fn apply_to(self, nodes: &mut BTreeMap<NodeId, NodeReport>) {
        nodes.retain(|_, _| !self.is_whole);
        self.departed.iter().for_each(|id| drop(nodes.remove(id)));
        nodes.extend(self.joined.into_iter().map(|node| (node.id, node)));
        for (id, health) in self.changed {
            if let Some(known) = nodes.remove(&id) {
                nodes.insert(id, NodeReport::new(id, known.info, health));
            }
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ClientBeat {
    pub session: SessionId,
    pub writer: WriterId,
    pub progress: Progress,
    pub report: Report,
    /// The map that it has. `None` from a client of version 1, which takes only whole ones.
    pub map: Option<MapRevision>,
    /// The bytes that it has moved over the network since its last beat, for the nodes with the most.
    pub traffic: Batch<(NodeId, u64)>,
}

/// The answer to a client's heartbeat.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Pulse {
    /// A leader that is asked for many maps gives only some: whole in version 1, and else as changes.
    pub map: Option<ClusterMap>,
    pub changes: Option<MapChanges>,
    /// The nodes that it has stopped hearing from. `None` from a master of version 1.
    pub silent: Option<Vec<NodeId>>,
    /// How many clients it hears from.
    pub clients: u64,
}

/// What a client has counted since the last report that was acknowledged.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Report {
    /// How many were acknowledged before.
    pub round: u64,
    pub growth: Batch<(u8, u64)>,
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
