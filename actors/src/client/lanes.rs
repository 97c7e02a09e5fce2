//! Single-threaded runtimes with connections of their own. A thread that borrows one does all of its call's
//! I/O itself, which saves two hand-overs on every trip.

use std::{num::NonZero, pin::pin, thread, time::Duration};

use parking_lot::{Condvar, Mutex};
use shardwell_transport::net::allow_polling;
use tokio::runtime::{Builder, Runtime, RuntimeFlavor};

use super::Client;
use crate::{Error, Result};

/// How often a waiting call asks whether it should give up.
const INTERRUPT_CHECK: Duration = Duration::from_millis(100);
/// How long closing waits for running calls. One of them may be the caller itself, inside a signal handler.
const CLOSING_PATIENCE: Duration = Duration::from_secs(2);

/// Runs a future to its end, unless `interrupted` says to give up. That runs outside the runtime, so it may
/// use the store itself.
pub(super) fn block_on<T>(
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

pub(super) struct Lane {
    client: Client,
    runtime: Option<Runtime>,
}

impl Lane {
    fn new(client: Client) -> Result<Self> {
        Ok(Self { client, runtime: Some(Builder::new_current_thread().enable_io().enable_time().build()?) })
    }

    pub fn run<T>(
        &self,
        call: impl AsyncFnOnce(&Client) -> T,
        interrupted: impl FnMut() -> bool,
    ) -> Option<T> {
        block_on(self.runtime.as_ref()?, call(&self.client), interrupted)
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        // An ordinary drop would wait for a stuck name lookup, and panics inside async code.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// A bounded pool of lanes, made as they are needed.
pub(super) struct Lanes {
    limit: usize,
    state: Mutex<State>,
    returned: Condvar,
}

#[derive(Default)]
struct State {
    idle: Vec<Lane>,
    lent: usize,
    closed: bool,
}

/// A borrowed lane.
pub(super) struct Loan<'a> {
    lanes: &'a Lanes,
    lane: Option<Lane>,
}

impl Lanes {
    pub fn new(limit: usize) -> Self {
        Self { limit, state: Mutex::default(), returned: Condvar::new() }
    }

    /// Lanes for large transfers. Half the cores are left to the kernel's side of the sockets, or the node's.
    pub fn helpers() -> Option<Self> {
        let threads = (thread::available_parallelism().map_or(1, NonZero::get) / 2).min(8);
        (threads > 1).then(|| Self::new(threads))
    }

    /// Waits for a lane until `deadline`. A new one gets the client that `connect` makes.
    pub fn borrow(&self, deadline: std::time::Instant, connect: impl FnOnce() -> Client) -> Result<Loan<'_>> {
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
        let mut loan = Loan { lanes: self, lane: state.idle.pop() };
        drop(state);
        if loan.lane.is_none() {
            loan.lane = Some(Lane::new(connect())?);
        }
        Ok(loan)
    }

    /// Runs `work` on as many idle lanes as it can get, up to `most`, each on a thread of its own. `work` is
    /// told how many they are. With fewer than two it does not run at all.
    pub fn share(&self, client: &Client, most: usize, work: impl Fn(&Lane, usize) + Sync) {
        let connect = || Client { helpers: None, ..client.reconnected() };
        let loans: Vec<_> =
            (0..most).map_while(|_| self.borrow(std::time::Instant::now(), connect).ok()).collect();
        let (work, threads) = (&work, loans.len());
        thread::scope(|scope| {
            for loan in loans.iter().filter(|_| threads > 1) {
                // What a thread that cannot be started leaves undone falls to the caller.
                thread::Builder::new().spawn_scoped(scope, move || work(loan, threads)).ok();
            }
        });
    }

    /// Refuses new loans, waits for those that are out, and closes every lane.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.closed = true;
        self.returned.notify_all();
        self.returned.wait_while_for(&mut state, |state| state.lent > 0, CLOSING_PATIENCE);
        state.idle.clear();
    }
}

impl std::ops::Deref for Loan<'_> {
    type Target = Lane;

    fn deref(&self) -> &Lane {
        self.lane.as_ref().expect("a loan is only handed out with its lane")
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let mut state = self.lanes.state.lock();
        let lane = self.lane.take().filter(|_| !state.closed);
        state.idle.extend(lane);
        state.lent -= 1;
        self.lanes.returned.notify_all();
    }
}
