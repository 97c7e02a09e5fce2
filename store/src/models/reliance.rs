//! Versions whose own shards are not all that a reader needs: deltas, and versions that lie in their publisher's memory.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// What one rank's shards need.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Needs {
    /// Every earlier version that they are read with.
    pub bases: BTreeSet<u64>,
    /// The bytes that their changes take.
    pub changed: u64,
    /// Whether they are in the rank's own memory, for as long as its ticket lasts.
    pub is_in_place: bool,
}

/// What all ranks of a version need. A stored format.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reliance {
    pub(super) bases: BTreeSet<u64>,
    changed: BTreeMap<u32, u64>,
    in_place: BTreeSet<u32>,
    /// How many shards it was published with.
    pub(super) shards: u64,
}

impl Reliance {
    pub(super) fn add(&mut self, rank: u32, needs: Needs) {
        self.bases.extend(needs.bases);
        self.changed.insert(rank, needs.changed);
        self.in_place.extend(needs.is_in_place.then_some(rank));
    }

    pub(super) fn changed(&self) -> u64 {
        self.changed.values().copied().fold(0, u64::saturating_add)
    }

    pub(super) fn needs_rank(&self, rank: u32) -> bool {
        self.in_place.contains(&rank)
    }
}
