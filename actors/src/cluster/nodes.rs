//! Control requests to nodes.

use std::{io, sync::Arc, time::Duration};

use shardwell_store::{catalog::Outcome, repair::Job, v1::Convert};
use shardwell_transport::net::{
    self, Allowance, BoxStream, Network, Service,
    rpc::{Caller, Link},
};
use tarpc::{
    client::{Channel, RpcError},
    context::Context,
};
use tokio::time::Instant;

use super::{Peer, PerNode};
use crate::{
    Error, Result,
    address::host_of,
    batch::Batch,
    deadline::Backoff,
    idle::{Sweep, Sweeper},
    protocol::{Allocate, Allocated, CopyError, NodeRpcClient},
};

type NodeLink = Link<NodeChannel>;

/// With the protocol version that the two sides agreed on.
#[derive(Clone)]
struct NodeChannel(NodeRpcClient, u16);

impl Caller for NodeChannel {
    fn start(stream: BoxStream, version: u16) -> Self {
        Self(Channel::start(stream, version).into(), version)
    }
}

struct KeptLink {
    link: NodeLink,
    _allowance: Allowance,
}

impl Sweep for KeptLink {
    fn sweep(&self) {}
}

/// Each call makes one attempt, and gives up after its `limit`.
pub(crate) struct NodeClient {
    network: Arc<dyn Network>,
    links: Arc<PerNode<KeptLink>>,
    sweeper: Sweeper,
}

impl NodeClient {
    pub fn new(network: Arc<dyn Network>, sweeper: &Sweeper) -> Self {
        Self { network, links: sweeper.adopt(PerNode::default()), sweeper: sweeper.clone() }
    }

    pub fn reconnected(&self) -> Self {
        Self::new(self.network.clone(), &self.sweeper)
    }

    pub async fn allocate(
        &self,
        peer: &Peer,
        request: Allocate,
        limit: Duration,
    ) -> io::Result<Option<Allocated>> {
        self.call(peer, limit, async |NodeChannel(node, _), context| node.allocate(context, request).await)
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
        let send = async |NodeChannel(node, _), context| {
            *was_sent = true;
            node.copy(context, job.convert()).await
        };
        Ok(self.call(peer, limit, send).await?.map(Convert::convert))
    }

    pub async fn promote(&self, peer: &Peer, jobs: Batch<Job>, limit: Duration) -> io::Result<()> {
        self.call(peer, limit, async |NodeChannel(node, _), context| {
            node.promote(context, jobs.convert()).await
        })
        .await
    }

    /// A node of version 1 is not asked.
    pub async fn cache(&self, peer: &Peer, jobs: Batch<Job>, limit: Duration) -> io::Result<()> {
        let send = async |NodeChannel(node, version), context| match version {
            1 => Ok(()),
            _ => node.cache(context, jobs.convert()).await,
        };
        self.call(peer, limit, send).await
    }

    async fn call<T, F: Future<Output = Result<T, RpcError>>>(
        &self,
        peer: &Peer,
        limit: Duration,
        request: impl FnOnce(NodeChannel, Context) -> F,
    ) -> io::Result<T> {
        let (kept, is_passing) = match self.links.find(&peer.pool_key()) {
            Some(kept) => (kept, false),
            None => {
                let allowance = Box::pin(Allowance::wait(&*self.network)).await;
                let (may_stay, link) = (
                    allowance.may_stay(),
                    Link::new(self.network.clone(), &peer.info.address, Service::Node),
                );
                let new = KeptLink { link, _allowance: allowance };
                if may_stay {
                    (self.links.get_or_insert(peer.pool_key(), || new), false)
                } else {
                    (Arc::new(new), true)
                }
            }
        };
        let answer = kept.link.call(limit, request).await;
        if is_passing {
            // The task that owns the socket needs a turn to close it.
            kept.link.close();
            tokio::task::yield_now().await;
        }
        answer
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
        match link.call(limit, async |NodeChannel(node, _), context| node.masters(context).await).await {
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
