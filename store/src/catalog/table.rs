//! Every entry, in a small hash table for each range of keys.
//!
//! A tree would cost a chain of cache misses for each key, and one hash table could neither list keys nor grow without a
//! stall. Here only a listing pays for order: it sorts the ranges that it passes through.

use std::{cmp::Reverse, collections::BinaryHeap, hash::BuildHasher, hint::black_box, ops::Bound};

use foldhash::fast::FixedState;
use hashbrown::HashTable;

use super::bounds::Bounds;
use crate::Entry;

/// The entries that a range has room for. Tests have smaller ranges, so that those split and join often.
const RANGE: usize = if cfg!(test) { 28 } else { 1792 };
/// What a range gets when many entries are loaded at once, and how many keys are sampled to find its bound.
const LOADED_RANGE: usize = RANGE * 3 / 4;
const SAMPLES_PER_RANGE: usize = 64;
/// The keys to locate at once. What more of them need would not stay in the nearest cache.
pub(super) const LOOKAHEAD: usize = 48;

#[derive(Debug)]
pub(super) struct Table {
    hasher: FixedState,
    bounds: Bounds,
    ranges: Vec<HashTable<Entry>>,
    len: usize,
    /// How often the bounds have changed.
    cuts: u64,
}

/// Where to look for one key, so that several steps need only one search.
#[derive(Debug, Clone, Copy)]
pub(super) struct Place {
    pub hash: u64,
    range: usize,
    cuts: u64,
}

impl Table {
    pub fn new(seed: u64) -> Self {
        let (hasher, ranges) = (FixedState::with_seed(seed), vec![HashTable::new()]);
        Self { hasher, bounds: Bounds::default(), ranges, len: 0, cuts: 0 }
    }

    /// Cuts an empty table into the ranges that these entries will need. Each split would visit all keys of its range.
    pub fn prepare_for(&mut self, entries: &[Entry]) {
        let step = LOADED_RANGE.div_ceil(SAMPLES_PER_RANGE);
        let mut sample: Vec<_> = entries.iter().step_by(step).map(Entry::key).collect();
        sample.sort_unstable();
        sample.dedup();
        for (range, bound) in sample.into_iter().step_by(LOADED_RANGE / step).skip(1).enumerate() {
            self.bounds.insert(range, bound);
            self.ranges.push(HashTable::with_capacity(RANGE));
        }
        self.cuts += 1;
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn hash(&self, key: &[u8]) -> u64 {
        self.hasher.hash_one(key)
    }

    pub fn locate(&self, key: &[u8]) -> Place {
        Place { hash: self.hash(key), range: self.bounds.range_of(key), cuts: self.cuts }
    }

    /// Also brings the keys' places and entries into the CPU's caches. Short loops let the misses overlap.
    pub fn locate_all<'k>(&self, keys: impl Iterator<Item = &'k [u8]>) -> Vec<Place> {
        let places: Vec<_> = keys.map(|key| self.locate(key)).collect();
        if self.ranges.len() > 1 {
            // A new key goes beside the others of its bucket's cache line.
            let neighbour = |place: &Place| {
                let table = &self.ranges[place.range];
                let first = place.hash as usize & (table.num_buckets() - 1) & !3;
                (first..first + 4).find_map(|bucket| table.get_bucket(bucket)).map(Entry::address)
            };
            black_box(places.iter().filter_map(neighbour).max());
            let likely =
                places.iter().filter_map(|place| self.ranges[place.range].find(place.hash, |_| true));
            black_box(Vec::from_iter(likely)).into_iter().for_each(Entry::prefetch);
        }
        places
    }

    pub fn get(&self, place: Place, key: &[u8]) -> Option<&Entry> {
        self.ranges[self.range_of(place, key)].find(place.hash, |entry| entry.key() == key)
    }

    /// Returns the entry that had the key.
    pub fn insert(&mut self, place: Place, entry: Entry) -> Option<Entry> {
        let mut range = self.range_of(place, entry.key());
        let table = &mut self.ranges[range];
        if let Some(old) = table.find_mut(place.hash, |old| *old == entry) {
            return Some(std::mem::replace(old, entry));
        }
        if table.len() == table.capacity() && table.num_buckets() > RANGE {
            self.make_room(range);
            range = self.bounds.range_of(entry.key());
        }
        self.ranges[range].insert_unique(place.hash, entry, |entry| self.hasher.hash_one(entry.key()));
        self.len += 1;
        None
    }

    pub fn remove(&mut self, place: Place, key: &[u8]) -> Option<Entry> {
        let range = self.range_of(place, key);
        let (entry, _) = self.ranges[range].find_entry(place.hash, |entry| entry.key() == key).ok()?.remove();
        self.len -= 1;
        if self.ranges[range].len() < RANGE / 4 {
            self.join_with_a_neighbour(range);
        }
        Some(entry)
    }

