//! What inference engines report about their use of the store. It is not replicated: a report has its sender's totals,
//! so a new leader knows everything after one round.

use std::collections::BTreeMap;

use shardwell_store::{Millis, Namespace, WriterId, limits::MAX_NAME_BYTES};

use crate::{
    monitor::ModelActivity,
    protocol::{Answer, MasterError},
};

/// A process that is silent for this long has stopped, and no longer counts.
const FORGET_AFTER: Millis = 30_000;
const MAX_REPORTERS: usize = 1 << 16;
const MAX_MODELS_SHOWN: usize = 1024;
const MAX_KIND_BYTES: usize = 16 << 10;
/// A routing query looks a prompt up for each.
const MAX_KINDS_SHOWN: usize = 4;
const MAX_COUNTS: usize = 64;
const MAX_COUNT_NAME_BYTES: usize = 64;

#[derive(Default)]
pub(super) struct Engines {
    /// Each process's latest report, and when it came.
    reports: BTreeMap<WriterId, (ModelActivity, Millis)>,
    /// How each of those names its chunks, if it has said.
    kinds: BTreeMap<WriterId, (Namespace, Vec<u8>)>,
    next_sweep: Millis,
}

impl Engines {
    pub fn hear(
        &mut self,
        reporter: WriterId,
        activity: ModelActivity,
        kind: Option<(Namespace, Vec<u8>)>,
        now: Millis,
    ) -> Answer<()> {
        let ModelActivity { model, counts } = &activity;
        let has_long_name = counts.keys().any(|name| name.len() > MAX_COUNT_NAME_BYTES);
        if model.len() > MAX_NAME_BYTES || counts.len() > MAX_COUNTS || has_long_name {
            return Err(MasterError::Invalid(format!(
                "a report has a model of up to {MAX_NAME_BYTES} bytes, and up to {MAX_COUNTS} counts with names of up \
                 to {MAX_COUNT_NAME_BYTES}"
            )));
        }
        if kind.as_ref().is_some_and(|(_, kind)| kind.len() > MAX_KIND_BYTES) {
            return Err(MasterError::Invalid(format!(
                "an engine's description is limited to {MAX_KIND_BYTES} bytes"
            )));
        }
        if now >= self.next_sweep {
            self.reports.retain(|_, (_, heard)| now < *heard + FORGET_AFTER);
            self.kinds.retain(|reporter, _| self.reports.contains_key(reporter));
            self.next_sweep = now + FORGET_AFTER;
        }
        if self.reports.len() == MAX_REPORTERS && !self.reports.contains_key(&reporter) {
            return Err(MasterError::LimitReached(format!(
                "{MAX_REPORTERS} processes report already, which is the limit"
            )));
        }
        self.reports.insert(reporter, (activity, now));
        self.kinds.remove(&reporter);
        self.kinds.extend(kind.map(|kind| (reporter, kind)));
        Ok(())
    }

    /// The commonest first.
    pub fn kinds(&self, namespace: &Namespace, model: &str, now: Millis) -> Vec<Vec<u8>> {
        let mut counts = BTreeMap::<_, usize>::new();
        for (reporter, (space, kind)) in &self.kinds {
            let (activity, heard) = &self.reports[reporter];
            if space == namespace && activity.model == model && now < heard + FORGET_AFTER {
                *counts.entry(kind).or_default() += 1;
            }
        }
        let mut counts = Vec::from_iter(counts);
        counts.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        counts.into_iter().take(MAX_KINDS_SHOWN).map(|(kind, _)| kind.clone()).collect()
    }

    pub fn by_model(&self, now: Millis) -> Vec<ModelActivity> {
        let mut models = BTreeMap::<&str, BTreeMap<String, u64>>::new();
        for (activity, _) in self.reports.values().filter(|(_, heard)| now < heard + FORGET_AFTER) {
            let totals = models.entry(&activity.model).or_default();
            for (name, count) in &activity.counts {
                if totals.len() < MAX_COUNTS || totals.contains_key(name) {
                    let total = totals.entry(name.clone()).or_default();
                    *total = total.saturating_add(*count);
                }
            }
        }
        let models = models.into_iter().take(MAX_MODELS_SHOWN);
        models.map(|(model, counts)| ModelActivity { model: model.into(), counts }).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn activity(model: &str, loads: u64) -> ModelActivity {
        ModelActivity { model: model.into(), counts: [("loads".into(), loads)].into() }
    }

    #[test]
    fn each_running_process_counts_once_under_its_model() {
        let mut engines = Engines::default();
        for (reporter, model, loads, now) in [(1, "a", 2, 0), (1, "a", 5, 9), (2, "a", 10, 0), (3, "b", 1, 9)]
        {
            engines.hear(WriterId(reporter), activity(model, loads), None, now).unwrap();
        }
        assert!(engines.hear(WriterId(4), activity(&"x".repeat(2000), 1), None, 9).is_err());
        assert_eq!(engines.by_model(9), [activity("a", 15), activity("b", 1)]);
        assert_eq!(engines.by_model(FORGET_AFTER), [activity("a", 5), activity("b", 1)]);
    }
}
