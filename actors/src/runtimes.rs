//! Single-threaded runtimes with connections of their own. A thread that borrows one does all of its call's
//! I/O itself, which saves two hand-overs on every trip.

use std::{pin::pin, thread, time::Duration};

use parking_lot::Mutex;
use shardwell_transport::net::allow_polling;
use tokio::runtime::{Builder, Runtime, RuntimeFlavor};

use crate::idle::Sweep;

/// How often a waiting call asks whether it should give up.
pub(crate) const INTERRUPT_CHECK: Duration = Duration::from_millis(100);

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
    /// Whether it has been lent since the last sweep.
    is_used: bool,
}

impl<C> CallerRuntime<C> {
    fn new(connections: C) -> Option<Self> {
        let runtime = Builder::new_current_thread().enable_io().enable_time().build().ok()?;
        Some(Self { connections, runtime: Some(runtime), is_used: true })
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
        Self { limit, state }
    }

    /// `None` if all are lent, or no new one can be made. A new one gets the connections that `connect` makes.
    pub fn borrow(&self, connect: impl FnOnce() -> C) -> Option<Loan<'_, C>> {
        let mut state = self.state.lock();
        if state.closed || state.lent == self.limit {
            return None;
        }
        state.lent += 1;
        let mut loan = Loan { pool: self, runtime: state.idle.pop() };
        drop(state);
        if loan.runtime.is_none() {
            loan.runtime = Some(CallerRuntime::new(connect())?);
        }
        Some(loan)
    }

    /// Runs `work` on as many idle runtimes as there are, up to `most`, each on a thread of its own. `work` is told how
    /// many they are. With fewer than two, nothing runs.
    pub fn share(&self, most: usize, connect: impl Fn() -> C, work: impl Fn(&CallerRuntime<C>, usize) + Sync)
    where
        C: Send + Sync,
    {
        let loans: Vec<_> = (0..most).map_while(|_| self.borrow(&connect)).collect();
        let (work, threads) = (&work, loans.len());
        thread::scope(|scope| {
            for loan in loans.iter().filter(|_| threads > 1) {
                // If a thread cannot be started, the caller does its share.
                thread::Builder::new().spawn_scoped(scope, move || work(loan, threads)).ok();
            }
        });
    }

    /// Refuses new loans, and closes every runtime, each as soon as it is back.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.closed = true;
        state.idle.clear();
    }
}

impl<C: Send> Sweep for RuntimePool<C> {
    fn sweep(&self) {
        let is_idle = |runtime: &mut CallerRuntime<C>| !std::mem::take(&mut runtime.is_used);
        let idle: Vec<_> = self.state.lock().idle.extract_if(.., is_idle).collect();
        drop(idle);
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
        if let Some(mut runtime) = self.runtime.take().filter(|_| !state.closed) {
            runtime.is_used = true;
            state.idle.push(runtime);
        }
        state.lent -= 1;
    }
}
