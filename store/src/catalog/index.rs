use std::{borrow::Borrow, cmp::Ordering, hash::BuildHasher, ops::Bound, sync::Arc};

use foldhash::fast::FixedState;
use hashbrown::HashTable;

use crate::Entry;

/// Growing one table of all keys would stall the master, so there are many.
const TABLES: usize = 1024;
/// The number to make room for comes from a file.
const MAX_RESERVED: usize = 1 << 25;

/// An entry that sorts by its key.
#[derive(Debug, Clone)]
pub(super) struct ByKey(pub Arc<Entry>);

/// Entries by hash for lookups, and in a copy-on-write tree for listings and snapshots.
#[derive(Debug)]
pub(super) struct Index {
    hasher: FixedState,
    tables: Vec<HashTable<Arc<Entry>>>,
    pub ordered: imbl::OrdSet<ByKey>,
    /// Those with fewer replicas than their writer asked for.
    pub lacking: imbl::OrdSet<ByKey>,
}

impl Index {
    pub fn new(seed: u64) -> Self {
        let tables = (0..TABLES).map(|_| HashTable::new()).collect();
        Self {
            hasher: FixedState::with_seed(seed),
            tables,
            ordered: imbl::OrdSet::new(),
            lacking: imbl::OrdSet::new(),
        }
    }

    pub fn get(&self, key: &[u8]) -> Option<&Arc<Entry>> {
        let (table, hash) = self.locate(key);
        self.tables[table].find(hash, |entry| entry.key.as_bytes() == key)
    }

    /// Returns the entry that had the key.
    pub fn insert(&mut self, entry: Arc<Entry>) -> Option<Arc<Entry>> {
        let key = entry.key.as_bytes();
        let ((table, hash), parts) = (self.locate(key), &entry.found.parts);
        // The tree replaces an equal element, which spares a second walk: each one is a chain of cache misses.
        self.ordered.insert(ByKey(entry.clone()));
        if parts.iter().any(|part| part.size > 0 && part.replicas().count() < part.policy.replicas.into()) {
            self.lacking.insert(ByKey(entry.clone()));
        } else {
            self.lacking.remove(key);
        }
        if let Some(old) = self.tables[table].find_mut(hash, |old| old.key.as_bytes() == key) {
            return Some(std::mem::replace(old, entry));
        }
        self.tables[table].insert_unique(hash, entry, |entry| self.hasher.hash_one(entry.key.as_bytes()));
        None
    }

    /// Makes room for about `keys` more, since growing a table visits every key in it.
    pub fn reserve(&mut self, keys: usize) {
        for table in &mut self.tables {
            table
                .reserve(keys.min(MAX_RESERVED) / TABLES, |entry| self.hasher.hash_one(entry.key.as_bytes()));
        }
    }

    pub fn remove(&mut self, key: &[u8]) -> Option<Arc<Entry>> {
        let (table, hash) = self.locate(key);
        let (entry, _) =
            self.tables[table].find_entry(hash, |entry| entry.key.as_bytes() == key).ok()?.remove();
        self.ordered.remove(key);
        self.lacking.remove(key);
        Some(entry)
    }

    pub fn starting_at<'a>(&'a self, start: Bound<&'a [u8]>) -> impl Iterator<Item = &'a Arc<Entry>> {
        self.ordered.range::<_, [u8]>((start, Bound::Unbounded)).map(|entry| &entry.0)
    }

    fn locate(&self, key: &[u8]) -> (usize, u64) {
        let hash = self.hasher.hash_one(key);
        // A table itself uses the lowest and the highest bits.
        ((hash >> 32) as usize % TABLES, hash)
    }
}

impl Borrow<[u8]> for ByKey {
    fn borrow(&self) -> &[u8] {
        self.0.key.as_bytes()
    }
}

impl Ord for ByKey {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.key.cmp(&other.0.key)
    }
}

impl PartialOrd for ByKey {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for ByKey {
    fn eq(&self, other: &Self) -> bool {
        self.0.key == other.0.key
    }
}

impl Eq for ByKey {}
