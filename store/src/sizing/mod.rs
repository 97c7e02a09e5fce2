//! Predicts each namespace's hit ratio at other capacities.
//!
//! The policy is not LRU, so reuse distances alone do not give its curve. Instead a sample of the keys, chosen by hash,
//! runs through a miniature cache for each capacity. The real hit ratio is counted over all keys, and the sample only tells
//! how each capacity would differ. So it does not matter whether a key that is in every request falls into the sample.

mod miniature;
pub(crate) mod recorder;

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use self::{
    miniature::{Limits, Miniature, Model},
    recorder::{Action, Event, Sample, SpaceId, Totals},
};
use crate::{Millis, Namespace, catalog::Catalog, eviction::Eviction};

/// The capacities of a curve, as multiples of today's.
pub const FACTORS: [f64; 4] = [0.5, 2.0, 4.0, 8.0];
const LARGEST: usize = FACTORS.len() - 1;

/// The sample narrows whenever a miniature has more keys than this.
const MAX_SAMPLED_KEYS: usize = 1 << 14;
/// The events that the catalog holds between two collections.
const MAX_RECORDED: usize = 1 << 15;
/// The simulation's budget, which bounds its share of a core. Beyond it, the recorder pauses.
const EVENTS_PER_MILLI: u64 = 50;
const MAX_BURST: u64 = 1 << 19;
const EVENTS_PER_STEP: usize = 256;
const MAX_CURVES: usize = 1024;
const HALF_LIFE: Millis = 3_600_000;
/// With fewer uses of sampled keys than this, a namespace has no curve.
const MIN_SAMPLED_USES: f64 = 100.0;

/// One namespace's hit ratios, from 0 to 1.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Curve {
    pub namespace: Namespace,
    /// As counted, over the same time as the predictions.
    pub today: f64,
    /// At each of [`FACTORS`].
    pub predicted: [f64; FACTORS.len()],
}

/// One namespace's uses. They fade with time.
#[derive(Debug, Default)]
struct Evidence {
    name: Namespace,
    /// The quota, or else the capacity, under which the latest were counted.
    room: u64,
    uses: f64,
    misses: f64,
    sampled_uses: f64,
    /// The rest are estimates from the sample: the real misses, those of them that were hits in each miniature, and the
    /// real hits that were not.
    sampled_misses: f64,
    gained: [f64; FACTORS.len()],
    lost: [f64; FACTORS.len()],
}

impl Evidence {
    fn fade(&mut self, kept: f64) {
        let Self { name: _, room: _, uses, misses, sampled_uses, sampled_misses, gained, lost } = self;
        let counts = [uses, misses, sampled_uses, sampled_misses].into_iter().chain(gained).chain(lost);
        counts.for_each(|count| *count *= kept);
    }

    fn curve(&self) -> Curve {
        let today = 1.0 - self.misses / self.uses;
        let mut floor = today;
        let predicted = std::array::from_fn(|at| {
            let gained = self.misses * self.gained[at] / self.sampled_misses.max(f64::MIN_POSITIVE);
            let ratio = today + (gained - self.lost[at]) / self.uses;
            // Noise must not make more memory look worse than less.
            if FACTORS[at] < 1.0 {
                return ratio.clamp(0.0, today);
            }
            floor = ratio.max(floor).min(1.0);
            floor
        });
        Curve { namespace: self.name.clone(), today, predicted }
    }
}

/// A leader's simulation. It is not replicated.
#[derive(Debug)]
pub struct Estimator {
    policy: Eviction,
    max_keys: u64,
    limits: Limits,
    /// The capacity at the last collection.
    last_capacity: u64,
    collected_at: Millis,
    budget: u64,
    sample: Sample,
    /// The sample from which the pending events come.
    recorded: Sample,
    pending: VecDeque<Event>,
    miniatures: [Miniature; FACTORS.len()],
    evidence: BTreeMap<SpaceId, Evidence>,
}

impl Estimator {
    /// Starts the catalog's recorder.
    pub fn start(catalog: &Catalog, policy: Eviction, max_keys: u64, now: Millis) -> Self {
        let sample = Sample::at_rate(MAX_SAMPLED_KEYS as f64 / keys_at_largest(catalog).max(1.0));
        catalog.recorder.restart(sample, MAX_RECORDED);
        Self {
            policy,
            max_keys,
            limits: Limits::default(),
            last_capacity: 0,
            collected_at: now,
            budget: MAX_BURST,
            sample,
            recorded: sample,
            pending: VecDeque::new(),
            miniatures: FACTORS.map(Miniature::new),
            evidence: BTreeMap::new(),
        }
    }

