//! Best-fit allocation of byte ranges.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use crate::limits::MAX_ALLOCATION_EXTENTS;

/// Ranges start and end on cache lines, so that neighbouring writers never share one.
pub const ALIGNMENT: u64 = 64;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Allocator {
    len_by_offset: BTreeMap<u64, u64>,
    /// `(len, offset)` of the same free ranges.
    by_len: BTreeSet<(u64, u64)>,
    free: u64,
}

impl Allocator {
    pub fn new(capacity: u64) -> Self {
        let mut allocator = Self::default();
        allocator.release(0..capacity - capacity % ALIGNMENT);
        allocator
    }

    pub fn free_bytes(&self) -> u64 {
        self.free
    }

    /// Takes `size` bytes, rounded up to the alignment: one range if any is large enough, else the fewest.
    pub fn allocate(&mut self, size: u64) -> Option<Vec<Range<u64>>> {
        let mut missing = size.checked_next_multiple_of(ALIGNMENT).filter(|size| *size <= self.free)?;
        let mut ranges = Vec::with_capacity(1);
        while missing > 0 {
            if ranges.len() == MAX_ALLOCATION_EXTENTS {
                ranges.into_iter().for_each(|range| self.release(range));
                return None;
            }
            let &(len, offset) = self.by_len.range((missing, 0)..).next().or(self.by_len.last())?;
            let taken = len.min(missing);
            self.unlist(offset, len);
            self.list(offset + taken, len - taken);
            ranges.push(offset..offset + taken);
            missing -= taken;
        }
        Some(ranges)
    }

    /// Takes a given range, unless some of it is not free.
    pub fn take(&mut self, range: &Range<u64>) -> bool {
        let around =
            self.len_by_offset.range(..=range.start).next_back().map(|(offset, len)| (*offset, *len));
        let Some((offset, len)) = around.filter(|(offset, len)| range.end <= offset + len) else {
            return false;
        };
        self.unlist(offset, len);
        self.list(offset, range.start - offset);
        self.list(range.end, offset + len - range.end);
        true
    }

    /// Gives back a range that `allocate` returned.
    pub fn release(&mut self, mut range: Range<u64>) {
        if let Some((&offset, &len)) = self.len_by_offset.range(..range.start).next_back()
            && offset + len == range.start
        {
            self.unlist(offset, len);
            range.start = offset;
        }
        if let Some(&len) = self.len_by_offset.get(&range.end) {
            self.unlist(range.end, len);
            range.end += len;
        }
        self.list(range.start, range.end - range.start);
    }

    fn list(&mut self, offset: u64, len: u64) {
        if len > 0 {
            self.len_by_offset.insert(offset, len);
            self.by_len.insert((len, offset));
            self.free += len;
        }
    }

    fn unlist(&mut self, offset: u64, len: u64) {
        self.len_by_offset.remove(&offset);
        self.by_len.remove(&(len, offset));
        self.free -= len;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_handed_out_twice_and_scattered_space_refuses_nothing() {
        const LINES: usize = 500;
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut allocator = Allocator::new(LINES as u64 * ALIGNMENT);
            let (mut taken, mut live) = ([false; LINES], Vec::<Range<u64>>::new());
            let lines =
                |range: &Range<u64>| (range.start / ALIGNMENT) as usize..(range.end / ALIGNMENT) as usize;
            for _ in 0..300 {
                if !live.is_empty() && rng.bool() {
                    let range = live.swap_remove(rng.usize(..live.len()));
                    taken[lines(&range)].fill(false);
                    allocator.release(range);
                    continue;
                }
                let size = rng.u64(1..5000);
                let needed = size.div_ceil(ALIGNMENT) as usize;
                let holes: Vec<_> = taken.split(|taken| *taken).map(<[bool]>::len).collect();
                let Some(ranges) = allocator.allocate(size) else {
                    assert!(holes.iter().sum::<usize>() < needed, "seed {seed}");
                    continue;
                };
                assert_eq!(ranges.len() == 1, holes.iter().any(|hole| *hole >= needed), "seed {seed}");
                assert_eq!(ranges.iter().map(|range| lines(range).len()).sum::<usize>(), needed);
                for range in ranges {
                    assert!(!taken[lines(&range)].contains(&true), "seed {seed}");
                    taken[lines(&range)].fill(true);
                    live.push(range);
                }
            }
            live.into_iter().for_each(|range| allocator.release(range));
            assert_eq!(allocator, Allocator::new(LINES as u64 * ALIGNMENT));
        }
    }

    #[test]
    fn an_absurd_size_is_refused() {
        assert_eq!(Allocator::new(1 << 20).allocate(u64::MAX), None);
    }
}
