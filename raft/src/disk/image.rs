use std::collections::BTreeMap;

use super::{Change, LogState};
use crate::stored::{LogId, Payload};

/// What a log's changes add up to. `T` is an entry's payload, or where to find it.
#[derive(Debug, Clone)]
pub(super) struct Image<T> {
    pub state: LogState,
    pub entries: BTreeMap<u64, (LogId, T)>,
}

impl<T> Default for Image<T> {
    fn default() -> Self {
        Self { state: LogState::default(), entries: BTreeMap::new() }
    }
}

impl<T> Image<T> {
    pub fn apply(&mut self, change: Change, keep: impl FnOnce(Payload) -> T) {
        match change {
            Change::Identity(identity) => self.state.identity = Some(identity),
            Change::Vote(vote) => self.state.vote = Some(vote),
            Change::Append(id, payload) => drop(self.entries.insert(id.index, (id, keep(payload)))),
            Change::Truncate(index) => drop(self.entries.split_off(&index)),
            Change::Purge(id) => {
                self.entries = self.entries.split_off(&id.index.saturating_add(1));
                self.state.purged = self.state.purged.max(Some(id));
            }
        }
        self.state.last = self.entries.last_key_value().map(|(_, (id, _))| *id).or(self.state.purged);
    }
}
