//! One object's search for room, and why it found none.

use std::io;

use shardwell_store::{
    Extents, Medium, allocator::ALIGNMENT, limits::MAX_ALLOCATION_EXTENTS, placement::PlacementRequest,
    size::format_size,
};
use shardwell_transport::net;
use smallvec::SmallVec;

use crate::{
    Error,
    cluster::{Patience, Peer, Peers},
    protocol::Shortage,
};

/// Where the objects of a batch should go.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Placement<'a> {
    pub replicas: usize,
    /// The fewest replicas to settle for.
    pub fewest: usize,
    /// Names of nodes to try first.
    pub preferred: &'a [String],
    /// Whether no other node will do.
    pub only_preferred: bool,
    pub on_gpu: bool,
    /// Whether nodes on this host are no better than others.
    pub spread: bool,
}

impl Placement<'_> {
    /// A write does not wait long for one node while there is another to take its place.
    pub fn patience<'p>(self, nodes: impl Iterator<Item = &'p Peer>) -> Patience {
        let mut healthy = nodes.filter(|peer| peer.takes_writes() && !peer.is_suspect());
        if healthy.nth(self.fewest).is_some() { Patience::Moderate } else { Patience::Full }
    }
}

/// Why an object got no room.
#[derive(Debug, Clone)]
pub(crate) enum AllocateError {
    /// It may get some if asked again soon.
    ForNow(Error),
    /// Not with the nodes that this client knows of.
    Lasting(Error),
}

/// Room for one object: each replica's extents.
pub(super) type Replicas = SmallVec<[Extents; 1]>;

/// One object's search. Nodes are named by their position among the candidates.
#[derive(Default)]
pub(super) struct Search {
    pub size: u64,
    pub replicas: Replicas,
    pub holders: SmallVec<[usize; 2]>,
    /// Nodes that had no free room, but have not been asked to evict.
    pub crowded: Vec<usize>,
    refused: Vec<usize>,
    /// The last refusal that may pass.
    passing: Option<Error>,
    forbidden: Option<String>,
    pub exhausted: bool,
}

#[derive(Clone)]
pub(super) enum Refusal {
    Short(Shortage),
    Failed(String),
    /// The token's grant does not allow it, which is no fault of the node.
    Forbidden(String),
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        if net::is_forbidden(&error) {
            Self::Forbidden(error.to_string())
        } else {
            Self::Failed(error.to_string())
        }
    }
}

impl Search {
    /// An empty object needs no room.
    pub fn new(size: u64) -> Self {
        Self { size, exhausted: size == 0, ..Self::default() }
    }

    pub fn request<'a>(&'a self, placement: Placement<'a>) -> PlacementRequest<'a> {
        PlacementRequest {
            size: self.size,
            preferred: placement.preferred,
            holders: &self.holders,
            refused: &self.refused,
            gpu: placement.on_gpu,
        }
    }

    pub fn note(&mut self, node: usize, asked_to_evict: bool, answer: Result<Extents, Refusal>) {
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
            Refusal::Forbidden(cause) => self.forbidden = Some(cause),
        }
        self.refused.push(node);
    }

    pub fn conclude(
        self,
        peers: &Peers,
        nodes: &[&Peer],
        placement: Placement<'_>,
    ) -> Result<Replicas, AllocateError> {
        let fewest = placement.fewest;
        if self.size == 0 || self.replicas.len() >= fewest {
            return Ok(self.replicas);
        }
        if let Some(cause) = self.forbidden {
            return Err(AllocateError::Lasting(Error::AccessDenied(cause)));
        }
        if let Some(error) = self.passing {
            return Err(AllocateError::ForNow(error));
        }
        let (size, capacity) =
            (format_size(self.size), nodes.iter().map(|peer| peer.info.capacity).sum::<u64>());
        let known = peers.values().filter(|peer| peer.info.medium != Medium::Disk).count();
        Err(AllocateError::Lasting(if known == 0 {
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
        } else if let Some(peer) = self
            .refused
            .iter()
            .map(|node| nodes[*node])
            .find(|peer| peer.candidate().free >= self.size.next_multiple_of(ALIGNMENT))
        {
            Error::NoSpace(format!(
                "no room for {size}: the free space of node {:?} is fragmented, an object takes at most \
                 {MAX_ALLOCATION_EXTENTS} pieces of it, and what lies between cannot be evicted",
                peer.info.name
            ))
        } else {
            Error::NoSpace(format!(
                "no room for {fewest} x {size}: what would have to be evicted is pinned or leased, or eviction is off"
            ))
        }))
    }
}
