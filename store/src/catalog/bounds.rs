//! The keys at which the ranges of a table begin.

use std::cmp::Ordering;

/// The first range has none, so bound `i` begins range `i + 1`.
#[derive(Debug, Default)]
pub(super) struct Bounds {
    keys: Vec<Box<[u8]>>,
    /// How many bytes all of them begin with.
    shared: usize,
    /// The next eight bytes of each. Most searches need nothing else, and these stay in the CPU's caches.
    heads: Vec<u64>,
}

fn head(bytes: &[u8]) -> u64 {
    u64::from_be_bytes(bytes.first_chunk().copied().unwrap_or_else(|| {
        let mut padded = [0; 8];
        padded[..bytes.len()].copy_from_slice(bytes);
        padded
    }))
}

impl Bounds {
    /// The number of the range that a key belongs to.
    pub fn range_of(&self, key: &[u8]) -> usize {
        let Some(first) = self.keys.first() else { return 0 };
        let (start, rest) = key.split_at(self.shared.min(key.len()));
        match start.cmp(&first[..self.shared]) {
            Ordering::Less => 0,
            Ordering::Greater => self.keys.len(),
            Ordering::Equal => {
                let head = head(rest);
                let low = self.heads.partition_point(|other| *other < head);
                if self.heads.get(low) != Some(&head) {
                    return low;
                }
                let tied = self.heads[low..].partition_point(|other| *other == head);
                low + self.keys[low..][..tied].partition_point(|bound| **bound <= *key)
            }
        }
    }

    /// Cuts a range in two.
    pub fn insert(&mut self, range: usize, key: &[u8]) {
        self.keys.insert(range, key.into());
        if !self.find_shared() {
            self.heads.insert(range, head(&key[self.shared..]));
        }
    }

    /// Joins a range with the next.
    pub fn remove(&mut self, range: usize) {
        self.keys.remove(range);
        if !self.find_shared() {
            self.heads.remove(range);
        }
    }

    /// Returns whether the heads had to be made anew.
    fn find_shared(&mut self) -> bool {
        let ends = self.keys.first().zip(self.keys.last());
        let shared =
            ends.map_or(0, |(first, last)| first.iter().zip(last).take_while(|(a, b)| a == b).count());
        let has_changed = std::mem::replace(&mut self.shared, shared) != shared;
        if has_changed {
            self.heads = self.keys.iter().map(|key| head(&key[shared..])).collect();
        }
        has_changed
    }
}
