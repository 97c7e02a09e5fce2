//! Says what a failure of the transport means to the caller of a direct transfer.

use std::io::ErrorKind;

use shardwell_transport::{TransferError, direct::Failure, net};

use crate::Error;

pub(super) fn of_peer(address: &str, error: TransferError) -> Error {
    let named = |cause: &dyn std::fmt::Display| format!("the peer at {address:?}: {cause}");
    match error {
        TransferError::Io(cause) if cause.kind() == ErrorKind::Interrupted => Error::Interrupted,
        TransferError::Io(cause) if net::is_denied(&cause) => Error::AccessDenied(named(&cause)),
        TransferError::Io(cause)
            if net::is_incompatible(&cause) || cause.kind() == ErrorKind::InvalidData =>
        {
            Error::Incompatible(named(&cause))
        }
        TransferError::Io(cause) => Error::Unavailable(named(&cause)),
        TransferError::Fabric(cause) => Error::Unavailable(named(&format_args!("RDMA: {cause}"))),
        TransferError::Deadline => {
            Error::Unavailable(format!("the peer at {address:?} did not finish in time"))
        }
        other => other.into(),
    }
}

pub(super) fn of_job(Failure { error, peer, may_have_written }: Failure) -> Error {
    let error = match (peer, error) {
        (Some(address), error) => of_peer(&address, error),
        (None, TransferError::Io(cause)) if cause.kind() == ErrorKind::Interrupted => Error::Interrupted,
        (None, TransferError::Deadline) => {
            Error::Unavailable("the GPU's earlier work did not end in time".into())
        }
        (None, error) => error.into(),
    };
    match error {
        Error::Unavailable(cause) if may_have_written => {
            Error::OutcomeUnknown(format!("any part of the write may have landed: {cause}"))
        }
        other => other,
    }
}
