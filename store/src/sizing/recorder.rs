//! What the catalog notes for the estimator: how many keys each namespace used and missed, and all that happened to a
//! sample of the keys. It costs the other keys a multiplication and a count.

use std::{
    collections::BTreeMap,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use twox_hash::XxHash3_64;

use crate::{
    Entry, Found, Key, allocator::ALIGNMENT, eviction::history::Access, key_format::parse_key, namespace,
};

/// The keys whose mixed hashes are below this. A smaller sample is part of a larger one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Sample(u64);

impl Sample {
    pub fn at_rate(rate: f64) -> Self {
        Self(((rate * u64::MAX as f64) as u64).max(1))
    }

    pub fn rate(self) -> f64 {
        self.0 as f64 / u64::MAX as f64
    }

    pub fn has(self, hash: u64) -> bool {
        // Tables and watches use the hash's own bits, which must stay uniform within the sample.
        (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) < self.0
    }
}

/// A namespace, by the hash of its name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SpaceId(u64);

impl SpaceId {
    pub fn named(name: &[u8]) -> Self {
        Self(XxHash3_64::oneshot(name))
    }

    fn of(key: &[u8]) -> Self {
        Self::named(namespace::split(key).0)
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Event {
    pub hash: u64,
    pub space: SpaceId,
    pub action: Action,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Action {
    /// With the bytes that the key takes.
    Hit(Access, u64),
    Miss(Access),
    /// A use of a key that the catalog lists, and that no capacity would have made readable.
    Unreadable,
    Write(Access, u64),
    Remove,
    /// The namespace's last key was removed.
    Clear,
}

#[derive(Debug, Default)]
pub(super) struct Totals {
    pub name: Box<[u8]>,
    pub uses: u64,
    pub misses: u64,
}

#[derive(Debug, Default)]
pub(super) struct Recording {
    pub sample: Sample,
    pub events: Vec<Event>,
    pub totals: BTreeMap<SpaceId, Totals>,
    /// It ends once it has this many events and totals.
    limit: usize,
}

/// It is off until an estimator starts it, and stops when it is full. So it costs a follower nothing.
#[derive(Debug, Default)]
pub(crate) struct Recorder {
    /// 0 while it is off.
    sample: AtomicU64,
    recording: Mutex<Recording>,
}

impl Recorder {
    /// Returns the recording so far, and begins another.
    pub(super) fn restart(&self, sample: Sample, limit: usize) -> Recording {
        let mut recording = self.lock();
        self.sample.store(sample.0, Relaxed);
        std::mem::replace(&mut recording, Recording { sample, limit, ..Recording::default() })
    }

    /// For one lookup. Its keys come from one client, and so are of one namespace. Weights are no cache.
    pub fn tally<'a>(&'a self, keys: &'a [Key]) -> Tally<'a> {
        let first = keys.first().map_or(&[][..], Key::as_bytes);
        let sample = if parse_key(first).is_some() { Sample::default() } else { self.sample() };
        Tally { recorder: self, first, sample, uses: 0, misses: 0, sampled: Vec::new() }
    }

    pub fn wrote(&self, key: &[u8], hash: u64, access: Access, found: &Found) {
        if self.sample().has(hash) {
            let action = footprint(found).map_or(Action::Remove, |size| Action::Write(access, size));
            self.add(Event { hash, space: SpaceId::of(key), action });
        }
    }

    /// The key was removed or lost. A larger cluster may hold one that this one has evicted, so it need not exist.
    pub fn removed(&self, key: &[u8], hash: u64) {
        if self.sample().has(hash) {
            self.add(Event { hash, space: SpaceId::of(key), action: Action::Remove });
        }
    }

    /// The last key of this key's namespace was removed. Whoever lists keys to remove them cannot see the evicted ones.
    pub fn cleared(&self, key: &[u8]) {
        if self.sample() != Sample::default() {
            self.add(Event { hash: 0, space: SpaceId::of(key), action: Action::Clear });
        }
    }

    fn sample(&self) -> Sample {
        Sample(self.sample.load(Relaxed))
    }

    fn add(&self, event: Event) {
        self.record(|recording| recording.events.push(event));
    }

    fn record(&self, write: impl FnOnce(&mut Recording)) {
        let mut recording = self.lock();
        if recording.events.len() + recording.totals.len() < recording.limit {
            write(&mut recording);
        } else {
            self.sample.store(0, Relaxed);
        }
    }

    fn lock(&self) -> MutexGuard<'_, Recording> {
        self.recording.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The bytes that a value takes, unless it cannot be evicted.
fn footprint(found: &Found) -> Option<u64> {
    (!found.is_hard_pinned()).then(|| found.charge().next_multiple_of(ALIGNMENT))
}

/// The uses in one lookup. They are recorded when it is dropped, since a long answer is cut short.
pub(crate) struct Tally<'a> {
    recorder: &'a Recorder,
    first: &'a [u8],
    sample: Sample,
    uses: u64,
    misses: u64,
    sampled: Vec<(u64, Action)>,
}

impl Tally<'_> {
    #[inline]
    pub fn count(
        &mut self,
        hash: u64,
        access: Access,
        entry: Option<&Entry>,
        is_readable: impl FnOnce() -> bool,
    ) {
        self.uses += 1;
        self.misses += u64::from(entry.is_none());
        if self.sample.has(hash) {
            let action = match entry {
                None => Some(Action::Miss(access)),
                Some(entry) if is_readable() => {
                    footprint(&entry.found()).map(|size| Action::Hit(access, size))
                }
                Some(_) => Some(Action::Unreadable),
            };
            self.sampled.extend(action.map(|action| (hash, action)));
        }
    }

    /// The lookup will be made again.
    pub fn cancel(&mut self) {
        self.sample = Sample::default();
    }
}

impl Drop for Tally<'_> {
    fn drop(&mut self) {
        if self.uses == 0 || self.sample == Sample::default() {
            return;
        }
        let name = namespace::split(self.first).0;
        let space = SpaceId::named(name);
        self.recorder.record(|Recording { events, totals, .. }| {
            let totals =
                totals.entry(space).or_insert_with(|| Totals { name: name.into(), ..Totals::default() });
            totals.uses += self.uses;
            totals.misses += self.misses;
            events.extend(self.sampled.iter().map(|&(hash, action)| Event { hash, space, action }));
        });
    }
}
