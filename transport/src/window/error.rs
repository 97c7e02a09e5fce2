use crate::TransferError;

#[derive(Debug, thiserror::Error)]
pub enum WindowError {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Full(String),
    #[error("the communicator is closed")]
    Closed,
    #[error(transparent)]
    Transfer(#[from] TransferError),
}
