//! Learns how soon keys of each kind are used again.
//!
//! For each kind and range of ages it counts reuses, and the time that keys spent waiting there. Their ratio is
//! a hazard rate, which keys that are lost from sight do not bias.

use std::ops::Range;

use super::stamp::{KINDS, Stamp, USED};

/// Two ranges of ages to each doubling.
pub(super) const AGES: usize = 80;
/// How many reuses it takes for a kind's own evidence to outweigh what its like show together.
const SCEPTICISM: f64 = 16.0;
/// Without evidence, a key is taken to have this chance of reuse while its age grows e-fold. That ranks like LRU.
const PRESUMED_REUSE: f64 = 0.1;

pub(super) type Table = [[f64; AGES]; KINDS];

pub(super) fn range_of(age: u64) -> usize {
    let (shifted, doublings) = (age + 2, (age + 2).ilog2() - 1);
    (2 * doublings as usize + (shifted >> doublings & 1) as usize).min(AGES - 1)
}

pub(super) fn youngest_in(range: usize) -> u64 {
    ((2 + (range as u64 & 1)) << (range / 2)) - 2
}

pub(super) fn width(range: usize) -> f64 {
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

    /// The rates by the evidence so far, with the waits that still go on. That evidence then fades to `kept`.
    pub fn hazards(&mut self, open: impl Iterator<Item = Stamp> + Clone, now: u64, kept: f64) -> Table {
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

        let (reuses, waiting) = self.evidence(0..KINDS);
        let pooled = std::array::from_fn(|range| {
            (reuses[range] + 1.0) / (waiting[range] + youngest_in(range + 1) as f64 / PRESUMED_REUSE)
        });
        let [unused, used] = [0..USED, USED..KINDS].map(|kinds| self.refine(&pooled, kinds));
        let hazards = std::array::from_fn(|kind| {
            self.refine(if kind < USED { &unused } else { &used }, kind..kind + 1)
        });
        self.reuses.iter_mut().chain(&mut self.waiting).flatten().for_each(|evidence| *evidence *= kept);
        hazards
    }

    fn count(&mut self, stamp: Stamp, now: u64, sign: f64) {
        let (age, range) = (stamp.age(now), range_of(stamp.age(now)));
        self.ends[stamp.kind()][range] += sign;
        self.remainders[stamp.kind()][range] += sign * (age - youngest_in(range)) as f64;
    }

    /// The reuses and the waiting of some kinds together.
    fn evidence(&self, kinds: Range<usize>) -> ([f64; AGES], [f64; AGES]) {
        let total = |table: &Table| {
            std::array::from_fn(|range| table[kinds.clone()].iter().map(|row| row[range]).sum())
        };
        (total(&self.reuses), total(&self.waiting))
    }

    /// Where their evidence is thin, kinds follow the curve of a wider pool, scaled by how they compare with it overall.
    fn refine(&self, pooled: &[f64; AGES], kinds: Range<usize>) -> [f64; AGES] {
        let (reuses, waiting) = self.evidence(kinds);
        let expected: f64 = waiting.iter().zip(pooled).map(|(waiting, hazard)| waiting * hazard).sum();
        let scale = (reuses.iter().sum::<f64>() + SCEPTICISM) / (expected + SCEPTICISM);
        std::array::from_fn(|range| {
            (reuses[range] + SCEPTICISM) / (waiting[range] + SCEPTICISM / (scale * pooled[range]))
        })
    }
}
