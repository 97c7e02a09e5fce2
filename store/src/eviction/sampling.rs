//! Keeps a large sample cheap, since the catalog takes no commit while it is ranked.

use super::stamp::Moment;
use crate::{Entry, Pin, limits::MAX_REQUEST_KEYS};

/// Entries that are fetched together.
const BATCH: usize = 64;

/// The lowest goes first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Rank {
    pub pin: Pin,
    /// Above 0 in a namespace with a quota, and the higher the less of that is used.
    pub shelter: u8,
    pub worth: u32,
    pub last_use: Moment,
}

impl Rank {
    /// The fields in their order, as one number, which compares without a branch.
    fn order(self) -> u128 {
        let class = (self.pin as u64) << 40 | u64::from(self.shelter) << 32 | u64::from(self.worth);
        u128::from(class) << 64 | u128::from(self.last_use.0)
    }
}

/// A key or a group that could go now, and one of its members.
#[derive(Clone, Copy)]
pub(super) struct Candidate<'a> {
    pub rank: Rank,
    pub weight: u64,
    pub entry: &'a Entry,
}

pub(super) fn prefetching<'a>(
    mut places: impl Iterator<Item = (u32, Option<&'a Entry>)>,
) -> impl Iterator<Item = (u32, Option<&'a Entry>)> {
    let batches = std::iter::from_fn(move || {
        let batch: Vec<_> = places.by_ref().take(BATCH).collect();
        batch.iter().filter_map(|(_, entry)| *entry).for_each(Entry::prefetch_body);
        (!batch.is_empty()).then_some(batch)
    });
    batches.flatten()
}

/// Sorts only as far as the caller reads, which is seldom beyond one command's victims.
pub(super) fn ascending<'a>(mut rest: &mut [Candidate<'a>]) -> impl Iterator<Item = Candidate<'a>> {
    let runs = std::iter::from_fn(move || {
        let key = |candidate: &Candidate<'_>| candidate.rank.order();
        if rest.len() > MAX_REQUEST_KEYS {
            rest.select_nth_unstable_by_key(MAX_REQUEST_KEYS, key);
        }
        let len = rest.len().min(MAX_REQUEST_KEYS);
        let run = rest.split_off_mut(..len).filter(|_| len > 0)?;
        run.sort_unstable_by_key(key);
        Some(&*run)
    });
    let prefetch = |batch: &&[Candidate<'_>]| batch.iter().for_each(|candidate| candidate.entry.prefetch());
    runs.flat_map(|run| run.chunks(BATCH)).inspect(prefetch).flatten().copied()
}
