//! The nodes that this process knows, their health, and the route to each.

use std::{
    collections::BTreeMap,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use shardwell_store::{Medium, Millis, NodeId, NodeInfo, WriterId};
use shardwell_transport::{net::Credentials, shm::Sharing};
use tokio::time::{Instant, sleep};

use super::{
    LocalNode, Peer, Peers, Route,
    probe::{Prober, SLOW_ANSWER},
};
use crate::{
    Env, Transport,
    protocol::{ClusterMap, NodeReport},
};

/// A map lasts this long for each node in it, or the leader's load would grow with clients times nodes. A
/// failure or an unknown node fetches one at once.
const FRESH_PER_NODE: Duration = Duration::from_millis(10);
/// The pause before a node's memory is mapped again after a failure. It doubles, since some causes never pass.
const FIRST_REMAP: Duration = Duration::from_secs(1);
const MAX_REMAP_DOUBLINGS: u32 = 8;

/// How long a request waits for a node that answers no ping.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Patience {
    /// A read that has another replica to go to.
    Brief,
    /// A write that has another node to go to. It stays there, against its writer's preference.
    Moderate,
    /// Until the request itself times out, or the leader hears nothing either.
    Full,
}

pub(crate) struct ClusterView {
    peers: RwLock<Peers>,
    next_serial: AtomicU64,
    fresh_until: Mutex<Instant>,
    has_disks: AtomicBool,
    has_near_memory: AtomicBool,
    /// The memory that this process lends, and for a replicator the disk behind it.
    own: Mutex<Vec<Arc<dyn LocalNode>>>,
    prober: Prober,
    /// The nodes that the leader last called silent.
    silent: Mutex<Vec<NodeId>>,
    sharing: Option<Arc<dyn Sharing>>,
    credentials: Credentials,
    transport: Transport,
    writer: WriterId,
    lease_ttl: AtomicU64,
    closed: AtomicBool,
    /// Set if memory on this host is to be mapped ahead of use, with the GPU to pin it for.
    preparation: Mutex<Option<Option<u32>>>,
}

impl ClusterView {
    pub fn new(env: &Env, transport: Transport, writer: WriterId) -> Self {
        Self {
            peers: RwLock::default(),
            next_serial: AtomicU64::new(0),
            fresh_until: Mutex::new(Instant::now()),
            has_disks: AtomicBool::new(false),
            has_near_memory: AtomicBool::new(false),
            own: Mutex::default(),
            prober: Prober::new(env.network.clone()),
            silent: Mutex::default(),
            sharing: env.sharing.clone(),
            credentials: env.network.credentials().clone(),
            transport,
            writer,
            lease_ttl: AtomicU64::new(0),
            closed: AtomicBool::new(false),
            preparation: Mutex::default(),
        }
    }

    pub fn peers(&self) -> Peers {
        self.peers.read().clone()
    }

    /// Whether a heartbeat should bring a new map.
    pub fn is_due(&self) -> bool {
        *self.fresh_until.lock() <= Instant::now()
    }

    pub fn has_disks(&self) -> bool {
        self.has_disks.load(Relaxed)
    }

    pub fn has_near_memory(&self) -> bool {
        self.has_near_memory.load(Relaxed)
    }

    pub fn lease_ttl(&self) -> Duration {
        Duration::from_millis(self.lease_ttl.load(Relaxed))
    }

    /// Reaches a node in this process directly from now on.
    pub fn adopt(&self, node: Arc<dyn LocalNode>) {
        node.mapped(self.writer);
        self.own.lock().push(node);
    }

    pub fn own_name(&self) -> Option<String> {
        let node = self.own.lock().first()?.incarnation()?;
        Some(self.peers.read().get(&node)?.info.name.clone())
    }

    /// Lets go of all memory, for good.
    pub fn clear(&self) {
        self.closed.store(true, Relaxed);
        *self.peers.write() = Peers::default();
        self.own.lock().clear();
    }

    /// The peers, unless they lack any of `nodes`.
    pub fn peers_with(&self, mut nodes: impl Iterator<Item = NodeId>) -> Option<Peers> {
        Some(self.peers()).filter(|peers| nodes.all(|node| peers.contains_key(&node)))
    }

