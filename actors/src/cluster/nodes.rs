//! Control requests to nodes.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use parking_lot::Mutex;
use shardwell_store::{NodeId, catalog::Outcome, repair::Job, v1::Convert};
use shardwell_transport::net::{self, Network, Service, rpc::Link};
use tarpc::client::Channel;
use tokio::time::Instant;

use super::{ClusterView, Peer};
use crate::{
    Error, Result,
    address::host_of,
    batch::Batch,
    deadline::Backoff,
    protocol::{Allocate, Allocated, CopyError, NodeRpcClient, NodeRpcRequest, NodeRpcResponse},
};

type NodeLink = Link<Channel<NodeRpcRequest, NodeRpcResponse>>;

/// Connections to each node. They belong to the runtime that first uses them, and end when their node leaves the map.
pub(crate) struct PerNode<T> {
    view: Arc<ClusterView>,
    /// By node and process, since a disk moves from one process to the next.
    nodes: Mutex<BTreeMap<(NodeId, u64), Arc<T>>>,
}

impl<T> PerNode<T> {
    pub fn new(view: Arc<ClusterView>) -> Self {
        Self { view, nodes: Mutex::default() }
    }

    /// An empty set for the same nodes.
    pub fn reconnected(&self) -> Self {
        Self::new(self.view.clone())
    }

    pub fn get(&self, peer: &Peer, connect: impl FnOnce() -> T) -> Arc<T> {
        let (mut nodes, peers) = (self.nodes.lock(), self.view.peers());
        let name = (peer.id, peer.info.process);
        if nodes.len() > peers.len() || !nodes.contains_key(&name) {
            nodes.retain(|(node, process), _| {
                peers.get(node).is_some_and(|peer| peer.info.process == *process)
            });
        }
        nodes.entry(name).or_insert_with(|| Arc::new(connect())).clone()
    }
}

/// Each call makes one attempt, and gives up after its `limit`.
pub(crate) struct NodeClient {
    network: Arc<dyn Network>,
    links: PerNode<NodeLink>,
}

impl NodeClient {
    pub fn new(network: Arc<dyn Network>, view: Arc<ClusterView>) -> Self {
        Self { network, links: PerNode::new(view) }
    }

    pub fn reconnected(&self) -> Self {
        Self { network: self.network.clone(), links: self.links.reconnected() }
    }

    pub async fn allocate(
        &self,
        peer: &Peer,
        request: Allocate,
        limit: Duration,
    ) -> io::Result<Option<Allocated>> {
        self.link(peer)
            .call(limit, async |node: NodeRpcClient, context| node.allocate(context, request).await)
            .await
    }

    /// Has the node make a replica. `was_sent` is set once the node may have heard.
    pub async fn copy(
        &self,
        peer: &Peer,
        job: Job,
        limit: Duration,
        was_sent: &mut bool,
    ) -> io::Result<Result<Outcome, CopyError>> {
        let send = async |node: NodeRpcClient, context| {
            *was_sent = true;
            node.copy(context, job.convert()).await
        };
        Ok(self.link(peer).call(limit, send).await?.map(Convert::convert))
    }

    pub async fn promote(&self, peer: &Peer, jobs: Batch<Job>, limit: Duration) -> io::Result<()> {
        self.link(peer)
            .call(limit, async |node: NodeRpcClient, context| node.promote(context, jobs.convert()).await)
            .await
    }

    fn link(&self, peer: &Peer) -> Arc<NodeLink> {
        self.links.get(peer, || Link::new(self.network.clone(), &peer.info.address, Service::Node))
    }
}

/// Asks the node at `address` for its masters' addresses, separated by commas.
pub(crate) async fn masters_of_node(
    network: Arc<dyn Network>,
    address: &str,
    deadline: Instant,
) -> Result<String> {
    host_of(address)?;
    let (link, mut backoff) = (NodeLink::new(network, address, Service::Node), Backoff::until(deadline));
    loop {
        let limit = deadline.saturating_duration_since(Instant::now());
        match link.call(limit, async |node: NodeRpcClient, context| node.masters(context).await).await {
            Ok(masters) => return Ok(masters.join(",")),
            Err(error) if net::is_incompatible(&error) => {
                return Err(Error::Incompatible(format!("node {address}: {error}")));
            }
            Err(error) if net::is_denied(&error) => {
                return Err(Error::AccessDenied(format!("node {address}: {error}")));
            }
            Err(error) if !backoff.pause().await => {
                return Err(Error::Unavailable(format!("node {address}: {error}")));
            }
            Err(_) => {}
        }
    }
}
