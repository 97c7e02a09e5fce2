use std::{num::NonZero, time::Duration};

use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};

use super::{Client, Config};
use crate::{
    Error, Result,
    deadline::deadline_after,
    runtimes::{RuntimePool, block_on},
};

/// Calls that run at once. More wait their turn, so the number of sockets stays bounded.
const MAX_CALLS: usize = 32;
const MAX_SERVING_THREADS: usize = 8;
/// How long closing waits for the background tasks to be dropped. One may be stuck in a name lookup.
const TASK_PATIENCE: Duration = Duration::from_millis(200);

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
    callers: RuntimePool<Client>,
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
            Ok(client) => client.with_helpers(),
            Err(error) => {
                background.shutdown_background();
                return Err(error);
            }
        };
        Ok(Self::new(client, Some(background)))
    }

    /// Serves threads from a client whose heartbeat runs elsewhere, as in a simulation. Closing leaves that client open.
    #[doc(hidden)]
    pub fn around(client: Client) -> Self {
        Self::new(client, None)
    }

    fn new(client: Client, background: Option<Runtime>) -> Self {
        let inner =
            Inner { client, callers: RuntimePool::new(MAX_CALLS), background: Mutex::new(background) };
        Self { inner: Some(inner), process: std::process::id() }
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
        let Inner { client, callers, .. } = self.inner().ok_or(Error::Forked)?;
        let runtime = callers.borrow(deadline_after(client.timeout()).into_std(), || client.reconnected())?;
        runtime.run(calls, interrupted).unwrap_or(Err(Error::Interrupted))
    }

    /// Gives running calls two seconds to end, and then closes like [`Client::close`]. Dropping does the same.
    pub fn close(&self) {
        let Some(Inner { client, callers, background }) = self.inner() else { return };
        callers.close();
        client.close_helpers();
        if let Some(background) = background.lock().take() {
            background.block_on(client.close());
            // The tasks of an embedded node hold its memory until they are dropped.
            background.shutdown_timeout(TASK_PATIENCE);
            shardwell_transport::wait_for_unpinning(client.timeout());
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
