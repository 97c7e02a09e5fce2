use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use shardwell_store::NodeId;
use shardwell_transport::{
    net::{Network, Service, rpc::Link},
    rdma, tcp,
};

use super::cluster::{Cluster, Peer};
use crate::{
    masters::Masters,
    protocol::{NodeRpcRequest, NodeRpcResponse},
};

/// A set of connections. They belong to the runtime that first uses them.
pub(super) struct Links {
    network: Arc<dyn Network>,
    pub masters: Masters,
    /// By node and process, since a disk moves from one to the next.
    nodes: Mutex<BTreeMap<(NodeId, u64), Arc<NodeLinks>>>,
}

pub(super) struct NodeLinks {
    pub control: Link<NodeRpcRequest, NodeRpcResponse>,
    pub tcp: tcp::Connections,
    pub rdma: rdma::Connections,
}

impl Links {
    pub fn new(network: Arc<dyn Network>, masters: Masters) -> Self {
        Self { network, masters, nodes: Mutex::default() }
    }

    pub fn reconnected(&self) -> Self {
        Self::new(self.network.clone(), self.masters.reconnected())
    }

    pub fn node(&self, peer: &Peer, cluster: &Cluster) -> Arc<NodeLinks> {
        let (mut nodes, peers) = (self.nodes.lock(), cluster.peers());
        let name = (peer.id, peer.info.process);
        if nodes.len() > peers.len() || !nodes.contains_key(&name) {
            nodes.retain(|(node, process), _| {
                peers.get(node).is_some_and(|peer| peer.info.process == *process)
            });
        }
        let connect = || NodeLinks {
            control: Link::new(self.network.clone(), &peer.info.address, Service::Node),
            tcp: tcp::Connections::new(self.network.clone(), peer.id, peer.info.address.clone()),
            rdma: rdma::Connections::new(
                self.network.clone(),
                peer.id,
                peer.info.address.clone(),
                peer.info.nics,
            ),
        };
        nodes.entry(name).or_insert_with(|| Arc::new(connect())).clone()
    }
}
