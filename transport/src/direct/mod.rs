//! Transfers between the exposed regions of two processes, with no master and no segment.
//!
//! Only a region's own process ever writes to it, whichever side asked. So a release waits for nobody else, and a
//! write can be held to a time on the receiver's own clock.
//!
//! | Peers | Path |
//! |---|---|
//! | On one host, GPU to GPU | The receiver maps the sender's memory, and copies |
//! | On one host otherwise | The sender lends its pages to a pipe, and the receiver copies them out |
//! | Elsewhere | The store's RDMA and TCP paths |

mod channel;
mod checked;
mod clock;
mod core;
mod descriptor;
mod exposure;
mod job;
mod leg;
mod mapped;
mod messages;
mod peer;
mod pipe;
mod portions;
mod regions;
mod request;
mod server;
mod sharing;
mod state;
mod streamed;

pub use checked::{Landing, MAX_DIGESTED_BYTES, MAX_DIGESTS};
pub use descriptor::{Descriptor, Reach};
pub use exposure::Exposure;
pub use job::{Failure, Job};
pub use leg::Leg;
pub(crate) use regions::Uses;
pub use request::Direction;
pub use state::{Path, Responder, Settings, State};

pub use self::core::Core;

fn unexpected() -> crate::TransferError {
    crate::codec::malformed("the answer does not match the request").into()
}

/// Runs what may hold a thread for long, such as a call of a GPU's driver.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> std::io::Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(std::io::Error::other)
}
