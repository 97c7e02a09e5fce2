//! Learns how soon keys of each kind are used again, and from that what keeping one is worth.
//!
//! For each kind and range of ages it counts reuses, and the time that keys spent waiting there. Their ratio is
//! a hazard rate, which keys that are lost from sight do not bias. A key's worth is the best ratio of expected
//! hits to expected waiting over any horizon: its Gittins index.

use super::stamp::{KINDS, Stamp};

/// Two ranges of ages to each doubling.
const AGES: usize = 80;
/// How many reuses it takes for a kind's own evidence to outweigh what all kinds show together.
const SCEPTICISM: f64 = 16.0;
/// Without evidence, a key is taken to have this chance of reuse while its age grows e-fold. That ranks like LRU.
const PRESUMED_REUSE: f64 = 0.1;

type Table = [[f64; AGES]; KINDS];

fn range_of(age: u64) -> usize {
    let (shifted, doublings) = (age + 2, (age + 2).ilog2() - 1);
    (2 * doublings as usize + (shifted >> doublings & 1) as usize).min(AGES - 1)
}

fn youngest_in(range: usize) -> u64 {
    ((2 + (range as u64 & 1)) << (range / 2)) - 2
}

fn width(range: usize) -> f64 {
    (youngest_in(range + 1) - youngest_in(range)) as f64
}

#[derive(Debug)]
pub(super) struct Survival {
    reuses: Table,
    waiting: Table,
    /// Waits that are not in `waiting` yet: how many end in each range, and how far into it in all.
    ends: Table,
    remainders: Table,
}

impl Default for Survival {
    fn default() -> Self {
        let empty = [[0.0; AGES]; KINDS];
        Self { reuses: empty, waiting: empty, ends: empty, remainders: empty }
    }
}

impl Survival {
    /// Records that the wait since `stamp` has ended, by a reuse or because the key is no longer watched.
    pub fn end(&mut self, stamp: Stamp, now: u64, reused: bool) {
        self.count(stamp, now, 1.0);
        self.reuses[stamp.kind()][range_of(stamp.age(now))] += f64::from(reused);
    }

    /// Ranks by the evidence so far, with the waits that still go on. That evidence then fades to `kept`.
    pub fn rank(&mut self, open: impl Iterator<Item = Stamp> + Clone, now: u64, kept: f64) -> Ranking {
        open.clone().for_each(|stamp| self.count(stamp, now, 1.0));
        for kind in 0..KINDS {
            let mut longer = 0.0;
            for range in (0..AGES).rev() {
                let remainder = std::mem::take(&mut self.remainders[kind][range]);
                self.waiting[kind][range] += longer * width(range) + remainder;
                longer += std::mem::take(&mut self.ends[kind][range]);
            }
        }
        // When these end they are counted from age 0 again.
        open.for_each(|stamp| self.count(stamp, now, -1.0));

        let pooled = std::array::from_fn(|range| {
            let total = |table: &Table| table.iter().map(|row| row[range]).sum::<f64>();
            (total(&self.reuses) + 1.0)
                / (total(&self.waiting) + youngest_in(range + 1) as f64 / PRESUMED_REUSE)
        });
        let ranking = Ranking(std::array::from_fn(|kind| worths(&self.hazards(kind, &pooled))));
        self.reuses.iter_mut().chain(&mut self.waiting).flatten().for_each(|evidence| *evidence *= kept);
        ranking
    }

    fn count(&mut self, stamp: Stamp, now: u64, sign: f64) {
        let (age, range) = (stamp.age(now), range_of(stamp.age(now)));
        self.ends[stamp.kind()][range] += sign;
        self.remainders[stamp.kind()][range] += sign * (age - youngest_in(range)) as f64;
    }

    /// Where evidence is thin, a kind follows the pooled curve, scaled by how it compares with that overall.
    fn hazards(&self, kind: usize, pooled: &[f64; AGES]) -> [f64; AGES] {
        let (reuses, waiting) = (&self.reuses[kind], &self.waiting[kind]);
        let expected: f64 = waiting.iter().zip(pooled).map(|(waiting, hazard)| waiting * hazard).sum();
        let scale = (reuses.iter().sum::<f64>() + SCEPTICISM) / (expected + SCEPTICISM);
        std::array::from_fn(|range| {
            (reuses[range] + SCEPTICISM) / (waiting[range] + SCEPTICISM / (scale * pooled[range]))
        })
    }
}

fn worths(hazards: &[f64; AGES]) -> [f32; AGES] {
    let chances: [f64; AGES] = std::array::from_fn(|range| -(-hazards[range] * width(range)).exp_m1());
    std::array::from_fn(|first| {
        let (mut unused, mut hits, mut wait, mut best) = (1.0, 0.0, 0.0, 0f64);
        for (chance, hazard) in chances.iter().zip(hazards).skip(first) {
            hits += unused * chance;
            wait += unused * chance / hazard;
            unused *= 1.0 - chance;
            best = best.max(hits / wait);
        }
        best as f32
    })
}

/// What keeping a key is worth, by its kind and age.
#[derive(Debug)]
pub(crate) struct Ranking([[f32; AGES]; KINDS]);

impl Ranking {
    /// Only the order of these numbers means anything.
    pub fn worth(&self, stamp: Stamp, now: u64) -> u32 {
        // Positive floats are ordered as their bits are.
        self.0[stamp.kind()][range_of(stamp.age(now))].to_bits()
    }
}