    /// Takes what the catalog has recorded. Call it several times a second, and [`Self::simulate`] to the end in between.
    pub fn collect(&mut self, catalog: &Catalog, now: Millis) {
        let passed = now.saturating_sub(std::mem::replace(&mut self.collected_at, now));
        self.budget = self.budget.saturating_add(passed.saturating_mul(EVENTS_PER_MILLI)).min(MAX_BURST);
        let expected = keys_at_largest(catalog) * self.sample.rate();
        if self.sampled_keys().max(expected as usize) < MAX_SAMPLED_KEYS / 4 {
            self.sample = Sample::at_rate(2.0 * self.sample.rate());
        }
        let recording = catalog.recorder.restart(self.sample, MAX_RECORDED.min(self.budget as usize));
        self.budget = self.budget.saturating_sub(recording.events.len() as u64);

        self.limits = Limits::of(catalog, self.max_keys);
        // A node that has just left was there for most of the recording.
        let before = std::mem::replace(&mut self.last_capacity, self.limits.capacity);
        self.limits.capacity = self.limits.capacity.max(before);
        let kept = 0.5f64.powf(passed as f64 / HALF_LIFE as f64);
        self.evidence.retain(|_, evidence| {
            evidence.fade(kept);
            evidence.uses > 0.5
        });
        if self.limits.capacity > 0 {
            recording.totals.into_iter().for_each(|(space, totals)| self.add_totals(space, totals));
        }
        (self.recorded, self.pending) = (recording.sample, recording.events.into());
    }

    /// Does a little of the work that has been collected. Returns whether more is left.
    pub fn simulate(&mut self) -> bool {
        for _ in 0..EVENTS_PER_STEP {
            let Some(event) = self.pending.pop_front() else { break };
            if matches!(event.action, Action::Clear) || self.sample.has(event.hash) {
                self.apply(event);
            }
        }
        if self.sampled_keys() > MAX_SAMPLED_KEYS {
            self.sample = Sample::at_rate(0.75 * self.sample.rate());
            self.miniatures.iter_mut().for_each(|miniature| miniature.narrow_to(self.sample));
        }
        !self.pending.is_empty()
    }

    /// By name.
    pub fn curves(&self) -> Vec<Curve> {
        let known = self.evidence.values().filter(|evidence| evidence.sampled_uses >= MIN_SAMPLED_USES);
        let mut curves = Vec::from_iter(known.map(Evidence::curve));
        curves.sort_by(|a, b| a.namespace.cmp(&b.namespace));
        curves
    }

    /// The keys in the fullest miniature, on which the memory that it takes depends.
    pub fn sampled_keys(&self) -> usize {
        self.miniatures.iter().map(Miniature::len).max().unwrap_or(0)
    }

    fn add_totals(&mut self, space: SpaceId, totals: Totals) {
        let Some(name) = str::from_utf8(&totals.name).ok().and_then(|name| name.parse().ok()) else { return };
        if self.evidence.len() >= MAX_CURVES && !self.evidence.contains_key(&space) {
            return;
        }
        let quota = self.limits.quotas.get(&space).map_or(u64::MAX, |(quota, _)| *quota);
        let room = quota.min(self.limits.capacity).max(1);
        let evidence =
            self.evidence.entry(space).or_insert_with(|| Evidence { name, room, ..Evidence::default() });
        // Uses under another capacity say little about multiples of today's. After a doubling a sixteenth is kept.
        evidence.fade((room.min(evidence.room) as f64 / room.max(evidence.room) as f64).powi(4));
        evidence.room = room;
        evidence.uses += totals.uses as f64;
        evidence.misses += totals.misses as f64;
    }

    fn apply(&mut self, Event { hash, space, action }: Event) {
        let model = Model { limits: &self.limits, policy: self.policy, rate: self.sample.rate() };
        let miniatures = &mut self.miniatures;
        let (is_hit, hits) = match action {
            Action::Hit(access, size) => {
                let hits = miniatures.each_mut().map(|it| it.look_up(hash, access, model.rate));
                // A key that even the largest has never had was written before it was sampled, so it tells nothing.
                let is_known = hits.contains(&true) || miniatures[LARGEST].has_evicted(hash);
                // Where it was a miss, its client would have written it.
                miniatures.iter_mut().for_each(|it| it.store(hash, space, size, access, model));
                (true, hits.map(|hit| hit || !is_known))
            }
            Action::Miss(access) => {
                (false, miniatures.each_mut().map(|it| it.look_up(hash, access, model.rate)))
            }
            Action::Unreadable => (true, Default::default()),
            Action::Write(access, size) => {
                return miniatures.iter_mut().for_each(|it| it.store(hash, space, size, access, model));
            }
            Action::Remove => return miniatures.iter_mut().for_each(|it| _ = it.remove(hash)),
            Action::Clear => return miniatures.iter_mut().for_each(|it| it.clear(space)),
        };
        let Some(evidence) = self.evidence.get_mut(&space).filter(|_| self.limits.capacity > 0) else {
            return;
        };
        let weight = 1.0 / self.sample.min(self.recorded).rate();
        evidence.sampled_uses += 1.0;
        evidence.sampled_misses += if is_hit { 0.0 } else { weight };
        let changes = if is_hit { &mut evidence.lost } else { &mut evidence.gained };
        changes
            .iter_mut()
            .zip(hits)
            .filter(|(_, hit)| *hit != is_hit)
            .for_each(|(change, _)| *change += weight);
    }
}

/// How many keys the largest of the modelled clusters could come to hold.
fn keys_at_largest(catalog: &Catalog) -> f64 {
    catalog.key_count() as f64 * FACTORS[LARGEST]
}
