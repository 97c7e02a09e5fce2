use std::sync::Arc;

use parking_lot::Mutex;
use shardwell_store::{NodeInfo, repair::Drain};
use shardwell_transport::rdma::Exposed;
use tokio::{sync::watch, time::Instant};

use super::{
    NodeConfig, allotments::Allotments, messages::RepairNow, promotion::Promotions, replicator::Replicator,
    storage::NodeStorage,
};
use crate::{cluster::LeaderClient, supervise::Mailbox};

/// What a node's actors and its service share.
pub(super) struct NodeState {
    pub info: NodeInfo,
    pub storage: Arc<NodeStorage>,
    /// The node that has the disk behind this memory.
    pub disk: Option<Arc<NodeState>>,
    pub leader: LeaderClient,
    pub replicator: Replicator,
    pub promotions: Promotions,
    pub allotments: Allotments,
    pub repairer: Mailbox<RepairNow>,
    pub is_urgent: watch::Sender<bool>,
    pub exposed: Exposed,
    /// Present once the node drains. `Done` means that it has left.
    pub drain: watch::Sender<Option<Drain>>,
    /// Present once the node is stopping, with the leader's last word on its drain. The node then leaves when it chooses.
    pub stop: watch::Sender<Option<Drain>>,
    pub last_beat: Mutex<Instant>,
    /// When to tell the masters of the memory file again, if they could not take it in.
    pub announcement_due: Mutex<Option<Instant>>,
    pub config: NodeConfig,
}
