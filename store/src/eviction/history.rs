//! What is remembered of how keys were used, evicted ones included. It is not replicated.
//!
//! Time is counted in accesses, and every span of it is a multiple of the number of keys.

use std::sync::{
    Arc, Mutex, MutexGuard, PoisonError,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use hashbrown::HashTable;

use super::{
    ranking::Ranking,
    stamp::{KIND_MASK, Moment, Stamp, TAIL},
    survival::Survival,
};

/// Keys whose reuse is watched, at most. With many keys they are a sample.
const WATCHES: u64 = 1 << 15;
/// A watch lasts for about this many times as many new keys as are stored.
const WATCH_REACH: u64 = 16;
/// Each of two generations remembers this many evicted keys for each stored one, up to a limit.
const GHOSTS_PER_KEY: u64 = 4;
const MAX_GHOSTS: u64 = 7 << 20;
/// In accesses for each stored key.
const EVIDENCE_HALF_LIFE: f64 = 32.0;
/// One use lasts for as many accesses as there are keys, divided by this.
const SAME_USE_PARTS: u64 = 64;

/// One key's place in a batch.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Access {
    moment: Moment,
    batch: u64,
    /// The kind of a key that is new.
    first_kind: u8,
}

#[derive(Debug, Default)]
pub(crate) struct History {
    ticks: AtomicU64,
    /// The number of keys, rounded so that it seldom changes.
    scale: u64,
    /// A key that is accessed again within this many ticks is still in the same use.
    same_use: u64,
    ghosts: Ghosts,
    watches: Mutex<Box<Watches>>,
}

#[derive(Debug, Default)]
struct Watches {
    /// A key's hash, and its last use.
    places: Vec<Option<(u64, Stamp)>>,
    survival: Survival,
    /// With the tick at which it was made.
    ranking: Option<(u64, Arc<Ranking>)>,
}

impl History {
    pub fn now(&self) -> u64 {
        self.ticks.load(Relaxed)
    }

    pub fn start_at(&mut self, tick: u64) {
        *self.ticks.get_mut() = tick;
    }

    /// For a history of a sample of the keys, which keeps the time of the whole.
    pub fn follow(&mut self, access: Access, rate: f64) {
        *self.ticks.get_mut() = self.now().max(access.moment.tick());
        self.same_use = (self.scale as f64 / rate) as u64 / SAME_USE_PARTS;
    }

    pub fn batch(&self, len: usize) -> impl Iterator<Item = Access> + use<> {
        let batch = len as u64;
        let moment = Moment::in_batch(self.ticks.fetch_add(batch, Relaxed) + batch, batch);
        let (body, tail) = match len {
            0 | 1 => (0, 0),
            _ => ((1 + len.ilog2() as u8 / 2).min(TAIL as u8 - 1), TAIL as u8),
        };
        (0..batch).rev().map(move |keys_after| Access {
            moment: moment(keys_after),
            batch,
            first_kind: if keys_after == 0 { tail } else { body },
        })
    }

    /// A stored key's stamp after one more access.
    pub fn used(&self, hash: u64, old: Stamp, access: Access) -> Stamp {
        // An `exists` and its `get`, or the reads of several ranks, are one use.
        if old.age(access.moment.tick()) <= self.same_use.max(2 * access.batch) {
            return self.renewed(hash, old, access);
        }
        self.watch(hash, old.used_again(access.moment), true)
    }

    /// A stored key's stamp after an access that belongs to its last use, and so is no evidence of reuse.
    pub fn renewed(&self, hash: u64, old: Stamp, access: Access) -> Stamp {
        self.watch(hash, old.renewed(access.moment), false)
    }

    /// The stamp of a key that joins `keys` others.
    pub fn added(&mut self, hash: u64, access: Access, keys: u64) -> Stamp {
        self.rescale(keys + 1);
        let stamp = match self.ghosts.recall(hash) {
            Some(old) => old.used_again(access.moment),
            None => Stamp::new(access.moment, access.first_kind.into()),
        };
        self.watch(hash, stamp, true)
    }

    pub fn evicted(&mut self, hash: u64, stamp: Stamp, keys: u64) {
        self.ghosts.remember(hash, stamp, (keys.max(16) * GHOSTS_PER_KEY).min(MAX_GHOSTS) as usize);
    }

