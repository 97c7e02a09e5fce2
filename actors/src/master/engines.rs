//! What inference engines report about their use of the store. It is not replicated: a report has its sender's totals,
//! so a new leader knows everything after one round.

use std::collections::BTreeMap;

use shardwell_store::{Millis, WriterId, limits::MAX_NAME_BYTES};

use crate::{
    monitor::ModelActivity,
    protocol::{Answer, MasterError},
};

/// A process that is silent for this long has stopped, and no longer counts.
const FORGET_AFTER: Millis = 30_000;
const MAX_REPORTERS: usize = 1 << 16;
const MAX_MODELS_SHOWN: usize = 1024;
const MAX_COUNTS: usize = 64;
const MAX_COUNT_NAME_BYTES: usize = 64;

#[derive(Default)]
pub(super) struct Engines {
    /// Each process's latest report, and when it came.
    reports: BTreeMap<WriterId, (ModelActivity, Millis)>,
    next_sweep: Millis,
}

impl Engines {
    pub fn hear(&mut self, reporter: WriterId, activity: ModelActivity, now: Millis) -> Answer<()> {
        let ModelActivity { model, counts } = &activity;
        let has_long_name = counts.keys().any(|name| name.len() > MAX_COUNT_NAME_BYTES);
        if model.len() > MAX_NAME_BYTES || counts.len() > MAX_COUNTS || has_long_name {
            return Err(MasterError::Invalid(format!(
                "a report has a model of up to {MAX_NAME_BYTES} bytes, and up to {MAX_COUNTS} counts with names of up \
                 to {MAX_COUNT_NAME_BYTES}"
            )));
        }
        if now >= self.next_sweep {
            self.reports.retain(|_, (_, heard)| now < *heard + FORGET_AFTER);
            self.next_sweep = now + FORGET_AFTER;
        }
        if self.reports.len() == MAX_REPORTERS && !self.reports.contains_key(&reporter) {
            return Err(MasterError::LimitReached(format!(
                "{MAX_REPORTERS} processes report already, which is the limit"
            )));
        }
        self.reports.insert(reporter, (activity, now));
        Ok(())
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
            engines.hear(WriterId(reporter), activity(model, loads), now).unwrap();
        }
        assert!(engines.hear(WriterId(4), activity(&"x".repeat(2000), 1), 9).is_err());
        assert_eq!(engines.by_model(9), [activity("a", 15), activity("b", 1)]);
        assert_eq!(engines.by_model(FORGET_AFTER), [activity("a", 5), activity("b", 1)]);
    }
}
