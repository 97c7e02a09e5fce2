//! Deadlines on another process's clock. A request may wait in a frozen peer's socket for any time, so a duration in
//! it would say nothing.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::tcp::REQUEST_TIMEOUT;

/// Clocks drift apart by less than one part in this many.
const DRIFT: u32 = 1000;
/// A write stops landing this much before its sender gives up, at most. That lets a GPU finish what it was given.
const MARGIN: Duration = Duration::from_millis(100);
/// An older reading is renewed before it is used, since a suspended host's clock stands still.
const FRESH_FOR: Duration = Duration::from_secs(10);

/// Microseconds since an endpoint started.
#[derive(Debug)]
pub(crate) struct Clock(Instant);

impl Clock {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    pub fn now(&self) -> u64 {
        self.0.elapsed().as_micros() as u64
    }

    /// When a request must end that names this time.
    pub fn instant(&self, until: u64) -> Instant {
        self.0 + Duration::from_micros(until).min(self.0.elapsed() + REQUEST_TIMEOUT)
    }
}

/// The time in a peer's last answer, and when that arrived. Its clock was no earlier by then.
#[derive(Debug, Default)]
pub(super) struct PeerClock(Mutex<Option<(u64, Instant)>>);

impl PeerClock {
    pub fn note(&self, time: u64) {
        *self.0.lock() = Some((time, Instant::now()));
    }

    pub fn is_fresh(&self) -> bool {
        self.0.lock().is_some_and(|(_, arrival)| arrival.elapsed() < FRESH_FOR)
    }

    /// A time on the peer's clock that comes before our `deadline`.
    pub fn before(&self, deadline: Instant) -> u64 {
        let Some((time, arrival)) = *self.0.lock() else { return 0 };
        let span = deadline.saturating_duration_since(arrival);
        let margin = (deadline.saturating_duration_since(Instant::now()) / 16).min(MARGIN);
        time.saturating_add((span - span / DRIFT).saturating_sub(margin).as_micros() as u64)
    }
}
