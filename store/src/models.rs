//! Versions of models. Each is a set of pinned shards under a key prefix of its own, which is never used again.
//!
//! The ranks of a publisher first all enlist in a draft, then write, and stay until it is published in one
//! command. If any of them goes before that the draft fails, so the ranks of two runs never share one.
//! Everything here is a stored format: only append variants.

use std::{
    borrow::Borrow,
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde::{Deserialize, Serialize};

pub use crate::key_format::parse_key;
use crate::{
    Key, Namespace, Ticket,
    key_format::{self, KEY_PREFIX},
    limits::{MAX_NAME_BYTES, MAX_RANKS, MAX_VERSIONS},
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

/// What all ranks of a publisher must agree on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// As [`Namespace::add_to_model`] gives it.
    pub model: String,
    pub step: u64,
    pub ranks: u32,
    /// How many of the model's versions stay once this one is published, itself included.
    pub keep: u32,
}

impl Terms {
    /// What its namespace calls the model.
    pub fn name(&self) -> &str {
        &self.model[key_format::cut(self.model.as_bytes()).map_or(0, |(namespace, _)| namespace.len() + 1)..]
    }

    pub fn check(&self, rank: u32) -> Result<(), String> {
        if !(1..=MAX_NAME_BYTES).contains(&self.name().len()) {
            return Err(format!("a model's name has from 1 to {MAX_NAME_BYTES} bytes"));
        }
        if rank >= self.ranks || self.ranks as usize > MAX_RANKS {
            return Err(format!(
                "there is no rank {rank} of {}; a publisher has at most {MAX_RANKS}",
                self.ranks
            ));
        }
        if self.keep == 0 { Err("at least one version must be kept".into()) } else { Ok(()) }
    }
}

/// Which version of a model a reader wants.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Which {
    /// The one that was published last.
    #[default]
    Latest,
    /// The one with this step.
    Step(u64),
    /// The latest, if its step is above this one.
    After(u64),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    Draft,
    /// `order` rises with each publication.
    Published {
        order: u64,
        tensors: u64,
        bytes: u64,
    },
    /// Was published. Its shards go with its last reader.
    Retired,
    /// A rank enlisted for the same step again, or on other terms.
    Superseded,
    /// A rank died, or the others did not come in time.
    Failed(String),
    /// A rank failed at its work, which begins only after all ranks have enlisted. Since cluster version 2.
    Reported(Failure),
}

/// What a rank says of its own failure.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub rank: u32,
    pub cause: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {}: {}", self.rank, self.cause)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    Enlist {
        terms: Terms,
        rank: u32,
        holder: Ticket,
    },
    /// A rank has written all its shards.
    Finish {
        id: u64,
        rank: u32,
        shards: u64,
    },
    /// Sent by a rank that has seen all ranks finish, and has checked that their shards cover every tensor.
    Publish {
        id: u64,
        tensors: u64,
        bytes: u64,
    },
    Fail {
        id: u64,
        cause: String,
    },
    /// Keeps a version's shards until the ticket is released.
    Open {
        model: String,
        which: Which,
        holder: Ticket,
    },
    Retire(Vec<u64>),
    /// Only clears out the shards of versions that have ended, as every change does.
    Tidy,
    /// Since cluster version 2.
    Report {
        id: u64,
        failure: Failure,
    },
}

/// What clients learn of a version.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub id: u64,
    pub terms: Terms,
    pub state: State,
    pub enlisted: u32,
    pub finished: u32,
    pub shards: u64,
}

