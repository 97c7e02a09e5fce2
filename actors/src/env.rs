use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use shardwell_transport::{
    net::{Listener, Network, OsNetwork},
    shm::{OsSharing, Sharing},
};
use tokio::time::Instant;

use crate::{Error, Result};

/// A timeout too long to add to the clock means "never".
pub(crate) fn deadline_after(timeout: Duration) -> Instant {
    const NEVER: Duration = Duration::from_secs(365 * 24 * 3600);
    Instant::now() + timeout.min(NEVER)
}

/// Everything outside the process that an actor depends on, apart from tokio's clock and a master's disk.
/// Simulations supply their own. It is not a stable interface.
#[derive(Clone)]
pub struct Env {
    pub(crate) network: Arc<dyn Network>,
    /// `None` keeps this process's memory to itself.
    pub(crate) sharing: Option<Arc<dyn Sharing>>,
    random: Arc<Mutex<fastrand::Rng>>,
}

impl Env {
    /// A world with the given network, shared memory and randomness.
    pub fn new(network: Arc<dyn Network>, sharing: Option<Arc<dyn Sharing>>, seed: u64) -> Self {
        Self { network, sharing, random: Arc::new(Mutex::new(fastrand::Rng::with_seed(seed))) }
    }

    pub(crate) fn random(&self) -> u64 {
        self.random.lock().u64(..)
    }

    /// Returns the listener and its address with the port that was really bound.
    pub(crate) async fn listen(&self, address: &str) -> Result<(Box<dyn Listener>, String)> {
        let host = crate::masters::host_of(address)?;
        let bound = self.network.listen(address).await;
        let listener =
            bound.map_err(|error| Error::System(format!("cannot listen on {address}: {error}")))?;
        let address = format!("{host}:{}", listener.port());
        Ok((listener, address))
    }
}

impl Default for Env {
    fn default() -> Self {
        // A forked child inherits its parent's hash keys, so they alone would repeat the parent's ids.
        let seed = RandomState::new().hash_one((std::process::id(), std::time::SystemTime::now()));
        Self::new(Arc::new(OsNetwork), Some(Arc::new(OsSharing::default())), seed)
    }
}

impl fmt::Debug for Env {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Env").finish_non_exhaustive()
    }
}
