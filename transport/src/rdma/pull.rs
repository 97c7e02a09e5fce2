//! The two halves of every transfer: one side offers a plan's payload as runs, and the other pulls them into a plan.
//! Clients and nodes use the same code.

use std::{ops::Range, sync::Arc};

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::{
    BATCH_READS, BATCHES_IN_FLIGHT, Nic, Pinned, REQUEST_BYTES, Read, Run, fabric, pins::Side,
    verbs::QueuePair,
};
use crate::{
    Engine, Plan, ReadOnly, TransferError, Writable, mapping::Mapping, plan::Step, pool::Pooled,
    tcp::STALL_TIMEOUT,
};

/// Below this on average, a copy costs less than the card's work for each run.
const SHORTEST_DIRECT_RUN: u64 = 2048;
/// A payload may always have this many runs.
const FEW_RUNS: u64 = 4;
/// One post has at most this many bytes.
const BATCH_BYTES: u64 = 1 << 20;

/// Registered memory, which stays so while this lasts.
pub(super) struct Held {
    pub runs: Vec<Run>,
    _pinned: Vec<Arc<Pinned>>,
    pub staging: Option<Pooled<Mapping>>,
}

impl Held {
    /// A pinned buffer.
    pub fn staging(engine: &Engine, nic: &Nic, len: u64, side: Side) -> Result<Self, TransferError> {
        // Few sizes, so that few buffers are ever registered.
        let size = [64 << 10, 512 << 10, REQUEST_BYTES].into_iter().find(|size| len <= *size);
        let (staging, mut runs) = (engine.pool.staging(size.ok_or(TransferError::OutOfBounds)?)?, Vec::new());
        let range = staging.start()..staging.start() + len;
        cut(range, &mut runs, |address| staging.pinned.region(nic, address, side)).map_err(fabric)?;
        Ok(Self { runs, _pinned: Vec::new(), staging: Some(staging) })
    }

    /// The plan's own memory, if all of that is registered and in long runs.
    fn direct<A>(engine: &Engine, nic: &Nic, plan: &Plan<'_, A>, side: Side) -> Option<Self> {
        if !has_long_runs(plan.steps().iter().map(|step| (step.copy.len(), step.copy.run))) {
            return None;
        }
        let (mut runs, mut pinned) = (Vec::new(), Vec::<Arc<Pinned>>::new());
        for Step { copy, .. } in plan.steps() {
            let (mut result, mut last) = (Ok(()), None::<Run>);
            // Run by run, since what lies between a comb's teeth is not borrowed.
            copy.for_each_run(&mut |_, start| {
                let range = start..start + copy.run;
                let covers =
                    |known: &Arc<Pinned>| known.range().start <= start && range.end <= known.range().end;
                if result.is_ok() && !pinned.last().is_some_and(covers) {
                    result = engine.pool.pins.covering(&range).map(|found| pinned.push(found)).ok_or(None);
                    last = None;
                }
                let (Ok(()), Some(pinned)) = (&result, pinned.last()) else { return };
                let region = |address| match last
                    .filter(|last| (last.address..last.address + last.len).contains(&address))
                {
                    Some(last) => Ok(last),
                    None => pinned.region(nic, address, side).inspect(|region| last = Some(*region)),
                };
                result = cut(range, &mut runs, region).map_err(Some);
            });
            if let Err(cause) = result {
                cause.into_iter().for_each(warn_of_staging);
                return None;
            }
        }
        Some(Self { runs, _pinned: pinned, staging: None })
    }
}

fn warn_of_staging(cause: String) {
    static WARNED: Mutex<Option<Instant>> = Mutex::new(None);
    let mut warned = WARNED.lock();
    if warned.is_none_or(|when| when.elapsed().as_secs() >= 3600) {
        *warned = Some(Instant::now());
        tracing::warn!("RDMA transfers will be staged, and slower: {cause}");
    }
}

/// Takes the payload and the run length of each copy.
pub(super) fn has_long_runs(copies: impl Iterator<Item = (u64, u64)>) -> bool {
    let (bytes, runs) = copies.fold((0, 0), |(bytes, runs), (len, run)| (bytes + len, runs + len / run));
    runs <= FEW_RUNS.max(bytes / SHORTEST_DIRECT_RUN)
}

/// Appends a range as runs that each lie in one region.
pub(super) fn cut<E>(
    mut range: Range<u64>,
    runs: &mut Vec<Run>,
    mut region_at: impl FnMut(u64) -> Result<Run, E>,
) -> Result<(), E> {
    while !range.is_empty() {
        let Run { address, len, key } = region_at(range.start)?;
        let len = range.end.min(address + len) - range.start;
        match runs.last_mut().filter(|last| last.key == key && last.address + last.len == range.start) {
            Some(last) => last.len += len,
            None => runs.push(Run { address: range.start, len, key }),
        }
        range.start += len;
    }
    Ok(())
}

/// Makes a plan's payload readable by the peer.
pub(super) fn offer(
    engine: &Engine,
    nic: &Nic,
    plan: &Plan<'_, ReadOnly>,
    deadline: Instant,
) -> Result<Held, TransferError> {
    if let Some(direct) = Held::direct(engine, nic, plan, Side::Remote) {
        return Ok(direct);
    }
    let held = Held::staging(engine, nic, plan.len(), Side::Remote)?;
    held.staging.iter().try_for_each(|staging| engine.run_on(staging, &plan.packed(), deadline))?;
    Ok(held)
}

