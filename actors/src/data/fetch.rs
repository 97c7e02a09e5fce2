//! Reads stored objects from the best of their replicas.

use shardwell_store::{Extent, Medium, Object};
use shardwell_transport::{Plan, Writable};
use tokio::time::Instant;

use super::{
    mover::Mover,
    transfers::{Fault, Transfers},
};
use crate::{
    Env,
    cluster::{Patience, Peers},
};

/// One stored object's share of a read.
pub(crate) struct Fetch<'f, 'm> {
    pub read: usize,
    pub plan: Plan<'m, Writable>,
    /// The best is last.
    pub untried: Vec<&'f [Extent]>,
}

/// Tries each object's replicas in turn. A read gets a fault when one of its objects has none left.
pub(crate) async fn fetch(
    mover: &Mover,
    mut fetches: Vec<Fetch<'_, '_>>,
    peers: &Peers,
    faults: &mut [Option<Fault>],
    deadline: Instant,
) {
    while !fetches.is_empty() {
        let mut transfers = Transfers::new();
        let replicas: Vec<_> =
            fetches.iter_mut().map(|fetch| fetch.untried.pop().unwrap_or_default()).collect();
        for (fetch, replica) in fetches.iter().zip(replicas) {
            let is_healthy = |extent: &Extent| peers.get(&extent.node).is_some_and(|peer| !peer.is_suspect());
            let has_another = fetch.untried.last().is_some_and(|next| next.iter().all(is_healthy));
            transfers.add(
                &fetch.plan,
                replica,
                peers,
                if has_another { Patience::Brief } else { Patience::Full },
            );
        }
        let mut outcomes = mover.transfer(transfers, deadline).await.into_iter();
        fetches.retain(|fetch| match outcomes.next().flatten() {
            None => false,
            Some(Fault::Stale | Fault::Node(_)) if !fetch.untried.is_empty() => true,
            fault => {
                faults[fetch.read] = fault;
                false
            }
        });
    }
}

/// Healthy before suspect, memory before disk, and near before far. Equals take turns, so that readers spread over them.
pub(crate) fn rank_replicas<'f>(object: &'f Object, peers: &Peers, env: &Env) -> Vec<&'f [Extent]> {
    let mut replicas: Vec<_> = object.replicas().collect();
    if replicas.len() > 1 {
        let turn = env.random() as usize % replicas.len();
        replicas.rotate_left(turn);
        let merit = |extent: &Extent| {
            peers
                .get(&extent.node)
                .map(|peer| (!peer.is_suspect(), peer.info.medium != Medium::Disk, peer.is_near()))
        };
        replicas.sort_by_cached_key(|replica| replica.iter().map(merit).min());
    }
    replicas
}
