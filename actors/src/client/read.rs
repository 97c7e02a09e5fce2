//! The one read path: look up, plan, copy from the nearest replica, validate, and start over if that fails.

use shardwell_store::{Extent, Found, Medium, Object, Touch};
use shardwell_transport::{Plan, Writable};
use tokio::time::Instant;

use super::{
    Backoff, Client, Get, Got, Lease,
    cluster::Peers,
    promote::{Promotions, is_on_disk},
    transfer::{Fault, Transfers},
};
use crate::{Error, Result};

/// Tries at replicas that the catalog keeps naming, before the read gives up on them.
const TRIES_PER_VERSION: u32 = 3;

/// A read that has no result yet.
struct Unfinished {
    position: usize,
    /// The versions that its last tries failed on, and how many tries that was.
    versions: Vec<u64>,
    tries: u32,
    /// Whether it has asked for what it found on disks to be brought into memory.
    promoted: bool,
    fault: Fault,
}

/// One stored object's share of a read.
pub(super) struct Fetch<'f, 'm> {
    pub read: usize,
    pub plan: Plan<'m, Writable>,
    /// The best is last.
    pub untried: Vec<&'f [Extent]>,
}

impl Client {
    /// Reads a batch. Each item succeeds or fails alone, and a success is exactly one committed value.
    pub async fn read(&self, gets: &mut [Get<'_>]) -> Vec<Result<Got>> {
        let deadline = match self.begin(gets.len()) {
            Ok(deadline) => deadline,
            Err(error) => return gets.iter().map(|_| Err(error.clone())).collect(),
        };
        let mut results: Vec<Option<Result<Got>>> =
            gets.iter().map(|get| get.check().err().map(Err)).collect();
        let fresh = |position| Unfinished {
            position,
            versions: Vec::new(),
            tries: 0,
            promoted: false,
            fault: Fault::Stale,
        };
        let mut unfinished: Vec<_> =
            (0..gets.len()).filter(|position| results[*position].is_none()).map(fresh).collect();
        let mut backoff = Backoff::until(deadline);
        while !unfinished.is_empty() && backoff.pause().await {
            match self.try_reads(gets, &mut unfinished, &mut results, deadline).await {
                Ok(true) => backoff.reset(),
                Ok(false) => {}
                Err(error) => {
                    unfinished.iter_mut().for_each(|read| read.fault = Fault::Fatal(error.clone()));
                    break;
                }
            }
            unfinished.retain(|read| results[read.position].is_none());
        }
        for read in unfinished {
            results[read.position] = Some(Err(give_up(&gets[read.position], read.fault)));
        }
        results.into_iter().flatten().collect()
    }

    /// Says whether any read was only put off for a promotion.
    async fn try_reads(
        &self,
        gets: &[Get<'_>],
        unfinished: &mut [Unfinished],
        results: &mut [Option<Result<Got>>],
        deadline: Instant,
    ) -> Result<bool> {
        // The map may be why the same replicas keep failing.
        if unfinished.iter().any(|read| read.tries + 1 == TRIES_PER_VERSION) {
            Box::pin(self.refresh_map(deadline)).await?;
        }
        // An earlier lookup will do, unless the replicas have moved since or are about to.
        let disks = self.shared.cluster.has_disks().then(|| self.shared.cluster.peers());
        let will_do = |earlier: &[Option<Found>]| {
            let mut parts = earlier.iter().flatten().flat_map(|found| &found.parts);
            disks.as_ref().is_none_or(|peers| !parts.any(|part| is_on_disk(part, peers)))
        };
        let wanted = |read: &Unfinished| match &gets[read.position] {
            get if get.located.is_some() || (read.tries == 0 && get.earlier().is_some_and(will_do)) => &[],
            get => &get.keys[..],
        };
        let keys = unfinished.iter().flat_map(wanted).cloned().collect();
        let (found, peers) =
            self.locate(keys, Touch::Read(self.shared.session.tickets.writer), deadline).await?;
        let mut rest = &found[..];
        let source = |read: &Unfinished| {
            let newer = rest.split_off(..wanted(read).len())?;
            Some(
                gets[read.position].earlier().filter(|earlier| !same_values(earlier, newer)).unwrap_or(newer),
            )
        };
        let found: Vec<&[Option<Found>]> = unfinished.iter().filter_map(source).collect();

        let mut gots: Vec<_> =
            unfinished.iter().map(|_| Got { size: 0, buffer: None, tensor: None }).collect();
        let (mut faults, mut fetches) = (vec![None; unfinished.len()], Vec::with_capacity(unfinished.len()));
        let (mut promotions, mut postponed) = (Promotions::new(), vec![false; unfinished.len()]);
        for (read, got) in gots.iter_mut().enumerate() {
            let get = &gets[unfinished[read].position];
            let mut planned = match get.plan(found[read], &self.shared.engine, got) {
                Ok(planned) => planned,
                Err(error) => {
                    faults[read] = Some(Fault::Fatal(error));
                    continue;
                }
            };
            planned.retain(|(_, plan)| !plan.is_empty());
            for (object, _) in
                planned.iter().filter(|_| !unfinished[read].promoted && self.shared.cluster.has_disks())
            {
                let holds = |found: &Found| found.parts.iter().any(|part| std::ptr::eq(part, *object));
                let key =
                    get.keys.iter().zip(found[read]).find(|(_, found)| found.as_ref().is_some_and(holds));
                postponed[read] |=
                    key.is_some_and(|(key, _)| self.plan_promotion(key, object, &peers, &mut promotions));
            }
            let fetch = |(object, plan)| Fetch { read, plan, untried: self.rank_replicas(object, &peers) };
            fetches.extend(planned.into_iter().filter(|_| !postponed[read]).map(fetch));
        }
        // Promotions evict, so they come after the copies from memory.
        self.fetch(fetches, &peers, &mut faults, deadline).await;
        let any_postponed = !promotions.is_empty();
        if any_postponed {
            Box::pin(self.promote(promotions, &peers, deadline)).await;
        }

        let outcomes = gots.into_iter().zip(faults).zip(found).zip(postponed);
        for (read, (((got, fault), found), postponed)) in unfinished.iter_mut().zip(outcomes) {
            read.promoted |= postponed;
            if postponed {
                continue;
            }
            let Some(fault) = fault else {
                results[read.position] =
                    Some(gets[read.position].lease.map_or(Ok(()), Lease::check).map(|()| got));
                continue;
            };
            let versions: Vec<_> = found.iter().flatten().map(|found| found.version).collect();
            read.tries = if versions == read.versions { read.tries + 1 } else { 1 };
            let holders = || {
                found.iter().flatten().flat_map(Found::extents).filter_map(|extent| peers.get(&extent.node))
            };
            let written_off = matches!(fault, Fault::Node(_)) && holders().all(|peer| peer.is_silent());
            if matches!(fault, Fault::Fatal(_)) || read.tries >= TRIES_PER_VERSION || written_off {
                results[read.position] = Some(Err(give_up(&gets[read.position], fault.clone())));
            }
            (read.versions, read.fault) = (versions, fault);
        }
        Ok(any_postponed)
    }

    /// Tries each object's replicas in turn. A read gets a fault when one of its objects has none left.
    pub(super) async fn fetch(
        &self,
        mut fetches: Vec<Fetch<'_, '_>>,
        peers: &Peers,
        faults: &mut [Option<Fault>],
        deadline: Instant,
    ) {
        while !fetches.is_empty() {
            let mut transfers = Transfers::new();
            for fetch in &mut fetches {
                transfers.add(&fetch.plan, fetch.untried.pop().unwrap_or_default());
            }
            let mut outcomes = self.transfer(peers, transfers, deadline).await.into_iter();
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
    pub(super) fn rank_replicas<'f>(&self, object: &'f Object, peers: &Peers) -> Vec<&'f [Extent]> {
        let mut replicas: Vec<_> = object.replicas().collect();
        if replicas.len() > 1 {
            let turn = self.shared.env.random() as usize % replicas.len();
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
}

fn same_values(earlier: &[Option<Found>], newer: &[Option<Found>]) -> bool {
    let value = |found: &Option<Found>| found.as_ref().map(|found| (found.version, found.parts.len()));
    earlier.iter().map(value).eq(newer.iter().map(value))
}

fn give_up(get: &Get<'_>, fault: Fault) -> Error {
    let key = &get.keys[0];
    match fault {
        Fault::Stale if get.lease.is_some() => Error::LeaseExpired(key.clone()),
        Fault::Fatal(error) => error,
        Fault::Node(cause) => Error::Unavailable(format!("cannot read key {key:?}: {cause}")),
        Fault::Stale => Error::Unavailable(format!(
            "cannot read key {key:?}: its bytes were gone each time they were read"
        )),
    }
}
