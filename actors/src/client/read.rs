//! The one read path: look up, plan, copy from the nearest replica, validate, and start over if that fails.

use std::collections::VecDeque;

use futures::{StreamExt, stream::FuturesUnordered};
use shardwell_store::{DISK_PAGE, Extent, Found, Medium, Object, Touch};
use shardwell_transport::{Plan, Writable};
use tokio::time::Instant;

use super::{
    Backoff, Client, Get, Got, Lease,
    cluster::Peers,
    promote::{Promotion, is_on_disk},
    transfer::{Fault, Transfers},
};
use crate::{
    Error, Result,
    batch::cut,
    statistics::{Call, Counter},
};

/// Tries at replicas that the catalog keeps naming, before the read gives up on them.
const TRIES_PER_VERSION: u32 = 3;
/// Reads that wait for disks go on in groups of about this size.
const WAVE_BYTES: u64 = 8 << 20;
const WAVES_AT_ONCE: usize = 8;

/// A read that has no result yet.
struct Unfinished {
    position: usize,
    /// The versions that its last tries failed on, and how many tries that was.
    versions: Vec<u64>,
    tries: u32,
    /// It asks once for what it finds on disks to be brought into memory, and waits while these are.
    may_promote: bool,
    promotions: Vec<Promotion>,
    /// The slowest that it has found its bytes in.
    tier: Medium,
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
        let _timed = self.shared.counters.time(Call::Read);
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
            may_promote: true,
            promotions: Vec::new(),
            tier: Medium::Dram,
            fault: Fault::Stale,
        };
        let mut unfinished: Vec<_> =
            (0..gets.len()).filter(|position| results[*position].is_none()).map(fresh).collect();
        let (mut backoff, mut waves, mut promoting) = (Backoff::until(deadline), VecDeque::new(), None);
        while !unfinished.is_empty() && backoff.pause().await {
            if let Err(error) = self.try_reads(gets, &mut unfinished, &mut results, deadline).await {
                unfinished.iter_mut().for_each(|read| read.fault = Fault::Fatal(error.clone()));
                break;
            }
            unfinished.retain(|read| results[read.position].is_none());
            let on_disks = unfinished.extract_if(.., |read| !read.promotions.is_empty());
            let size = |read: &Unfinished| {
                read.promotions.iter().map(|(_, job)| job.source.size.max(DISK_PAGE)).sum()
            };
            waves.extend(cut(on_disks, WAVE_BYTES, usize::MAX, size));
            if unfinished.is_empty() && (!waves.is_empty() || promoting.is_some()) {
                // The disks go on with later waves while one is copied.
                let promoting = promoting.get_or_insert_with(FuturesUnordered::new);
                let due = waves.len().min(WAVES_AT_ONCE - promoting.len());
                promoting.extend(waves.drain(..due).map(|wave| self.promote_wave(wave, deadline)));
                unfinished = promoting.next().await.unwrap_or_default();
                backoff.reset();
            }
        }
        let cause = unfinished
            .iter()
            .find(|read| matches!(read.fault, Fault::Fatal(_)))
            .map(|read| read.fault.clone());
        for read in unfinished {
            results[read.position] = Some(Err(give_up(&gets[read.position], read.fault)));
        }
        for (get, result) in gets.iter().zip(&mut results).filter(|(_, result)| result.is_none()) {
            let late = || Fault::Node("it did not come from its disk in time".into());
            *result = Some(Err(give_up(get, cause.clone().unwrap_or_else(late))));
        }
        let missed = |result: &&Result<Got>| matches!(result, Err(Error::NotFound(_) | Error::Incomplete(_)));
        self.shared.counters.add(Counter::Misses, results.iter().flatten().filter(missed).count() as u64);
        results.into_iter().flatten().collect()
    }

    async fn promote_wave(&self, mut wave: Vec<Unfinished>, deadline: Instant) -> Vec<Unfinished> {
        let mut promotions = Vec::new();
        for read in &mut wave {
            read.may_promote = false;
            promotions.append(&mut read.promotions);
        }
        self.promote(promotions, deadline).await;
        wave
    }

    async fn try_reads(
        &self,
        gets: &[Get<'_>],
        unfinished: &mut [Unfinished],
        results: &mut [Option<Result<Got>>],
        deadline: Instant,
    ) -> Result<()> {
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
        for (read, got) in gots.iter_mut().enumerate() {
            let Unfinished { position, may_promote, promotions, tier, .. } = &mut unfinished[read];
            let get = &gets[*position];
            let mut planned = match get.plan(found[read], &self.shared.engine, got) {
                Ok(planned) => planned,
                Err(error) => {
                    faults[read] = Some(Fault::Fatal(error));
                    continue;
                }
            };
            planned.retain(|(_, plan)| !plan.is_empty());
            for (object, _) in planned.iter().filter(|_| *may_promote && self.shared.cluster.has_disks()) {
                let holds = |found: &Found| found.parts.iter().any(|part| std::ptr::eq(part, *object));
                let key =
                    get.keys.iter().zip(found[read]).find(|(_, found)| found.as_ref().is_some_and(holds));
                promotions.extend(key.and_then(|(key, _)| self.plan_promotion(key, object, &peers)));
            }
            let first = fetches.len();
            let fetch = |(object, plan)| Fetch { read, plan, untried: self.rank_replicas(object, &peers) };
            fetches.extend(planned.into_iter().filter(|_| promotions.is_empty()).map(fetch));
            let holders =
                fetches[first..].iter().filter_map(|fetch| peers.get(&fetch.untried.last()?.first()?.node));
            let tiers = holders.map(|peer| peer.info.medium).chain((!*may_promote).then_some(Medium::Disk));
            *tier = tiers
                .max_by_key(|tier| (*tier == Medium::Disk, *tier == Medium::Dram))
                .unwrap_or(Medium::Dram);
        }
        self.fetch(fetches, &peers, &mut faults, deadline).await;

        let outcomes = unfinished.iter_mut().zip(gots).zip(faults).zip(found);
        for (((read, got), fault), found) in outcomes.filter(|(((read, _), _), _)| read.promotions.is_empty())
        {
            let Some(fault) = fault else {
                self.shared.counters.add(Counter::Hits(read.tier), 1);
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
        Ok(())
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
