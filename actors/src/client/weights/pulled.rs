//! What a reader remembers of the targets that it has filled from deltas, so that the next pull moves only the changes.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::encoding::Edition;

/// More targets than this are forgotten, and filled whole again.
const MAX_TARGETS: usize = 1 << 20;

/// The shard that a target was filled from, and the digest of its memory then.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Filled {
    pub from: Edition,
    pub digest: u64,
}

/// Stands for a model, a box of one of its tensors, and a place in memory.
pub(super) type TargetId = [u8; 16];

#[derive(Default)]
pub(super) struct Pulled(Mutex<BTreeMap<TargetId, Filled>>);

impl Pulled {
    pub fn get(&self, target: &TargetId) -> Option<Filled> {
        self.0.lock().get(target).copied()
    }

    pub fn note(&self, filled: Vec<(TargetId, Filled)>) {
        let mut known = self.0.lock();
        if known.len() + filled.len() > MAX_TARGETS {
            known.clear();
        }
        known.extend(filled);
    }
}
