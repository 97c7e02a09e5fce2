//! One node as this process sees it.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use shardwell_store::{Extent, Found, Medium, NodeId, NodeInfo, placement::Candidate};
use shardwell_transport::{Segment, rdma::Rails, shm::Attachment};
use tokio::{sync::OnceCell, time::Instant};

use super::{
    LocalNode,
    probe::{Reachability, SLOW_ANSWER},
};
use crate::protocol::NodeReport;

/// How long a node that failed this client is the last choice. The leader's own verdict takes over by then.
const SHUNNED_FOR: Duration = Duration::from_secs(3);

/// The nodes at one moment. Whoever holds it keeps their memory mapped.
pub(crate) type Peers = Arc<BTreeMap<NodeId, Arc<Peer>>>;

/// One incarnation of a node, and one route to it.
///
/// The route never changes. A node keeps a silent writer's extents from reuse only while that writer has its memory
/// mapped, so extents that were allocated without a mapping must never be written through a later one. Another route to
/// the same node therefore gets another `Peer`, with another `serial`.
pub(crate) struct Peer {
    pub id: NodeId,
    pub info: NodeInfo,
    pub serial: u64,
    pub rails: Rails,
    pub(super) route: OnceCell<Route>,
    /// How many earlier attempts to map the node's memory have failed.
    pub(super) mapping_failures: u32,
    pub(super) is_being_prepared: AtomicBool,
    pub(super) reachability: Arc<Reachability>,
    /// Whether its socket is in the directory that this machine's containers share.
    pub is_in_directory: bool,
    is_near: bool,
    free: AtomicU64,
    silent: AtomicBool,
    draining: AtomicBool,
    keeps_own_writes: AtomicBool,
    is_busy: AtomicBool,
    /// The bytes that have crossed the network since the leader last heard of them.
    pub traffic: AtomicU64,
    failed_at: Mutex<Option<Instant>>,
}

pub(crate) enum Route {
    Own(Arc<dyn LocalNode>),
    Mapped(Box<dyn Attachment>),
    /// RDMA or TCP. For a node on this host whose memory could not be mapped, with the time to try that again.
    Network {
        remap_at: Option<Instant>,
    },
}

impl Route {
    pub fn segment(&self) -> Option<&Segment> {
        match self {
            Route::Own(node) => Some(node.segment()),
            Route::Mapped(attachment) => Some(attachment.segment()),
            Route::Network { .. } => None,
        }
    }
}

/// Whether each of a value's objects has a replica whose nodes all pass a test.
pub(crate) fn has_replicas(found: &Found, peers: &Peers, passes: fn(&Peer) -> bool) -> bool {
    let passes = |extent: &Extent| peers.get(&extent.node).is_some_and(|peer| passes(peer));
    found.parts.iter().all(|part| part.size == 0 || part.replicas().any(|replica| replica.iter().all(passes)))
}

impl Peer {
    pub(super) fn new(
        report: &NodeReport,
        serial: u64,
        is_near: bool,
        is_in_directory: bool,
        mapping_failures: u32,
    ) -> Self {
        Self {
            id: report.id,
            info: report.info.clone(),
            serial,
            rails: Rails::default(),
            route: OnceCell::new(),
            mapping_failures,
            is_being_prepared: AtomicBool::new(false),
            reachability: Arc::default(),
            is_in_directory,
            is_near,
            free: AtomicU64::new(0),
            silent: AtomicBool::new(false),
            draining: AtomicBool::new(false),
            keeps_own_writes: AtomicBool::new(false),
            is_busy: AtomicBool::new(false),
            traffic: AtomicU64::new(0),
            failed_at: Mutex::default(),
        }
    }

    pub(super) fn update(&self, report: &NodeReport) {
        self.set_free(report.info.capacity.saturating_sub(report.used));
        self.set_silent(report.suspect);
        self.draining.store(report.drain.is_some(), Relaxed);
        self.keeps_own_writes.store(report.keeps_own_writes, Relaxed);
        self.is_busy.store(report.is_busy, Relaxed);
    }

    pub(super) fn set_silent(&self, is_silent: bool) {
        self.silent.store(is_silent, Relaxed);
    }

    pub(super) fn is_due_for_remapping(&self) -> bool {
        matches!(self.route.get(), Some(Route::Network { remap_at: Some(due) }) if *due <= Instant::now())
    }

    pub fn set_free(&self, free: u64) {
        self.free.store(free, Relaxed);
    }

    pub fn is_near(&self) -> bool {
        self.is_near
    }

    /// Whether it has far more than its share of the network's traffic.
    pub fn is_busy(&self) -> bool {
        self.is_busy.load(Relaxed)
    }

    /// Whether the leader has stopped hearing from the node.
    pub fn is_silent(&self) -> bool {
        self.silent.load(Relaxed)
    }

    /// Whether the leader and this process both hear from the node, as far as is known.
    pub fn answers(&self) -> bool {
        !self.is_silent() && self.reachability.failure().is_none()
    }

    /// Whether this process can read there. Memory that it has mapped needs no answer.
    pub fn is_readable(&self) -> bool {
        self.answers() || self.route.get().is_some_and(|route| route.segment().is_some())
    }

    pub fn takes_writes(&self) -> bool {
        !self.is_silent() && !self.draining.load(Relaxed) && self.info.medium != Medium::Disk
    }

    pub fn is_suspect(&self) -> bool {
        self.is_silent()
            || self.failed_at.lock().is_some_and(|failed| failed.elapsed() < SHUNNED_FOR)
            || self.reachability.is_overdue(SLOW_ANSWER)
    }

    pub fn failed_since(&self, moment: Instant) -> bool {
        self.failed_at.lock().is_some_and(|failed| failed > moment)
    }

    /// Records that the node has answered a request.
    pub fn note_answer(&self) {
        self.reachability.request_answered();
    }

    /// Records a failure, and returns its description.
    pub fn fail(&self, cause: impl std::fmt::Display) -> String {
        *self.failed_at.lock() = Some(Instant::now());
        self.reachability.request_failed(&cause.to_string());
        format!("node {:?} failed: {cause}", self.info.name)
    }

    pub fn candidate(&self) -> Candidate<'_> {
        let free = match self.route.get() {
            Some(Route::Own(node)) => node.free_bytes(),
            _ => self.free.load(Relaxed),
        };
        Candidate {
            near: self.is_near,
            is_busy: self.is_busy(),
            keeps_own_writes: self.keeps_own_writes.load(Relaxed),
            ..Candidate::new(&self.info, free, self.is_suspect())
        }
    }
}
