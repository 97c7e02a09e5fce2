//! Finds the versions of models that have lost a shard. It is the leader's, and is not replicated.

use std::collections::BTreeSet;

use crate::{
    Key,
    catalog::Catalog,
    models::{self, State, Summary},
};

/// Shards that one step counts.
const SLICE: usize = 4096;

/// Counts every published version and its bases at the start of a term, and again after any shard was lost.
#[derive(Debug, Default)]
pub struct Census {
    /// The catalog's count of losses when the last round began.
    losses: Option<u64>,
    count: Option<Count>,
}

/// What has been found of one version so far. Shards are never added to it, so the count may take several steps.
#[derive(Debug, Default)]
struct Count {
    id: u64,
    after: Option<Key>,
    /// Each by its tensor's name and its offset, since several ranks may have given the same.
    boxes: BTreeSet<(Vec<u8>, Vec<u64>)>,
    bytes: u64,
    /// The bytes of a version that relies on others say nothing, so it needs every one of its shards.
    shards: u64,
}

impl Census {
    /// Does a bounded amount of counting. It returns a lost version again and again, until the catalog has it as lost.
    pub fn step(&mut self, catalog: &Catalog) -> Option<Summary> {
        if self.count.is_none() && self.losses.replace(catalog.shard_losses) != Some(catalog.shard_losses) {
            self.count = Some(Count::default());
        }
        let (mut budget, needed) = (SLICE, self.count.as_ref().map(|_| catalog.models().needed())?);
        while let Some(count) = self.count.as_mut().filter(|_| budget > 0) {
            let Some((&id, &published)) = needed.range(count.id..).next() else {
                self.count = None;
                break;
            };
            if id != count.id {
                *count = Count { id, ..Count::default() };
            }
            budget -= count.add(catalog, budget).max(1);
            if budget > 0 {
                let version = catalog.models().summary(published)?;
                let is_short = match catalog.models().shard_count(id) {
                    Some(shards) => count.shards < shards,
                    None => matches!(version.state, State::Published { bytes, .. } if count.bytes < bytes),
                };
                if is_short {
                    return Some(version);
                }
                *count = Count { id: id + 1, ..Count::default() };
            }
        }
        None
    }
}

impl Count {
    /// Returns how many shards it visited.
    fn add(&mut self, catalog: &Catalog, most: usize) -> usize {
        let entries: Vec<_> = catalog.entries_of(self.id, self.after.as_ref()).take(most).collect();
        for entry in entries.iter().filter(|entry| catalog.is_retained(entry)) {
            self.shards += 1;
            if let Some((shard, (_, name))) =
                entry.found().parts[0].tensor.as_ref().zip(models::parse_key(entry.key()))
                && shard.data_len() > 0
                && self.boxes.insert((name.into(), shard.region.offset.clone()))
            {
                self.bytes = self.bytes.saturating_add(shard.data_len());
            }
        }
        self.after = entries.last().map(|entry| entry.to_key()).or(self.after.take());
        entries.len()
    }
}