    /// Brings what is remembered of these keys into the CPU's caches. A short loop lets the misses overlap.
    pub fn prefetch(&self, hashes: impl Iterator<Item = u64> + Clone) {
        for table in [&self.ghosts.newer, &self.ghosts.older] {
            std::hint::black_box(hashes.clone().filter(|hash| table.find(*hash, |_| true).is_some()).count());
        }
    }

    pub fn has_evicted(&self, hash: u64) -> bool {
        self.ghosts.recall(hash).is_some()
    }

    /// It is made anew once an eighth as many accesses have passed as there are keys.
    pub fn ranking(&self, keys: u64) -> Arc<Ranking> {
        let (Watches { places, survival, ranking }, now) = (&mut **self.lock(), self.now());
        let passed = ranking.as_ref().map_or(0, |(made, _)| now - made);
        ranking.take_if(|_| passed > (keys / 8).max(64));
        let rank = || {
            let kept = 0.5f64.powf(passed as f64 / (EVIDENCE_HALF_LIFE * keys.max(1) as f64));
            let hazards = survival.hazards(places.iter().flatten().map(|(_, stamp)| *stamp), now, kept);
            (now, Arc::new(Ranking::new(&hazards, keys)))
        };
        ranking.get_or_insert_with(rank).1.clone()
    }

    fn watch(&self, hash: u64, stamp: Stamp, is_new_use: bool) -> Stamp {
        if let Some(place) = place_of(hash, self.scale) {
            let Watches { places, survival, .. } = &mut **self.lock();
            if let Some((before, since)) =
                places.get_mut(place).and_then(|place| place.replace((hash, stamp)))
            {
                survival.end(since, stamp.tick(), is_new_use && before == hash);
            }
        }
        stamp
    }

    fn rescale(&mut self, keys: u64) {
        if (self.scale / 8..=self.scale).contains(&keys) {
            return;
        }
        self.scale = keys.next_power_of_two();
        self.same_use = self.scale / SAME_USE_PARTS;
        let (Watches { places, survival, .. }, now) = (&mut **self.lock(), self.now());
        let room = vec![None; (self.scale * WATCH_REACH).min(WATCHES) as usize];
        for (hash, stamp) in std::mem::replace(places, room).into_iter().flatten() {
            let place = place_of(hash, self.scale);
            let lost = place.map_or(Some((hash, stamp)), |place| places[place].replace((hash, stamp)));
            lost.into_iter().for_each(|(_, stamp)| survival.end(stamp, now, false));
        }
    }

    fn lock(&self) -> MutexGuard<'_, Box<Watches>> {
        self.watches.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn place_of(hash: u64, scale: u64) -> Option<usize> {
    let place = hash & (scale * WATCH_REACH).wrapping_sub(1);
    (place < WATCHES).then_some(place as usize)
}

/// The kinds of evicted keys, under 28 bits of their hashes. They are forgotten in the order of eviction:
/// forgetting at random would make the middle of a prefix chain look worth less than its tail.
#[derive(Debug, Default)]
struct Ghosts {
    newer: HashTable<u32>,
    older: HashTable<u32>,
    room: usize,
}

fn fingerprint(hash: u64) -> u32 {
    (hash >> 24) as u32 & !(KIND_MASK as u32)
}

fn is_ghost_of(hash: u64) -> impl Fn(&u32) -> bool {
    move |ghost| ghost & !(KIND_MASK as u32) == fingerprint(hash)
}

impl Ghosts {
    fn recall(&self, hash: u64) -> Option<Stamp> {
        let ghost =
            [&self.newer, &self.older].into_iter().find_map(|table| table.find(hash, is_ghost_of(hash)))?;
        Some(Stamp(u64::from(*ghost) & KIND_MASK))
    }

    fn remember(&mut self, hash: u64, stamp: Stamp, generation: usize) {
        if self.room == 0 {
            self.older = std::mem::replace(&mut self.newer, HashTable::with_capacity(generation));
            self.room = generation;
        }
        self.room -= 1;
        // The table never grows, so it never asks for a ghost's hash, which is gone.
        self.newer.entry(hash, is_ghost_of(hash), |_| 0).insert(fingerprint(hash) | stamp.kind() as u32);
    }
}
