//! Staged writes: allocate, copy and commit as separate calls, so that a value can be filled piece by piece, such as a layer
//! at a time, with no trip to a master in between.

use std::{fmt, ops::Range, sync::Arc, time::Duration};

use parking_lot::Mutex;
use shardwell_store::{
    Found, Key, Policy, Ticket,
    catalog::{Mode, Outcome, Reserved},
    limits::MAX_RESERVATIONS,
};
use shardwell_transport::{Plan, ReadOnly, Source};
use tokio::time::Instant;

use super::{
    PutOptions,
    outcome::{commit_result, copy_error},
    request::check_size,
    rounds::{self, Rounds},
};
use crate::{
    Error, Result,
    client::{Call, TensorSource},
    cluster::OpenTicket,
    data::{NewObject, PendingWrite, Room},
    error::invalid,
};

/// How long staging waits for memory that other unfinished writes hold. They may be this caller's own.
const ROOM_PATIENCE: Duration = Duration::from_secs(3);
const ZEROS: usize = 1 << 20;

/// A value that has its room, and is not visible yet. Dropping it gives the room back.
pub struct Staged {
    key: Key,
    size: u64,
    reserved: Reserved,
    holder: Ticket,
    state: Mutex<State>,
}

enum State {
    /// The key exists, so there is nothing to write.
    Needless,
    Open(Progress),
    Ended,
}

struct Progress {
    claim: Arc<Claim>,
    /// Ascending, and apart.
    filled: Vec<Range<u64>>,
    /// Fills that have not succeeded. One that failed or was dropped may still be landing.
    unconfirmed: u32,
}

/// A staged value's room, and what its commit will say.
struct Claim {
    write: Arc<PendingWrite>,
    /// The value's position in `write`.
    number: usize,
    policy: Policy,
    mode: Mode,
    _reservation: Arc<OpenTicket>,
}

impl Claim {
    fn room(&self) -> Room<'_> {
        self.write.room(self.number).expect("a claim is only made on an object that has room")
    }
}

impl Staged {
    /// The key that it will be stored under.
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// Its size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// False once it is committed or aborted, and from the start if the key exists. Fills are then skipped.
    pub fn is_needed(&self) -> bool {
        matches!(*self.state.lock(), State::Open(_))
    }

    /// The cluster-wide address and the size of what the key holds or will hold.
    #[doc(hidden)]
    pub fn place(&self) -> (u64, u64) {
        (Found::address(self.reserved.version), self.reserved.size)
    }

    fn ended(&self) -> Error {
        invalid!("the staged write of key {:?} has ended", self.key)
    }

    fn gaps(&self, progress: &Progress) -> Vec<Range<u64>> {
        let starts = [0].into_iter().chain(progress.filled.iter().map(|range| range.end));
        let ends = progress.filled.iter().map(|range| range.start).chain([self.size]);
        starts.zip(ends).filter(|(start, end)| start < end).map(|(start, end)| start..end).collect()
    }

    /// Ends the write, and returns its claim if every byte is in place.
    fn seal(&self) -> Result<Option<Arc<Claim>>> {
        let (key, state) = (&self.key, std::mem::replace(&mut *self.state.lock(), State::Ended));
        match state {
            State::Ended => Err(self.ended()),
            State::Needless => Ok(None),
            State::Open(Progress { unconfirmed: 1.., .. }) => {
                Err(Error::Unavailable(format!("a fill of key {key:?} failed or is still running")))
            }
            State::Open(progress) => match self.gaps(&progress).first() {
                Some(gap) => {
                    Err(invalid!("bytes {} to {} of key {key:?} were never written", gap.start, gap.end))
                }
                None => Ok(Some(progress.claim)),
            },
        }
    }
}

impl fmt::Debug for Staged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Staged").field("key", &self.key).field("size", &self.size).finish_non_exhaustive()
    }
}

impl Progress {
    fn confirm(&mut self, ranges: &[Range<u64>]) {
        self.unconfirmed -= 1;
        self.filled.extend(ranges.iter().filter(|range| !range.is_empty()).cloned());
        self.filled.sort_by_key(|range| range.start);
        self.filled.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
    }
}

/// One item of [`Client::fill`](crate::Client::fill): bytes for a staged value. Fills that run at once must not overlap.
#[derive(Debug)]
pub struct Fill<'a> {
    staged: &'a Staged,
    ranges: Vec<Range<u64>>,
    plan: Result<Plan<'a, ReadOnly>>,
}

