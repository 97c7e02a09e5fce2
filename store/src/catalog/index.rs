use std::{
    collections::{BTreeMap, BTreeSet},
    hash::BuildHasher,
    ops::Bound,
};

use foldhash::fast::FixedState;
use hashbrown::HashTable;

use crate::{
    Entry, GroupId,
    key_format::{PAST_PREFIX, PREFIX},
    namespace,
};

/// What a namespace holds, in all tiers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Account {
    pub keys: u64,
    /// Each object's size, times the replicas that it is to have.
    pub bytes: u64,
}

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
    pub accounts: BTreeMap<Box<[u8]>, Account>,
    /// The part of each account's bytes that cannot be evicted, where that is any.
    pub hard_pinned: BTreeMap<Box<[u8]>, u64>,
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
            accounts: BTreeMap::new(),
            hard_pinned: BTreeMap::new(),
        }
    }

    pub fn get(&self, key: &[u8]) -> Option<&Entry> {
        self.get_hashed(key, self.hash(key))
    }

    pub fn hash(&self, key: &[u8]) -> u64 {
        self.hasher.hash_one(key)
    }

    pub fn get_hashed(&self, key: &[u8], hash: u64) -> Option<&Entry> {
        self.tables[table_of(hash)].find(hash, |entry| entry.key() == key)
    }

    /// Returns the entry that had the key.
    pub fn insert(&mut self, entry: Entry, lacks_replicas: bool) -> Option<Entry> {
        let key = entry.key();
        let (table, hash) = self.locate(key);
        // The tree replaces an equal element, which spares a second walk: each one is a chain of cache misses.
        self.ordered.insert(entry.clone());
        if lacks_replicas {
            self.lacking.insert(entry.clone());
        } else {
            self.lacking.remove(key);
        }
        let old = self.tables[table].find_mut(hash, |old| *old == entry);
        let old = old.map(|old| std::mem::replace(old, entry.clone()));
        let name = namespace::split(key).0;
        let account = match self.accounts.get_mut(name) {
            Some(account) => account,
            None => self.accounts.entry(name.into()).or_default(),
        };
        *account =
            Account { keys: account.keys + 1, bytes: account.bytes.wrapping_add(entry.found.charge()) };
        if entry.found.is_hard_pinned() {
            self.add_hard_pinned(name, entry.found.charge());
        }
        match &old {
            Some(old) => self.forget(old),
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

    /// Changes what a key's account has for it.
    pub fn recharge(&mut self, key: &[u8], from: u64, to: u64) {
        if let Some(account) = self.accounts.get_mut(namespace::split(key).0) {
            account.bytes = account.bytes.wrapping_sub(from).wrapping_add(to);
        }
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
        self.forget(&entry);
        Some(entry)
    }

    /// Takes an entry out of its account and its group.
    fn forget(&mut self, entry: &Entry) {
        let name = namespace::split(entry.key()).0;
        if let Some(account) = self.accounts.get_mut(name) {
            *account =
                Account { keys: account.keys - 1, bytes: account.bytes.wrapping_sub(entry.found.charge()) };
            if account.keys == 0 {
                self.accounts.remove(name);
            }
        }
        if entry.found.is_hard_pinned() {
            self.add_hard_pinned(name, entry.found.charge().wrapping_neg());
        }
        if let Some(group) = entry.found.group()
            && self.groups.get_mut(&group).is_some_and(|members| members.remove(entry) && members.is_empty())
        {
            self.groups.remove(&group);
        }
    }

    fn add_hard_pinned(&mut self, name: &[u8], change: u64) {
        match self.hard_pinned.get_mut(name) {
            Some(bytes) if bytes.wrapping_add(change) == 0 => drop(self.hard_pinned.remove(name)),
            Some(bytes) => *bytes = bytes.wrapping_add(change),
            None => self.hard_pinned.extend((change != 0).then(|| (name.into(), change))),
        }
    }

    pub fn starting_at<'a>(&'a self, start: Bound<&'a [u8]>) -> impl Iterator<Item = &'a Entry> {
        self.ordered.range::<_, [u8]>((start, Bound::Unbounded))
    }

    /// The entries from `start` on that begin with `prefix`. Those of a namespace need a prefix that names it.
    pub fn with_prefix<'a>(
        &'a self,
        prefix: &'a [u8],
        start: Bound<&'a [u8]>,
    ) -> impl Iterator<Item = &'a Entry> {
        let skips = !prefix.starts_with(PREFIX);
        let before = self.starting_at(start).take_while(move |entry| !skips || entry.key() < PREFIX);
        let resumed = match start {
            Bound::Included(key) | Bound::Excluded(key) if key >= PAST_PREFIX => start,
            _ => Bound::Included(PAST_PREFIX),
        };
        let after = skips.then(|| self.starting_at(resumed)).into_iter().flatten();
        before.chain(after).take_while(move |entry| entry.key().starts_with(prefix))
    }

    fn locate(&self, key: &[u8]) -> (usize, u64) {
        let hash = self.hash(key);
        (table_of(hash), hash)
    }
}

fn table_of(hash: u64) -> usize {
    // A table itself uses the lowest and the highest bits.
    (hash >> 32) as usize % TABLES
}