/// `None` if there is no such version.
pub type Answer = Result<Option<Summary>, String>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    terms: Terms,
    state: State,
    /// Each with its number of shards, once it has finished. They keep this record, to learn how it ended.
    ranks: BTreeMap<u32, (Ticket, Option<u64>)>,
    /// They keep the shards.
    readers: BTreeSet<Ticket>,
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
        }
    }

    fn is_garbage(&self) -> bool {
        !matches!(self.state, State::Draft | State::Published { .. }) && self.readers.is_empty()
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

    /// The tickets of all ranks and readers.
    pub fn holders(&self) -> impl Iterator<Item = Ticket> {
        self.versions.values().flat_map(|version| {
            version.ranks.values().map(|(holder, _)| *holder).chain(version.readers.iter().copied())
        })
    }

    pub(crate) fn takes_shards(&self, id: u64) -> bool {
        self.versions.get(&id).is_some_and(|version| version.state == State::Draft)
    }

    /// The versions whose shards are due to go.
    pub(crate) fn garbage(&self) -> impl Iterator<Item = u64> {
        self.versions.iter().filter(|(_, version)| version.is_garbage()).map(|(id, _)| *id)
    }

    /// Says that a version of `garbage` has no shards left.
    pub(crate) fn emptied(&mut self, id: u64) {
        if self.versions.get(&id).is_some_and(|version| version.ranks.is_empty()) {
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
            Change::Report { id, mut failure } => {
                if let Some(draft) = self.draft(id) {
                    failure.cause.truncate(failure.cause.floor_char_boundary(MAX_NAME_BYTES));
                    draft.state = State::Reported(failure);
                }
                Some(id)
            }
            Change::Retire(ids) => {
                ids.into_iter().for_each(|id| self.retire(id));
                None
            }
            Change::Tidy => None,
        };
        Ok(id.and_then(|id| Some(self.versions.get(&id)?.summary(id))))
    }

    /// Ends whatever these tickets hold.
    pub(crate) fn release(&mut self, tickets: &BTreeSet<Ticket>) {
        for version in self.versions.values_mut() {
            version.readers.retain(|reader| !tickets.contains(reader));
            for (rank, _) in version.ranks.extract_if(.., |_, (holder, _)| tickets.contains(holder)) {
                if version.state == State::Draft {
                    version.state = State::Failed(format!("rank {rank} died or gave up"));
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

    fn enlist(&mut self, terms: Terms, rank: u32, holder: Ticket) -> Result<u64, String> {
        terms.check(rank)?;
        let mut current = None;
        for (id, version) in
            self.of_model(&terms.model).filter(|(_, version)| version.terms.step == terms.step)
        {
            match (&version.state, version.ranks.get(&rank)) {
                (_, Some((known, _))) if *known == holder => return Ok(id),
                (State::Published { .. }, _) => current = Some(Err("it is already published")),
                (State::Draft, known) => current = Some(Ok((id, known.is_none() && version.terms == terms))),
                _ => {}
            }
        }
        let id = match current.transpose()? {
            Some((id, true)) => id,
            _ if self.versions.len() >= MAX_VERSIONS => {
                return Err(format!("the cluster has {MAX_VERSIONS} versions, which is the limit"));
            }
            stale => {
                if let Some(stale) = stale.and_then(|(id, _)| self.draft(id)) {
                    stale.state = State::Superseded;
                }
                self.revision
            }
        };
        let blank = Version { terms, state: State::Draft, ranks: BTreeMap::new(), readers: BTreeSet::new() };
        self.versions.entry(id).or_insert(blank).ranks.insert(rank, (holder, None));
        Ok(id)
    }

    fn publish(&mut self, id: u64, tensors: u64, bytes: u64) {
        let order = self.revision;
        let Some(draft) = self.draft(id).filter(|draft| draft.summary(id).finished == draft.terms.ranks)
        else {
            return;
        };
        draft.state = State::Published { order, tensors, bytes };
        let Terms { model, keep, .. } = draft.terms.clone();
        let by_order = self.of_model(&model).filter_map(|(id, version)| match version.state {
            State::Published { order, .. } => Some((order, id)),
            _ => None,
        });
        for (_, old) in BTreeSet::from_iter(by_order).into_iter().rev().skip(keep as usize) {
            self.retire(old);
        }
    }

    fn retire(&mut self, id: u64) {
        if let Some(version) =
            self.versions.get_mut(&id).filter(|version| matches!(version.state, State::Published { .. }))
        {
            version.state = State::Retired;
        }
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
