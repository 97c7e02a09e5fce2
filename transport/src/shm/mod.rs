//! The same-host path: a node hands its memfd over a Unix socket, and the client copies with the CPU.

mod copier;
mod handover;
mod runs;

pub(crate) use copier::HostCopier;
pub use handover::{Attachment, Door, Visitors, host_identity};
