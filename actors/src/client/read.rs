//! The one read path: look up, plan, copy from the nearest replica, validate, and start over if that fails.

use shardwell_store::{Extent, Found, Object, Touch};
use shardwell_transport::{Plan, Writable};
use tokio::time::Instant;

use super::{
    Backoff, Client, Get, Got, Lease,
    cluster::Peers,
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
        let fresh = |position| Unfinished { position, versions: Vec::new(), tries: 0, fault: Fault::Stale };
        let mut unfinished: Vec<_> =
            (0..gets.len()).filter(|position| results[*position].is_none()).map(fresh).collect();
        let mut backoff = Backoff::until(deadline);
        while !unfinished.is_empty() && backoff.pause().await {
            if let Err(error) = self.try_reads(gets, &mut unfinished, &mut results, deadline).await {
                unfinished.iter_mut().for_each(|read| read.fault = Fault::Fatal(error.clone()));
                break;
            }
            unfinished.retain(|read| results[read.position].is_none());
        }
        for read in unfinished {
            results[read.position] = Some(Err(give_up(&gets[read.position], read.fault)));
        }
        results.into_iter().flatten().collect()
    }

    async fn try_reads(
        &self,
        gets: &[Get<'_>],
        unfinished: &mut [Unfinished],
        results: &mut [Option<Result<Got>>],
        deadline: Instant,
    ) -> Result<()> {
        // A lease stands in for the first lookup.
        let wanted = |read: &Unfinished| match &gets[read.position] {
            get if get.located.is_some() || (get.lease.is_some() && read.tries == 0) => &[],
            get => &get.keys[..],
        };
        let keys = unfinished.iter().flat_map(wanted).cloned().collect();
        let (found, peers) =
            self.locate(keys, Touch::Read(self.shared.session.tickets.writer), deadline).await?;
        let mut rest = &found[..];
        let source = |read: &Unfinished| {
            let found = rest.split_off(..wanted(read).len())?;
            let get = &gets[read.position];
            get.located.or(get.lease.map(|lease| lease.source(found))).or(Some(found))
        };
        let found: Vec<&[Option<Found>]> = unfinished.iter().filter_map(source).collect();

        let mut gots: Vec<_> =
            unfinished.iter().map(|_| Got { size: 0, buffer: None, tensor: None }).collect();
        let (mut faults, mut fetches) = (vec![None; unfinished.len()], Vec::with_capacity(unfinished.len()));
        for (read, got) in gots.iter_mut().enumerate() {
            match gets[unfinished[read].position].plan(found[read], &self.shared.engine, got) {
                Ok(planned) => {
                    fetches.extend(planned.into_iter().filter(|(_, plan)| !plan.is_empty()).map(
                        |(object, plan)| Fetch { read, plan, untried: self.rank_replicas(object, &peers) },
                    ))
                }
                Err(error) => faults[read] = Some(Fault::Fatal(error)),
            }
        }
        self.fetch(fetches, &peers, &mut faults, deadline).await;

        for (((read, got), fault), found) in unfinished.iter_mut().zip(gots).zip(faults).zip(found) {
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

    /// Healthy before suspect and near before far. Equals take turns, so that readers spread over them.
    pub(super) fn rank_replicas<'f>(&self, object: &'f Object, peers: &Peers) -> Vec<&'f [Extent]> {
        let mut replicas: Vec<_> = object.replicas().collect();
        if replicas.len() > 1 {
            let turn = self.shared.env.random() as usize % replicas.len();
            replicas.rotate_left(turn);
            let merit =
                |extent: &Extent| peers.get(&extent.node).map(|peer| (!peer.is_suspect(), peer.is_near()));
            replicas.sort_by_cached_key(|replica| replica.iter().map(merit).min());
        }
        replicas
    }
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
