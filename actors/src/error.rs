use shardwell_store::Key;
use shardwell_tensor::GeometryError;
use shardwell_transport::TransferError;

/// The result of a call, or of one item of a batch.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. After a failed read the target's contents are undefined.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Nothing is stored under the key.
    #[error("key {0:?} does not exist")]
    NotFound(Key),
    /// The key lacks shards that the read needs, or its staged write is not committed yet.
    #[error("{0}")]
    Incomplete(String),
    /// The model has no such version, or the version no such tensor.
    #[error("{0}")]
    NoVersion(String),
    /// A version was not published, because another rank failed, died or did not come.
    #[error("{0}")]
    Aborted(String),
    /// The call itself is wrong, and repeating it cannot help.
    #[error("{0}")]
    InvalidArgument(String),
    /// The key holds something that a shard cannot join or is being staged with another size, or the step
    /// is already published.
    #[error("{0}")]
    Conflict(String),
    /// The key was looked up recently, and the removal asked to spare such keys.
    #[error("key {0:?} is leased")]
    Leased(Key),
    /// The lease has run out, was released, or was lost with its value after an election.
    #[error("the lease on key {0:?} has ended")]
    LeaseExpired(Key),
    /// A direct transfer's region was released, its endpoint has been replaced, or a version that was published in place has
    /// changed.
    #[error("{0}")]
    Stale(String),
    /// The cluster has no room and cannot make any, or one of its tables is full.
    #[error("{0}")]
    NoSpace(String),
    /// The namespace's quota has no room, and none can be made.
    #[error("{0}")]
    OverQuota(String),
    /// A master or node could not be reached in time. Nothing was changed.
    #[error("{0}")]
    Unavailable(String),
    /// A change was sent, but no answer came in time. It may or may not take effect.
    #[error("{0}")]
    OutcomeUnknown(String),
    /// The other side speaks another protocol.
    #[error("{0}")]
    Incompatible(String),
    /// This process and a server do not accept each other's token or TLS settings.
    #[error("{0}")]
    AccessDenied(String),
    /// The operating system or a GPU refused something.
    #[error("{0}")]
    System(String),
    /// The caller gave up. A change may or may not take effect.
    #[error("the call was interrupted")]
    Interrupted,
    /// The client was closed.
    #[error("the store is closed")]
    Closed,
    /// The client was opened before a fork, and this is the child.
    #[error("this store belongs to the parent process; open a new one after a fork")]
    Forked,
}

impl Error {
    /// For a failure after a change was sent. `Unavailable` would promise that nothing was changed.
    pub(crate) fn after_change(self) -> Self {
        match self {
            Self::Unavailable(cause) => {
                Self::OutcomeUnknown(format!("the change may or may not have been made: {cause}"))
            }
            other => other,
        }
    }

    /// For a failure of a change that a version needs. Without it the version is never published, so nothing is left unknown.
    pub(crate) fn before_publication(self) -> Self {
        if let Self::OutcomeUnknown(cause) = self { Self::Unavailable(cause) } else { self }
    }

    pub(crate) fn mismatched_answer() -> Self {
        Self::Incompatible("a master's answer does not match the request".into())
    }
}

impl From<GeometryError> for Error {
    fn from(error: GeometryError) -> Self {
        match error {
            GeometryError::Invalid(cause) | GeometryError::NotABox(cause) => Self::InvalidArgument(cause),
            GeometryError::Incomplete(cause) => Self::Incomplete(cause),
        }
    }
}

impl From<TransferError> for Error {
    fn from(error: TransferError) -> Self {
        match error {
            TransferError::OutOfBounds => Self::InvalidArgument(error.to_string()),
            TransferError::Stale(cause) => Self::Stale(cause),
            TransferError::Deadline | TransferError::Fabric(_) => Self::Unavailable(error.to_string()),
            TransferError::Io(_) | TransferError::Device(_) | TransferError::CannotPin => {
                Self::System(error.to_string())
            }
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::System(error.to_string())
    }
}

macro_rules! invalid {
    ($($message:tt)*) => { $crate::Error::InvalidArgument(format!($($message)*)) };
}
pub(crate) use invalid;
