//! Shares out this process's file descriptors, so that connections never take the last ones.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use rustix::process::{Resource, getrlimit};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::Network;
use crate::fork::PerProcess;

/// Beyond this a limit is as good as none.
const MOST: u64 = 1 << 20;
/// Connections to nodes that may be open besides those that are kept, at most.
const MAX_PASSING: usize = 512;

static BUDGET: PerProcess<Budget> = PerProcess::new(|| Budget {
    kept: AtomicUsize::new(0),
    passing: Semaphore::new((descriptor_limit() / 8).clamp(2, MAX_PASSING)),
    has_warned: AtomicBool::new(false),
});

struct Budget {
    kept: AtomicUsize,
    passing: Semaphore,
    has_warned: AtomicBool,
}

/// The soft limit, as it is now.
pub(super) fn descriptor_limit() -> usize {
    getrlimit(Resource::Nofile).current.map_or(MOST, |limit| limit.min(MOST)) as usize
}

/// The right to one connection to a node. Those that stay open take at most a quarter of the descriptors, and the others an
/// eighth, so the rest is left to the program that has the client.
pub struct Allowance(Kind);

enum Kind {
    Unlimited,
    Kept(&'static Budget, u8),
    Passing { _permit: Option<SemaphorePermit<'static>> },
}

impl Allowance {
    /// Those who wait are served in turn.
    pub async fn wait(network: &dyn Network) -> Self {
        Self::wait_for(network, 1).await
    }

    /// For a connection that has several descriptors.
    pub(crate) async fn wait_for(network: &dyn Network, count: u8) -> Self {
        if !network.uses_descriptors() {
            return Self(Kind::Unlimited);
        }
        let (budget, limit) = (BUDGET.get(), descriptor_limit());
        if budget
            .kept
            .fetch_update(Relaxed, Relaxed, |kept| {
                Some(kept + usize::from(count)).filter(|kept| *kept <= limit / 4)
            })
            .is_ok()
        {
            return Self(Kind::Kept(budget, count));
        }
        if !budget.has_warned.swap(true, Relaxed) {
            tracing::warn!(
                "with {limit} descriptors, some connections to nodes are made anew for each request; raise `ulimit -n`"
            );
        }
        Self(Kind::Passing { _permit: budget.passing.acquire_many(count.into()).await.ok() })
    }

    /// If not, the connection must be closed after one request.
    pub fn may_stay(&self) -> bool {
        !matches!(self.0, Kind::Passing { .. })
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        if let Kind::Kept(budget, count) = self.0 {
            budget.kept.fetch_sub(count.into(), Relaxed);
        }
    }
}
