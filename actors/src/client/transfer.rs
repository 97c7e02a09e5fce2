//! Runs planned copies over each node's path. Reads and writes both end up here.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use futures::future::join_all;
use parking_lot::Mutex;
use shardwell_store::{AllocationId, Extent, NodeId};
use shardwell_transport::{
    Access, Plan, Segment, TransferError,
    disk::{self, Shelf},
    tcp,
};
use tokio::time::{Instant, timeout_at};

use super::{
    Client,
    cluster::{Peer, Peers, Route},
};
use crate::{Error, node::Memory};

/// Small enough to share a transfer among streams, large enough to hide the round trip.
const REQUEST_BYTES: u64 = 8 << 20;
/// Two streams to a node keep it busy while one is between requests.
const STREAMS_PER_NODE: usize = 2;
const MAX_STREAMS_PER_THREAD: usize = 32;

/// The payload that a client has moved, in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Read from memory mapped into this process.
    pub shm_read: u64,
    /// Written to memory mapped into this process.
    pub shm_written: u64,
    /// Read over TCP.
    pub tcp_read: u64,
    /// Written over TCP.
    pub tcp_written: u64,
}

/// For each path: bytes written, then bytes read.
#[derive(Debug, Default)]
pub(super) struct Counters {
    shm: [AtomicU64; 2],
    tcp: [AtomicU64; 2],
}

impl Counters {
    pub fn read(&self) -> Traffic {
        let [[shm_written, shm_read], [tcp_written, tcp_read]] =
            [&self.shm, &self.tcp].map(|path| path.each_ref().map(|count| count.load(Relaxed)));
        Traffic { shm_read, shm_written, tcp_read, tcp_written }
    }
}

/// Why one replica's bytes were not moved. Later variants take precedence.
#[derive(Debug, Clone)]
pub(super) enum Fault {
    /// An extent was no longer what the catalog or the allocation said.
    Stale,
    /// The node failed; another may do.
    Node(String),
    /// No other node would do better.
    Fatal(Error),
}

/// The copies for a batch of replicas, sorted by node.
pub(super) struct Transfers<'a, A> {
    by_node: BTreeMap<NodeId, Vec<Transfer<'a, A>>>,
    replicas: usize,
}

struct Transfer<'a, A> {
    replica: usize,
    id: AllocationId,
    /// Its object offsets are offsets in the node's segment.
    plan: Plan<'a, A>,
}

impl<'a, A> Transfers<'a, A> {
    pub fn new() -> Self {
        Self { by_node: BTreeMap::new(), replicas: 0 }
    }

    /// Adds the copies between a plan's memory and one replica. Results come back in the order of adding.
    pub fn add(&mut self, plan: &Plan<'a, A>, replica: &[Extent]) {
        let mut start = 0;
        for extent in replica {
            let mut clipped = Plan::default();
            clipped.push_clipped(plan, start..start + extent.len, extent.offset);
            start += extent.len;
            if !clipped.is_empty() {
                self.by_node.entry(extent.node).or_default().push(Transfer {
                    replica: self.replicas,
                    id: extent.id,
                    plan: clipped,
                });
            }
        }
        self.replicas += 1;
    }
}

struct Faults(Mutex<Vec<Option<Fault>>>);

impl Faults {
    fn record(&self, replica: usize, fault: &Fault) {
        let rank = |fault: &Fault| match fault {
            Fault::Stale => 0,
            Fault::Node(_) => 1,
            Fault::Fatal(_) => 2,
        };
        let known = &mut self.0.lock()[replica];
        if known.as_ref().is_none_or(|known| rank(known) < rank(fault)) {
            *known = Some(fault.clone());
        }
    }
}

/// One TCP request, and the replica that each of its pieces belongs to.
struct Errand<'p, 'a, A> {
    peer: &'p Peer,
    request: tcp::Request<'a, A>,
    replicas: Vec<usize>,
    /// Its place among its node's requests.
    turn: usize,
}

