//! The refusals that a retry cannot mend.

use std::io;

/// Whether an error means that the peer and this process do not accept each other's credentials.
pub fn is_denied(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<Denied>() || cause.is::<Forbidden>())
}

/// Whether the peer knows the token, and its grant does not allow this. Such an error [`is_denied`] too.
pub fn is_forbidden(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<Forbidden>())
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Forbidden(String);

pub(super) fn forbidden(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, Forbidden(message))
}

/// Apart from the system's own refusals, such as a firewall's, which may pass.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Denied(String);

pub(crate) fn denied(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, Denied(message.into()))
}

/// Whether an error means that trying the same peer again is pointless.
pub fn is_incompatible(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::Unsupported
}

pub(super) fn incompatible(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, message)
}
