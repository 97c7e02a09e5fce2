//! Versions of models. Each is a set of pinned shards under a key prefix of its own, which is never used again.
//!
//! The ranks of a publisher first all enter a draft, then write, and stay until it is published in one command. If any
//! of them goes before that, the draft fails.

mod bases;
mod change;
mod drafts;
mod reliance;
mod run;

use std::{
    borrow::Borrow,
    collections::{BTreeMap, BTreeSet},
    fmt,
};

pub use change::{Answer, Change, Failure, State, Summary, Terms, Which};
pub use reliance::{Needs, Reliance};
pub use run::{Attempt, Entrant, Provenance, UnixMillis};
use serde::{Deserialize, Serialize};

pub use crate::key_format::parse_key;
use crate::{
    Key, Namespace, Ticket,
    key_format::KEY_PREFIX,
    limits::{MAX_NAME_BYTES, MAX_RANKS},
};

/// What the keys of one version's shards start with.
pub fn key_prefix(id: u64) -> Vec<u8> {
    [KEY_PREFIX, &id.to_be_bytes()].concat()
}

/// The key of a rank's `number`th shard.
pub fn shard_key(id: u64, rank: u32, number: u32, namespace: &Namespace, tensor: &[u8]) -> Key {
    [&key_prefix(id), &rank.to_be_bytes()[..], &number.to_be_bytes(), namespace.borrow(), &[0], tensor]
        .concat()
        .into()
}

/// The key of a part that several ranks hold, and any one of them writes. `digest` stands for its place in the tensor.
pub fn shared_key(id: u64, digest: u64, namespace: &Namespace, tensor: &[u8]) -> Key {
    // No rank's number has the highest bit.
    shard_key(id, (digest >> 32) as u32 | 1 << 31, digest as u32, namespace, tensor)
}

/// Set in the id under which readers keep copies of a version's bytes for each other. No version's own id has it.
pub(crate) const RELAYED: u64 = 1 << 63;

/// The key of such a copy. Since cluster version 2.
pub fn relay_key(id: u64, namespace: &Namespace, name: &[u8]) -> Key {
    shard_key(id | RELAYED, 0, 0, namespace, name)
}

/// The version that a key is a relayed copy of.
pub fn relayed_version(key: &[u8]) -> Option<u64> {
    parse_key(key)?.0.checked_sub(RELAYED)
}

pub fn check_run(name: &str) -> Result<(), String> {
    match name.len() {
        1..=MAX_NAME_BYTES => Ok(()),
        _ => Err(format!("a run's name has from 1 to {MAX_NAME_BYTES} bytes")),
    }
}

/// A stored format.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    terms: Terms,
    state: State,
    /// Each with its number of shards, once it has finished. They keep this record, to learn how it ended.
    ranks: BTreeMap<u32, (Ticket, Option<u64>)>,
    /// They keep the shards.
    readers: BTreeSet<Ticket>,
    /// Since cluster version 2, so a snapshot has it in a record of its own.
    #[serde(skip)]
    pub(crate) provenance: Option<Provenance>,
    /// Likewise.
    #[serde(skip)]
    pub(crate) reliance: Option<Reliance>,
}

/// It shows what the version's own record holds.
impl fmt::Debug for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { terms, state, ranks, readers, .. } = self;
        f.debug_struct("Version")
            .field("terms", terms)
            .field("state", state)
            .field("ranks", ranks)
            .field("readers", readers)
            .finish()
    }
}

#[derive(Debug, Clone, Default)]
pub struct Models {
    pub(crate) versions: BTreeMap<u64, Version>,
    /// Rises with every change that a publisher or a waiting reader could be waiting for. Ids come from it.
    pub(crate) revision: u64,
}

impl Version {
    fn summary(&self, id: u64) -> Summary {
        let finished = || self.ranks.values().filter_map(|(_, shards)| *shards);
        Summary {
            id,
            terms: self.terms.clone(),
            state: self.state.clone(),
            enlisted: self.ranks.len() as u32,
            finished: finished().count() as u32,
            shards: finished().fold(0, u64::saturating_add),
            peak: self.provenance.as_ref().map_or(0, |provenance| provenance.peak),
            changed: self.reliance.as_ref().map_or(0, Reliance::changed),
        }
    }

    fn is_published(&self) -> bool {
        matches!(self.state, State::Published { .. })
    }

    /// Whether it has failed, and is kept for ranks that do not know yet.
    fn awaits_ranks(&self) -> bool {
        self.provenance.as_ref().is_some_and(|provenance| provenance.told.is_some())
    }

    fn is_in_use(&self) -> bool {
        matches!(self.state, State::Draft | State::Published { .. }) || !self.readers.is_empty()
    }
}

/// The published version that a reader would get, among those of one model.
pub fn choose<'a>(versions: impl Iterator<Item = (u64, &'a Terms, &'a State)>, which: Which) -> Option<u64> {
    let mut published = versions.filter_map(|(id, terms, state)| match state {
        State::Published { order, .. } => Some((*order, terms.step, id)),
        _ => None,
    });
    let chosen = match which {
        Which::Latest => published.max(),
        Which::Step(wanted) => published.find(|(_, step, _)| *step == wanted),
        Which::After(known) => published.max().filter(|(_, step, _)| *step > known),
    };
    chosen.map(|(.., id)| id)
}

impl Models {
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// Every version, or those of one model.
    pub fn summaries(&self, model: Option<&str>) -> Vec<Summary> {
        let chosen = self
            .versions
            .iter()
            .filter(|(_, version)| model.is_none_or(|model| version.terms.model == model));
        chosen.map(|(id, version)| version.summary(*id)).collect()
    }

