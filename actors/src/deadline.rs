//! Deadlines, and the pauses between retries that respect them.

use std::time::Duration;

use tokio::time::Instant;

/// A timeout too long to add to the clock means "never".
pub(crate) fn deadline_after(timeout: Duration) -> Instant {
    const NEVER: Duration = Duration::from_secs(365 * 24 * 3600);
    Instant::now() + timeout.min(NEVER)
}

/// Pauses between retries: briefly at first, since most obstacles pass at once.
pub(crate) struct Backoff {
    next: Duration,
    deadline: Instant,
    halfway: Instant,
}

impl Backoff {
    const LONGEST: Duration = Duration::from_millis(100);

    pub fn until(deadline: Instant) -> Self {
        let halfway = deadline - deadline.saturating_duration_since(Instant::now()) / 2;
        Self { next: Duration::ZERO, deadline, halfway }
    }

    /// After progress, the pauses are brief again.
    pub fn reset(&mut self) {
        self.next = Duration::ZERO;
    }

    pub fn is_past_halfway(&self) -> bool {
        Instant::now() >= self.halfway
    }

    /// Returns false instead if little time would be left. A last attempt that the deadline cut short would
    /// only hide why the others failed.
    pub async fn pause(&mut self) -> bool {
        let in_time = Instant::now() + 2 * self.next < self.deadline;
        if in_time && !self.next.is_zero() {
            tokio::time::sleep(self.next).await;
        }
        self.next = (self.next * 2).clamp(Duration::from_millis(1), Self::LONGEST);
        in_time
    }
}
