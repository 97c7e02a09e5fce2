//! Keeps the earlier versions that deltas are read with.

use std::collections::{BTreeMap, BTreeSet};

use super::{Models, Needs, State, Version};

impl Version {
    fn bases(&self) -> impl Iterator<Item = u64> {
        self.reliance.iter().flat_map(|reliance| reliance.bases.iter().copied())
    }
}

impl Models {
    /// The versions whose shards the published ones need, each with one that needs it: itself, if it is published.
    pub fn needed(&self) -> BTreeMap<u64, u64> {
        let published = || self.versions.iter().filter(|(_, version)| version.is_published());
        let bases = published().flat_map(|(id, version)| version.bases().map(|base| (base, *id)));
        bases.chain(published().map(|(id, _)| (*id, *id))).collect()
    }

    /// How many shards a version was published with, if it relies on anything.
    pub(crate) fn shard_count(&self, id: u64) -> Option<u64> {
        Some(self.versions.get(&id)?.reliance.as_ref()?.shards)
    }

    /// The versions that are kept for the sake of others.
    pub(super) fn bases(&self) -> BTreeSet<u64> {
        self.versions.values().filter(|version| version.is_in_use()).flat_map(Version::bases).collect()
    }

    pub(super) fn rely(&mut self, id: u64, rank: u32, needs: Needs) {
        let (kept, Some(terms)) = (self.bases(), self.versions.get(&id).map(|version| &version.terms)) else {
            return;
        };
        let is_there = |base: &u64| {
            let base = self.versions.get(base).filter(|version| version.is_in_use() || kept.contains(base));
            base.is_some_and(|base| base.terms.model == terms.model && base.reliance.is_some())
        };
        let is_sound = rank < terms.ranks && needs.bases.iter().all(is_there);
        let Some(draft) = self.draft(id) else { return };
        if !is_sound {
            draft.state = State::Failed(format!("rank {rank} wrote changes to a version that is gone"));
            return;
        }
        draft.reliance.get_or_insert_default().add(rank, needs);
    }

    /// Readies a draft for publication. If one of its bases has been lost meanwhile, its ranks start again instead.
    pub(super) fn seal(&mut self, id: u64) -> bool {
        let is_lost =
            |base| self.versions.get(&base).is_some_and(|base| matches!(base.state, State::Lost { .. }));
        let is_whole = !self.versions.get(&id).is_some_and(|draft| draft.bases().any(is_lost));
        let Some(draft) = self.draft(id) else { return false };
        let shards = draft.summary(id).shards;
        draft.reliance.iter_mut().for_each(|reliance| reliance.shards = shards);
        if !is_whole {
            draft.state = State::Superseded;
        }
        is_whole
    }
}