    pub fn terms(&self, id: u64) -> Option<&Terms> {
        self.versions.get(&id).map(|version| &version.terms)
    }

    pub(crate) fn summary(&self, id: u64) -> Option<Summary> {
        self.versions.get(&id).map(|version| version.summary(id))
    }

    /// The tickets of all ranks and readers.
    pub fn holders(&self) -> impl Iterator<Item = Ticket> {
        self.versions.values().flat_map(|version| {
            version.ranks.values().map(|(holder, _)| *holder).chain(version.readers.iter().copied())
        })
    }

    pub(crate) fn takes_shards(&self, id: u64) -> bool {
        self.versions.get(&id).is_some_and(|version| version.state == State::Draft)
    }

    /// Whether relayed copies of a version would still be cleared out with it.
    pub(crate) fn takes_copies(&self, id: u64) -> bool {
        self.versions.get(&id).is_some_and(|version| version.state != State::Draft)
    }

    /// The versions whose shards are due to go.
    pub(crate) fn garbage(&self) -> impl Iterator<Item = u64> {
        let (bases, unused) =
            (self.bases(), self.versions.iter().filter(|(_, version)| !version.is_in_use()));
        unused.map(|(id, _)| *id).filter(move |id| !bases.contains(id))
    }

    /// Says that a version of `garbage` has no shards left.
    pub(crate) fn emptied(&mut self, id: u64) {
        let is_needed = |version: &Version| {
            !version.ranks.is_empty() || version.awaits_ranks() || version.state.order().is_some()
        };
        if self.versions.get(&id).is_some_and(|version| !is_needed(version)) {
            self.versions.remove(&id);
        }
    }

    /// Repeating a change is harmless.
    pub(crate) fn apply(&mut self, change: Change) -> Answer {
        if !matches!(change, Change::Open { .. } | Change::Tidy) {
            self.revision += 1;
        }
        let id = match change {
            Change::Enlist { terms, rank, holder } => Some(self.enlist(terms, rank, holder)?),
            Change::Enter { terms, rank, holder, entrant } => self.enter(terms, rank, holder, &entrant)?,
            Change::Open { model, which, holder } => self.open(&model, which, holder)?,
            Change::Finish { id, rank, shards } => {
                if let Some((_, count)) = self.draft(id).and_then(|draft| draft.ranks.get_mut(&rank)) {
                    *count = Some(shards);
                }
                Some(id)
            }
            Change::Publish { id, tensors, bytes } => {
                self.publish(id, tensors, bytes);
                Some(id)
            }
            Change::Fail { id, cause } => {
                if let Some(draft) = self.draft(id) {
                    draft.state = State::Failed(cause[..cause.floor_char_boundary(MAX_NAME_BYTES)].into());
                }
                Some(id)
            }
            Change::Report { id, failure } => {
                self.report(id, failure);
                Some(id)
            }
            Change::Lose(id) => {
                if let Some(version) = self.versions.get_mut(&id)
                    && let State::Published { order, .. } = version.state
                {
                    version.state = State::Lost { order };
                }
                None
            }
            Change::Rely { id, rank, needs } => {
                self.rely(id, rank, needs);
                Some(id)
            }
            Change::Retire(ids) => {
                ids.into_iter().for_each(|id| self.retire(id));
                None
            }
            Change::Tidy => None,
        };
        Ok(id.and_then(|id| self.summary(id)))
    }

    /// Ends whatever these tickets hold.
    pub(crate) fn release(&mut self, tickets: &BTreeSet<Ticket>) {
        for version in self.versions.values_mut() {
            version.readers.retain(|reader| !tickets.contains(reader));
            for (rank, _) in version.ranks.extract_if(.., |_, (holder, _)| tickets.contains(holder)) {
                if version.state == State::Draft {
                    version.state = State::Failed(format!("rank {rank} died or gave up"));
                    self.revision += 1;
                } else if version.state.order().is_some()
                    && version.reliance.as_ref().is_some_and(|of| of.needs_rank(rank))
                {
                    version.state = State::Retired;
                    self.revision += 1;
                }
            }
        }
    }

    fn of_model<'a>(&'a self, model: &'a str) -> impl Iterator<Item = (u64, &'a Version)> {
        self.versions
            .iter()
            .filter(move |(_, version)| version.terms.model == model)
            .map(|(id, version)| (*id, version))
    }

    fn draft(&mut self, id: u64) -> Option<&mut Version> {
        self.versions.get_mut(&id).filter(|version| version.state == State::Draft)
    }

    fn retire(&mut self, id: u64) {
        let Some(version) = self.versions.get_mut(&id) else { return };
        if version.state.order().is_some() {
            version.state = State::Retired;
        }
        version.provenance.iter_mut().for_each(|provenance| provenance.told = None);
    }

    /// A ticket whose answer was lost may come to hold two versions, and releases both.
    fn open(&mut self, model: &str, which: Which, holder: Ticket) -> Result<Option<u64>, String> {
        let id =
            choose(self.of_model(model).map(|(id, version)| (id, &version.terms, &version.state)), which);
        if let Some(version) = id.and_then(|id| self.versions.get_mut(&id)) {
            if version.readers.len() >= MAX_RANKS {
                return Err(format!("it has {MAX_RANKS} readers, which is the limit"));
            }
            version.readers.insert(holder);
        }
        Ok(id)
    }
}
