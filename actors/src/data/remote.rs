//! The requests of a transfer that cross the network, by RDMA or TCP.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use futures::future::join_all;
use shardwell_transport::{
    Access, Engine, TransferError,
    net::Network,
    rdma::{self, Nics},
    tcp,
};
use tokio::time::{Instant, timeout_at};

use super::transfers::{Fault, Faults, Transfer, patience_of};
use crate::{
    Error, Transport,
    cluster::{ClusterView, Patience, Peer, PerNode},
    idle::{Sweep, Sweeper},
    runtimes::RuntimePool,
    statistics::{Counter, Counters, Path},
};

/// Small enough to share a transfer among streams, large enough to hide the round trip.
const REQUEST_BYTES: u64 = 8 << 20;
/// Two streams to a node keep it busy while one is between requests.
const STREAMS_PER_NODE: usize = 2;
const MAX_STREAMS_PER_THREAD: usize = 32;

/// One request, and the replica that each of its pieces belongs to.
pub(super) struct RemoteRequest<'p, 'a, A> {
    peer: &'p Peer,
    data: tcp::Request<'a, A>,
    replicas: Vec<usize>,
    /// Its place among its node's requests.
    turn: usize,
    patience: Patience,
    by_rdma: bool,
}

/// One runtime's data connections.
pub(super) struct RemoteSender {
    network: Arc<dyn Network>,
    is_bound_to_rdma: bool,
    nics: Arc<Nics>,
    engine: Arc<Engine>,
    counters: Arc<Counters>,
    view: Arc<ClusterView>,
    links: Arc<PerNode<DataLinks>>,
    sweeper: Sweeper,
}

struct DataLinks {
    tcp: tcp::Connections,
    rdma: rdma::Connections,
}

impl Sweep for DataLinks {
    fn sweep(&self) {
        self.tcp.close_idle();
        self.rdma.close_idle();
    }
}

impl RemoteSender {
    pub fn new(
        network: Arc<dyn Network>,
        transport: Transport,
        nics: Nics,
        view: Arc<ClusterView>,
        engine: Arc<Engine>,
        counters: Arc<Counters>,
        sweeper: &Sweeper,
    ) -> Self {
        let is_bound_to_rdma = transport == Transport::Rdma;
        let (links, sweeper) = (sweeper.adopt(PerNode::default()), sweeper.clone());
        Self { network, is_bound_to_rdma, nics: Arc::new(nics), engine, counters, view, links, sweeper }
    }

    pub fn reconnected(&self) -> Self {
        Self {
            network: self.network.clone(),
            is_bound_to_rdma: self.is_bound_to_rdma,
            nics: self.nics.clone(),
            engine: self.engine.clone(),
            counters: self.counters.clone(),
            view: self.view.clone(),
            links: self.sweeper.adopt(PerNode::default()),
            sweeper: self.sweeper.clone(),
        }
    }

    pub fn requests<'p, 'a, A>(
        &self,
        peer: &'p Peer,
        transfers: &[Transfer<'_, 'a, A>],
    ) -> Vec<RemoteRequest<'p, 'a, A>> {
        let by_rdma = self.is_bound_to_rdma || (peer.info.nics > 0 && !self.nics.usable.is_empty());
        let bytes = if by_rdma { rdma::REQUEST_BYTES } else { REQUEST_BYTES };
        let requests = tcp::requests(transfers.iter().map(|transfer| (transfer.id, &transfer.plan)), bytes);
        let patience = patience_of(transfers);
        let request = |(turn, data): (usize, tcp::Request<'a, A>)| {
            let replicas = data.transfers.iter().map(|position| transfers[*position].replica).collect();
            RemoteRequest { peer, data, replicas, turn, patience, by_rdma }
        };
        requests.into_iter().enumerate().map(request).collect()
    }

    pub async fn send_all<A: Access>(
        &self,
        mut requests: Vec<RemoteRequest<'_, '_, A>>,
        helpers: Option<&RuntimePool<Self>>,
        faults: &Faults,
        deadline: Instant,
    ) {
        requests.sort_by_key(|request| request.turn);
        let (next, began) = (AtomicUsize::new(0), Instant::now());
        let firsts = requests.iter().take_while(|request| request.turn == 0);
        // Each NIC counts as a node of its own.
        let nodes: usize =
            firsts.map(|request| if request.by_rdma { self.nics.usable.len().max(1) } else { 1 }).sum();
        let work = async |sender: &Self, streams: usize| {
            let stream = async || {
                while let Some(request) = requests.get(next.fetch_add(1, Relaxed)) {
                    sender.send(request, faults, began, deadline).await;
                }
            };
            join_all((0..streams.min(requests.len()).min(MAX_STREAMS_PER_THREAD)).map(|_| stream())).await;
        };
        // One thread cannot keep up with a fast network, so a large transfer takes several.
        if let Some(helpers) = helpers.filter(|_| requests.len() > nodes) {
            helpers.share(
                requests.len(),
                || self.reconnected(),
                |runtime, threads| {
                    runtime.run(async |sender| work(sender, nodes.div_ceil(threads)).await, || false);
                },
            );
        }
        work(self, nodes * STREAMS_PER_NODE).await;
    }

    async fn send<A: Access>(
        &self,
        request: &RemoteRequest<'_, '_, A>,
        faults: &Faults,
        began: Instant,
        deadline: Instant,
    ) {
        let RemoteRequest { peer, replicas, .. } = request;
        // Each request to a silent node would wait out a timeout of its own.
        let fault = if request.turn > 0 && peer.failed_since(began) {
            Fault::Node(format!("node {:?} failed during the transfer", peer.info.name))
        } else {
            let watched = self.view.watch(peer, request.patience, deadline, self.exchange(request, deadline));
            match timeout_at(deadline, watched).await.map(|watched| watched?) {
                Ok(Ok(valid)) => {
                    peer.note_answer();
                    peer.traffic.fetch_add(request.data.payload_len(), Relaxed);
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
        request: &RemoteRequest<'_, '_, A>,
        deadline: Instant,
    ) -> Result<Vec<bool>, TransferError> {
        let RemoteRequest { peer, data, .. } = request;
        let links = self.links.get_or_insert(peer.pool_key(), || DataLinks {
            tcp: tcp::Connections::new(self.network.clone(), peer.id, peer.info.address.clone()),
            rdma: rdma::Connections::new(
                self.network.clone(),
                peer.id,
                peer.info.address.clone(),
                peer.info.nics,
            ),
        });
        let count =
            |path| self.counters.add(Counter::Bytes { path, read: A::FILLS_MEMORY }, data.payload_len());
        if request.by_rdma {
            let is_bound = self.is_bound_to_rdma;
            match Box::pin(links.rdma.exchange(
                &self.engine,
                &self.nics,
                &peer.rails,
                is_bound,
                data,
                deadline,
            ))
            .await
            {
                Ok(Some(valid)) => {
                    count(Path::Rdma);
                    return Ok(valid);
                }
                // No rail has answered its probe yet, which is not a failure.
                Ok(None) => {}
                Err(TransferError::Fabric(cause)) if !is_bound => {
                    if peer.rails.give_up() {
                        tracing::warn!(
                            "using TCP for node {:?} for a while: RDMA failed {cause}",
                            peer.info.name
                        );
                    }
                    self.counters.add(Counter::RdmaFallbacks, 1);
                }
                Err(error) => return Err(error),
            }
        }
        links.tcp.exchange(&self.engine, data, deadline).await.inspect(|_| count(Path::Tcp))
    }
}
