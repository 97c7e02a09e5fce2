//! A cache of the sampled keys under the cluster's own policy, with limits that are scaled down by the sampling rate.

use std::collections::BTreeMap;

use hashbrown::HashTable;

use super::recorder::{Sample, SpaceId};
use crate::{
    catalog::Catalog,
    eviction::{
        Eviction,
        history::{Access, History},
        shelter,
        stamp::Stamp,
    },
};

/// A full scope is brought down to this share of its limit. On average that leaves as much free as a node does.
const LOW_WATERMARK: f64 = 0.97;
/// One sampled object stands for many. So that a huge one does not flush all others, it takes at most this share.
const LARGEST_SHARE: f64 = 1.0 / 16.0;

/// What bounds the real cluster.
#[derive(Debug, Default)]
pub(super) struct Limits {
    /// Memory and disks.
    pub capacity: u64,
    keys: u64,
    /// Hard-pinned bytes are not simulated. They take the same room at any capacity.
    pinned: u64,
    /// Each with the hard-pinned bytes under it.
    pub quotas: BTreeMap<SpaceId, (u64, u64)>,
}

impl Limits {
    pub fn of(catalog: &Catalog, max_keys: u64) -> Self {
        let serving = catalog.nodes().filter(|(id, ..)| catalog.is_serving(*id));
        let pinned = catalog.hard_pinned();
        let quotas = catalog
            .quotas()
            .map(|(name, quota)| (SpaceId::named(name), (quota, pinned.get(name).copied().unwrap_or(0))));
        Self {
            capacity: serving.map(|(_, info, _)| info.capacity).fold(0, u64::saturating_add),
            keys: max_keys,
            pinned: pinned.values().copied().fold(0, u64::saturating_add),
            quotas: quotas.collect(),
        }
    }
}

/// The cluster of which a miniature is a model.
#[derive(Clone, Copy)]
pub(super) struct Model<'a> {
    pub limits: &'a Limits,
    pub policy: Eviction,
    pub rate: f64,
}

#[derive(Debug, Clone, Copy)]
struct Item {
    hash: u64,
    space: SpaceId,
    size: u64,
    stamp: Stamp,
}

#[derive(Debug, Clone, Copy, Default)]
struct Load {
    keys: u64,
    bytes: u64,
}

#[derive(Debug)]
pub(super) struct Miniature {
    /// Its limits, as a multiple of the cluster's.
    factor: f64,
    items: HashTable<Item>,
    bytes: u64,
    spaces: BTreeMap<SpaceId, Load>,
    history: History,
}

impl Miniature {
    pub fn new(factor: f64) -> Self {
        Self {
            factor,
            items: HashTable::new(),
            bytes: 0,
            spaces: BTreeMap::new(),
            history: History::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    pub fn has_evicted(&self, hash: u64) -> bool {
        self.history.has_evicted(hash)
    }

    /// Returns whether it has the key.
    pub fn look_up(&mut self, hash: u64, access: Access, rate: f64) -> bool {
        self.history.follow(access, rate);
        let item = self.items.find_mut(hash, |item| item.hash == hash);
        item.map(|item| item.stamp = self.history.used(hash, item.stamp, access)).is_some()
    }

    /// A key that it has is not used by this: its client, having found it, would not have written it.
    pub fn store(&mut self, hash: u64, space: SpaceId, size: u64, access: Access, model: Model) {
        let capacity = self.room(model.limits.capacity, model.limits.pinned, model);
        let size = size.min((capacity as f64 * LARGEST_SHARE).max(size as f64 * model.rate) as u64);
        if self.items.find(hash, |item| item.hash == hash).is_some_and(|item| item.size == size) {
            return;
        }
        self.history.follow(access, model.rate);
        let stamp = match self.remove(hash) {
            Some(stamp) => stamp,
            None => self.history.added(hash, access, self.len() as u64),
        };
        self.items.insert_unique(hash, Item { hash, space, size, stamp }, |item| item.hash);
        let load = self.spaces.entry(space).or_default();
        *load = Load { keys: load.keys + 1, bytes: load.bytes + size };
        self.bytes += size;

        if let Some(quota) = self.quota(space, model) {
            self.fit(Some(space), quota, |this| this.load(space).bytes, model);
        }
        self.fit(None, capacity, |this| this.bytes, model);
        self.fit(None, self.room(model.limits.keys, 0, model), |this| this.len() as u64, model);
    }

    pub fn remove(&mut self, hash: u64) -> Option<Stamp> {
        let (item, _) = self.items.find_entry(hash, |item| item.hash == hash).ok()?.remove();
        self.bytes -= item.size;
        match self.load(item.space) {
            Load { keys: 1, .. } => self.spaces.remove(&item.space),
            Load { keys, bytes } => {
                self.spaces.insert(item.space, Load { keys: keys - 1, bytes: bytes - item.size })
            }
        };
        Some(item.stamp)
    }

    pub fn clear(&mut self, space: SpaceId) {
        if self.spaces.contains_key(&space) {
            self.remove_where(|item| item.space == space);
        }
    }

    pub fn narrow_to(&mut self, sample: Sample) {
        self.remove_where(|item| !sample.has(item.hash));
    }

    fn remove_where(&mut self, goes: impl Fn(&Item) -> bool) {
        for hash in Vec::from_iter(self.items.iter().filter(|item| goes(item)).map(|item| item.hash)) {
            self.remove(hash);
        }
    }

    fn load(&self, space: SpaceId) -> Load {
        self.spaces.get(&space).copied().unwrap_or_default()
    }

    /// What one of the cluster's limits leaves for the sample.
    fn room(&self, limit: u64, pinned: u64, model: Model) -> u64 {
        ((limit as f64 * self.factor - pinned as f64) * model.rate) as u64
    }

    fn quota(&self, space: SpaceId, model: Model) -> Option<u64> {
        model.limits.quotas.get(&space).map(|&(quota, pinned)| self.room(quota, pinned, model))
    }

    /// If `used` is over `limit`, evicts from one namespace or from all, in the order that the leader would.
    fn fit(&mut self, scope: Option<SpaceId>, limit: u64, used: impl Fn(&Self) -> u64, model: Model) {
        if used(self) <= limit {
            return;
        }
        let (keys, now) = (self.len() as u64, self.history.now());
        let ranking = (model.policy == Eviction::Adaptive)
            .then(|| self.history.ranking((keys as f64 / model.rate) as u64));
        let shelters = BTreeMap::from_iter(
            self.spaces
                .iter()
                .filter_map(|(space, load)| Some((*space, shelter(load.bytes, self.quota(*space, model)?)))),
        );
        let rank = |item: &Item| {
            let worth = ranking.as_ref().map_or(0, |ranking| ranking.worth(item.stamp, now));
            (shelters.get(&item.space).copied().unwrap_or(0), worth, item.stamp.moment(), item.hash)
        };
        let in_scope = self.items.iter().filter(|item| scope.is_none_or(|space| item.space == space));
        let mut candidates = Vec::from_iter(in_scope.map(rank));
        // Few of them go, so they are sorted a part at a time.
        let (part, mut rest) = (candidates.len() / 16 + 1, &mut candidates[..]);
        while !rest.is_empty() {
            let count = part.min(rest.len());
            rest.select_nth_unstable(count - 1);
            let (first, later) = rest.split_at_mut(count);
            first.sort_unstable();
            for &(.., hash) in &*first {
                if used(self) as f64 <= limit as f64 * LOW_WATERMARK {
                    return;
                }
                self.remove(hash).into_iter().for_each(|stamp| self.history.evicted(hash, stamp, keys));
            }
            rest = later;
        }
    }
}
