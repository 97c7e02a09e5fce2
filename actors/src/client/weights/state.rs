//! What a client keeps from one step of a model to the next.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::{baseline::Baseline, loans::Loans, pulled::Pulled};
use crate::{Config, Transport};

pub(in crate::client) struct WeightsState {
    /// By model and rank.
    pub(super) baselines: Mutex<BTreeMap<(String, u32), Baseline>>,
    pub(super) loans: Loans,
    pub(super) pulled: Pulled,
}

impl WeightsState {
    pub fn new(config: &Config, transport: Transport) -> Self {
        Self { baselines: Mutex::default(), loans: Loans::new(config, transport), pulled: Pulled::default() }
    }

    /// Lets go of what was kept for one step of a model, or for any.
    pub async fn forget(&self, model: &str, step: Option<u64>) {
        let is_over = |known: &str, known_step| known == model && step.is_none_or(|step| step == known_step);
        self.baselines.lock().retain(|(model, _), baseline| !is_over(model, baseline.step));
        for loan in self.loans.take(is_over) {
            loan.release().await;
        }
    }

    pub async fn close(&self) {
        self.baselines.lock().clear();
        self.loans.close().await;
    }
}