async fn copy_on_disk<A: Access>(
    peer: &Peer,
    shelf: &Shelf,
    owner: &Memory,
    transfers: &[Transfer<'_, A>],
    faults: &Faults,
    deadline: Instant,
) {
    let directed = transfers.iter().map(|transfer| (transfer.id, A::by_direction(&transfer.plan)));
    let (sources, targets): (Vec<_>, Vec<_>) =
        directed.map(|(id, (from, into))| ((id, from), (id, into))).unzip();
    let valid = match A::FILLS_MEMORY {
        true => disk::read(shelf, owner, &targets, deadline).await,
        false => disk::write(shelf, owner, &sources, deadline).await,
    };
    let valid = valid.map_err(|error| {
        tracing::warn!("disk {:?} failed: {error}", peer.info.name);
        Fault::Node(peer.fail(error))
    });
    for (position, transfer) in transfers.iter().enumerate() {
        match &valid {
            Ok(valid) if valid[position] && owner.incarnation() == Some(peer.id) => {}
            Ok(_) => faults.record(transfer.replica, &Fault::Stale),
            Err(fault) => faults.record(transfer.replica, fault),
        }
    }
}

impl Client {
    /// Moves the bytes and validates every extent afterwards. Returns each replica's fault, if any.
    pub(super) async fn transfer<A: Access>(
        &self,
        peers: &Peers,
        transfers: Transfers<'_, A>,
        deadline: Instant,
    ) -> Vec<Option<Fault>> {
        let (faults, mut errands) = (Faults(Mutex::new(vec![None; transfers.replicas])), Vec::new());
        for (node, transfers) in transfers.by_node {
            let fail_all =
                |fault: Fault| transfers.iter().for_each(|transfer| faults.record(transfer.replica, &fault));
            let Some(peer) = peers.get(&node).map(Arc::as_ref) else {
                fail_all(Fault::Stale);
                continue;
            };
            let route = match timeout_at(deadline, self.shared.cluster.route(peer)).await {
                Ok(Ok(route)) => route,
                failed => {
                    fail_all(match failed {
                        Ok(Err(error)) => Fault::Node(peer.fail(error)),
                        _ => Fault::Fatal(TransferError::Deadline.into()),
                    });
                    continue;
                }
            };
            let reaches =
                |segment: &&Segment| transfers.iter().all(|transfer| segment.reaches(&transfer.plan));
            match (route, route.segment().filter(reaches)) {
                (_, Some(segment)) => self.copy_mapped(segment, &transfers, &faults, deadline),
                (Route::Own(memory), None) if let Some(shelf) = memory.segment.shelf() => {
                    Box::pin(copy_on_disk(peer, shelf, memory, &transfers, &faults, deadline)).await;
                }
                (_, None) => {
                    let requests = tcp::requests(
                        transfers.iter().map(|transfer| (transfer.id, &transfer.plan)),
                        REQUEST_BYTES,
                    );
                    errands.extend(requests.into_iter().enumerate().map(|(turn, request)| {
                        let replicas =
                            request.transfers.iter().map(|position| transfers[*position].replica).collect();
                        Errand { peer, request, replicas, turn }
                    }));
                }
            }
        }
        if !errands.is_empty() {
            errands.sort_by_key(|errand| errand.turn);
            Box::pin(self.run_errands(&errands, &faults, deadline)).await;
        }
        faults.0.into_inner()
    }

    fn copy_mapped<A: Access>(
        &self,
        segment: &Segment,
        transfers: &[Transfer<'_, A>],
        faults: &Faults,
        deadline: Instant,
    ) {
        let plans: Vec<_> = transfers.iter().map(|transfer| &transfer.plan).collect();
        let copied =
            self.shared.engine.run(segment, &plans, deadline).map_err(|error| Fault::Fatal(error.into()));
        if copied.is_ok() {
            self.shared.traffic.shm[usize::from(A::FILLS_MEMORY)]
                .fetch_add(plans.iter().map(|plan| plan.len()).sum(), Relaxed);
        }
        for transfer in transfers {
            match &copied {
                Err(fault) => faults.record(transfer.replica, fault),
                Ok(()) if !segment.holds(transfer.id) => faults.record(transfer.replica, &Fault::Stale),
                Ok(()) => {}
            }
        }
    }

    async fn run_errands<A: Access>(
        &self,
        errands: &[Errand<'_, '_, A>],
        faults: &Faults,
        deadline: Instant,
    ) {
        let (next, began) = (AtomicUsize::new(0), Instant::now());
        let nodes = errands.iter().take_while(|errand| errand.turn == 0).count();
        let work = async |client: &Client, streams: usize| {
            let stream = async || {
                while let Some(errand) = errands.get(next.fetch_add(1, Relaxed)) {
                    client.run_errand(errand, faults, began, deadline).await;
                }
            };
            join_all((0..streams.min(errands.len()).min(MAX_STREAMS_PER_THREAD)).map(|_| stream())).await;
        };
        // One thread cannot keep up with a fast network, so a large transfer takes several.
        if let Some(helpers) = self.helpers.as_ref().filter(|_| errands.len() > nodes) {
            helpers.share(self, errands.len(), |lane, threads| {
                lane.run(async |client| work(client, nodes.div_ceil(threads)).await, || false);
            });
        }
        work(self, nodes * STREAMS_PER_NODE).await;
    }

    async fn run_errand<A: Access>(
        &self,
        errand: &Errand<'_, '_, A>,
        faults: &Faults,
        began: Instant,
        deadline: Instant,
    ) {
        let Errand { peer, request, replicas, .. } = errand;
        // Each request to a silent node would wait out a timeout of its own.
        let fault = if errand.turn > 0 && peer.failed_since(began) {
            Fault::Node(format!("node {:?} failed during the transfer", peer.info.name))
        } else {
            let links = self.links.node(peer, &self.shared.cluster);
            match timeout_at(deadline, links.data.exchange(&self.shared.engine, request, deadline)).await {
                Ok(Ok(valid)) => {
                    self.shared.traffic.tcp[usize::from(A::FILLS_MEMORY)]
                        .fetch_add(request.payload_len(), Relaxed);
                    let stale = replicas.iter().zip(valid).filter(|(_, valid)| !valid);
                    return stale.for_each(|(replica, _)| faults.record(*replica, &Fault::Stale));
                }
                Ok(Err(TransferError::Io(error))) => Fault::Node(peer.fail(error)),
                Ok(Err(error)) => Fault::Fatal(error.into()),
                Err(_) => Fault::Fatal(Error::Unavailable(format!(
                    "node {:?} did not finish in time",
                    peer.info.name
                ))),
            }
        };
        replicas.iter().for_each(|replica| faults.record(*replica, &fault));
    }
}
