//! What is known of the rails to one node, and so which to use and which to probe. It has no clock or I/O.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    pairing::{Cover, Rail},
    topology::Distance,
};

/// A rail that works answers a probe well within this. After it, the NIC's other rails are probed too.
pub(super) const HEDGE_AFTER: Duration = Duration::from_millis(100);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// The longest pause for a client that has no rail and may not use TCP.
const URGENT_PAUSE: Duration = Duration::from_secs(2);
/// The shortest pause for a rail that never worked while another does. Most likely no cable joins its ends.
const SPARE_PAUSE: Duration = Duration::from_secs(30);
/// A failure costs a caller more than it costs a probe, so it doubles the pause this many times.
const DOUBLINGS_IN_USE: u32 = 3;
/// Failures are forgotten after this long without one.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(900);

/// A pause that grows with each failure. A probe that succeeds does not shorten it, since a rail may fail only under load.
#[derive(Debug, Default)]
pub(super) struct Backoff {
    doublings: u32,
    failed_at: Option<Instant>,
}

impl Backoff {
    pub fn fail(&mut self, doublings: u32, now: Instant) {
        self.doublings =
            if self.is_recent(now) { self.doublings.saturating_add(doublings) } else { doublings - 1 };
        self.failed_at = Some(now);
    }

    pub fn is_over(&self, is_urgent: bool, now: Instant) -> bool {
        let longest = if is_urgent { URGENT_PAUSE } else { LONGEST_PAUSE };
        self.has_passed((FIRST_PAUSE * (1 << self.doublings.min(16))).min(longest), now)
    }

    fn is_recent(&self, now: Instant) -> bool {
        !self.has_passed(FORGOTTEN_AFTER, now)
    }