    /// The entries from `start` on, in the order of their keys.
    pub fn starting_at<'a>(&'a self, start: Bound<&[u8]>) -> impl Iterator<Item = &'a Entry> + use<'a> {
        let (first, is_excluded) = match start {
            Bound::Included(key) => (key, false),
            Bound::Excluded(key) => (key, true),
            Bound::Unbounded => (&[][..], false),
        };
        let range = self.bounds.range_of(first);
        let is_due = |entry: &&Entry| if is_excluded { entry.key() > first } else { entry.key() >= first };
        self.ranges[range].iter().for_each(Entry::prefetch);
        let later = self.ranges[range + 1..].iter().flat_map(|table| {
            table.iter().for_each(Entry::prefetch);
            in_order(table.iter().map(Reverse).collect())
        });
        in_order(self.ranges[range].iter().filter(is_due).map(Reverse).collect()).chain(later)
    }

    fn range_of(&self, place: Place, key: &[u8]) -> usize {
        if place.cuts == self.cuts { place.range } else { self.bounds.range_of(key) }
    }

    /// Splits a range, unless it is only the traces of removed keys that fill it. Left alone, its table would double.
    fn make_room(&mut self, range: usize) {
        let mut entries: Vec<_> = self.ranges[range].drain().collect();
        entries.iter().for_each(Entry::prefetch);
        if entries.len() > RANGE * 7 / 8 {
            let middle = entries.len() / 2;
            self.bounds.insert(range, entries.select_nth_unstable(middle).1.key());
            self.ranges.insert(range + 1, HashTable::with_capacity(RANGE));
            self.cuts += 1;
            self.refill(range + 1, entries.drain(middle..));
        }
        self.refill(range, entries);
    }

    fn join_with_a_neighbour(&mut self, range: usize) {
        let is_sparse = |left: &usize| {
            let pair = self.ranges.get(*left..left + 2);
            pair.is_some_and(|pair| {
                pair[0].len() + pair[1].len() <= RANGE / 2 || self.ranges[range].is_empty()
            })
        };
        let Some(left) = [range.saturating_sub(1), range].into_iter().find(is_sparse) else { return };
        let mut smaller = self.ranges.remove(left + 1);
        if smaller.len() > self.ranges[left].len() {
            std::mem::swap(&mut smaller, &mut self.ranges[left]);
        }
        self.bounds.remove(left);
        self.cuts += 1;
        self.refill(left, smaller);
    }

    fn refill(&mut self, range: usize, entries: impl IntoIterator<Item = Entry>) {
        let hash = |entry: &Entry| self.hasher.hash_one(entry.key());
        for entry in entries {
            self.ranges[range].insert_unique(hash(&entry), entry, hash);
        }
    }
}

/// A heap, since many callers want only the first few.
fn in_order(mut heap: BinaryHeap<Reverse<&Entry>>) -> impl Iterator<Item = &Entry> {
    std::iter::from_fn(move || Some(heap.pop()?.0))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::{Found, usage::Usage};

    fn entry(key: &[u8], version: u64) -> Entry {
        Entry::new(key, Found::staged(version, 0), Usage::default())
    }

    #[test]
    fn it_matches_an_ordered_map_while_it_grows_churns_and_empties() {
        for seed in 0..30 {
            let mut rng = fastrand::Rng::with_seed(seed);
            // Keys are prefixes of each other, end in zeros, and agree far beyond a head.
            let prefixes =
                [&b""[..], b"one long shared prefix/", b"one long shared prefix/and more of it/", b"\xff"];
            let prefixes = &prefixes[rng.usize(..2)..rng.usize(2..=4)];
            let key = |rng: &mut fastrand::Rng| {
                let suffix: Vec<_> = (0..rng.usize(..6)).map(|_| [0, 1, 97, 255][rng.usize(..4)]).collect();
                [prefixes[rng.usize(..prefixes.len())], &suffix].concat()
            };
            let (mut table, mut model) = (Table::new(seed), BTreeMap::new());
            table.prepare_for(&Vec::from_iter((0..seed % 3 * 100).map(|_| entry(&key(&mut rng), 0))));
            for (inserts, rounds) in [(0.9, 40), (0.5, 40), (0.0, 100)] {
                for version in 0..rounds {
                    let keys: Vec<_> = (0..40).map(|_| key(&mut rng)).collect();
                    for (key, place) in keys.iter().zip(table.locate_all(keys.iter().map(Vec::as_slice))) {
                        assert_eq!(
                            table.get(place, key).map(|entry| entry.version()),
                            model.get(key).copied()
                        );
                        let (old, expected) = match rng.f64() < inserts {
                            true => {
                                (table.insert(place, entry(key, version)), model.insert(key.clone(), version))
                            }
                            false => (table.remove(place, key), model.remove(key)),
                        };
                        assert_eq!(old.map(|old| old.version()), expected, "seed {seed}");
                    }
                    let start =
                        [Bound::Included(&keys[0][..]), Bound::Excluded(&keys[1][..])][rng.usize(..2)];
                    let expected = model.range::<[u8], _>((start, Bound::Unbounded)).map(|(key, _)| &key[..]);
                    assert!(table.starting_at(start).map(Entry::key).eq(expected), "seed {seed}");
                    assert_eq!(table.len(), model.len());
                    assert!(table.ranges.iter().all(|range| range.capacity() <= RANGE), "seed {seed}");
                }
                assert!(inserts < 0.9 || table.ranges.len() > 10);
            }
        }
    }

    #[test]
    fn removed_keys_leave_no_ranges_behind() {
        let (mut table, keys) = (Table::new(0), Vec::from_iter((0..2000u32).map(u32::to_be_bytes)));
        keys.iter().for_each(|key| drop(table.insert(table.locate(key), entry(key, 0))));
        assert!(table.ranges.len() > 100);
        keys.iter().for_each(|key| drop(table.remove(table.locate(key), key)));
        assert_eq!(table.ranges.len(), 1);
    }
}
