/// Why a tensor, shard or selection was refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum GeometryError {
    /// The request contradicts itself or the stored tensor.
    #[error("{0}")]
    Invalid(String),
    /// The stored shards do not hold all the elements asked for.
    #[error("{0}")]
    Incomplete(String),
    /// A chain of views is valid, but what it shows cannot be read as one box.
    #[error("{0}")]
    NotABox(String),
}

macro_rules! invalid {
    ($($message:tt)*) => { $crate::GeometryError::Invalid(format!($($message)*)) };
}
pub(crate) use invalid;
