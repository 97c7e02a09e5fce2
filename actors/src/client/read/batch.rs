use std::collections::{HashMap, VecDeque};

use futures::{StreamExt, future::join, stream::FuturesUnordered};
use shardwell_store::{Extent, Found, Key, Medium, Object, Touch};

use super::{
    Get, Got, Locations,
    heat::plan_caching,
    promote::{Promotion, WAVE_BYTES, WAVES_AT_ONCE, disk_bytes, is_on_disk, plan_promotion, promote},
};
use crate::{
    Error, Result,
    batch::cut,
    client::{Call, Lease},
    cluster::Peers,
    data::{Fault, Fetch, fetch, rank_replicas},
    deadline::Backoff,
    protocol::LookupOptions,
    statistics::{CallKind, Counter},
};

/// Tries at replicas that the catalog keeps naming, before the read gives up on them.
const TRIES_PER_VERSION: u32 = 3;

/// A read that has no result yet.
struct Unfinished {
    position: usize,
    /// The versions that its last tries failed on, and how many tries that was.
    versions: Vec<u64>,
    tries: u32,
    /// A read asks once for what it finds on disks to be brought into memory, and waits for these promotions.
    may_promote: bool,
    promotions: Vec<Promotion>,
    /// The slowest tier in which the read has found its bytes.
    tier: Medium,
    /// Why its last try failed.
    fault: Option<Fault>,
}

pub(in crate::client) async fn read(call: Call<'_>, gets: &[Get<'_>]) -> Vec<Result<Got>> {
    let _timed = call.counters.time(CallKind::Read);
    let mut results: Vec<Option<Result<Got>>> = gets.iter().map(|get| get.check().err().map(Err)).collect();
    let fresh = |position| Unfinished {
        position,
        versions: Vec::new(),
        tries: 0,
        may_promote: true,
        promotions: Vec::new(),
        tier: Medium::Dram,
        fault: None,
    };
    let mut unfinished: Vec<_> =
        (0..gets.len()).filter(|position| results[*position].is_none()).map(fresh).collect();
    let (mut backoff, mut waves, mut promoting) = (Backoff::until(call.deadline), VecDeque::new(), None);
    while !unfinished.is_empty() && backoff.pause().await {
        if let Err(error) = attempt(call, gets, &mut unfinished, &mut results).await {
            unfinished.iter_mut().for_each(|read| read.fault = Some(Fault::Fatal(error.clone())));
            break;
        }
        unfinished.retain(|read| results[read.position].is_none());
        let on_disks = unfinished.extract_if(.., |read| !read.promotions.is_empty());
        let size = |read: &Unfinished| read.promotions.iter().map(disk_bytes).sum();
        waves.extend(cut(on_disks, WAVE_BYTES, usize::MAX, size));
        if unfinished.is_empty() && (!waves.is_empty() || promoting.is_some()) {
            // The disks go on with later waves while one is copied.
            let promoting = promoting.get_or_insert_with(FuturesUnordered::new);
            let due = waves.len().min(WAVES_AT_ONCE - promoting.len());
            promoting.extend(waves.drain(..due).map(|wave| promote_wave(call, wave)));
            unfinished = promoting.next().await.unwrap_or_default();
            backoff.reset();
        }
    }
    let cause = unfinished
        .iter()
        .filter_map(|read| read.fault.clone())
        .find(|fault| matches!(fault, Fault::Fatal(_)));
    for read in unfinished {
        results[read.position] = Some(Err(give_up(&gets[read.position], read.fault)));
    }
    for (get, result) in gets.iter().zip(&mut results).filter(|(_, result)| result.is_none()) {
        let late = || Some(Fault::Node("it did not come from its disk in time".into()));
        *result = Some(Err(give_up(get, cause.clone().or_else(late))));
    }
    let missed = |result: &&Result<Got>| matches!(result, Err(Error::NotFound(_) | Error::Incomplete(_)));
    call.counters.add(Counter::Misses, results.iter().flatten().filter(missed).count() as u64);
    results.into_iter().flatten().collect()
}