impl<'a> Fill<'a> {
    /// Pieces of host or GPU memory, each with its offset in the value.
    pub fn ranges(staged: &'a Staged, pieces: Vec<(u64, Source<'a>)>) -> Self {
        let ranges: Vec<_> =
            pieces.iter().map(|(start, piece)| *start..start.saturating_add(piece.len())).collect();
        let mut plan = Plan::default();
        let pushed = pieces
            .into_iter()
            .zip(&ranges)
            .try_for_each(|((_, piece), range)| plan.push_pieces(&[piece], range.clone()));
        Self { staged, ranges, plan: pushed.map(|()| plan).map_err(Error::from) }
    }

    /// Bytes in host memory, from `offset` on.
    pub fn bytes(staged: &'a Staged, offset: u64, bytes: &'a [u8]) -> Self {
        Self::ranges(staged, vec![(offset, bytes.into())])
    }

    /// A tensor's elements in row-major order, from `offset` on.
    pub fn elements(staged: &'a Staged, offset: u64, tensor: TensorSource<'a>) -> Self {
        let (mut plan, range) = (Plan::default(), offset..offset.saturating_add(tensor.layout.data_len()));
        let pushed = plan.push(&tensor.memory, tensor.layout.plan_whole(offset, tensor.first));
        Self { staged, ranges: vec![range], plan: pushed.map(|()| plan).map_err(Error::from) }
    }

    /// Returns the claim to copy into, unless there is nothing to write.
    fn begin(&self) -> Result<Option<(Arc<Claim>, &Plan<'a, ReadOnly>)>> {
        let Staged { key, size, state, .. } = self.staged;
        if let Some(Range { start, end }) = self.ranges.iter().find(|range| range.end > *size) {
            return Err(invalid!("bytes {start} to {end} are not within the {size} of key {key:?}"));
        }
        let plan = self.plan.as_ref().map_err(Error::clone)?;
        match &mut *state.lock() {
            State::Ended => Err(self.staged.ended()),
            State::Needless => Ok(None),
            State::Open(progress) => {
                progress.unconfirmed += 1;
                Ok(Some((progress.claim.clone(), plan)))
            }
        }
    }
}

pub(in crate::client) async fn stage(
    call: Call<'_>,
    items: &[(Key, u64)],
    options: &PutOptions,
) -> Vec<Result<Staged>> {
    if let Err(error) = options.check(items.len()) {
        return items.iter().map(|_| Err(error.clone())).collect();
    }
    let ticket = call.catalog.tickets().open();
    let mut results = reserve(call, ticket.ticket, items, options.mode()).await;
    let state = |result: &Result<Staged>| match result {
        Ok(staged) if staged.reserved.outcome == Outcome::Done => rounds::State::Unfinished(None),
        _ => rounds::State::Finished(Ok(None)),
    };
    let mut rounds = Rounds::new(
        call,
        results.iter().map(state).collect(),
        call.deadline.min(Instant::now() + ROOM_PATIENCE),
    );
    // Commit with `Create`, because `Defer` would reject this write for its own reservation.
    let mode = if options.replace { options.mode() } else { Mode::Create };
    while rounds.next().await {
        let (write, placed) = rounds.allocate(|position| items[position].1, options).await;
        let write = Arc::new(write);
        for (position, number) in placed {
            let policy = options.policy(position, false, call.catalog.namespace());
            let claim = Claim { write: write.clone(), number, policy, mode, _reservation: ticket.clone() };
            rounds.set(position, rounds::State::Finished(Ok(Some(Arc::new(claim)))));
        }
    }

    let mut refused = Vec::new();
    for (result, claim) in results.iter_mut().zip(rounds.into_results()) {
        match (claim, &*result) {
            (Ok(Some(claim)), Ok(staged)) => {
                *staged.state.lock() = State::Open(Progress { claim, filled: Vec::new(), unconfirmed: 0 })
            }
            (Ok(_), _) => {}
            (Err(error), _) => refused.extend(std::mem::replace(result, Err(error))),
        }
    }
    unreserve(call, refused.iter().collect()).await.ok();
    call.counters.add_refusals(&results);
    results
}

/// Returns how many bytes each fill had.
pub(in crate::client) async fn fill(call: Call<'_>, fills: &[Fill<'_>]) -> Vec<Result<u64>> {
    let begun: Vec<_> = fills.iter().map(Fill::begin).collect();
    let copies: Vec<_> =
        begun.iter().flatten().flatten().map(|(claim, plan)| (claim.room(), *plan)).collect();
    let mut faults =
        PendingWrite::copy(&call, &copies, crate::cluster::Patience::Full, call.deadline).await.into_iter();
    let finish = |(fill, begun): (&Fill<'_>, Result<Option<_>>)| {
        if let Some(fault) = begun?.and_then(|_| faults.next().flatten()) {
            return Err(copy_error(&fill.staged.key, fault));
        }
        if let State::Open(progress) = &mut *fill.staged.state.lock() {
            progress.confirm(&fill.ranges);
        }
        Ok(fill.ranges.iter().map(|range| range.end - range.start).sum())
    };
    fills.iter().zip(begun).map(finish).collect()
}

