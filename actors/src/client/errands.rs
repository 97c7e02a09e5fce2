//! The requests of a transfer that cross the network, by RDMA or TCP.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures::future::join_all;
use shardwell_transport::{Access, TransferError, rdma, tcp};
use tokio::time::{Instant, timeout_at};

use super::{
    Client, Transport,
    cluster::Peer,
    transfer::{Fault, Faults, Transfer},
};
use crate::{
    Error,
    statistics::{Counter, Path},
};

/// Small enough to share a transfer among streams, large enough to hide the round trip.
const REQUEST_BYTES: u64 = 8 << 20;
/// Two streams to a node keep it busy while one is between requests.
const STREAMS_PER_NODE: usize = 2;
const MAX_STREAMS_PER_THREAD: usize = 32;

/// One request, and the replica that each of its pieces belongs to.
pub(super) struct Errand<'p, 'a, A> {
    peer: &'p Peer,
    request: tcp::Request<'a, A>,
    replicas: Vec<usize>,
    /// Its place among its node's requests.
    turn: usize,
    by_rdma: bool,
}

impl Client {
    pub(super) fn errands<'p, 'a, A>(
        &self,
        peer: &'p Peer,
        transfers: &[Transfer<'_, 'a, A>],
    ) -> Vec<Errand<'p, 'a, A>> {
        let by_rdma = self.is_bound_to_rdma() || (peer.info.nics > 0 && !self.shared.nics.usable.is_empty());
        let bytes = if by_rdma { rdma::REQUEST_BYTES } else { REQUEST_BYTES };
        let requests = tcp::requests(transfers.iter().map(|transfer| (transfer.id, &transfer.plan)), bytes);
        let errand = |(turn, request): (usize, tcp::Request<'a, A>)| {
            let replicas = request.transfers.iter().map(|position| transfers[*position].replica).collect();
            Errand { peer, request, replicas, turn, by_rdma }
        };
        requests.into_iter().enumerate().map(errand).collect()
    }

    pub(super) async fn run_errands<A: Access>(
        &self,
        mut errands: Vec<Errand<'_, '_, A>>,
        faults: &Faults,
        deadline: Instant,
    ) {
        errands.sort_by_key(|errand| errand.turn);
        let (next, began) = (AtomicUsize::new(0), Instant::now());
        let firsts = errands.iter().take_while(|errand| errand.turn == 0);
        // Each NIC counts as a node of its own.
        let ways = |errand: &Errand<'_, '_, A>| {
            if errand.by_rdma { self.shared.nics.usable.len().max(1) } else { 1 }
        };
        let nodes: usize = firsts.map(ways).sum();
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
        let Errand { peer, replicas, .. } = errand;
        // Each request to a silent node would wait out a timeout of its own.
        let fault = if errand.turn > 0 && peer.failed_since(began) {
            Fault::Node(format!("node {:?} failed during the transfer", peer.info.name))
        } else {
            match timeout_at(deadline, self.exchange(errand, deadline)).await {
                Ok(Ok(valid)) => {
                    let stale = replicas.iter().zip(valid).filter(|(_, valid)| !valid);
                    return stale.for_each(|(replica, _)| faults.record(*replica, &Fault::Stale));
                }
                Ok(Err(TransferError::Io(error))) => Fault::Node(peer.fail(error)),
                Ok(Err(TransferError::Fabric(cause))) => {
                    Fault::Node(peer.fail(format_args!("RDMA: {cause}")))
                }
                Ok(Err(error)) => Fault::Fatal(error.into()),
                Err(_) => Fault::Fatal(Error::Unavailable(format!(
                    "node {:?} did not finish in time",
                    peer.info.name
                ))),
            }
        };
        replicas.iter().for_each(|replica| faults.record(*replica, &fault));
    }

    async fn exchange<A: Access>(
        &self,
        errand: &Errand<'_, '_, A>,
        deadline: Instant,
    ) -> Result<Vec<bool>, TransferError> {
        let (Errand { peer, request, .. }, shared) = (errand, &self.shared);
        let links = self.links.node(peer, &shared.cluster);
        let count =
            |path| shared.counters.add(Counter::Bytes { path, read: A::FILLS_MEMORY }, request.payload_len());
        if errand.by_rdma && (self.is_bound_to_rdma() || !peer.rails.is_given_up()) {
            match Box::pin(links.rdma.exchange(&shared.engine, &shared.nics, &peer.rails, request, deadline))
                .await
            {
                Err(TransferError::Fabric(cause)) if !self.is_bound_to_rdma() => {
                    if peer.rails.give_up() {
                        tracing::warn!(
                            "using TCP for node {:?} for a while: RDMA failed {cause}",
                            peer.info.name
                        );
                    }
                }
                exchanged => return exchanged.inspect(|_| count(Path::Rdma)),
            }
        }
        shared.counters.add(Counter::RdmaFallbacks, errand.by_rdma.into());
        links.tcp.exchange(&shared.engine, request, deadline).await.inspect(|_| count(Path::Tcp))
    }

    fn is_bound_to_rdma(&self) -> bool {
        self.shared.cluster.transport() == Transport::Rdma
    }
}
