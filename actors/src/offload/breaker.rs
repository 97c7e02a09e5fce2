//! Keeps an engine from waiting out the same failure again and again.

use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

/// After a failure, calls of one kind are skipped for a pause, which doubles until one succeeds.
#[derive(Debug, Default)]
pub(super) struct Breaker {
    /// The last pause and its end.
    pause: Option<(Duration, Instant)>,
}

impl Breaker {
    pub fn admits(&self, now: Instant) -> bool {
        self.pause.is_none_or(|(_, end)| now >= end)
    }

    /// Returns whether this is the first failure since a success.
    pub fn fail(&mut self, now: Instant) -> bool {
        let is_first = self.pause.is_none();
        // Calls that ran together fail together, and count once.
        if self.admits(now) {
            let pause = self.pause.map_or(FIRST_PAUSE, |(last, _)| LONGEST_PAUSE.min(2 * last));
            self.pause = Some((pause, now + pause));
        }
        is_first
    }

    /// Returns whether that ends a run of failures. A call that began before the current pause proves nothing.
    pub fn succeed(&mut self, now: Instant) -> bool {
        self.admits(now) && self.pause.take().is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_limit_and_a_success_ends_them() {
        let (mut breaker, mut now) = (Breaker::default(), Instant::now());
        for (round, seconds) in [1, 2, 4, 8, 8].into_iter().enumerate() {
            assert_eq!(
                (breaker.fail(now), breaker.fail(now), breaker.succeed(now)),
                (round == 0, false, false)
            );
            now += Duration::from_secs(seconds);
            assert!(!breaker.admits(now - Duration::from_millis(1)) && breaker.admits(now));
        }
        assert!(breaker.succeed(now) && breaker.fail(now) && breaker.admits(now + FIRST_PAUSE));
    }
}
