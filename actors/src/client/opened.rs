//! What a client remembers of the versions that it has opened.

use std::collections::{BTreeMap, VecDeque};

use parking_lot::Mutex;
use shardwell_store::models::Summary;

const MAX_MODELS: usize = 1024;
const MAX_STEPS: usize = 64;

/// For each model, the steps that a client has opened lately, each with its place in the order of publication.
#[derive(Default)]
pub(super) struct OpenedSteps(Mutex<BTreeMap<String, VecDeque<(u64, u64)>>>);

impl OpenedSteps {
    pub fn note(&self, opened: &Summary) {
        let mut models = self.0.lock();
        if models.len() == MAX_MODELS && !models.contains_key(&opened.terms.model) {
            models.pop_first();
        }
        let steps = models.entry(opened.terms.model.clone()).or_default();
        steps.retain(|(step, _)| *step != opened.terms.step);
        steps.truncate(MAX_STEPS - 1);
        steps.push_front((opened.terms.step, opened.state.order().unwrap_or(0)));
    }

    /// Whether the latest version was published after `step`, whatever its own step is.
    pub fn has_replaced(&self, latest: &Summary, step: u64) -> bool {
        match self.0.lock().get(&latest.terms.model) {
            Some(steps) => {
                steps.iter().any(|(seen, order)| *seen == step && Some(*order) < latest.state.order())
            }
            None => latest.terms.step < step && step <= latest.peak,
        }
    }
}
