//! The client's map of the nodes, and the path that it takes to each.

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
use shardwell_store::{Medium, NodeId, NodeInfo, WriterId, placement::Candidate};
use shardwell_transport::{
    Segment,
    net::Token,
    rdma::Rails,
    shm::{Attachment, Sharing, Visitors},
};
use tokio::{sync::OnceCell, time::Instant};

use super::{Client, Transport, grants::Grants};
use crate::{
    Env, Result,
    masters::{Masters, ask},
    node::Memory,
    protocol::{ClusterMap, NodeReport},
};

/// How long a node that failed this client is the last choice. The leader's own verdict takes over by then.
const SHUNNED_FOR: Duration = Duration::from_secs(3);

/// A map lasts this long for each node in it, or the leader's load would grow with clients times nodes. A
/// failure or an unknown node fetches one at once.
const FRESH_PER_NODE: Duration = Duration::from_millis(10);

pub(super) type Peers = Arc<BTreeMap<NodeId, Arc<Peer>>>;

pub(super) struct Cluster {
    peers: RwLock<Peers>,
    fresh_until: Mutex<Instant>,
    has_disks: AtomicBool,
    /// The memory that this client lends, and for a node's client the disk behind it.
    own: Mutex<Vec<Arc<Memory>>>,
    sharing: Option<Arc<dyn Sharing>>,
    token: Option<Token>,
    transport: Transport,
    writer: WriterId,
    lease_ttl: AtomicU64,
    closed: AtomicBool,
}

/// One incarnation of a node. A mapping of its memory lasts as long as the last reference to this.
pub(super) struct Peer {
    pub id: NodeId,
    pub info: NodeInfo,
    pub grants: Grants,
    pub rails: Rails,
    near: bool,
    free: AtomicU64,
    silent: AtomicBool,
    draining: AtomicBool,
    failed_at: Mutex<Option<Instant>>,
    route: OnceCell<Route>,
}

pub(super) enum Route {
    Own(Arc<Memory>),
    Mapped(Box<dyn Attachment>),
    /// RDMA or TCP.
    Network,
}

impl Route {
    pub fn segment(&self) -> Option<&Segment> {
        match self {
            Route::Own(memory) => Some(&memory.segment),
            Route::Mapped(attachment) => Some(attachment.segment()),
            Route::Network => None,
        }
    }
}

impl Cluster {
    pub fn new(env: &Env, transport: Transport, writer: WriterId) -> Self {
        Self {
            peers: RwLock::default(),
            fresh_until: Mutex::new(Instant::now()),
            has_disks: AtomicBool::new(false),
            own: Mutex::default(),
            sharing: env.sharing.clone(),
            token: env.network.credentials().token.clone(),
            transport,
            writer,
            lease_ttl: AtomicU64::new(0),
            closed: AtomicBool::new(false),
        }
    }

    pub fn peers(&self) -> Peers {
        self.peers.read().clone()
    }

    /// Whether a heartbeat should bring a new map.
    pub fn is_due(&self) -> bool {
        *self.fresh_until.lock() <= Instant::now()
    }

    pub fn transport(&self) -> Transport {
        self.transport
    }

    pub fn has_disks(&self) -> bool {
        self.has_disks.load(Relaxed)
    }

    pub fn lease_ttl(&self) -> Duration {
        Duration::from_millis(self.lease_ttl.load(Relaxed))
    }

