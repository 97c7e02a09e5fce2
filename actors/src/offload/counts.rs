//! What an engine's process counts, for the engine's metrics and the status page.

use std::{collections::BTreeMap, time::Duration};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Operation {
    Lookup,
    Load,
    Save,
}

impl Operation {
    pub fn plural(self) -> &'static str {
        ["lookups", "loads", "saves"][self as usize]
    }
}

/// By name. They only grow.
#[derive(Debug, Default)]
pub(super) struct Counts {
    totals: BTreeMap<&'static str, u64>,
    /// What has been added since the engine last asked.
    untaken: BTreeMap<&'static str, u64>,
}

impl Counts {
    pub fn add(&mut self, name: &'static str, amount: u64) {
        for counts in [&mut self.totals, &mut self.untaken].into_iter().filter(|_| amount > 0) {
            let count = counts.entry(name).or_default();
            *count = count.saturating_add(amount);
        }
    }

    /// A call that was skipped counts as failed.
    pub fn add_call(&mut self, operation: Operation, took: Duration, bytes: u64, has_failed: bool) {
        let (time, failures, moved) = match operation {
            Operation::Lookup => ("lookup_microseconds", "failed_lookups", None),
            Operation::Load => ("load_microseconds", "failed_loads", Some("loaded_bytes")),
            Operation::Save => ("save_microseconds", "failed_saves", Some("saved_bytes")),
        };
        self.add(operation.plural(), 1);
        self.add(time, took.as_micros() as u64);
        self.add(failures, has_failed.into());
        moved.into_iter().for_each(|name| self.add(name, bytes));
    }

    pub fn totals(&self) -> BTreeMap<String, u64> {
        self.totals.iter().map(|(name, count)| (name.to_string(), *count)).collect()
    }

    pub fn take(&mut self) -> BTreeMap<&'static str, u64> {
        std::mem::take(&mut self.untaken)
    }
}
