//! Tells a node that is frozen or cut off from one that is only busy.
//!
//! When a request takes long, the node is pinged in the background, over a connection of its own. A node that fails a ping is
//! down for this process until it answers again. So a caller waits for such a node once, and later callers do not wait at all.

use std::{
    io,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use shardwell_transport::net::{self, Network, Service};
use tokio::{
    runtime::Handle,
    time::{Instant, sleep},
};

/// How long a ping may go unanswered before its node is avoided.
pub(super) const SLOW_ANSWER: Duration = Duration::from_millis(250);
/// The pause between pings of a node that is down. It doubles up to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(800)];

/// What pings have shown of one node.
#[derive(Default)]
pub(super) struct Reachability(Mutex<Pings>);

#[derive(Default)]
struct Pings {
    is_running: bool,
    unanswered_since: Option<Instant>,
    /// How long the last answer took.
    round_trip: Duration,
    /// Why the node is down.
    failure: Option<String>,
}

impl Pings {
    fn fail(&mut self, error: &io::Error) {
        self.failure = self.unanswered_since.map(|_| error.to_string());
    }
}

impl Reachability {
    pub fn failure(&self) -> Option<String> {
        self.0.lock().failure.clone()
    }

    /// Whether a ping is overdue by `patience`. On a slow network, pings are given longer.
    pub fn is_overdue(&self, patience: Duration) -> bool {
        let pings = self.0.lock();
        pings.failure.is_some()
            || pings.unanswered_since.is_some_and(|since| since.elapsed() >= patience + 2 * pings.round_trip)
    }

    /// An answer outdates the ping that is under way, which may have been lost before the network was mended.
    pub fn request_answered(&self) {
        let mut pings = self.0.lock();
        (pings.unanswered_since, pings.failure) = (None, None);
    }

    /// Takes a request's failure for the ping's, if that has been waiting as well.
    pub fn request_failed(&self, cause: &str) {
        if self.is_overdue(4 * SLOW_ANSWER) {
            self.0.lock().failure.get_or_insert_with(|| cause.into());
        }
    }
}

pub(super) struct Prober {
    network: Arc<dyn Network>,
    /// The heartbeat's. A caller's runtime stands still between its calls.
    runtime: Handle,
    /// Each running probe has a clone.
    running: Arc<()>,
}

impl Prober {
    pub fn new(network: Arc<dyn Network>) -> Self {
        Self { network, runtime: Handle::current(), running: Arc::new(()) }
    }

    pub fn is_busy(&self) -> bool {
        Arc::strong_count(&self.running) > 1
    }

    /// Pings a node until it answers or is forgotten, unless that is under way.
    pub fn probe(&self, node: &Arc<Reachability>, address: &str) {
        if !std::mem::replace(&mut node.0.lock().is_running, true) {
            let pings = ping_until_answered(self.network.clone(), Arc::downgrade(node), address.into());
            let running = self.running.clone();
            self.runtime.spawn(async move { (pings.await, drop(running)) });
        }
    }
}

async fn ping_until_answered(
    network: Arc<dyn Network>,
    node: Weak<Reachability>,
    address: String,
) -> Option<()> {
    let [mut pause, longest] = PAUSES;
    loop {
        let allowance = net::Allowance::wait(&*network).await;
        let began = Instant::now();
        node.upgrade()?.0.lock().unanswered_since.get_or_insert(began);
        let answer: io::Result<()> = net::dial(&*network, &address, Service::Node).await.map(drop);
        drop(allowance);
        let Err(error) = answer else {
            // An answer that was held up by a freeze says nothing about the network.
            let round_trip = began.elapsed().min(2 * node.upgrade()?.0.lock().round_trip + SLOW_ANSWER);
            *node.upgrade()?.0.lock() = Pings { round_trip, ..Pings::default() };
            return Some(());
        };
        node.upgrade()?.0.lock().fail(&error);
        sleep(pause).await;
        pause = longest.min(pause * 2);
    }
}
