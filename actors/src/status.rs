use serde::Serialize;
use shardwell_raft::MasterInfo;
use shardwell_store::{Medium, NodeId, NodeInfo, repair::Drain};
use tokio::time::Instant;

use crate::{
    Result,
    cluster::LeaderClient,
    protocol::{ClusterMap, NodeReport, request},
};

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
    /// The disks of nodes that are down. Their objects come back with them.
    pub away_disks: Vec<DiskStatus>,
    /// Nodes that have been silent for longer than the node time. Their objects come back with them.
    pub away_nodes: Vec<AwayNode>,
    /// Those with keys or a quota, by name.
    pub namespaces: Vec<NamespaceStatus>,
    /// The number of keys in all namespaces.
    pub objects: u64,
}

/// A node's disk tier in a [`Status`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct DiskStatus {
    /// It stays the same when the node restarts.
    pub id: String,
    /// Its node's name, and `/disk`.
    pub name: String,
    /// Bytes that it lends.
    pub capacity: u64,
    /// Bytes in use at its last heartbeat, or 0 while it is away.
    pub used: u64,
}

impl DiskStatus {
    fn new(id: NodeId, info: NodeInfo, used: u64) -> Self {
        Self { id: format!("{id:?}"), name: info.name, capacity: info.capacity, used }
    }
}

/// Memory in a [`Status`] that is waited for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct AwayNode {
    /// It stays the same when the node comes back.
    pub id: String,
    /// Its name.
    pub name: String,
    /// Where it last listened.
    pub address: String,
    /// Bytes that it lent.
    pub capacity: u64,
}

/// One namespace in a [`Status`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct NamespaceStatus {
    /// `default` for clients that name none.
    pub name: String,
    /// The number of its keys.
    pub objects: u64,
    /// Its objects' sizes, each times the replicas that it is to have.
    pub used: u64,
    /// The limit on `used`.
    pub quota: Option<u64>,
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
    /// This incarnation of the node. A restart gives another, unless the memory is in a file.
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
    /// How many RDMA ports it serves on.
    pub rdma_ports: u8,
    /// Its disk tier, if it has one.
    pub disk: Option<DiskStatus>,
}

impl Status {
    /// Completes a map.
    pub(crate) async fn of(map: ClusterMap, leader: &LeaderClient, deadline: Instant) -> Result<Self> {
        let namespaces = leader.call(request!(Admin::Namespaces {}), deadline).await?.into_iter().map(
            |(name, account, quota)| NamespaceStatus {
                name: name.to_string(),
                objects: account.keys,
                used: account.bytes,
                quota,
            },
        );
        let masters = map.masters.into_iter().map(|MasterInfo { id, address, voter }| {
            let role = if voter { "follower" } else { "learner" };
            MasterStatus {
                role: if voter && address == map.leader { "leader" } else { role },
                id: format!("{id:x}"),
                address,
            }
        });
        let (disks, nodes): (Vec<_>, Vec<_>) =
            map.nodes.into_iter().partition(|node| node.info.medium == Medium::Disk);
        let disk_of = |node: &NodeReport| {
            let backs = |disk: &&NodeReport| {
                (disk.info.process, Medium::Dram) == (node.info.process, node.info.medium)
            };
            disks.iter().find(backs).map(|disk| DiskStatus::new(disk.id, disk.info.clone(), disk.used))
        };
        let nodes = nodes.into_iter().map(|node| NodeStatus {
            disk: disk_of(&node),
            rdma_ports: node.info.nics,
            id: format!("{:?}", node.id),
            name: node.info.name,
            address: node.info.address,
            domain: node.info.domain,
            tier: node.info.medium.name(),
            capacity: node.info.capacity,
            used: node.used,
            state: match (node.suspect, node.drain) {
                (true, _) => "suspect",
                (false, None) => "serving",
                (false, Some(Drain::Blocked)) => "blocked",
                (false, Some(_)) => "draining",
            },
        });
        let (away_disks, away_nodes): (Vec<_>, Vec<_>) =
            map.away.into_iter().partition(|(_, info)| info.medium == Medium::Disk);
        let away_node = |(id, NodeInfo { name, address, capacity, .. }): (NodeId, _)| AwayNode {
            id: format!("{id:?}"),
            name,
            address,
            capacity,
        };
        Ok(Self {
            away_nodes: away_nodes.into_iter().map(away_node).collect(),
            masters: masters.collect(),
            nodes: nodes.collect(),
            away_disks: away_disks.into_iter().map(|(id, info)| DiskStatus::new(id, info, 0)).collect(),
            namespaces: namespaces.collect(),
            objects: map.keys,
            leader: map.leader,
        })
    }
}
