//! Finds room for a batch: places each replica, asks the nodes, and goes elsewhere when one refuses.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use parking_lot::Mutex;
use shardwell_store::{
    Extents, Medium,
    limits::MAX_REQUEST_KEYS,
    placement::{self, Candidate, Wish},
    size::format_size,
};
use smallvec::SmallVec;
use tokio::time::{Instant, timeout_at};

use super::{
    Client, PutOptions, Tier,
    cluster::{Peer, Peers, Route},
    tickets::OpenTicket,
};
use crate::{
    Error,
    protocol::{Allocate, NodeRpcClient, Shortage, Urgency},
};

/// Longer than a node waits for room.
const ALLOCATE_TIMEOUT: Duration = Duration::from_secs(3);

/// Why an object got no room.
#[derive(Debug, Clone)]
pub(super) enum Lack {
    /// It may get some if asked again soon.
    ForNow(Error),
    /// Not with the nodes that this client knows of.
    Lasting(Error),
}

/// Room for one object: each replica's extents.
pub(super) type Replicas = SmallVec<[Extents; 1]>;

/// Keeps a batch's extents for this writer until it is dropped.
pub(super) type Hold = Mutex<Vec<Arc<OpenTicket>>>;

/// One object's search. Nodes are named by their position among the candidates.
#[derive(Default)]
struct Search {
    size: u64,
    replicas: Replicas,
    holders: SmallVec<[usize; 2]>,
    /// Nodes that had no free room, but have not been asked to evict.
    crowded: Vec<usize>,
    refused: Vec<usize>,
    /// The last refusal that may pass.
    passing: Option<Error>,
    exhausted: bool,
}

enum Refusal {
    Short(Shortage),
    Failed(String),
}

