//! Runs planned copies over each node's path. Reads and writes both end up here.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use shardwell_store::{AllocationId, Extent, NodeId};
use shardwell_transport::{
    Access, Placed, Plan, Segment, TransferError,
    disk::{self, Shelf},
};
use tokio::time::{Instant, timeout_at};

use super::{
    Client,
    cluster::{Peer, Peers, Route},
};
use crate::{
    Error,
    node::Memory,
    statistics::{Counter, Path},
};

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
pub(super) struct Transfers<'p, 'a, A> {
    by_node: BTreeMap<NodeId, Vec<Transfer<'p, 'a, A>>>,
    replicas: usize,
}

pub(super) struct Transfer<'p, 'a, A> {
    pub replica: usize,
    pub id: AllocationId,
    /// Its object offsets are offsets in the node's segment.
    pub plan: Placed<'p, 'a, A>,
}

impl<'p, 'a, A> Transfers<'p, 'a, A> {
    pub fn new() -> Self {
        Self { by_node: BTreeMap::new(), replicas: 0 }
    }

    /// Adds the copies between a plan's memory and one replica. Results come back in the order of adding.
    pub fn add(&mut self, plan: &'p Plan<'a, A>, replica: &[Extent]) {
        let mut start = 0;
        for extent in replica {
            let plan = plan.placed(start..start + extent.len, extent.offset);
            start += extent.len;
            if !plan.is_empty() {
                self.by_node.entry(extent.node).or_default().push(Transfer {
                    replica: self.replicas,
                    id: extent.id,
                    plan,
                });
            }
        }
        self.replicas += 1;
    }
}

pub(super) struct Faults(Mutex<Vec<Option<Fault>>>);

impl Faults {
    pub fn record(&self, replica: usize, fault: &Fault) {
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

async fn copy_on_disk<A: Access>(
    peer: &Peer,
    shelf: &Shelf,
    owner: &Memory,
    transfers: &[Transfer<'_, '_, A>],
    faults: &Faults,
    deadline: Instant,
) {
    let plans: Vec<_> = transfers.iter().map(|transfer| (transfer.id, transfer.plan.to_plan())).collect();
    let directed = plans.iter().map(|(id, plan)| (*id, A::by_direction(plan)));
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
        transfers: Transfers<'_, '_, A>,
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
                (_, None) => errands.extend(self.errands(peer, &transfers)),
            }
        }
        if !errands.is_empty() {
            Box::pin(self.run_errands(errands, &faults, deadline)).await;
        }
        faults.0.into_inner()
    }

    fn copy_mapped<A: Access>(
        &self,
        segment: &Segment,
        transfers: &[Transfer<'_, '_, A>],
        faults: &Faults,
        deadline: Instant,
    ) {
        let plans: Vec<_> = transfers.iter().map(|transfer| &transfer.plan).collect();
        let copied =
            self.shared.engine.run(segment, &plans, deadline).map_err(|error| Fault::Fatal(error.into()));
        if copied.is_ok() {
            let counter = Counter::Bytes { path: Path::Shm, read: A::FILLS_MEMORY };
            self.shared.counters.add(counter, plans.iter().map(|plan| plan.len()).sum());
        }
        for transfer in transfers {
            match &copied {
                Err(fault) => faults.record(transfer.replica, fault),
                Ok(()) if !segment.holds(transfer.id) => faults.record(transfer.replica, &Fault::Stale),
                Ok(()) => {}
            }
        }
    }
}
