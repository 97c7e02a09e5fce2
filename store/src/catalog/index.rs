use std::{
    collections::{BTreeMap, BTreeSet},
    hash::BuildHasher,
    ops::Bound,
};

use foldhash::fast::FixedState;
use hashbrown::HashTable;

use crate::{Entry, GroupId};

/// Growing one table of all keys would stall the master, so there are many.
const TABLES: usize = 1024;
/// The number to make room for comes from a file.
const MAX_RESERVED: usize = 1 << 25;

/// Entries by hash for lookups, and in a copy-on-write tree for listings and snapshots.
#[derive(Debug)]
pub(super) struct Index {
    hasher: FixedState,
    tables: Vec<HashTable<Entry>>,
    pub ordered: imbl::OrdSet<Entry>,
    /// Those with fewer replicas than their writer asked for.
    pub lacking: imbl::OrdSet<Entry>,
    pub groups: BTreeMap<GroupId, BTreeSet<Entry>>,
}

impl Index {
    pub fn new(seed: u64) -> Self {
        let tables = (0..TABLES).map(|_| HashTable::new()).collect();
        Self {
            hasher: FixedState::with_seed(seed),
            tables,
            ordered: imbl::OrdSet::new(),
            lacking: imbl::OrdSet::new(),
            groups: BTreeMap::new(),
        }
    }

    pub fn get(&self, key: &[u8]) -> Option<&Entry> {
        let (table, hash) = self.locate(key);
        self.tables[table].find(hash, |entry| entry.key() == key)
    }

    /// Returns the entry that had the key.
    pub fn insert(&mut self, entry: Entry) -> Option<Entry> {
        let key = entry.key();
        let ((table, hash), parts) = (self.locate(key), &entry.found.parts);
        // The tree replaces an equal element, which spares a second walk: each one is a chain of cache misses.
        self.ordered.insert(entry.clone());
        if parts.iter().any(|part| part.size > 0 && part.replicas().count() < part.policy.replicas.into()) {
            self.lacking.insert(entry.clone());
        } else {
            self.lacking.remove(key);
        }
        let old = self.tables[table].find_mut(hash, |old| *old == entry);
        let old = old.map(|old| std::mem::replace(old, entry.clone()));
        match &old {
            Some(old) => self.leave_group(old),
            None => drop(
                self.tables[table]
                    .insert_unique(hash, entry.clone(), |entry| self.hasher.hash_one(entry.key())),
            ),
        }
        if let Some(group) = entry.found.group() {
            self.groups.entry(group).or_default().insert(entry);
        }
        old
    }

    /// Makes room for about `keys` more, since growing a table visits every key in it.
    pub fn reserve(&mut self, keys: usize) {
        for table in &mut self.tables {
            table.reserve(keys.min(MAX_RESERVED) / TABLES, |entry| self.hasher.hash_one(entry.key()));
        }
    }

    pub fn remove(&mut self, key: &[u8]) -> Option<Entry> {
        let (table, hash) = self.locate(key);
        let (entry, _) = self.tables[table].find_entry(hash, |entry| entry.key() == key).ok()?.remove();
        self.ordered.remove(key);
        self.lacking.remove(key);
        self.leave_group(&entry);
        Some(entry)
    }

    fn leave_group(&mut self, entry: &Entry) {
        if let Some(group) = entry.found.group()
            && self.groups.get_mut(&group).is_some_and(|members| members.remove(entry) && members.is_empty())
        {
            self.groups.remove(&group);
        }
    }

    pub fn starting_at<'a>(&'a self, start: Bound<&'a [u8]>) -> impl Iterator<Item = &'a Entry> {
        self.ordered.range::<_, [u8]>((start, Bound::Unbounded))
    }

    fn locate(&self, key: &[u8]) -> (usize, u64) {
        let hash = self.hasher.hash_one(key);
        // A table itself uses the lowest and the highest bits.
        ((hash >> 32) as usize % TABLES, hash)
    }
}
