use std::{
    num::NonZero,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use tokio::runtime::{Builder, Runtime};

use super::{Client, Config};
use crate::{
    Error, Result,
    runtimes::{INTERRUPT_CHECK, RuntimePool, block_on},
};

/// Calls that run at once over connections of their own. Any others share one more set, so the number of sockets stays small.
const OWN_CONNECTIONS: usize = 8;
const MAX_SERVING_THREADS: usize = 8;
/// How long closing waits for running calls. One of them may be the caller itself, inside a signal handler.
const CALL_PATIENCE: Duration = Duration::from_secs(2);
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
    callers: Arc<RuntimePool<Client>>,
    state: Mutex<State>,
    call_ended: Condvar,
}

struct State {
    /// A call over the shared connections keeps it alive.
    background: Option<Arc<Background>>,
    calls: usize,
    is_closed: bool,
}

/// Runs the heartbeat, the embedded node and master, and the shared connections.
struct Background(Option<Runtime>);

impl Drop for Background {
    fn drop(&mut self) {
        // The tasks of an embedded node hold its memory until they are dropped.
        self.0.take().into_iter().for_each(|runtime| runtime.shutdown_timeout(TASK_PATIENCE));
    }
}

struct RunningCall<'a>(&'a Inner);

impl Drop for RunningCall<'_> {
    fn drop(&mut self) {
        self.0.state.lock().calls -= 1;
        self.0.call_ended.notify_all();
    }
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
        let callers = RuntimePool::new(if background.is_some() { OWN_CONNECTIONS } else { usize::MAX });
        let background = background.map(|runtime| Arc::new(Background(Some(runtime))));
        let state = Mutex::new(State { background, calls: 0, is_closed: false });
        let inner =
            Inner { callers: client.sweeper().adopt(callers), client, state, call_ended: Condvar::new() };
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
        let inner = self.inner().ok_or(Error::Forked)?;
        let _running = {
            let mut state = inner.state.lock();
            if state.is_closed {
                return Err(Error::Closed);
            }
            state.calls += 1;
            RunningCall(inner)
        };
        let ended = match inner.callers.borrow(|| inner.client.reconnected()) {
            Some(runtime) => runtime.run(calls, interrupted),
            None => {
                let background = inner.state.lock().background.clone();
                let runtime = background.as_ref().and_then(|background| background.0.as_ref());
                block_on(runtime.ok_or(Error::Closed)?, calls(&inner.client), interrupted)
            }
        };
        ended.unwrap_or(Err(Error::Interrupted))
    }

    /// Gives running calls two seconds to end, and then closes like [`Client::close`]. Dropping does the same.
    pub fn close(&self) {
        self.close_unless(|| false).ok();
    }

    /// Like [`close`](Self::close), but see [`run_unless`](Self::run_unless). An interrupted store is closed too, with
    /// whatever it had not saved yet.
    pub fn close_unless(&self, mut interrupted: impl FnMut() -> bool) -> Result<()> {
        let Some(inner @ Inner { client, .. }) = self.inner() else { return Ok(()) };
        inner.state.lock().is_closed = true;
        let (began, mut goes_on, lends) = (Instant::now(), true, client.node_name().is_some());
        let is_quiet = || {
            let mut state = inner.state.lock();
            !inner.call_ended.wait_while_for(&mut state, |state| state.calls > 0, INTERRUPT_CHECK).timed_out()
        };
        while goes_on && !is_quiet() && began.elapsed() < CALL_PATIENCE.min(client.timeout() / 2) {
            goes_on = !interrupted();
        }
        inner.callers.close();
        client.close_helpers();
        let Some(background) = inner.state.lock().background.take() else { return Ok(()) };
        let left = || client.timeout().saturating_sub(began.elapsed());
        if let Some(runtime) = &background.0 {
            let timeout = if goes_on { left() } else { Duration::ZERO };
            goes_on &= block_on(runtime, client.close_within(timeout), interrupted).is_some();
        }
        if !goes_on && lends {
            tracing::warn!("closing was interrupted; what the lent memory had not saved yet is lost");
        }
        drop(background);
        goes_on.then(|| shardwell_transport::wait_for_unpinning(left())).ok_or(Error::Interrupted)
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
