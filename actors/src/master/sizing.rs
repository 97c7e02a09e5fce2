//! Runs the estimator of hit ratios while this master leads, apart from the lookups and commits that feed it.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use shardwell_raft::Replica;
use shardwell_store::{
    eviction::Eviction,
    sizing::{Curve, Estimator},
};

use super::clock::Clock;

const PERIOD: Duration = Duration::from_millis(100);

pub(super) struct Sizing {
    policy: Eviction,
    max_keys: u64,
    /// With the term that it belongs to. Locked before the catalog.
    estimator: Mutex<Option<(u64, Estimator)>>,
}

impl Sizing {
    pub fn new(policy: Eviction, max_keys: u64) -> Self {
        Self { policy, max_keys, estimator: Mutex::new(None) }
    }

    pub fn curves(&self) -> Vec<Curve> {
        self.estimator.lock().as_ref().map_or_else(Vec::new, |(_, estimator)| estimator.curves())
    }

    pub async fn run(self: Arc<Self>, replica: Replica, clock: Clock) {
        loop {
            self.collect(&replica, clock);
            while self.estimator.lock().as_mut().is_some_and(|(_, estimator)| estimator.simulate()) {
                tokio::task::yield_now().await;
            }
            tokio::time::sleep(PERIOD).await;
        }
    }

    fn collect(&self, replica: &Replica, clock: Clock) {
        let (mut current, now) = (self.estimator.lock(), clock.now());
        match (replica.leading_term(), &mut *current) {
            (Some(term), Some((own, estimator))) if term == *own => {
                estimator.collect(&replica.catalog(), now)
            }
            // Another leader has answered the lookups in between.
            (term, current) => {
                let start = || Estimator::start(&replica.catalog(), self.policy, self.max_keys, now);
                *current = term.map(|term| (term, start()));
            }
        }
    }
}
