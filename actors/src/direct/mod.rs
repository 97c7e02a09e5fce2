//! Transfers straight between the memory of two processes, with no master and no store in between.
//!
//! Each process starts an [`Endpoint`] and exposes memory as [`Region`]s. A region's [`Descriptor`] travels by any means,
//! and lets a peer read or write it by a [`Plan`].
//!
//! ```
//! use shardwell::direct::{Descriptor, Endpoint, EndpointConfig, Plan, Reach, Span};
//!
//! let (prefill, decode) = (Endpoint::start(EndpointConfig::default())?, Endpoint::start(EndpointConfig::default())?);
//! let theirs = prefill.allocate(4096, Reach::Read)?;
//! theirs.write_bytes(100, b"hello")?;
//! let descriptor = Descriptor::from_bytes(&theirs.descriptor().to_bytes())?;
//!
//! let (ours, mut plan) = (decode.allocate(5, Reach::Private)?, Plan::default());
//! plan.add(&ours, &descriptor, Span::new(0, 100, 5))?;
//! decode.read(&plan).wait()?;
//! assert_eq!(ours.read_bytes(0, 5)?, b"hello");
//!
//! theirs.release();
//! assert!(matches!(decode.read(&plan).wait(), Err(shardwell::Error::Stale(_))));
//! # Ok::<(), shardwell::Error>(())
//! ```

#[doc(hidden)]
pub mod addresses;
mod checked;
mod config;
mod endpoint;
mod errors;
#[doc(hidden)]
pub mod handover;
mod plan;
mod region;
mod transfer;

pub(crate) use checked::Landing;
pub use config::EndpointConfig;
pub use endpoint::{Endpoint, Moved};
pub use plan::{Plan, Span};
pub use region::{Descriptor, Region};
#[doc(hidden)]
pub use shardwell_transport::direct::Direction;
pub use shardwell_transport::direct::Reach;
pub use transfer::Transfer;
