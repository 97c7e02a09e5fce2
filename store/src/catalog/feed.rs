//! The latest changes to keys, in the order of the log.
//!
//! Every master numbers them alike, so a reader can go on at any of them. The feed knows nothing of its readers, and
//! applying a command only adds two references to it.

use std::collections::VecDeque;

use crate::{Entry, NodeId, NodeInfo};

/// What the history may keep alive, on average for each change. Long keys and many shards shorten it.
const BYTES_PER_CHANGE: u64 = 512;

/// A key's entry before and after. At least one is there.
#[derive(Debug)]
pub(super) struct Change {
    pub old: Option<Entry>,
    pub new: Option<Entry>,
}

impl Change {
    pub fn key(&self) -> &[u8] {
        self.new.as_ref().or(self.old.as_ref()).map_or(&[], Entry::key)
    }

    pub fn weight(&self) -> u64 {
        self.old.iter().chain(&self.new).map(weight_of).sum()
    }
}

pub(super) fn weight_of(entry: &Entry) -> u64 {
    (entry.key().len() + entry.found().parts.iter().map(|part| part.encoded_len()).sum::<usize>()) as u64
}

#[derive(Debug)]
pub(super) struct Feed {
    /// The number of the latest change.
    pub last: u64,
    /// The most changes to keep.
    pub limit: u32,
    changes: VecDeque<Change>,
    weight: u64,
    /// Nodes that the catalog has forgotten and the history may still name, each with the last change that can.
    departed: VecDeque<(u64, NodeId, NodeInfo)>,
}

impl Feed {
    pub fn new(last: u64, limit: u32) -> Self {
        Self { last, limit, changes: VecDeque::new(), weight: 0, departed: VecDeque::new() }
    }

    pub fn push(&mut self, change: Change) {
        self.last += 1;
        self.weight += change.weight();
        self.changes.push_back(change);
        self.trim();
    }

    pub fn note_departure(&mut self, node: NodeId, info: NodeInfo) {
        self.departed.push_back((self.last, node, info));
        self.trim();
    }

    pub fn departed(&self, node: NodeId) -> Option<&NodeInfo> {
        self.departed.iter().find(|(_, id, _)| *id == node).map(|(.., info)| info)
    }

    /// The changes after a number, or `None` if the history does not have them all.
    pub fn after(&self, number: u64) -> Option<impl Iterator<Item = (u64, &Change)>> {
        let missed = usize::try_from(self.last.checked_sub(number)?).ok()?;
        Some((number + 1..).zip(self.changes.range(self.changes.len().checked_sub(missed)?..)))
    }

    fn trim(&mut self) {
        let limit = self.limit as usize;
        // The latest change stays whatever it weighs, so that a reader who keeps up misses nothing.
        while (self.changes.len() > limit || self.weight > u64::from(self.limit) * BYTES_PER_CHANGE)
            && self.changes.len() > 1
        {
            self.weight -= self.changes.pop_front().map_or(0, |change| change.weight());
        }
        let forgotten = self.last - self.changes.len() as u64;
        while self.departed.pop_front_if(|(last, ..)| *last <= forgotten).is_some() {}
        if self.departed.len() > limit {
            self.changes.clear();
            self.departed.clear();
            self.weight = 0;
        }
    }
}