/// Fills whatever has not been written with zeros.
pub(in crate::client) async fn pad(call: Call<'_>, staged: &[&Staged]) {
    let gaps = staged.iter().filter_map(|staged| match &*staged.state.lock() {
        State::Open(progress) => Some((*staged, staged.gaps(progress))).filter(|(_, gaps)| !gaps.is_empty()),
        _ => None,
    });
    let gaps: Vec<_> = gaps.collect();
    if gaps.is_empty() {
        return;
    }
    let zeros = vec![0; ZEROS];
    let pieces = |gap: Range<u64>| {
        let zeros = &zeros;
        gap.clone()
            .step_by(ZEROS)
            .map(move |start| (start, zeros[..ZEROS.min((gap.end - start) as usize)].into()))
    };
    let fills: Vec<_> = gaps
        .into_iter()
        .map(|(staged, gaps)| Fill::ranges(staged, gaps.into_iter().flat_map(pieces).collect()))
        .collect();
    // A failure shows in the commit.
    fill(call, &fills).await;
}

/// Says of each value whether it was stored.
pub(in crate::client) async fn commit(call: Call<'_>, staged: &[&Staged]) -> Vec<Result<bool>> {
    let claims: Vec<_> = staged.iter().map(|staged| staged.seal()).collect();
    let objects = staged.iter().zip(&claims).filter_map(|(staged, claim)| {
        let claim = claim.as_ref().ok()?.as_ref()?;
        let object = NewObject {
            key: staged.key.clone(),
            size: staged.size,
            policy: claim.policy,
            tensor: None,
            mode: claim.mode,
        };
        Some((claim.room(), object))
    });
    let objects = objects.collect();
    let mut outcomes = PendingWrite::commit(&call, objects, call.deadline).await.into_iter();
    let finish = |(staged, claim): (&&Staged, &Result<Option<Arc<Claim>>>)| match claim
        .as_ref()
        .map_err(Error::clone)?
    {
        Some(_) => commit_result(&staged.key, outcomes.next().ok_or_else(Error::mismatched_answer)??),
        None => Ok(false),
    };
    let results: Vec<_> = staged.iter().zip(&claims).map(finish).collect();
    let failed = staged
        .iter()
        .zip(&results)
        .filter(|(_, result)| result.is_err())
        .map(|(staged, _)| *staged)
        .collect();
    unreserve(call, failed).await.ok();
    results
}

/// Ends the writes, and returns those that still had a reservation.
pub(in crate::client) fn discard<'s>(staged: &[&'s Staged]) -> Vec<&'s Staged> {
    let was_open = |staged: &&Staged| {
        matches!(std::mem::replace(&mut *staged.state.lock(), State::Ended), State::Open(_))
    };
    staged.iter().copied().filter(was_open).collect()
}

/// If this fails, the leader ends the reservations when their ticket is finished.
pub(in crate::client) async fn unreserve(call: Call<'_>, staged: Vec<&Staged>) -> Result<()> {
    if !staged.is_empty() {
        call.beat_now();
    }
    let keys = staged.iter().map(|staged| (staged.holder, Some(staged.key.clone()))).collect();
    call.catalog.unreserve(keys, call.deadline).await
}

/// One result for each item, none of which has room yet.
async fn reserve(call: Call<'_>, holder: Ticket, items: &[(Key, u64)], mode: Mode) -> Vec<Result<Staged>> {
    let checks: Vec<_> = items
        .iter()
        .map(|(key, size)| key.check().map_err(Error::InvalidArgument).and(check_size(*size)))
        .collect();
    let sound =
        items.iter().zip(&checks).filter(|(_, check)| check.is_ok()).map(|(item, _)| item.clone()).collect();
    let mut answers = call.catalog.reserve(holder, sound, mode, call.deadline).await.into_iter();
    let describe = |((key, size), check): (&(Key, u64), Result<()>)| {
        check?;
        let reserved: Reserved = answers.next().ok_or_else(Error::mismatched_answer)??;
        match reserved.outcome {
            Outcome::Done | Outcome::Exists => Ok(Staged {
                key: key.clone(),
                size: *size,
                reserved,
                holder,
                state: Mutex::new(State::Needless),
            }),
            Outcome::Conflict => {
                Err(Error::Conflict(format!("key {key:?} is being written with another size")))
            }
            _ => Err(Error::NoSpace(format!(
                "too many writes are staged; the cluster takes {MAX_RESERVATIONS}"
            ))),
        }
    };
    items.iter().zip(checks).map(describe).collect()
}
