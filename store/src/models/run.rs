//! Tells the ranks of one run of a trainer from those of another. Everything here is a stored format.
//!
//! Runs that have names are told apart exactly. For the others the evidence is time: a process that was started after a
//! rank began to publish is probably part of a restart. The times come from the ranks' own clocks, so wrong ones can
//! delay or refuse a rank, or hide a restart.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Millis, WriterId};

/// Milliseconds since 1970.
pub type UnixMillis = u64;

/// What a rank says of itself when it enters a draft.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entrant {
    pub run: Option<String>,
    /// When its process was started.
    pub born: UnixMillis,
    /// When it began to publish this step.
    pub began: UnixMillis,
    /// How long it would wait for the others.
    pub wait: Millis,
    pub attempt: Attempt,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Attempt {
    /// The rank stays out of a draft that an earlier run may have left.
    First,
    /// No other rank has come to replace that draft, so the rank joins it.
    Insisting,
    /// The rank's last draft has ended under it. It displaces nobody.
    Restarted,
}

/// Who publishes a version.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Provenance {
    run: Option<String>,
    last_born: UnixMillis,
    first_began: UnixMillis,
    last_began: UnixMillis,
    pub(super) wait: Millis,
    /// Of a published version, the highest step that its model had before.
    pub(super) peak: u64,
    /// Of the latest version, each rank's writer. They are expected at the next step.
    pub(super) writers: Vec<WriterId>,
    /// Of a failed draft that is kept for ranks yet to come, the ranks that know.
    pub(super) told: Option<BTreeSet<u32>>,
}

impl Provenance {
    pub(super) fn of(entrant: &Entrant) -> Self {
        Self {
            run: None,
            last_born: entrant.born,
            first_began: entrant.began,
            last_began: entrant.began,
            wait: 0,
            peak: 0,
            writers: Vec::new(),
            told: None,
        }
    }

    pub(super) fn add(&mut self, entrant: &Entrant) {
        self.run = self.run.take().or_else(|| entrant.run.clone());
        self.last_born = self.last_born.max(entrant.born);
        self.first_began = self.first_began.min(entrant.began);
        self.last_began = self.last_began.max(entrant.began);
        self.wait = self.wait.max(entrant.wait);
    }

    /// `None` unless both have a name.
    pub(super) fn is_named_like(&self, entrant: &Entrant) -> Option<bool> {
        Some(self.run.as_ref()? == entrant.run.as_ref()?)
    }

    /// Whether the entrant has another name, or did not exist yet when the last of these ranks began.
    pub(super) fn precedes(&self, entrant: &Entrant) -> bool {
        self.is_named_like(entrant) == Some(false) || entrant.born > self.last_began
    }

    /// Whether one of these ranks was already waiting when the entrant was started.
    pub(super) fn may_be_older_than(&self, entrant: &Entrant) -> bool {
        self.is_named_like(entrant).is_none() && entrant.born > self.first_began
    }

    /// The reverse.
    pub(super) fn may_be_newer_than(&self, entrant: &Entrant) -> bool {
        self.is_named_like(entrant).is_none() && self.last_born > entrant.began
    }
}
