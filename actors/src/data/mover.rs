//! Runs planned copies over each node's route. Every read and write ends up here.
//!
//! Each extent is validated after its bytes have moved, so a copy that raced with the extent's reuse is reported as stale.
//! Nothing touches the caller's memory once a transfer has returned or has been dropped.

use std::{num::NonZero, sync::Arc, thread};

use shardwell_transport::{
    Access, Engine, Segment, TransferError,
    disk::{self, DiskStore},
    net::Network,
    rdma::Nics,
};
use tokio::time::{Instant, timeout_at};

use super::{
    remote::RemoteSender,
    transfers::{Fault, Faults, Transfer, Transfers, patience_of},
};
use crate::{
    Transport,
    cluster::{ClusterView, LocalNode, Patience, Peer, Route},
    idle::Sweeper,
    runtimes::RuntimePool,
    statistics::{Counter, Counters, Path},
};

const MAX_HELPERS: usize = 8;

#[derive(Clone)]
pub(crate) struct Mover {
    view: Arc<ClusterView>,
    engine: Arc<Engine>,
    counters: Arc<Counters>,
    remote: Arc<RemoteSender>,
    /// Threads that a large transfer over the network may borrow.
    helpers: Option<Arc<RuntimePool<RemoteSender>>>,
}

impl Mover {
    pub(super) fn new(
        network: Arc<dyn Network>,
        transport: Transport,
        nics: Nics,
        view: Arc<ClusterView>,
        counters: Arc<Counters>,
        sweeper: &Sweeper,
    ) -> Self {
        let engine = Arc::new(Engine::default());
        let remote = RemoteSender::new(
            network,
            transport,
            nics,
            view.clone(),
            engine.clone(),
            counters.clone(),
            sweeper,
        );
        Self { view, engine, counters, remote: Arc::new(remote), helpers: None }
    }

    pub(super) fn reconnected(&self) -> Self {
        Self { remote: Arc::new(self.remote.reconnected()), ..self.clone() }
    }

    /// For callers that may block. Half the cores are left to the kernel's side of the sockets, or to the node.
    pub fn with_helpers(&self, sweeper: &Sweeper) -> Self {
        let threads = (thread::available_parallelism().map_or(1, NonZero::get) / 2).min(MAX_HELPERS);
        Self { helpers: (threads > 1).then(|| sweeper.adopt(RuntimePool::new(threads))), ..self.clone() }
    }

    pub fn close_helpers(&self) {
        self.helpers.iter().for_each(|helpers| helpers.close());
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Moves the bytes, and returns each replica's fault, if any.
    pub(super) async fn transfer<A: Access>(
        &self,
        Transfers { by_peer, faults }: Transfers<'_, '_, A>,
        deadline: Instant,
    ) -> Vec<Option<Fault>> {
        let plans = by_peer.values().flat_map(|(_, transfers)| transfers).map(|transfer| &transfer.plan);
        if let Err(error) = Engine::wait_for_gpus(plans, deadline) {
            return vec![Some(Fault::Fatal(error.into())); faults.into_vec().len()];
        }
        let mut requests = Vec::new();
        for (peer, transfers) in by_peer.into_values() {
            let route = match self.route(peer, patience_of(&transfers), deadline).await {
                Ok(route) => route,
                Err(fault) => {
                    transfers.iter().for_each(|transfer| faults.record(transfer.replica, &fault));
                    continue;
                }
            };
            let reaches =
                |segment: &&Segment| transfers.iter().all(|transfer| segment.reaches(&transfer.plan));
            match (route, route.segment().filter(reaches)) {
                (_, Some(segment)) => self.copy_mapped(segment, &transfers, &faults, deadline),
                (Route::Own(node), None) if let Some(store) = node.segment().disk_store() => {
                    Box::pin(copy_on_disk(peer, store, &**node, &transfers, &faults, deadline)).await;
                }
                (_, None) => requests.extend(self.remote.requests(peer, &transfers)),
            }
        }
        if !requests.is_empty() {
            Box::pin(self.remote.send_all(requests, self.helpers.as_deref(), &faults, deadline)).await;
        }
        faults.into_vec()
    }

    async fn route<'p>(
        &self,
        peer: &'p Peer,
        patience: Patience,
        deadline: Instant,
    ) -> Result<&'p Route, Fault> {
        let route = timeout_at(deadline, self.view.route_within(peer, patience, deadline)).await;
        route
            .map_err(|_| Fault::Fatal(TransferError::Deadline.into()))?
            .map_err(|error| Fault::Node(peer.fail(error)))
    }

    fn copy_mapped<A: Access>(
        &self,
        segment: &Segment,
        transfers: &[Transfer<'_, '_, A>],
        faults: &Faults,
        deadline: Instant,
    ) {
        let plans: Vec<_> = transfers.iter().map(|transfer| &transfer.plan).collect();
        let copied = self.engine.run(segment, &plans, deadline).map_err(|error| Fault::Fatal(error.into()));
        if copied.is_ok() {
            let counter = Counter::Bytes { path: Path::Shm, read: A::FILLS_MEMORY };
            self.counters.add(counter, plans.iter().map(|plan| plan.len()).sum());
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

async fn copy_on_disk<A: Access>(
    peer: &Peer,
    disk_store: &DiskStore,
    owner: &dyn LocalNode,
    transfers: &[Transfer<'_, '_, A>],
    faults: &Faults,
    deadline: Instant,
) {
    owner.await_join().await;
    let plans: Vec<_> = transfers.iter().map(|transfer| (transfer.id, transfer.plan.to_plan())).collect();
    let directed = plans.iter().map(|(id, plan)| (*id, A::by_direction(plan)));
    let (sources, targets): (Vec<_>, Vec<_>) =
        directed.map(|(id, (from, into))| ((id, from), (id, into))).unzip();
    let valid = match A::FILLS_MEMORY {
        true => disk::read(disk_store, owner, &targets, deadline).await,
        false => disk::write(disk_store, owner, &sources, deadline).await,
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
