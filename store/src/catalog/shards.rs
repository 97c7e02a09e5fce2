//! The keys that hold the shards of models' versions.

use std::ops::Bound;

use super::{Catalog, Freed};
use crate::{Entry, Key, Object, models};

/// Shards that one command clears out. Replaying a log depends on it, so it is part of the stored format.
const TIDY_KEYS: usize = 2048;

impl Catalog {
    /// The keys of a version that come after `after`, each with what survives of its shard.
    pub fn shards<'a>(
        &'a self,
        id: u64,
        after: Option<&Key>,
    ) -> impl Iterator<Item = (&'a [u8], Option<Object>)> + use<'a> {
        self.entries_of(id, after)
            .map(|entry| (entry.key(), self.surviving(entry).and_then(|mut found| found.parts.pop())))
    }

    /// Whether shards of versions that have ended are waiting for a `Tidy`.
    pub fn is_untidy(&self) -> bool {
        self.models.garbage().any(|id| self.remains_of(id).next().is_some())
    }

    pub(super) fn tidy(&mut self, freed: &mut Freed) {
        let mut budget = TIDY_KEYS;
        for id in Vec::from_iter(self.models.garbage()) {
            let doomed: Vec<_> = self.remains_of(id).take(budget).cloned().collect();
            doomed.iter().for_each(|entry| self.discard(entry.key(), freed));
            budget -= doomed.len();
            if self.remains_of(id).next().is_none() {
                self.models.emptied(id);
            }
        }
    }

    /// Whether a key with this id may be added: a draft's shard, or a relayed copy.
    pub(super) fn takes_keys_of(&self, id: u64) -> bool {
        match id.checked_sub(models::RELAYED) {
            Some(relayed) => self.cluster_version >= 2 && self.models.takes_copies(relayed),
            None => self.models.takes_shards(id),
        }
    }

    fn remains_of(&self, id: u64) -> impl Iterator<Item = &Entry> {
        self.entries_of(id, None).chain(self.entries_of(id | models::RELAYED, None))
    }

    pub(crate) fn entries_of<'a>(
        &'a self,
        id: u64,
        after: Option<&Key>,
    ) -> impl Iterator<Item = &'a Entry> + use<'a> {
        let prefix = models::key_prefix(id);
        let after = after.map(Key::as_bytes).filter(|after| **after >= *prefix);
        let entries =
            self.index.table.starting_at(after.map_or(Bound::Included(&prefix[..]), Bound::Excluded));
        entries.take_while(move |entry| models::parse_key(entry.key()).is_some_and(|(owner, _)| owner == id))
    }
}