    /// Makes a node in this process the client's own, which it reaches directly.
    pub fn adopt(&self, memory: Arc<Memory>) {
        memory.mapped(self.writer);
        self.own.lock().push(memory);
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

    pub fn update(&self, map: &ClusterMap, masters: &Masters) {
        masters.learn(map.master_addresses());
        *self.fresh_until.lock() = Instant::now() + FRESH_PER_NODE * map.nodes.len() as u32;
        self.lease_ttl.store(map.lease_ttl, Relaxed);
        self.has_disks.store(map.nodes.iter().any(|node| node.info.medium == Medium::Disk), Relaxed);
        let mut peers = self.peers.write();
        let refreshed = map.nodes.iter().filter(|_| !self.closed.load(Relaxed)).map(|report| {
            // A disk keeps its id when it moves to another process.
            let known = peers.get(&report.id).filter(|peer| peer.info.process == report.info.process);
            let peer = known.cloned().unwrap_or_else(|| self.meet(report));
            peer.set_free(report.info.capacity.saturating_sub(report.used));
            peer.silent.store(report.suspect, Relaxed);
            peer.draining.store(report.drain.is_some(), Relaxed);
            (report.id, peer)
        });
        let refreshed: BTreeMap<_, _> = refreshed.collect();
        if !refreshed.values().map(Arc::as_ptr).eq(peers.values().map(Arc::as_ptr)) {
            let departed = std::mem::replace(&mut *peers, Arc::new(refreshed));
            // Unmapping a segment takes a while, so it happens outside the lock.
            drop(peers);
            drop(departed);
        }
    }

    fn meet(&self, report: &NodeReport) -> Arc<Peer> {
        let same_host = report.info.socket.is_some()
            && self.sharing.as_ref().is_some_and(|sharing| sharing.host() == report.info.host);
        Arc::new(Peer {
            id: report.id,
            info: report.info.clone(),
            grants: Grants::default(),
            rails: Rails::default(),
            near: self.transport == Transport::Auto && (same_host || self.own_memory(report.id).is_some()),
            free: AtomicU64::new(0),
            silent: AtomicBool::new(false),
            draining: AtomicBool::new(false),
            failed_at: Mutex::default(),
            route: OnceCell::new(),
        })
    }

    fn own_memory(&self, node: NodeId) -> Option<Arc<Memory>> {
        self.own.lock().iter().find(|memory| memory.incarnation() == Some(node)).cloned()
    }

    /// The path to a node, chosen once. A writer must have it before it allocates there.
    pub async fn route<'p>(&self, peer: &'p Peer) -> io::Result<&'p Route> {
        let choose = async || {
            let is_direct = self.transport == Transport::Auto || peer.info.medium == Medium::Disk;
            if let Some(memory) = self.own_memory(peer.id).filter(|_| is_direct) {
                return Ok(Route::Own(memory));
            }
            let Some((sharing, socket)) =
                self.sharing.as_ref().zip(peer.info.socket.as_ref()).filter(|_| peer.near)
            else {
                return Ok(Route::Network);
            };
            match sharing.attach(socket, self.writer, self.token.as_ref()).await {
                Ok(attachment) => Ok(Route::Mapped(attachment)),
                // The node is dead or frozen, which says nothing about the path.
                Err(error)
                    if matches!(error.kind(), io::ErrorKind::TimedOut | io::ErrorKind::ConnectionRefused) =>
                {
                    Err(error)
                }
                Err(error) => {
                    tracing::warn!(node = peer.info.name, %error, "using the network for a node on this host: cannot map its memory");
                    Ok(Route::Network)
                }
            }
        };
        peer.route.get_or_try_init(|| Box::pin(choose())).await
    }
}

impl Peer {
    pub fn set_free(&self, free: u64) {
        self.free.store(free, Relaxed);
    }

    pub fn is_near(&self) -> bool {
        self.near
    }

    /// Whether the leader has stopped hearing from it.
    pub fn is_silent(&self) -> bool {
        self.silent.load(Relaxed)
    }

    pub fn takes_writes(&self) -> bool {
        !self.is_silent() && !self.draining.load(Relaxed) && self.info.medium != Medium::Disk
    }

    pub fn is_suspect(&self) -> bool {
        self.is_silent() || self.failed_at.lock().is_some_and(|failed| failed.elapsed() < SHUNNED_FOR)
    }

    pub fn failed_since(&self, moment: Instant) -> bool {
        self.failed_at.lock().is_some_and(|failed| failed > moment)
    }

    /// Records a failure, and returns its description.
    pub fn fail(&self, cause: impl std::fmt::Display) -> String {
        *self.failed_at.lock() = Some(Instant::now());
        self.grants.clear();
        format!("node {:?} failed: {cause}", self.info.name)
    }

    pub fn candidate(&self) -> Candidate<'_> {
        let free = match self.route.get() {
            Some(Route::Own(memory)) => memory.ledger().free_bytes(),
            _ => self.free.load(Relaxed),
        };
        Candidate { near: self.near, ..Candidate::new(&self.info, free, self.is_suspect()) }
    }
}

impl Client {
    pub(super) async fn refresh_map(&self, deadline: Instant) -> Result<ClusterMap> {
        let map = ask!(self.links.masters, deadline, cluster_map())?;
        self.shared.cluster.update(&map, &self.links.masters);
        Ok(map)
    }
}
