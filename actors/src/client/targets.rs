//! Keeps two calls from filling one slice at once.
//!
//! Pulls and KV loads take their targets by shared reference, so safe code can give the same target to calls on two threads.
//! Such calls take turns here. Memory from raw addresses is exempt: whoever made it has promised to keep its calls apart.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use shardwell_transport::Alias;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use super::TensorTarget;
use crate::{Error, Result};

/// The addresses of the slices that are being filled.
static CLAIMED: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());
static RELEASED: Notify = Notify::const_new();

/// A call's sole use of its targets, until it is dropped.
pub(super) struct TargetClaim(Vec<u64>);

impl TargetClaim {
    /// The claim that [`wait`](Unclaimed::wait) will take.
    pub fn on<'t>(targets: impl IntoIterator<Item = &'t TensorTarget<'t>>) -> Unclaimed {
        Unclaimed(targets.into_iter().filter_map(|target| target.memory.slice_start()).collect())
    }
}

pub(super) struct Unclaimed(Vec<u64>);

impl Unclaimed {
    /// Takes all the slices at once, so that two calls never wait for each other.
    pub async fn wait(self, deadline: Instant) -> Result<TargetClaim> {
        loop {
            let released = RELEASED.notified();
            if self.0.is_empty() || self.try_claim() {
                return Ok(TargetClaim(self.0));
            }
            let late =
                |_| Error::Unavailable("another call was filling the same memory until the deadline".into());
            timeout_at(deadline, released).await.map_err(late)?;
        }
    }

    fn try_claim(&self) -> bool {
        let mut claimed = CLAIMED.lock();
        let is_free = !self.0.iter().any(|start| claimed.contains(start));
        claimed.extend(self.0.iter().filter(|_| is_free));
        is_free
    }
}

impl Drop for TargetClaim {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            let mut claimed = CLAIMED.lock();
            for start in &self.0 {
                claimed.remove(start);
            }
            RELEASED.notify_waiters();
        }
    }
}