impl Client {
    pub(super) async fn allocate<'p>(
        &self,
        peers: &'p Peers,
        sizes: Vec<u64>,
        options: &PutOptions,
        urgency: Urgency,
        hold: &Hold,
        deadline: Instant,
    ) -> Vec<Result<Replicas, Lack>> {
        let nodes: Vec<&Peer> = peers.values().map(Arc::as_ref).filter(|peer| peer.takes_writes()).collect();
        // An empty object needs no room.
        let mut searches: Vec<_> = sizes
            .into_iter()
            .map(|size| Search { size, exhausted: size == 0, ..Search::default() })
            .collect();
        let wanted = usize::from(options.replicas);
        while nodes.len() >= options.fewest_replicas() {
            let candidate =
                |peer: &&'p Peer| Candidate { near: peer.is_near() && !options.spread, ..peer.candidate() };
            let mut candidates: Vec<_> = nodes.iter().map(candidate).collect();
            let mut wishes: BTreeMap<(usize, bool), Vec<usize>> = BTreeMap::new();
            for (position, search) in searches.iter_mut().enumerate().filter(|(_, search)| !search.exhausted)
            {
                for _ in search.replicas.len()..wanted {
                    let seed = self.shared.env.random();
                    let Some(node) = placement::choose(&candidates, &search.wish(options), seed) else {
                        break;
                    };
                    // Evict only if the node is known to be full, in case another has filled less than believed.
                    let evict = nodes.len() == 1
                        || candidates[node].free < search.size
                        || search.crowded.contains(&node);
                    candidates[node].free = candidates[node].free.saturating_sub(search.size);
                    search.holders.push(node);
                    wishes.entry((node, evict)).or_default().push(position);
                }
            }
            if wishes.is_empty() {
                break;
            }
            let asked = wishes
                .iter()
                .flat_map(|(to, all)| all.chunks(MAX_REQUEST_KEYS).map(move |positions| (*to, positions)));
            let ask = |((node, evict), positions): ((usize, bool), &[usize])| {
                let sizes = positions.iter().map(|position| searches[*position].size).collect();
                self.allocate_on(
                    nodes[node],
                    sizes,
                    if evict { urgency } else { Urgency::FreeRoomOnly },
                    hold,
                    deadline,
                )
            };
            let answers = join_all(asked.clone().map(ask)).await;
            for (((node, evict), positions), answers) in asked.zip(answers) {
                positions
                    .iter()
                    .zip(answers)
                    .for_each(|(position, answer)| searches[*position].note(node, evict, answer));
            }
        }

        let mut results = Vec::with_capacity(searches.len());
        for mut search in searches {
            while !search.exhausted && search.replicas.len() < options.fewest_replicas() {
                Box::pin(self.spread(&nodes, &mut search, options, urgency, hold, deadline)).await;
            }
            results.push(search.conclude(peers, &nodes, options));
        }
        results
    }

    /// Tries one replica in pieces over several nodes.
    async fn spread(
        &self,
        nodes: &[&Peer],
        search: &mut Search,
        options: &PutOptions,
        urgency: Urgency,
        hold: &Hold,
        deadline: Instant,
    ) {
        let candidates: Vec<Candidate<'_>> = nodes.iter().map(|peer| peer.candidate()).collect();
        let pieces = placement::spread(&candidates, &search.wish(options)).unwrap_or_default();
        let answers = join_all(
            pieces
                .iter()
                .map(|(node, size)| self.allocate_on(nodes[*node], vec![*size], urgency, hold, deadline)),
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
    async fn allocate_on(
        &self,
        peer: &Peer,
        mut sizes: Vec<u64>,
        urgency: Urgency,
        hold: &Hold,
        deadline: Instant,
    ) -> Vec<Result<Extents, Refusal>> {
        let count = sizes.len();
        let attempt = async {
            let route = self.shared.cluster.route(peer).await.map_err(|error| error.to_string())?;
            let granted_size = (count == 1 && !matches!(route, Route::Own(_))).then(|| sizes[0]);
            if let Some(size) = granted_size {
                if let Some((extents, ticket)) = peer.grants.take(size) {
                    hold.lock().push(ticket);
                    return Ok(vec![Ok(extents)]);
                }
                // Spares are not worth an eviction.
                let room = (peer.candidate().free / size / 4).max(1) as usize;
                sizes.resize(peer.grants.appetite(size, peer.info.capacity).min(room), size);
            }
            let ticket = self.shared.session.tickets.open();
            hold.lock().push(ticket.clone());
            let request = Allocate { node: peer.id, ticket: ticket.ticket, sizes: sizes.clone(), urgency };
            let answer = match route {
                Route::Own(memory) => memory.allocate(request).await,
                _ => {
                    let send = async |node: NodeRpcClient, context| node.allocate(context, request).await;
                    let links = self.links.node(peer, &self.shared.cluster);
                    Box::pin(links.control.call(ALLOCATE_TIMEOUT, send))
                        .await
                        .map_err(|error| error.to_string())?
                }
            };
            let answer = answer.ok_or("it has restarted or was given up by the cluster")?;
            let sound = |(got, size): (&Result<Extents, Shortage>, &u64)| {
                got.iter().all(|extents| {
                    extents.iter().map(|extent| extent.len).fold(0, u64::saturating_add) == *size
                })
            };
            if answer.extents.len() != sizes.len() || !answer.extents.iter().zip(&sizes).all(sound) {
                return Err("its answer does not match the request".to_string());
            }
            peer.set_free(answer.free);
            let mut answers = answer.extents;
            if let Some(size) = granted_size {
                peer.grants.keep(size, answers.drain(1..).flatten().collect(), &ticket);
            }
            if answers.iter().any(Result::is_err) {
                peer.grants.clear();
            }
            Ok(answers.into_iter().map(|answer| answer.map_err(Refusal::Short)).collect())
        };
        let cause = match timeout_at(deadline, attempt).await {
            Ok(Ok(answers)) => return answers,
            Ok(Err(cause)) => peer.fail(cause),
            Err(_) => format!("node {:?} did not answer in time", peer.info.name),
        };
        (0..count).map(|_| Err(Refusal::Failed(cause.clone()))).collect()
    }
}

impl Search {
    fn wish<'a>(&'a self, options: &'a PutOptions) -> Wish<'a> {
        Wish {
            size: self.size,
            preferred: &options.preferred_nodes,
            holders: &self.holders,
            refused: &self.refused,
            gpu: options.tier == Tier::Gpu,
        }
    }

    fn note(&mut self, node: usize, asked_to_evict: bool, answer: Result<Extents, Refusal>) {
        let refusal = match answer {
            Ok(extents) => return self.replicas.push(extents),
            Err(refusal) => refusal,
        };
        self.holders.retain(|holder| *holder != node);
        match refusal {
            Refusal::Short(_) if !asked_to_evict => return self.crowded.push(node),
            Refusal::Short(Shortage::Full) => {}
            Refusal::Short(Shortage::Busy) => {
                let size = format_size(self.size);
                self.passing = Some(Error::NoSpace(format!(
                    "no room for {size}: other writes and leases hold the memory"
                )));
            }
            Refusal::Failed(cause) => self.passing = Some(Error::Unavailable(cause)),
        }
        self.refused.push(node);
    }

    fn conclude(self, peers: &Peers, nodes: &[&Peer], options: &PutOptions) -> Result<Replicas, Lack> {
        let fewest = options.fewest_replicas();
        if self.size == 0 || self.replicas.len() >= fewest {
            return Ok(self.replicas);
        }
        if let Some(error) = self.passing {
            return Err(Lack::ForNow(error));
        }
        let (size, capacity) =
            (format_size(self.size), nodes.iter().map(|peer| peer.info.capacity).sum::<u64>());
        let known = peers.values().filter(|peer| peer.info.medium != Medium::Disk).count();
        Err(Lack::Lasting(if known == 0 {
            Error::NoSpace("the cluster has no nodes; start one, or lend memory when connecting".into())
        } else if known < fewest {
            Error::NoSpace(format!("{fewest} replicas need {fewest} nodes, and the cluster has {known}"))
        } else if nodes.len() < fewest {
            Error::Unavailable(format!(
                "the write needs {fewest} of the {known} nodes, and {} are neither silent nor draining",
                nodes.len()
            ))
        } else if capacity < self.size * fewest as u64 {
            Error::NoSpace(format!(
                "no room for {fewest} x {size}: the nodes have {} in all",
                format_size(capacity)
            ))
        } else {
            Error::NoSpace(format!(
                "no room for {fewest} x {size}: what would have to be evicted is pinned or leased"
            ))
        }))
    }
}