async fn promote_wave(call: Call<'_>, mut wave: Vec<Unfinished>) -> Vec<Unfinished> {
    let mut promotions = Vec::new();
    for read in &mut wave {
        read.may_promote = false;
        promotions.append(&mut read.promotions);
    }
    promote(&call, promotions, call.deadline).await;
    wave
}

/// Tries each unfinished read once, and gives a result to those that need no other try.
async fn attempt(
    call: Call<'_>,
    gets: &[Get<'_>],
    unfinished: &mut [Unfinished],
    results: &mut [Option<Result<Got>>],
) -> Result<()> {
    // The map may be why the same replicas keep failing.
    if unfinished.iter().any(|read| read.tries + 1 == TRIES_PER_VERSION) {
        call.refresh_map(call.deadline).await?;
    }
    // An earlier lookup will do, unless the replicas have moved since or are about to.
    let disks = call.view.has_disks().then(|| call.view.peers());
    let will_do = |earlier: &[Option<Found>]| {
        let mut parts = earlier.iter().flatten().flat_map(|found| &found.parts);
        disks.as_ref().is_none_or(|peers| !parts.any(|part| is_on_disk(part, peers)))
    };
    let wanted = |read: &Unfinished| match gets[read.position].locations {
        Locations::Fixed(_) => &[],
        locations if read.tries == 0 && locations.earlier().is_some_and(will_do) => &[],
        _ => &gets[read.position].keys[..],
    };
    // A batch may select many parts of one tensor, whose list of shards is then fetched once.
    let (mut keys, mut tensors) = (Vec::with_capacity(unfinished.len()), HashMap::new());
    let start = |read: &Unfinished| {
        let mut add = || (keys.len(), keys.extend_from_slice(wanted(read))).0;
        match unfinished.len() > 1 && gets[read.position].is_selection() {
            true => *tensors.entry(wanted(read)).or_insert_with(add),
            false => add(),
        }
    };
    let starts: Vec<_> = unfinished.iter().map(start).collect();
    let options = LookupOptions { touch: Touch::Read(call.catalog.writer()), may_be_early: true };
    let (found, receipts) = call.catalog.lookup_with(keys, options, call.deadline).await?;
    let peers = call.peers_for(&found, call.deadline).await?;
    let source = |(read, start): (&Unfinished, usize)| {
        let newer = &found[start..][..wanted(read).len()];
        gets[read.position]
            .locations
            .earlier()
            .filter(|earlier| !same_values(earlier, newer))
            .unwrap_or(newer)
    };
    let found: Vec<&[Option<Found>]> = unfinished.iter().zip(starts).map(source).collect();

    let mut gots: Vec<_> = unfinished.iter().map(|_| Got { size: 0, buffer: None, tensor: None }).collect();
    let (mut faults, mut fetches) = (vec![None; unfinished.len()], Vec::with_capacity(unfinished.len()));
    let mut hot = Vec::new();
    for (number, (read, got)) in unfinished.iter_mut().zip(&mut gots).enumerate() {
        let get = &gets[read.position];
        match get.plan(found[number], call.mover.engine(), got) {
            Ok(mut planned) => {
                planned.retain(|(_, plan)| !plan.is_empty());
                if read.may_promote && get.may_promote && call.view.has_disks() {
                    let promotions = planned.iter().filter_map(|(object, _)| {
                        plan_promotion(&call, key_of(get, found[number], object)?, object, &peers)
                    });
                    read.promotions.extend(promotions);
                }
                let first = fetches.len();
                for (object, plan) in planned.into_iter().filter(|_| read.promotions.is_empty()) {
                    let untried = rank_replicas(object, &peers, &call.env);
                    let is_hot = |best: &&[Extent]| {
                        call.prefetcher.heat.count(&call, &peers, object, best, plan.len())
                    };
                    // A version's readers relay its shards themselves.
                    if !matches!(get.locations, Locations::Fixed(_)) && untried.last().is_some_and(is_hot) {
                        let key = key_of(get, found[number], object);
                        hot.extend(key.and_then(|key| plan_caching(&call, key, object, &peers)));
                    }
                    fetches.push(Fetch { read: number, plan, untried });
                }
                read.note_tier(&fetches[first..], &peers);
            }
            Err(error) => faults[number] = Some(Fault::Fatal(error)),
        }
    }
    call.prefetcher.queue(hot);
    let fetching = fetch(&call.mover, fetches, &peers, &mut faults, call.deadline);
    if receipts.is_empty() {
        fetching.await;
    } else if !join(Box::pin(call.catalog.confirm(receipts, call.deadline)), fetching).await.0? {
        let deposed = || Some(Fault::Node("the master that named its replicas has lost its quorum".into()));
        unfinished.iter_mut().for_each(|read| read.fault = deposed());
        return Ok(());
    }

    for (((read, got), fault), found) in unfinished.iter_mut().zip(gots).zip(faults).zip(found) {
        let get = &gets[read.position];
        results[read.position] = match fault {
            _ if !read.promotions.is_empty() => None,
            Some(fault) => {
                read.note_fault(fault, found, &peers).then(|| Err(give_up(get, read.fault.clone())))
            }
            None => {
                call.counters.add(Counter::Hits(read.tier), get.is_counted.into());
                Some(get.locations.lease().map_or(Ok(()), Lease::check).map(|()| got))
            }
        };
    }
    Ok(())
}

fn key_of<'g>(get: &'g Get<'_>, found: &[Option<Found>], object: &Object) -> Option<&'g Key> {
    let holds = |found: &Found| found.parts.iter().any(|part| std::ptr::eq(part, object));
    Some(get.keys.iter().zip(found).find(|(_, found)| found.as_ref().is_some_and(holds))?.0)
}

impl Unfinished {
    fn note_tier(&mut self, fetches: &[Fetch<'_, '_>], peers: &Peers) {
        let holders = fetches.iter().filter_map(|fetch| peers.get(&fetch.untried.last()?.first()?.node));
        let tiers = holders.map(|peer| peer.info.medium).chain((!self.may_promote).then_some(Medium::Disk));
        self.tier =
            tiers.max_by_key(|tier| (*tier == Medium::Disk, *tier == Medium::Dram)).unwrap_or(Medium::Dram);
    }

    /// Returns whether the read should give up.
    fn note_fault(&mut self, fault: Fault, found: &[Option<Found>], peers: &Peers) -> bool {
        let versions: Vec<_> = found.iter().flatten().map(|found| found.version).collect();
        self.tries = if versions == self.versions { self.tries + 1 } else { 1 };
        let mut holders =
            found.iter().flatten().flat_map(Found::extents).filter_map(|extent| peers.get(&extent.node));
        let is_hopeless = match fault {
            Fault::Stale => false,
            Fault::Node(_) => holders.all(|peer| peer.is_silent()),
            Fault::Fatal(_) => true,
        };
        (self.versions, self.fault) = (versions, Some(fault));
        is_hopeless || self.tries >= TRIES_PER_VERSION
    }
}

fn same_values(earlier: &[Option<Found>], newer: &[Option<Found>]) -> bool {
    let value = |found: &Option<Found>| found.as_ref().map(|found| (found.version, found.parts.len()));
    earlier.iter().map(value).eq(newer.iter().map(value))
}

fn give_up(get: &Get<'_>, fault: Option<Fault>) -> Error {
    let key = &get.keys[0];
    let Some(fault) = fault else {
        return Error::Unavailable("the deadline passed before the read began".into());
    };
    match fault {
        Fault::Stale if get.locations.lease().is_some() => Error::LeaseExpired(key.clone()),
        Fault::Fatal(error) => error,
        Fault::Node(cause) => Error::Unavailable(format!("cannot read key {key:?}: {cause}")),
        Fault::Stale => Error::Unavailable(format!(
            "cannot read key {key:?}: its bytes were gone each time they were read"
        )),
    }
}