/// Fills a plan's memory from the peer's runs. If it fails or is dropped, the queue pair is destroyed first.
pub(super) async fn pull(
    pair: &mut QueuePair,
    engine: &Engine,
    nic: &Nic,
    from: &[Run],
    plan: &Plan<'_, Writable>,
    deadline: Instant,
) -> Result<(), TransferError> {
    if from.iter().map(|run| run.len).fold(0, u64::saturating_add) != plan.len() {
        return Err(TransferError::OutOfBounds);
    }
    let direct = Held::direct(engine, nic, plan, Side::Local);
    let held = direct.map_or_else(|| Held::staging(engine, nic, plan.len(), Side::Local), Ok)?;
    let reads = pair_up(from, &held.runs, pair.max_scatter());
    let mut busy = Busy { pair, in_flight: 0 };
    let (mut batches, mut count, mut bytes) = (Vec::new(), 0, 0);
    for read in &reads {
        (count, bytes) = (count + 1, bytes + read.from.len);
        if count == BATCH_READS || bytes >= BATCH_BYTES {
            batches.push(std::mem::take(&mut count));
            bytes = 0;
        }
    }
    let mut rest = &reads[..];
    for count in batches.into_iter().chain((count > 0).then_some(count)) {
        busy.wait_until(BATCHES_IN_FLIGHT - 1).await?;
        busy.in_flight += 1;
        // SAFETY: the runs are the plan's borrowed memory or the staging buffer, and `held` keeps them registered.
        // `busy` is dropped before either, and destroys the queue pair unless every read has completed.
        unsafe { busy.pair.post(rest.split_off(..count).unwrap_or_default()) }.map_err(fabric)?;
    }
    busy.wait_until(0).await?;
    held.staging.iter().try_for_each(|staging| engine.run_on(staging, &plan.packed(), deadline))
}

struct Busy<'a> {
    pair: &'a mut QueuePair,
    in_flight: usize,
}

impl Busy<'_> {
    async fn wait_until(&mut self, in_flight: usize) -> Result<(), TransferError> {
        while self.in_flight > in_flight {
            let completed = timeout(STALL_TIMEOUT, self.pair.completion()).await;
            completed
                .map_err(|_| fabric(format_args!("no read completed within {STALL_TIMEOUT:?}")))?
                .map_err(fabric)?;
            self.in_flight -= 1;
        }
        Ok(())
    }
}

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        if self.in_flight > 0 {
            self.pair.destroy();
        }
    }
}

/// Both lists must have the same number of bytes.
fn pair_up(from: &[Run], into: &[Run], max_scatter: usize) -> Vec<Read> {
    let (mut reads, mut into, mut local) = (Vec::new(), into.iter(), Run { address: 0, len: 0, key: 0 });
    for mut remote in from.iter().copied() {
        while remote.len > 0 {
            let mut read = Read { from: Run { len: 0, ..remote }, into: Vec::new() };
            while remote.len > 0 && read.into.len() < max_scatter && read.from.len < BATCH_BYTES {
                if local.len == 0 {
                    let Some(next) = into.next() else { return reads };
                    local = *next;
                }
                let len = local.len.min(remote.len).min(BATCH_BYTES - read.from.len);
                read.into.push(Run { len, ..local });
                read.from.len += len;
                for run in [&mut local, &mut remote] {
                    (run.address, run.len) = (run.address.wrapping_add(len), run.len - len);
                }
            }
            reads.push(read);
        }
    }
    reads
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_pair_the_same_bytes_within_regions_and_limits() {
        const UNIT: u64 = 1 << 14;
        let units = |runs: &[Run]| {
            let each = |run: &Run| {
                (run.address..run.address + run.len).step_by(UNIT as usize).zip(std::iter::repeat(run.key))
            };
            Vec::from_iter(runs.iter().flat_map(each))
        };
        for seed in 0..200 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let [from, into] = [(); 2].map(|()| {
                let (mut runs, mut left, size, longest) =
                    (Vec::new(), 300, UNIT * rng.u64(1..200), rng.u64(1..200));
                while left > 0 {
                    let (start, len) = (UNIT * rng.u64(..400), rng.u64(1..=longest.min(left)));
                    let region = |at| {
                        Ok::<_, ()>(Run { address: at / size * size, len: size, key: (at / size) as u32 })
                    };
                    cut(start..start + len * UNIT, &mut runs, region).unwrap();
                    left -= len;
                }
                assert!(units(&runs).iter().all(|(address, key)| address / size == u64::from(*key)));
                runs
            });
            let reads = pair_up(&from, &into, 3);
            for Read { from, into } in &reads {
                assert!(
                    into.len() <= 3
                        && from.len <= BATCH_BYTES
                        && from.len == into.iter().map(|run| run.len).sum::<u64>()
                );
            }
            assert_eq!(units(&Vec::from_iter(reads.iter().map(|read| read.from))), units(&from));
            assert_eq!(units(&Vec::from_iter(reads.iter().flat_map(|read| read.into.clone()))), units(&into));
        }
    }
}
