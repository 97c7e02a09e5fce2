use serde::{Deserialize, Serialize};
use shardwell_raft::{NotLeader, ProposeError};

/// Why a master did not answer a request.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum MasterError {
    /// Nothing was proposed. The sender finds the leader and asks again.
    NotLeader,
    /// A change was proposed, and this master cannot tell whether it will be committed. The sender asks again.
    OutcomeUnknown,
    /// One of the master's tables is full. A smaller request would fail too.
    LimitReached(String),
    /// The request itself is wrong.
    Invalid(String),
    /// The master has a bug, which it has logged.
    Internal(String),
}

pub(crate) type Answer<T> = Result<T, MasterError>;

impl MasterError {
    pub fn internal(cause: String) -> Self {
        tracing::error!("internal error: {cause}");
        Self::Internal(cause)
    }
}

impl From<NotLeader> for MasterError {
    fn from(NotLeader: NotLeader) -> Self {
        Self::NotLeader
    }
}

impl From<ProposeError> for MasterError {
    fn from(error: ProposeError) -> Self {
        match error {
            ProposeError::NotLeader => Self::NotLeader,
            ProposeError::OutcomeUnknown => Self::OutcomeUnknown,
            ProposeError::Refused(cause) => Self::Invalid(cause),
        }
    }
}
