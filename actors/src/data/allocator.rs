//! Finds room for a batch: places each replica, asks the nodes, and goes elsewhere when one refuses.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use parking_lot::Mutex;
use shardwell_store::{
    Extents,
    limits::MAX_REQUEST_KEYS,
    placement::{self, Candidate},
};
use tokio::time::{Instant, timeout_at};

use super::{
    search::{AllocateError, Placement, Refusal, Replicas, Search},
    shortlist::Shortlist,
    spares::SpareExtents,
};
use crate::{
    Env,
    cluster::{ClusterView, NodeClient, OpenTicket, Peer, Peers, Route, Tickets},
    protocol::{Allocate, Shortage, Urgency},
};

/// Longer than a node waits for room.
const ALLOCATE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(crate) struct SpaceAllocator {
    view: Arc<ClusterView>,
    nodes: Arc<NodeClient>,
    tickets: Arc<Tickets>,
    spares: Arc<SpareExtents>,
    shortlist: Arc<Shortlist>,
    env: Env,
}

/// One batch's search. Nodes are named by their position in `nodes`.
struct Allocation<'a> {
    allocator: &'a SpaceAllocator,
    nodes: Vec<&'a Peer>,
    placement: Placement<'a>,
    urgency: Urgency,
    deadline: Instant,
    tickets: Mutex<Vec<Arc<OpenTicket>>>,
}

/// For each node, and whether it may evict, the objects to ask it for.
type Asks = BTreeMap<(usize, bool), Vec<usize>>;

impl SpaceAllocator {
    pub(super) fn new(
        view: Arc<ClusterView>,
        nodes: Arc<NodeClient>,
        tickets: Arc<Tickets>,
        env: Env,
    ) -> Self {
        Self { view, nodes, tickets, spares: Arc::default(), shortlist: Arc::default(), env }
    }

    pub(super) fn over(&self, nodes: Arc<NodeClient>) -> Self {
        Self { nodes, ..self.clone() }
    }

    pub(super) fn expire_spares(&self) {
        self.spares.expire();
    }

    /// After a failed write. If one spare extent was taken back, so were its siblings.
    pub fn forget_spares(&self) {
        self.spares.clear();
    }

    /// The nodes to try first for objects of these sizes.
    pub fn likely_nodes(&self, sizes: &[u64], placement: Placement<'_>) -> Peers {
        let bytes =
            sizes.iter().copied().fold(0, u64::saturating_add).saturating_mul(placement.replicas as u64);
        self.shortlist.take(self.view.peers(), placement.preferred, bytes, &self.env)
    }

    /// Each object's room, and the tickets that keep it for this writer.
    pub(super) async fn allocate(
        &self,
        peers: &Peers,
        sizes: Vec<u64>,
        placement: Placement<'_>,
        urgency: Urgency,
        deadline: Instant,
    ) -> (Vec<Result<Replicas, AllocateError>>, Vec<Arc<OpenTicket>>) {
        let will_do =
            |peer: &Peer| !placement.only_preferred || placement.preferred.contains(&peer.info.name);
        let nodes =
            peers.values().map(Arc::as_ref).filter(|peer| peer.takes_writes() && will_do(peer)).collect();
        let allocation =
            Allocation { allocator: self, nodes, placement, urgency, deadline, tickets: Mutex::default() };
        let mut searches: Vec<_> = sizes.into_iter().map(Search::new).collect();
        while allocation.nodes.len() >= placement.fewest
            && let asks = allocation.choose_nodes(&mut searches)
            && !asks.is_empty()
        {
            allocation.ask_nodes(&asks, &mut searches).await;
        }
        let mut rooms = Vec::with_capacity(searches.len());
        for mut search in searches {
            while !search.exhausted && search.replicas.len() < placement.fewest {
                Box::pin(allocation.spread(&mut search)).await;
            }
            rooms.push(search.conclude(peers, &allocation.nodes, placement));
        }
        (rooms, allocation.tickets.into_inner())
    }
}

