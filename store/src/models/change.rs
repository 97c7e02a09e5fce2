//! What ranks and readers ask of the versions, and what they learn. Everything here but [`Summary`] is a stored format:
//! only append variants.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{reliance::Needs, run::Entrant};
use crate::{
    Ticket, key_format,
    limits::{MAX_NAME_BYTES, MAX_RANKS},
};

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
    /// A rank failed, and the other ranks of its run need not try again. Since cluster version 2.
    Reported(Failure),
    /// Was published, until a shard went with its last replica. Since cluster version 2.
    Lost {
        order: u64,
    },
}

impl State {
    /// Its place in the order of publication, while it counts among the versions that a model keeps.
    pub fn order(&self) -> Option<u64> {
        match self {
            Self::Published { order, .. } | Self::Lost { order } => Some(*order),
            _ => None,
        }
    }
}

/// Why a rank will not do its part.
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
    /// [`Enter`](Self::Enter), as cluster version 1 has it.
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
    /// A rank joins its run's draft of a step. No answer means that it should ask again. Since cluster version 2.
    Enter {
        terms: Terms,
        rank: u32,
        holder: Ticket,
        entrant: Entrant,
    },
    /// Since cluster version 2.
    Lose(u64),
    /// A rank says what its shards need beside themselves: before it writes, and again after. Since cluster version 2.
    Rely {
        id: u64,
        rank: u32,
        needs: Needs,
    },
}

impl Change {
    /// The nearest change that cluster version 1 has.
    pub fn for_version_1(self) -> Self {
        match self {
            Self::Report { id, failure } => Self::Fail { id, cause: failure.to_string() },
            Self::Enter { terms, rank, holder, .. } => Self::Enlist { terms, rank, holder },
            Self::Lose(id) => Self::Retire(vec![id]),
            // It has no answer, which tells the rank.
            Self::Rely { .. } => Self::Tidy,
            older => older,
        }
    }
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
    /// The highest step that the model had before this one.
    pub peak: u64,
    /// Of a delta, the bytes that its changes take.
    pub changed: u64,
}

/// `None` if there is no such version.
pub type Answer = Result<Option<Summary>, String>;