    pub fn update(&self, map: &ClusterMap) {
        self.update_nodes(map.nodes.iter(), map.lease_ttl);
    }

    pub fn update_nodes<'a>(
        &self,
        nodes: impl ExactSizeIterator<Item = &'a NodeReport> + Clone,
        lease_ttl: Millis,
    ) {
        *self.fresh_until.lock() = Instant::now() + FRESH_PER_NODE * nodes.len() as u32;
        self.lease_ttl.store(lease_ttl, Relaxed);
        self.has_disks.store(nodes.clone().any(|node| node.info.medium == Medium::Disk), Relaxed);
        *self.silent.lock() = nodes.clone().filter(|node| node.suspect).map(|node| node.id).collect();
        let mut peers = self.peers.write();
        let refreshed = nodes.filter(|_| !self.closed.load(Relaxed)).map(|report| {
            // A disk keeps its id when it moves to another process.
            let peer = match peers.get(&report.id).filter(|peer| peer.info.process == report.info.process) {
                Some(known) if known.is_due_for_remapping() => {
                    self.new_peer(report, known.mapping_failures + 1)
                }
                Some(known) => known.clone(),
                None => self.new_peer(report, 0),
            };
            peer.update(report);
            (report.id, peer)
        });
        let refreshed: BTreeMap<_, _> = refreshed.collect();
        let is_near_memory = |peer: &Arc<Peer>| peer.is_near() && peer.info.medium == Medium::Dram;
        self.has_near_memory.store(refreshed.values().any(is_near_memory), Relaxed);
        if !refreshed.values().map(Arc::as_ptr).eq(peers.values().map(Arc::as_ptr)) {
            let departed = std::mem::replace(&mut *peers, Arc::new(refreshed));
            // Unmapping a segment takes a while, so it happens outside the lock.
            drop(peers);
            drop(departed);
        }
    }

    /// Takes the leader's word on which nodes are silent. It comes with every heartbeat, and maps may not.
    pub fn update_silent(&self, silent: Vec<NodeId>) {
        let (peers, mut known) = (self.peers(), self.silent.lock());
        for (nodes, is_silent) in [(&*known, false), (&silent, true)].into_iter().filter(|_| *known != silent)
        {
            nodes.iter().filter_map(|node| peers.get(node)).for_each(|peer| peer.set_silent(is_silent));
        }
        *known = silent;
    }

    /// Whether any node may be out of this process's reach.
    pub fn has_doubts(&self) -> bool {
        !self.silent.lock().is_empty() || self.prober.is_busy()
    }

    /// Runs a request to a node, unless the node is down or turns out to answer no ping.
    pub async fn watch<T>(
        &self,
        peer: &Peer,
        patience: Patience,
        deadline: Instant,
        request: impl Future<Output = T>,
    ) -> io::Result<T> {
        let unanswered = |cause: String| io::Error::new(io::ErrorKind::TimedOut, cause);
        if let Some(cause) = peer.reachability.failure() {
            return Err(unanswered(cause));
        }
        let no_answer = || unanswered("it does not answer".into());
        if peer.is_silent() && peer.reachability.is_overdue(SLOW_ANSWER) {
            return Err(no_answer());
        }
        let gives_up = async {
            let longest = if patience == Patience::Moderate { 3 * SLOW_ANSWER } else { SLOW_ANSWER };
            let step = longest
                .min(deadline.saturating_duration_since(Instant::now()) / 4)
                .max(Duration::from_millis(5));
            if !peer.is_silent() {
                sleep(step).await;
            }
            loop {
                self.prober.probe(&peer.reachability, &peer.info.address);
                sleep(step + step / 8).await;
                if (patience < Patience::Full || peer.is_silent()) && peer.reachability.is_overdue(step) {
                    return;
                }
            }
        };
        tokio::select! {
            biased;
            answer = request => Ok(answer),
            () = gives_up => Err(no_answer()),
        }
    }

    pub fn prepare_for(&self, gpu: Option<u32>) {
        let mut preparation = self.preparation.lock();
        *preparation = Some(gpu.or(preparation.flatten()));
    }

    /// Maps and pins memory on this host, if that was asked for. It does nothing twice, and waits for nothing.
    pub fn prepare_near_nodes(self: &Arc<Self>) {
        let Some(gpu) = *self.preparation.lock() else { return };
        let pin =
            move |route: &Route| route.segment().zip(gpu).map(|(segment, gpu)| segment.prepare_for_gpu(gpu));
        let peers = self.peers();
        for peer in peers.values().filter(|peer| peer.is_near() && peer.info.medium == Medium::Dram) {
            if let Some(route) = peer.route.get() {
                pin(route);
            } else if !peer.is_suspect() && !peer.is_being_prepared.swap(true, Relaxed) {
                let (view, peer) = (self.clone(), peer.clone());
                tokio::spawn(async move {
                    view.route(&peer).await.ok().and_then(pin);
                    peer.is_being_prepared.store(false, Relaxed);
                });
            }
        }
    }

    /// The route to a peer, which is chosen once. A writer must have it before it allocates there.
    pub async fn route<'p>(&self, peer: &'p Peer) -> io::Result<&'p Route> {
        peer.route.get_or_try_init(|| Box::pin(self.choose_route(peer))).await
    }

    /// Like [`route`](Self::route), for a caller that must not be held up by a frozen node.
    pub async fn route_within<'p>(
        &self,
        peer: &'p Peer,
        patience: Patience,
        deadline: Instant,
    ) -> io::Result<&'p Route> {
        match peer.route.get() {
            Some(route) => Ok(route),
            None => Box::pin(self.watch(peer, patience, deadline, self.route(peer))).await?,
        }
    }

    async fn choose_route(&self, peer: &Peer) -> io::Result<Route> {
        let is_direct = self.transport == Transport::Auto || peer.info.medium == Medium::Disk;
        if let Some(node) = self.own_node(peer.id).filter(|_| is_direct) {
            return Ok(Route::Own(node));
        }
        let Some((sharing, socket)) =
            self.sharing.as_ref().zip(peer.info.socket.as_ref()).filter(|_| peer.is_near())
        else {
            return Ok(Route::Network { remap_at: None });
        };
        match sharing.attach(socket, self.writer, self.credentials.token().as_ref()).await {
            Ok(attachment) => Ok(Route::Mapped(attachment)),
            // The node is dead or frozen, which says nothing about the route. But a live node's file may have been deleted.
            Err(error)
                if matches!(error.kind(), io::ErrorKind::TimedOut | io::ErrorKind::ConnectionRefused)
                    && (sharing.host() == peer.info.host || self.is_in_directory(&peer.info)) =>
            {
                Err(error)
            }
            Err(error) => {
                if peer.mapping_failures == 0 {
                    tracing::warn!(node = peer.info.name, %error, "using the network for a node on this host: cannot map its memory");
                }
                let pause = FIRST_REMAP * (1 << peer.mapping_failures.min(MAX_REMAP_DOUBLINGS));
                Ok(Route::Network { remap_at: Some(Instant::now() + pause) })
            }
        }
    }

    fn new_peer(&self, report: &NodeReport, mapping_failures: u32) -> Arc<Peer> {
        let same_host = report.info.socket.is_some()
            && self.sharing.as_ref().is_some_and(|sharing| sharing.host() == report.info.host);
        let is_in_directory = self.is_in_directory(&report.info);
        let is_near = self.transport == Transport::Auto
            && (same_host || is_in_directory || self.own_node(report.id).is_some());
        Arc::new(Peer::new(
            report,
            self.next_serial.fetch_add(1, Relaxed),
            is_near,
            is_in_directory,
            mapping_failures,
        ))
    }

    fn is_in_directory(&self, node: &NodeInfo) -> bool {
        self.sharing.as_ref().zip(node.socket.as_ref()).is_some_and(|(sharing, socket)| {
            sharing.shares_machine(&node.host) && sharing.find_in_directory(socket).is_ok()
        })
    }

    fn own_node(&self, id: NodeId) -> Option<Arc<dyn LocalNode>> {
        self.own.lock().iter().find(|node| node.incarnation() == Some(id)).cloned()
    }
}
