//! What the requests of one transfer have in common, whatever their path.

use std::sync::{Arc, atomic::AtomicBool};

use tokio::time::Instant;

use super::{Core, Leg, Path, messages::Answer, peer::Peer, portions::Portion, unexpected};
use crate::TransferError;

pub(super) struct Terms {
    pub core: Arc<Core>,
    pub legs: Arc<Vec<Leg>>,
    pub direction: Direction,
    pub deadline: Instant,
    pub may_have_written: AtomicBool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// What one request came to, if not an error.
pub(super) enum Outcome {
    Moved,
    /// The peer's clock was past the deadline that it was given.
    Late,
}

pub(super) fn conclude(
    terms: &Terms,
    peer: &Peer,
    answer: Answer,
    path: Path,
    portion: &Portion,
) -> Result<Outcome, TransferError> {
    match answer {
        Answer::Done => {
            terms.core.count(path, portion.len);
            Ok(Outcome::Moved)
        }
        Answer::Late => Ok(Outcome::Late),
        other => Err(refusal(peer, other)),
    }
}

pub(super) fn refusal(peer: &Peer, answer: Answer) -> TransferError {
    match answer {
        Answer::Stale => TransferError::Stale(format!("a region at {:?} has been released", peer.address)),
        Answer::Failed(cause) => TransferError::Device(format!("at {:?}: {cause}", peer.address)),
        _ => unexpected(),
    }
}
