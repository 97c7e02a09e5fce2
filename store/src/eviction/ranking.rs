//! What keeping a key is worth: the best ratio of expected hits to expected waiting over any horizon, which is its
//! Gittins index.
//!
//! Measured rates are noisy and lag behind the workload. So where they differ little, the order is that of LRU with a
//! bonus for reuse, and it takes a clear difference to overturn that.

use super::{
    stamp::{KINDS, Stamp, TAIL, USED},
    survival::{AGES, Table, range_of, width, youngest_in},
};

/// The factor in favour of keys that have been reused.
const REUSE_BONUS: f64 = 1.4;
/// An older key must be worth this many times a younger one of its kind to outlast it.
const AGE_MARGIN: f64 = 1.2;
/// Likewise for a key that has been used less often than another of its age. In a prefix chain that is the tail.
const USE_MARGIN: f64 = 1.1;
/// Beyond this many accesses for each stored key, worth falls with a power of the age. What is known of long waits is
/// the oldest evidence, and keys that are kept on it in error hold their memory the longest.
const TRUSTED_AGE: f64 = 4.0;
const DISTRUST: f64 = 0.2;

#[derive(Debug)]
pub(crate) struct Ranking {
    worths: [[f32; AGES]; KINDS],
    /// A key this young may still be in use: found, and about to be read.
    in_use: u64,
}

impl Ranking {
    pub(super) fn new(hazards: &Table, keys: u64) -> Self {
        let mut worths = hazards.each_ref().map(gittins_indices);
        let trusted = TRUSTED_AGE * keys.max(1) as f64;
        for range in (0..AGES).rev() {
            let trust = (youngest_in(range + 1) as f64 / trusted).max(1.0).powf(-DISTRUST);
            for (kind, row) in worths.iter_mut().enumerate() {
                let worth = row[range] * trust * if kind < USED { 1.0 } else { REUSE_BONUS };
                row[range] = lifted(worth, row.get(range + 1).copied().unwrap_or(0.0), AGE_MARGIN);
            }
        }
        for range in 0..AGES {
            let mut less_used = worths[1..TAIL].iter().map(|row| row[range]).fold(0.0, f64::max);
            for row in &mut worths[USED..] {
                // A tie would go to the key that was written last, which is the tail.
                row[range] = lifted(row[range], less_used * 1.001, USE_MARGIN);
                less_used = row[range];
            }
        }
        Self { worths: worths.map(|row| row.map(|worth| worth as f32)), in_use: keys / 64 }
    }

    /// Only the order of these numbers means anything.
    pub fn worth(&self, stamp: Stamp, now: u64) -> u32 {
        match stamp.age(now) {
            age if age < self.in_use => u32::MAX,
            // Positive floats are ordered as their bits are.
            age => self.worths[stamp.kind()][range_of(age)].to_bits(),
        }
    }
}

/// `worth`, raised towards a rival's by at most the factor `margin`.
fn lifted(worth: f64, rival: f64, margin: f64) -> f64 {
    worth.max(rival.min(worth * margin))
}

fn gittins_indices(hazards: &[f64; AGES]) -> [f64; AGES] {
    let chances: [f64; AGES] = std::array::from_fn(|range| -(-hazards[range] * width(range)).exp_m1());
    let waits: [f64; AGES] = std::array::from_fn(|range| chances[range] / hazards[range]);
    std::array::from_fn(|first| {
        let (mut unused, mut hits, mut waited, mut best) = (1.0, 0.0, 0.0, 0.0);
        for (chance, wait) in chances.iter().zip(&waits).skip(first) {
            hits += unused * chance;
            waited += unused * wait;
            unused *= 1.0 - chance;
            if hits > best * waited {
                best = hits / waited;
            }
        }
        best
    })
}
