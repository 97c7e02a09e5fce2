//! Chooses which of our NICs talks to which of a node's.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

/// How long a rail that failed is the last choice, and how long a node that none reached is left to TCP.
const SHUNNED_FOR: Duration = Duration::from_secs(30);

/// Our NIC and theirs, by position.
pub(super) type Rail = (usize, u8);

/// What is known of the rails to one node.
#[derive(Debug, Default)]
pub struct Rails(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    failures: BTreeMap<Rail, Instant>,
    given_up: Option<Instant>,
    turn: usize,
}

impl Rails {
    /// Says whether that is news.
    pub fn give_up(&self) -> bool {
        self.0.lock().given_up.replace(Instant::now()).is_none_or(|before| before.elapsed() >= SHUNNED_FOR)
    }

    pub fn is_given_up(&self) -> bool {
        self.0.lock().given_up.is_some_and(|when| when.elapsed() < SHUNNED_FOR)
    }

    /// Says whether that is news.
    pub(super) fn fail(&self, rail: Rail) -> bool {
        self.0
            .lock()
            .failures
            .insert(rail, Instant::now())
            .is_none_or(|before| before.elapsed() >= SHUNNED_FOR)
    }

    /// The best take turns. `near` says of each of our NICs whether it is on the memory's NUMA node.
    pub(super) fn choose(&self, near: &[bool], theirs: u8) -> Option<Rail> {
        let state = &mut *self.0.lock();
        state.failures.retain(|_, when| when.elapsed() < SHUNNED_FOR);
        let flaws = |rail @ (our, their): Rail| {
            let shares_a_nic =
                state.failures.keys().filter(|failed| failed.0 == our || failed.1 == their).count();
            // Clusters with several rails wire each NIC to those of the same number.
            let crosses =
                our % usize::from(theirs) != usize::from(their) && usize::from(their) % near.len() != our;
            (state.failures.get(&rail), shares_a_nic, !near[our], crosses)
        };
        let all = || (0..near.len()).flat_map(|our| (0..theirs).map(move |their| (our, their)));
        let least = all().map(flaws).min()?;
        let best: Vec<_> = all().filter(|rail| flaws(*rail) == least).collect();
        state.turn = state.turn.wrapping_add(1);
        Some(best[state.turn % best.len()])
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn near_and_healthy_rails_take_turns() {
        let rails = Rails::default();
        let used = |near: &[bool], theirs| {
            Vec::from_iter(BTreeSet::from_iter((0..8).filter_map(|_| rails.choose(near, theirs))))
        };
        assert_eq!(used(&[false; 2], 2), [(0, 0), (1, 1)]);
        assert_eq!(used(&[false, true, true], 3), [(1, 1), (2, 2)]);
        assert_eq!(
            (used(&[false], 2), used(&[], 2), used(&[true], 0)),
            (vec![(0, 0), (0, 1)], vec![], vec![])
        );
        assert_eq!([rails.fail((1, 1)), rails.fail((1, 1))], [true, false]);
        assert_eq!(used(&[false, true], 2), [(0, 0)]);
        rails.fail((0, 0));
        assert_eq!(used(&[false, true], 2), [(1, 0)]);
    }
}