    fn has_passed(&self, pause: Duration, now: Instant) -> bool {
        self.failed_at.is_none_or(|failed| now >= failed + pause)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Verdict {
    #[default]
    Unknown,
    Works,
    FailedInUse,
    FailedProbe,
}

#[derive(Debug, Default)]
struct RailHealth {
    verdict: Verdict,
    probe_began: Option<Instant>,
    backoff: Backoff,
    has_worked: bool,
    stalled_at: Option<Instant>,
}

#[derive(Debug)]
pub(super) struct Health {
    /// With the best first.
    rails: Vec<(Rail, RailHealth)>,
    /// Enough of those that work to give each NIC one.
    in_use: Vec<Rail>,
    /// Whether the client may not use TCP.
    is_bound: bool,
    /// Holds all rails back when one after another stalls its callers.
    stalls: Backoff,
    turn: usize,
}

impl Health {
    pub fn new(rails: Vec<Rail>, is_bound: bool) -> Self {
        let rails = rails.into_iter().map(|rail| (rail, RailHealth::default())).collect();
        Self { rails, in_use: Vec::new(), is_bound, stalls: Backoff::default(), turn: 0 }
    }

    pub fn in_use(&self) -> &[Rail] {
        &self.in_use
    }

    /// The nearest rails take turns. `distance` is that from the caller's memory to one of our NICs.
    pub fn choose(&mut self, distance: impl Fn(usize) -> Distance) -> Option<Rail> {
        let flaws = |rail: &Rail| (distance(rail.ours), rail.is_far);
        let least = self.in_use.iter().map(flaws).min()?;
        let best: Vec<_> = self.in_use.iter().filter(|rail| flaws(rail) == least).collect();
        self.turn = self.turn.wrapping_add(1);
        Some(*best[self.turn % best.len()])
    }

    /// Whether no rail that is worth having still lacks a verdict.
    pub fn is_settled(&self) -> bool {
        let cover = Cover::from_iter(self.in_use.iter().copied());
        let is_open = self.is_open();
        !self.rails.iter().any(|(rail, health)| is_open(health) && cover.gain(*rail) > 0)
    }

    /// The rail to probe next, if one is due. One that failed is only due if a request came after its pause.
    pub fn due(&self, asked_at: Instant, now: Instant) -> Option<Rail> {
        if !self.is_bound && !self.stalls.is_over(false, asked_at) {
            return None;
        }
        let is_promising =
            |health: &RailHealth| health.probe_began.is_some_and(|began| now < began + HEDGE_AFTER);
        let promising = self.rails.iter().filter(|(_, health)| is_promising(health)).map(|(rail, _)| rail);
        let cover = Cover::from_iter(self.in_use.iter().chain(promising).copied());
        let is_rested = |health: &RailHealth| {
            let is_spare = !self.in_use.is_empty() && !health.has_worked;
            health.verdict != Verdict::Works
                && health.backoff.is_over(self.is_bound && self.in_use.is_empty(), asked_at)
                && (!is_spare || health.backoff.has_passed(SPARE_PAUSE, asked_at))
        };
        let best = |is_due: &dyn Fn(&RailHealth) -> bool| {
            let due = self.rails.iter().filter(|(_, health)| health.probe_began.is_none() && is_due(health));
            cover.best(due.map(|(rail, _)| *rail))
        };
        best(&self.is_open()).or_else(|| best(&is_rested))
    }

    pub fn begin_probe(&mut self, rail: Rail, now: Instant) {
        self.update(rail, |health| health.probe_began = Some(now));
    }

    pub fn end_probe(&mut self, rail: Rail, works: bool, now: Instant) {
        self.update(rail, |health| {
            health.verdict = if works { Verdict::Works } else { Verdict::FailedProbe };
            (health.probe_began, health.has_worked) = (None, health.has_worked || works);
            if !works {
                health.backoff.fail(1, now);
            }
        });
    }

    /// Records that a request failed, and says whether that is news. It `stalled` if the failure took a while to show.
    pub fn fail(&mut self, rail: Rail, stalled: bool, now: Instant) -> bool {
        if !self.rails.iter().any(|(known, health)| *known == rail && health.verdict == Verdict::Works) {
            return false;
        }
        let has_stalled =
            |health: &RailHealth| health.stalled_at.is_some_and(|when| now < when + FORGOTTEN_AFTER);
        if stalled && self.rails.iter().any(|(other, health)| *other != rail && has_stalled(health)) {
            self.stalls.fail(DOUBLINGS_IN_USE, now);
        }
        self.update(rail, |health| {
            (health.verdict, health.stalled_at) =
                (Verdict::FailedInUse, stalled.then_some(now).or(health.stalled_at));
            health.backoff.fail(DOUBLINGS_IN_USE, now);
        });
        true
    }

    /// Has each rail that worked wait for another probe.
    pub fn doubt(&mut self) {
        let working = self.rails.iter_mut().filter(|(_, health)| health.verdict == Verdict::Works);
        working.for_each(|(_, health)| health.verdict = Verdict::Unknown);
        self.in_use.clear();
    }

    /// Whether a rail is owed a probe at once. A client with no other way gives one that failed in use a second chance.
    fn is_open(&self) -> impl Fn(&RailHealth) -> bool {
        let has_hope =
            |(_, health): &(_, RailHealth)| matches!(health.verdict, Verdict::Unknown | Verdict::Works);
        let is_stuck = self.is_bound && !self.rails.iter().any(has_hope);
        move |health| {
            health.verdict == Verdict::Unknown || (is_stuck && health.verdict == Verdict::FailedInUse)
        }
    }

    fn update(&mut self, rail: Rail, change: impl FnOnce(&mut RailHealth)) {
        if let Some((_, health)) = self.rails.iter_mut().find(|(known, _)| *known == rail) {
            change(health);
        }
        let working = self.rails.iter().filter(|(_, health)| health.verdict == Verdict::Works);
        let (working, mut cover) = (Vec::from_iter(working.map(|(rail, _)| *rail)), Cover::default());
        self.in_use.clear();
        while let Some(rail) = cover.best(working.iter().copied()) {
            cover.add(rail);
            self.in_use.push(rail);
        }
    }
}

#[cfg(test)]
#[path = "health_tests.rs"]
mod tests;
