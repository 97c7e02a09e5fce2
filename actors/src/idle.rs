//! Closes the connections and runtimes of one client that have not been used for a while.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use shardwell_transport::net::rpc::{Caller, Link};
use tokio::time::Instant;

/// Whatever is idle from one sweep to the next is closed.
const SWEEP_EVERY: Duration = Duration::from_secs(10);

pub(crate) trait Sweep: Send + Sync {
    /// Closes what has not been used since the last time.
    fn sweep(&self);
}

/// A link is one connection, so it goes whole or not at all.
impl<C: Caller> Sweep for Link<C> {
    fn sweep(&self) {}
}

/// Clones share their list.
#[derive(Clone)]
pub(crate) struct Sweeper(Arc<Mutex<State>>);

struct State {
    owners: Vec<Weak<dyn Sweep>>,
    due: Instant,
}

impl Sweeper {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(State { owners: Vec::new(), due: Instant::now() + SWEEP_EVERY })))
    }

    /// Sweeps `owner` for as long as it lives.
    pub fn adopt<T: Sweep + 'static>(&self, owner: T) -> Arc<T> {
        let (owner, owners) = (Arc::new(owner), &mut self.0.lock().owners);
        owners.retain(|owner| owner.strong_count() > 0);
        owners.push(Arc::downgrade(&owner) as _);
        owner
    }

    pub fn sweep_if_due(&self) {
        let mut state = self.0.lock();
        if state.due <= Instant::now() {
            state.due = Instant::now() + SWEEP_EVERY;
            let owners: Vec<_> = state.owners.iter().filter_map(Weak::upgrade).collect();
            drop(state);
            owners.iter().for_each(|owner| owner.sweep());
        }
    }
}
