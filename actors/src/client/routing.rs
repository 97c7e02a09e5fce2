//! Says which hosts have a chain of keys, so that a router can send a request to its KV.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use shardwell_store::{Extent, Found, Key, Medium, Object, Touch};

use super::Call;
use crate::{
    Result,
    address::host_of,
    cluster::{Peer, Peers, has_replicas},
};

/// Where the cached prefix of a chain lies. Lengths are in keys, or for a prompt in tokens.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Route {
    /// The longest prefix that the cluster has, wherever it lies.
    pub cached: usize,
    /// The hosts that hold any of that prefix, the one with the most first.
    pub hosts: Vec<HostPrefix>,
}

/// One host's part in a [`Route`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct HostPrefix {
    /// The host in its nodes' addresses.
    pub host: String,
    /// Their failure domain.
    pub domain: String,
    /// The names of those that hold any of the prefix.
    pub nodes: Vec<String>,
    /// How much of the cached prefix it holds, with or without gaps. The rest would cross the network.
    pub held: usize,
    /// That, by the fastest tier in which it has each piece.
    pub tiers: ByTier,
    /// The longest prefix that it holds without a gap, in each tier together with the faster ones.
    pub prefix: ByTier,
}

/// A length for each tier.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ByTier {
    /// GPU memory, the fastest.
    pub gpu: usize,
    /// Host memory.
    pub dram: usize,
    /// Disks, the slowest.
    pub disk: usize,
}

impl ByTier {
    fn of(length: impl Fn(Speed) -> usize) -> Self {
        Self { gpu: length(Speed::Gpu), dram: length(Speed::Dram), disk: length(Speed::Disk) }
    }
}

/// Fastest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Speed {
    Gpu,
    Dram,
    Disk,
}

/// A host and its failure domain.
type Host<'p> = (&'p str, &'p str);

/// How a chain's keys make prefixes.
pub(crate) trait Chain {
    /// The keys of one link, and what it adds to a length.
    fn link(&self) -> (usize, usize);
    /// The links in the longest prefix that can be used, given whether each key is there.
    fn longest(&self, present: &[bool]) -> usize;
    /// Whether a prefix of so many links needs the key at a position.
    fn needs(&self, position: usize, links: usize) -> bool;
}

/// Each key is a link, and needs all before it.
pub(super) struct PlainChain;

impl Chain for PlainChain {
    fn link(&self) -> (usize, usize) {
        (1, 1)
    }

    fn longest(&self, present: &[bool]) -> usize {
        present.iter().take_while(|is_present| **is_present).count()
    }

    fn needs(&self, position: usize, links: usize) -> bool {
        position < links
    }
}

/// It makes no key recent: the engine that gets the request will.
pub(crate) async fn route(call: Call<'_>, keys: Vec<Key>, chain: &(dyn Chain + Sync)) -> Result<Route> {
    let (found, peers) = call.locate(keys, Touch::Peek, call.deadline).await?;
    let is_usable = |found: &&Found| found.is_complete() && has_replicas(found, &peers, is_heard);
    let found: Vec<_> = found.iter().map(|found| found.as_ref().filter(is_usable)).collect();
    let links = chain.longest(&found.iter().map(Option::is_some).collect::<Vec<_>>());
    let (width, unit) = chain.link();
    let found = &found[..links * width];

    let (mut speeds, mut names) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, BTreeSet<_>>::new());
    for (position, found) in
        found.iter().enumerate().filter_map(|(position, found)| Some((position, (*found)?)))
    {
        for (host, speed) in holders(found, &peers) {
            speeds.entry(host).or_default().push((position, speed));
        }
        for peer in found.extents().filter_map(|extent| peers.get(&extent.node)) {
            names.entry(host_and_domain(peer)).or_default().insert(&peer.info.name);
        }
    }
    let describe = |(host, held): (Host<'_>, Vec<(usize, Speed)>)| {
        let mut speeds = vec![None; found.len()];
        held.into_iter().for_each(|(position, speed)| speeds[position] = Some(speed));
        // A link counts in the tier of its slowest key, and not at all if the host lacks one.
        let slowest = |link: usize| {
            let needed = (link * width..(link + 1) * width).filter(|position| chain.needs(*position, links));
            needed
                .map(|position| speeds[position])
                .try_fold(None, |slowest, speed| Some(slowest.max(Some(speed?))))?
        };
        let by_link: Vec<_> = (0..links).filter_map(slowest).collect();
        let within =
            |tier| speeds.iter().map(|speed| speed.is_some_and(|speed| speed <= tier)).collect::<Vec<_>>();
        HostPrefix {
            host: host.0.into(),
            domain: host.1.into(),
            nodes: names[&host].iter().map(|name| (*name).clone()).collect(),
            held: by_link.len() * unit,
            tiers: ByTier::of(|tier| by_link.iter().filter(|speed| **speed == tier).count() * unit),
            prefix: ByTier::of(|tier| chain.longest(&within(tier)) * unit),
        }
    };
    let mut hosts: Vec<_> = speeds.into_iter().map(describe).filter(|host| host.held > 0).collect();
    hosts.sort_by_key(|host| std::cmp::Reverse((host.held, host.held - host.tiers.disk, host.tiers.gpu)));
    Ok(Route { cached: links * unit, hosts })
}

/// A router reads nothing itself, so only the leader's opinion of a node counts.
fn is_heard(peer: &Peer) -> bool {
    !peer.is_silent()
}

fn host_and_domain(peer: &Peer) -> Host<'_> {
    (host_of(&peer.info.address).unwrap_or(&peer.info.address), &peer.info.domain)
}

/// The hosts that have all of a value, each with the tier of its slowest shard.
fn holders<'p>(found: &Found, peers: &'p Peers) -> BTreeMap<Host<'p>, Speed> {
    let of_part = |part: &Object| {
        let mut hosts = BTreeMap::new();
        for (host, speed) in part.replicas().filter_map(|replica| holder(replica, peers)) {
            hosts.entry(host).and_modify(|known: &mut Speed| *known = speed.min(*known)).or_insert(speed);
        }
        hosts
    };
    let of_both = |all: BTreeMap<_, Speed>, part: BTreeMap<_, Speed>| {
        all.into_iter().filter_map(|(host, speed)| Some((host, speed.max(*part.get(&host)?)))).collect()
    };
    found.parts.iter().filter(|part| part.size > 0).map(of_part).reduce(of_both).unwrap_or_default()
}

/// `None` for a replica that spans hosts.
fn holder<'p>(replica: &[Extent], peers: &'p Peers) -> Option<(Host<'p>, Speed)> {
    let place = |extent: &Extent| {
        let peer = peers.get(&extent.node).filter(|peer| is_heard(peer))?;
        let speed = match peer.info.medium {
            Medium::Gpu => Speed::Gpu,
            Medium::Dram => Speed::Dram,
            Medium::Disk => Speed::Disk,
        };
        Some((host_and_domain(peer), speed))
    };
    replica.iter().map(place).reduce(|all, next| {
        let ((host, speed), (other, next)) = (all?, next?);
        (host == other).then_some((host, speed.max(next)))
    })?
}
