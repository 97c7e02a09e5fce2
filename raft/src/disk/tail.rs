//! The newest entries of a log, in memory. A leader reads each back once for every follower, and once to apply it.

use std::collections::VecDeque;

use crate::stored::{LogId, Payload};

const MAX_WEIGHT: u64 = 4 << 20;

/// Their indices have no gaps.
#[derive(Default)]
pub(super) struct Tail {
    entries: VecDeque<(LogId, Payload)>,
    weight: u64,
}

impl Tail {
    pub fn push(&mut self, id: LogId, payload: Payload) {
        if self.entries.back().is_some_and(|(last, _)| last.index + 1 != id.index) {
            *self = Self::default();
        }
        self.weight += payload.weight();
        self.entries.push_back((id, payload));
        while let Some((_, oldest)) = self.entries.pop_front_if(|_| self.weight > MAX_WEIGHT) {
            self.weight -= oldest.weight();
        }
    }

    pub fn get(&self, id: LogId) -> Option<&(LogId, Payload)> {
        let position = id.index.checked_sub(self.entries.front()?.0.index)?;
        self.entries.get(position as usize).filter(|(held, _)| *held == id)
    }
}
