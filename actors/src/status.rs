use serde::Serialize;
use shardwell_raft::MasterInfo;
use shardwell_store::repair::Drain;

use crate::protocol::ClusterMap;

/// The cluster as its leader sees it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The leading master's address.
    pub leader: String,
    /// Every master, by address.
    pub masters: Vec<MasterStatus>,
    /// Every node, oldest first.
    pub nodes: Vec<NodeStatus>,
    /// The number of keys.
    pub objects: u64,
}

/// One master in a [`Status`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MasterStatus {
    /// Its Raft id. A master that loses its disk gets another.
    pub id: String,
    /// Where it listens.
    pub address: String,
    /// `leader`, `follower`, or `learner` while it catches up.
    pub role: &'static str,
}

/// One node in a [`Status`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct NodeStatus {
    /// This incarnation of the node. A restart gives another.
    pub id: String,
    /// What writers call it when they prefer it.
    pub name: String,
    /// Where it listens.
    pub address: String,
    /// Its failure domain.
    pub domain: String,
    /// `dram` or `gpu`.
    pub tier: &'static str,
    /// Bytes that it lends.
    pub capacity: u64,
    /// Bytes in use at its last heartbeat.
    pub used: u64,
    /// `serving`, `suspect` while it is silent, `draining`, or `blocked` if its drain has nowhere to go.
    pub state: &'static str,
}

impl Status {
    pub(crate) fn of(map: ClusterMap) -> Self {
        let masters = map.masters.into_iter().map(|MasterInfo { id, address, voter }| {
            let role = if voter { "follower" } else { "learner" };
            MasterStatus {
                role: if voter && address == map.leader { "leader" } else { role },
                id: format!("{id:x}"),
                address,
            }
        });
        let nodes = map.nodes.into_iter().map(|node| NodeStatus {
            id: format!("{:?}", node.id),
            name: node.info.name,
            address: node.info.address,
            domain: node.info.domain,
            tier: if node.info.gpu_of.is_some() { "gpu" } else { "dram" },
            capacity: node.info.capacity,
            used: node.used,
            state: match (node.suspect, node.drain) {
                (true, _) => "suspect",
                (false, None) => "serving",
                (false, Some(Drain::Blocked)) => "blocked",
                (false, Some(_)) => "draining",
            },
        });
        Self { masters: masters.collect(), nodes: nodes.collect(), objects: map.keys, leader: map.leader }
    }
}
