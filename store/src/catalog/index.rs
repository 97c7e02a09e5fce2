use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

use super::table::{Place, Table};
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

/// The entries, and what follows from them.
#[derive(Debug)]
pub(super) struct Index {
    pub table: Table,
    /// Those without an extent. A snapshot finds all others through their nodes' slots.
    pub empty: imbl::OrdSet<Entry>,
    /// Those with fewer replicas than their writer asked for.
    pub lacking: imbl::OrdSet<Entry>,
    pub groups: BTreeMap<GroupId, BTreeSet<Entry>>,
    pub accounts: BTreeMap<Box<[u8]>, Account>,
    /// The part of each account's bytes that cannot be evicted, where that is any.
    pub hard_pinned: BTreeMap<Box<[u8]>, u64>,
}

impl Index {
    pub fn new(seed: u64) -> Self {
        Self {
            table: Table::new(seed),
            empty: imbl::OrdSet::new(),
            lacking: imbl::OrdSet::new(),
            groups: BTreeMap::new(),
            accounts: BTreeMap::new(),
            hard_pinned: BTreeMap::new(),
        }
    }

    pub fn get(&self, key: &[u8]) -> Option<&Entry> {
        self.table.get(self.table.locate(key), key)
    }

    pub fn hash(&self, key: &[u8]) -> u64 {
        self.table.hash(key)
    }

    /// Returns the entry that had the key.
    pub fn insert(&mut self, place: Place, entry: &Entry, lacks_replicas: bool) -> Option<Entry> {
        let name = namespace::split(entry.key()).0;
        let account = match self.accounts.get_mut(name) {
            Some(account) => account,
            None => self.accounts.entry(name.into()).or_default(),
        };
        *account = Account { keys: account.keys + 1, bytes: account.bytes.wrapping_add(entry.charge()) };
        if entry.is_hard_pinned() {
            self.add_hard_pinned(name, entry.charge());
        }
        let old = self.table.insert(place, entry.clone());
        old.iter().for_each(|old| self.forget(old));
        if lacks_replicas {
            self.lacking.insert(entry.clone());
        }
        if entry.extents().next().is_none() {
            self.empty.insert(entry.clone());
        }
        if let Some(group) = entry.group() {
            self.groups.entry(group).or_default().insert(entry.clone());
        }
        old
    }

    /// Changes what a key's account has for it.
    pub fn recharge(&mut self, key: &[u8], from: u64, to: u64) {
        if let Some(account) = self.accounts.get_mut(namespace::split(key).0) {
            account.bytes = account.bytes.wrapping_sub(from).wrapping_add(to);
        }
    }

    pub fn remove(&mut self, place: Place, key: &[u8]) -> Option<Entry> {
        self.table.remove(place, key).inspect(|entry| self.forget(entry))
    }

    /// Takes an entry out of everything but the table.
    fn forget(&mut self, entry: &Entry) {
        if !self.lacking.is_empty() {
            self.lacking.remove(entry.key());
        }
        if entry.extents().next().is_none() {
            self.empty.remove(entry.key());
        }
        let name = namespace::split(entry.key()).0;
        if let Some(account) = self.accounts.get_mut(name) {
            *account = Account { keys: account.keys - 1, bytes: account.bytes.wrapping_sub(entry.charge()) };
            if account.keys == 0 {
                self.accounts.remove(name);
            }
        }
        if entry.is_hard_pinned() {
            self.add_hard_pinned(name, entry.charge().wrapping_neg());
        }
        if let Some(group) = entry.group()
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

    /// The entries from `start` on that begin with `prefix`. Those of a namespace need a prefix that names it.
    pub fn with_prefix<'a>(
        &'a self,
        prefix: &'a [u8],
        start: Bound<&'a [u8]>,
    ) -> impl Iterator<Item = &'a Entry> {
        let skips = !prefix.starts_with(PREFIX);
        let before = self.table.starting_at(start).take_while(move |entry| !skips || entry.key() < PREFIX);
        let resumed = match start {
            Bound::Included(key) | Bound::Excluded(key) if key >= PAST_PREFIX => start,
            _ => Bound::Included(PAST_PREFIX),
        };
        let after = skips.then_some(resumed).into_iter().flat_map(|resumed| self.table.starting_at(resumed));
        before.chain(after).take_while(move |entry| entry.key().starts_with(prefix))
    }
}