impl Allocation<'_> {
    /// Picks a node for each replica that is still missing.
    fn choose_nodes(&self, searches: &mut [Search]) -> Asks {
        let mut candidates: Vec<_> = self.nodes.iter().map(|peer| peer.candidate()).collect();
        candidates.iter_mut().for_each(|candidate| candidate.near &= !self.placement.spread);
        let mut asks = Asks::new();
        for (position, search) in searches.iter_mut().enumerate().filter(|(_, search)| !search.exhausted) {
            for _ in search.replicas.len()..self.placement.replicas {
                let seed = self.allocator.env.random();
                let Some(node) = placement::choose(&candidates, &search.request(self.placement), seed) else {
                    break;
                };
                // Evict only if the node is known to be full, in case another has filled less than believed.
                let evict = self.nodes.len() == 1
                    || candidates[node].free < search.size
                    || search.crowded.contains(&node);
                candidates[node].free = candidates[node].free.saturating_sub(search.size);
                search.holders.push(node);
                asks.entry((node, evict)).or_default().push(position);
            }
        }
        asks
    }

    async fn ask_nodes(&self, asks: &Asks, searches: &mut [Search]) {
        let requests: Vec<_> = asks
            .iter()
            .flat_map(|(to, all)| all.chunks(MAX_REQUEST_KEYS).map(|positions| (*to, positions)))
            .collect();
        let ask = |&((node, evict), positions): &((usize, bool), &[usize])| {
            let sizes = positions.iter().map(|position| searches[*position].size).collect();
            self.ask_node(self.nodes[node], sizes, if evict { self.urgency } else { Urgency::FreeRoomOnly })
        };
        let answers = join_all(requests.iter().map(ask)).await;
        for (((node, evict), positions), answers) in requests.into_iter().zip(answers) {
            positions
                .iter()
                .zip(answers)
                .for_each(|(position, answer)| searches[*position].note(node, evict, answer));
        }
    }

    /// Tries one replica in pieces over several nodes.
    async fn spread(&self, search: &mut Search) {
        let candidates: Vec<Candidate<'_>> = self.nodes.iter().map(|peer| peer.candidate()).collect();
        let pieces = placement::spread(&candidates, &search.request(self.placement)).unwrap_or_default();
        let answers = join_all(
            pieces.iter().map(|(node, size)| self.ask_node(self.nodes[*node], vec![*size], self.urgency)),
        );
        let (mut replica, mut whole) = (Extents::new(), !pieces.is_empty());
        for ((node, _), answer) in pieces.iter().zip(answers.await.into_iter().flatten()) {
            search.holders.push(*node);
            match answer {
                Ok(extents) => replica.extend(extents),
                refusal => {
                    search.note(*node, true, refusal);
                    whole = false;
                }
            }
        }
        search.exhausted = !whole;
        search.replicas.extend(whole.then_some(replica));
    }

    /// One answer for each size.
    async fn ask_node(
        &self,
        peer: &Peer,
        sizes: Vec<u64>,
        urgency: Urgency,
    ) -> Vec<Result<Extents, Refusal>> {
        let count = sizes.len();
        let refusal = match timeout_at(self.deadline, self.try_node(peer, sizes, urgency)).await {
            Ok(Ok(answers)) => {
                return answers.into_iter().map(|answer| answer.map_err(Refusal::Short)).collect();
            }
            Ok(Err(Refusal::Failed(cause))) => Refusal::Failed(peer.fail(cause)),
            Ok(Err(refusal)) => refusal,
            Err(_) => Refusal::Failed(format!("node {:?} did not answer in time", peer.info.name)),
        };
        self.allocator.spares.forget(peer);
        vec![Err(refusal); count]
    }

    async fn try_node(
        &self,
        peer: &Peer,
        mut sizes: Vec<u64>,
        urgency: Urgency,
    ) -> Result<Vec<Result<Extents, Shortage>>, Refusal> {
        let SpaceAllocator { view, nodes, tickets, spares, .. } = self.allocator;
        let patience = self.placement.patience(self.nodes.iter().copied());
        let route = view.route_within(peer, patience, self.deadline).await?;
        let spare_size = (sizes.len() == 1 && !matches!(route, Route::Own(_))).then(|| sizes[0]);
        if let Some(size) = spare_size {
            if let Some((extents, ticket)) = spares.take(peer, size) {
                self.tickets.lock().push(ticket);
                return Ok(vec![Ok(extents)]);
            }
            // Spares are not worth an eviction.
            let room = (peer.candidate().free / size / 4).max(1) as usize;
            sizes.resize(spares.count_to_ask(peer, size).min(room), size);
        }
        let ticket = tickets.open();
        self.tickets.lock().push(ticket.clone());
        let request = Allocate { node: peer.id, ticket: ticket.ticket, sizes: sizes.clone(), urgency };
        let answer = match route {
            Route::Own(node) => node.allocate(request).await,
            _ => Box::pin(view.watch(
                peer,
                patience,
                self.deadline,
                nodes.allocate(peer, request, ALLOCATE_TIMEOUT),
            ))
            .await
            .flatten()
            .inspect(|_| peer.note_answer())?,
        };
        let answer = answer
            .ok_or_else(|| Refusal::Failed("it has restarted or was given up by the cluster".into()))?;
        let is_sound = |(got, size): (&Result<Extents, Shortage>, &u64)| {
            got.iter()
                .all(|extents| extents.iter().map(|extent| extent.len).fold(0, u64::saturating_add) == *size)
        };
        if answer.extents.len() != sizes.len() || !answer.extents.iter().zip(&sizes).all(is_sound) {
            return Err(Refusal::Failed("its answer does not match the request".into()));
        }
        peer.set_free(answer.free);
        let mut answers = answer.extents;
        if let Some(size) = spare_size {
            spares.keep(peer, size, answers.drain(1..).flatten().collect(), &ticket);
        }
        if answers.iter().any(Result::is_err) {
            spares.forget(peer);
        }
        Ok(answers)
    }
}
