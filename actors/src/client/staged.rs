//! A staged value, and which of its bytes are in place.

use std::{fmt, ops::Range, sync::Arc};

use parking_lot::Mutex;
use shardwell_store::{
    Found, Key, Policy, Ticket,
    catalog::{Mode, Reserved},
};
use shardwell_transport::{Plan, ReadOnly, Source};

use super::{
    TensorSource,
    allocate::{Hold, Replicas},
    cluster::Peers,
    tickets::OpenTicket,
};
use crate::{Error, Result, error::invalid};

/// A value that has its room, and is not visible yet. Dropping it gives the room back.
pub struct Staged {
    pub(super) key: Key,
    pub(super) size: u64,
    pub(super) reserved: Reserved,
    pub(super) holder: Ticket,
    pub(super) state: Mutex<State>,
}

pub(super) enum State {
    /// The key exists, so there is nothing to write.
    Needless,
    Open(Progress),
    Ended,
}

pub(super) struct Progress {
    pub room: Arc<Room>,
    /// Ascending, and apart.
    pub filled: Vec<Range<u64>>,
    /// Fills that have not succeeded. One that failed or was dropped may still be landing.
    pub unconfirmed: u32,
}

pub(super) struct Room {
    pub replicas: Replicas,
    pub policy: Policy,
    pub mode: Mode,
    /// These keep the mappings, the extents and the reservation.
    pub peers: Peers,
    pub _extents: Arc<Hold>,
    pub _reservation: Arc<OpenTicket>,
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

    pub(super) fn gaps(&self, progress: &Progress) -> Vec<Range<u64>> {
        let starts = [0].into_iter().chain(progress.filled.iter().map(|range| range.end));
        let ends = progress.filled.iter().map(|range| range.start).chain([self.size]);
        starts.zip(ends).filter(|(start, end)| start < end).map(|(start, end)| start..end).collect()
    }

    /// Ends it, and returns its room if every byte is in place.
    pub(super) fn seal(&self) -> Result<Option<Arc<Room>>> {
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
                None => Ok(Some(progress.room)),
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
    pub(super) fn confirm(&mut self, ranges: &[Range<u64>]) {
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

/// One item of [`Client::fill`]: bytes for a staged value. Fills that run at once must not overlap.
#[derive(Debug)]
pub struct Fill<'a> {
    pub(super) staged: &'a Staged,
    pub(super) ranges: Vec<Range<u64>>,
    pub(super) plan: Result<Plan<'a, ReadOnly>>,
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

    /// Returns the room to copy into, unless there is nothing to write.
    pub(super) fn begin(&self) -> Result<Option<(Arc<Room>, &Plan<'a, ReadOnly>)>> {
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
                Ok(Some((progress.room.clone(), plan)))
            }
        }
    }
}
