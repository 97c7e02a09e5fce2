//! Keeps a large sample cheap, since the catalog takes no commit while it is ranked.

use crate::{Entry, limits::MAX_REQUEST_KEYS};

/// Entries that are fetched together.
const BATCH: usize = 128;

pub(super) fn prefetching<'a>(
    mut places: impl Iterator<Item = (u32, Option<&'a Entry>)>,
) -> impl Iterator<Item = (u32, Option<&'a Entry>)> {
    let batches = std::iter::from_fn(move || {
        let batch: Vec<_> = places.by_ref().take(BATCH).collect();
        batch.iter().filter_map(|(_, entry)| *entry).for_each(Entry::prefetch);
        (!batch.is_empty()).then_some(batch)
    });
    batches.flatten()
}

/// Sorts only as far as the caller reads, which is seldom beyond one command's victims.
pub(super) fn ascending<T: Copy, K: Ord>(mut rest: &mut [T], key: fn(&T) -> K) -> impl Iterator<Item = T> {
    let runs = std::iter::from_fn(move || {
        if rest.len() > MAX_REQUEST_KEYS {
            rest.select_nth_unstable_by_key(MAX_REQUEST_KEYS, key);
        }
        let len = rest.len().min(MAX_REQUEST_KEYS);
        let run = rest.split_off_mut(..len).filter(|_| len > 0)?;
        run.sort_unstable_by_key(key);
        Some(run.iter().copied())
    });
    runs.flatten()
}
