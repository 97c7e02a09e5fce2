//! Asks nodes whether the extents in a tenant's commit are its own. The catalog cannot tell: it first hears of an extent
//! when that is committed.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use parking_lot::Mutex;
use shardwell_raft::Replica;
use shardwell_store::{AllocationId, Extent, NodeId, limits::MAX_REQUEST_KEYS};
use shardwell_transport::net::{Credentials, Followed, Guarded, Network, Service, Token, rpc::Link};
use tarpc::client::Channel;

use crate::{
    batch::Batch,
    protocol::{Answer, MasterError, NodeRpcClient, NodeRpcRequest, NodeRpcResponse},
};

const PATIENCE: Duration = Duration::from_secs(2);

type NodeLink = Link<Channel<NodeRpcRequest, NodeRpcResponse>>;

/// A master dials a node with that node's own token, so no node has to know the masters'.
pub(in crate::master) struct Vouchers {
    network: Arc<dyn Network>,
    nodes: Mutex<BTreeMap<NodeId, (Token, Arc<NodeLink>)>>,
}

impl Vouchers {
    pub fn new(network: Arc<dyn Network>) -> Self {
        Self { network, nodes: Mutex::default() }
    }

    pub(super) fn hear_node(&self, replica: &Replica, node: NodeId, token: Option<&Token>) {
        let Some(token) = token.filter(|_| self.network.credentials().grants.is_some()) else { return };
        let (mut nodes, catalog) = (self.nodes.lock(), replica.catalog());
        let Some(info) = catalog.info(node) else { return };
        if nodes.get(&node).is_none_or(|(known, link)| known != token || link.address() != info.address) {
            let tokens = Some(Followed::fixed(vec![token.clone()]));
            let network =
                Guarded(self.network.clone(), Credentials { tokens, ..self.network.credentials().clone() });
            nodes.retain(|node, _| catalog.is_member(*node));
            nodes.insert(
                node,
                (token.clone(), Arc::new(Link::new(Arc::new(network), &info.address, Service::Node))),
            );
        }
    }

    /// Those of the extents that no node vouches for.
    pub(super) async fn doubt(
        &self,
        replica: &Replica,
        tenant: &str,
        mut extents: Vec<Extent>,
    ) -> Answer<BTreeSet<(NodeId, AllocationId)>> {
        extents.sort_by_key(|extent| extent.node);
        let by_node = extents.chunk_by(|a, b| a.node == b.node);
        let asked = Vec::from_iter(by_node.map(|extents| self.doubt_on_node(replica, tenant, extents)));
        let answers = join_all(asked).await.into_iter().collect::<Answer<Vec<_>>>()?;
        Ok(answers.into_iter().flatten().collect())
    }

    async fn doubt_on_node(
        &self,
        replica: &Replica,
        tenant: &str,
        extents: &[Extent],
    ) -> Answer<Vec<(NodeId, AllocationId)>> {
        let (node, mut doubted) = (extents[0].node, Vec::new());
        let link = self.nodes.lock().get(&node).map(|(_, link)| link.clone());
        if link.is_none() {
            replica.barrier().await?;
            // A new leader has not heard from every node yet, so the client is to ask again.
            if replica.catalog().is_member(node) {
                return Err(MasterError::NotLeader);
            }
        }
        for extents in extents.chunks(MAX_REQUEST_KEYS) {
            let vouched = match &link {
                Some(link) => ask(link, tenant, extents.to_vec().into()).await,
                None => Vec::new(),
            };
            let is_doubted = |(position, _): &(usize, _)| vouched.get(*position) != Some(&true);
            doubted
                .extend(extents.iter().enumerate().filter(is_doubted).map(|(_, extent)| (node, extent.id)));
        }
        Ok(doubted)
    }
}

/// Empty without an answer.
async fn ask(link: &NodeLink, tenant: &str, extents: Batch<Extent>) -> Vec<bool> {
    let attempt = || {
        let (tenant, extents) = (tenant.to_owned(), extents.clone());
        link.call(PATIENCE, async move |node: NodeRpcClient, context| {
            node.vouch(context, tenant, extents).await
        })
    };
    let answer = match attempt().await {
        // The node may have closed the connection while it was idle.
        Err(error) if error.kind() != std::io::ErrorKind::TimedOut => attempt().await,
        answer => answer,
    };
    answer.unwrap_or_else(|error| {
        tracing::warn!(node = link.address(), %error, "cannot have a node confirm a tenant's write");
        Vec::new()
    })
}
