//! Single-threaded runtimes with connections of their own. A thread that borrows one does all of its call's
//! I/O itself, which saves two hand-overs on every trip.

use std::{
    pin::pin,
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use shardwell_transport::net::allow_polling;
use tokio::runtime::{Builder, Runtime, RuntimeFlavor};

use crate::{Error, Result};

/// How often a waiting call asks whether it should give up.
const INTERRUPT_CHECK: Duration = Duration::from_millis(100);
/// How long closing waits for running calls. One of them may be the caller itself, inside a signal handler.
const CLOSING_PATIENCE: Duration = Duration::from_secs(2);

/// Runs a future to its end, unless `interrupted` says to give up. That runs outside the runtime, so it may
/// use the store itself.
pub(crate) fn block_on<T>(
    runtime: &Runtime,
    work: impl Future<Output = T>,
    mut interrupted: impl FnMut() -> bool,
) -> Option<T> {
    let mut work = pin!(work);
    loop {
        let before = allow_polling(runtime.handle().runtime_flavor() == RuntimeFlavor::CurrentThread);
        let result = runtime.block_on(async { tokio::time::timeout(INTERRUPT_CHECK, &mut work).await });
        allow_polling(before);
        match result {
            Ok(result) => return Some(result),
            Err(_) if interrupted() => return None,
            Err(_) => {}
        }
    }
}

/// A runtime, and the connections of type `C` that belong to it.
pub(crate) struct CallerRuntime<C> {
    connections: C,
    runtime: Option<Runtime>,
}

impl<C> CallerRuntime<C> {
    fn new(connections: C) -> Result<Self> {
        Ok(Self {
            connections,
            runtime: Some(Builder::new_current_thread().enable_io().enable_time().build()?),
        })
    }

    pub fn run<T>(&self, call: impl AsyncFnOnce(&C) -> T, interrupted: impl FnMut() -> bool) -> Option<T> {
        block_on(self.runtime.as_ref()?, call(&self.connections), interrupted)
    }
}

impl<C> Drop for CallerRuntime<C> {
    fn drop(&mut self) {
        // An ordinary drop would wait for a stuck name lookup, and panics inside async code.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// A bounded pool of runtimes, which are made as they are needed.
pub(crate) struct RuntimePool<C> {
    limit: usize,
    state: Mutex<State<C>>,
    returned: Condvar,
}

struct State<C> {
    idle: Vec<CallerRuntime<C>>,
    lent: usize,
    closed: bool,
}

/// A borrowed runtime.
pub(crate) struct Loan<'a, C> {
    pool: &'a RuntimePool<C>,
    runtime: Option<CallerRuntime<C>>,
}

impl<C> RuntimePool<C> {
    pub fn new(limit: usize) -> Self {
        let state = Mutex::new(State { idle: Vec::new(), lent: 0, closed: false });
        Self { limit, state, returned: Condvar::new() }
    }

    /// Waits for a runtime until `deadline`. A new one gets the connections that `connect` makes.
    pub fn borrow(&self, deadline: Instant, connect: impl FnOnce() -> C) -> Result<Loan<'_, C>> {
        let mut state = self.state.lock();
        self.returned.wait_while_until(
            &mut state,
            |state| state.lent == self.limit && !state.closed,
            deadline,
        );
        if state.closed {
            return Err(Error::Closed);
        }
        if state.lent == self.limit {
            return Err(Error::Unavailable(format!(
                "{} other calls were running until the deadline",
                self.limit
            )));
        }
        state.lent += 1;
        let mut loan = Loan { pool: self, runtime: state.idle.pop() };
        drop(state);
        if loan.runtime.is_none() {
            loan.runtime = Some(CallerRuntime::new(connect())?);
        }
        Ok(loan)
    }

    /// Runs `work` on as many idle runtimes as there are, up to `most`, each on a thread of its own. `work` is told how
    /// many they are. With fewer than two, nothing runs.
    pub fn share(&self, most: usize, connect: impl Fn() -> C, work: impl Fn(&CallerRuntime<C>, usize) + Sync)
    where
        C: Send + Sync,
    {
        let loans: Vec<_> = (0..most).map_while(|_| self.borrow(Instant::now(), &connect).ok()).collect();
        let (work, threads) = (&work, loans.len());
        thread::scope(|scope| {
            for loan in loans.iter().filter(|_| threads > 1) {
                // If a thread cannot be started, the caller does its share.
                thread::Builder::new().spawn_scoped(scope, move || work(loan, threads)).ok();
            }
        });
    }

    /// Refuses new loans, waits for those that are out, and closes every runtime.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.closed = true;
        self.returned.notify_all();
        self.returned.wait_while_for(&mut state, |state| state.lent > 0, CLOSING_PATIENCE);
        state.idle.clear();
    }
}

impl<C> std::ops::Deref for Loan<'_, C> {
    type Target = CallerRuntime<C>;

    fn deref(&self) -> &CallerRuntime<C> {
        self.runtime.as_ref().expect("a loan is only handed out with its runtime")
    }
}

impl<C> Drop for Loan<'_, C> {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        let runtime = self.runtime.take().filter(|_| !state.closed);
        state.idle.extend(runtime);
        state.lent -= 1;
        self.pool.returned.notify_all();
    }
}
