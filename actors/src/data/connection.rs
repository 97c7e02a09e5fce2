use std::{sync::Arc, time::Duration};

use shardwell_store::{Found, Key, Namespace, Touch};
use shardwell_transport::rdma::Nics;
use tokio::time::Instant;

use super::{
    allocator::SpaceAllocator,
    heartbeat::{BeatNow, Heartbeat},
    mover::Mover,
};
use crate::{
    Env, Result, Transport,
    cluster::{CatalogClient, ClusterView, LeaderClient, NodeClient, Peers},
    protocol::ClusterMap,
    statistics::Counters,
    supervise::Mailbox,
};

/// The parts with which one session reads and writes. Each part keeps its state to itself, and clones share them.
#[derive(Clone)]
pub(crate) struct Connection {
    pub catalog: CatalogClient,
    pub view: Arc<ClusterView>,
    pub nodes: Arc<NodeClient>,
    pub allocator: SpaceAllocator,
    pub mover: Mover,
    pub counters: Arc<Counters>,
    pub env: Env,
    heartbeat: Mailbox<BeatNow>,
}

impl Connection {
    pub async fn open(
        leader: LeaderClient,
        namespace: Namespace,
        (transport, nics): (Transport, Nics),
        env: Env,
        deadline: Instant,
    ) -> Result<(Self, Heartbeat)> {
        let catalog = CatalogClient::open(leader, namespace, &env, deadline).await?;
        let sweeper = catalog.leader().sweeper();
        let view = Arc::new(ClusterView::new(&env, transport, catalog.writer()));
        let nodes = Arc::new(NodeClient::new(env.network.clone(), sweeper));
        let allocator =
            SpaceAllocator::new(view.clone(), nodes.clone(), catalog.tickets().clone(), env.clone());
        let counters = Arc::new(Counters::default());
        let mover = Mover::new(env.network.clone(), transport, nics, view.clone(), counters.clone(), sweeper);
        let mailbox = Mailbox::new(1);
        // The heartbeat keeps the connection that opened the session, so a client that makes no call has only that one.
        let (catalog, for_heartbeat) = (catalog.reconnected(), catalog);
        let heartbeat = Heartbeat::start(
            &mailbox,
            for_heartbeat,
            view.clone(),
            allocator.clone(),
            counters.clone(),
            deadline,
        )
        .await?;
        Ok((Self { catalog, view, nodes, allocator, mover, counters, env, heartbeat: mailbox }, heartbeat))
    }

    /// The same session over sockets of its own, for use on another runtime.
    pub fn reconnected(&self) -> Self {
        let nodes = Arc::new(self.nodes.reconnected());
        Self {
            catalog: self.catalog.reconnected(),
            allocator: self.allocator.over(nodes.clone()),
            mover: self.mover.reconnected(),
            nodes,
            ..self.clone()
        }
    }

    /// Lets go of all memory, and ends the session.
    pub async fn close(&self, heartbeat: Heartbeat, timeout: Duration) {
        self.view.clear();
        self.allocator.forget_spares();
        self.mover.engine().trim();
        heartbeat.close(timeout).await;
    }

    /// Tells the leader of finished tickets soon, so that the extents of a failed write come back sooner.
    pub fn beat_now(&self) {
        self.heartbeat.offer(BeatNow);
    }

    pub async fn refresh_map(&self, deadline: Instant) -> Result<ClusterMap> {
        let map = self.catalog.cluster_map(deadline).await?;
        self.view.update(&map);
        Ok(map)
    }

    pub async fn fresh_peers(&self, deadline: Instant) -> Result<Peers> {
        self.refresh_map(deadline).await.map(|_| self.view.peers())
    }

    /// Looks keys up, and returns a map of the cluster that is at least as new as the answer.
    pub async fn locate(
        &self,
        keys: Vec<Key>,
        touch: Touch,
        deadline: Instant,
    ) -> Result<(Vec<Option<Found>>, Peers)> {
        let found = self.catalog.lookup(keys, touch, deadline).await?;
        let peers = self.peers_for(&found, deadline).await?;
        Ok((found, peers))
    }

    /// A map of the cluster that is at least as new as a lookup's answer.
    pub async fn peers_for(&self, found: &[Option<Found>], deadline: Instant) -> Result<Peers> {
        match self.view.peers_with(found.iter().flatten().flat_map(Found::extents).map(|extent| extent.node))
        {
            Some(peers) => Ok(peers),
            None => Box::pin(self.fresh_peers(deadline)).await,
        }
    }
}
