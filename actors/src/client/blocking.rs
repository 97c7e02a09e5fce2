use std::{num::NonZero, sync::Arc};

use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};

use super::{
    Client, Config,
    lanes::{Lanes, block_on},
};
use crate::{Error, Result, env::deadline_after};

/// Calls that run at once. More wait their turn, so the number of sockets stays bounded.
const MAX_CALLS: usize = 32;
const MAX_SERVING_THREADS: usize = 8;

/// A [`Client`] for ordinary threads, any number of which may share it. It must not be used from async code.
///
/// ```
/// let store = shardwell::Blocking::start(shardwell::Config::embedded(1 << 20))?;
/// store.run(async |client| client.put("key", b"value").await)?;
/// assert_eq!(*store.run(async |client| client.get("key").await)?, *b"value");
/// # Ok::<(), shardwell::Error>(())
/// ```
pub struct Blocking {
    /// Only a forked child takes it, to leak it: its threads and locks belong to the parent.
    inner: Option<Inner>,
    process: u32,
}

struct Inner {
    client: Client,
    lanes: Lanes,
    /// Runs the heartbeat, and the embedded node and master.
    background: Mutex<Option<Runtime>>,
}

impl Blocking {
    /// Like [`Client::start`].
    pub fn start(config: Config) -> Result<Self> {
        Self::start_unless(config, || false)
    }

    /// Like [`start`](Self::start), but see [`run_unless`](Self::run_unless).
    pub fn start_unless(config: Config, interrupted: impl FnMut() -> bool) -> Result<Self> {
        let serves_others = config.memory > 0 && config.masters.is_some();
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let threads = if serves_others { cores.min(MAX_SERVING_THREADS) } else { 1 };
        let background = Builder::new_multi_thread()
            .worker_threads(threads)
            .thread_name("shardwell")
            .enable_io()
            .enable_time()
            .build()?;
        let client = match block_on(&background, Client::start(config), interrupted)
            .unwrap_or(Err(Error::Interrupted))
        {
            Ok(client) => Client { helpers: Lanes::helpers().map(Arc::new), ..client },
            Err(error) => {
                background.shutdown_background();
                return Err(error);
            }
        };
        let inner = Inner { client, lanes: Lanes::new(MAX_CALLS), background: Mutex::new(Some(background)) };
        Ok(Self { inner: Some(inner), process: std::process::id() })
    }

    /// Runs calls of the async client to their end, on this thread.
    pub fn run<T>(&self, calls: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
        self.run_unless(calls, || false)
    }

    /// Like [`run`](Self::run), but asks `interrupted` ten times a second while it waits, and gives up with
    /// [`Error::Interrupted`] when that returns true.
    pub fn run_unless<T>(
        &self,
        calls: impl AsyncFnOnce(&Client) -> Result<T>,
        interrupted: impl FnMut() -> bool,
    ) -> Result<T> {
        let Inner { client, lanes, .. } = self.inner().ok_or(Error::Forked)?;
        let lane = lanes.borrow(deadline_after(client.shared.timeout).into_std(), || client.reconnected())?;
        lane.run(calls, interrupted).unwrap_or(Err(Error::Interrupted))
    }

    /// Gives running calls two seconds to end, and then closes like [`Client::close`]. Dropping does the same.
    pub fn close(&self) {
        let Some(Inner { client, lanes, background }) = self.inner() else { return };
        lanes.close();
        client.helpers.iter().for_each(|helpers| helpers.close());
        if let Some(background) = background.lock().take() {
            background.block_on(client.close());
            background.shutdown_background();
        }
    }

    fn inner(&self) -> Option<&Inner> {
        self.inner.as_ref().filter(|_| self.process == std::process::id())
    }
}

impl Drop for Blocking {
    fn drop(&mut self) {
        if self.inner().is_some() { self.close() } else { std::mem::forget(self.inner.take()) }
    }
}
