use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use shardwell_store::NodeId;
use shardwell_transport::{
    net::{Network, Service, rpc::Link},
    tcp::Connections,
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
    nodes: Mutex<BTreeMap<NodeId, Arc<NodeLinks>>>,
}

pub(super) struct NodeLinks {
    pub control: Link<NodeRpcRequest, NodeRpcResponse>,
    pub data: Connections,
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
        if nodes.len() > peers.len() || !nodes.contains_key(&peer.id) {
            nodes.retain(|node, _| peers.contains_key(node));
        }
        let connect = || NodeLinks {
            control: Link::new(self.network.clone(), &peer.info.address, Service::Node),
            data: Connections::new(self.network.clone(), peer.id, peer.info.address.clone()),
        };
        nodes.entry(peer.id).or_insert_with(|| Arc::new(connect())).clone()
    }
}
