//! The client. A call runs on its caller's task; only the heartbeat, the prefetcher and started puts have actors.
//!
//! `api/` has the public methods. Each makes a [`Call`], which has one deadline, and hands it to the module that does the work.

mod api;
mod blocking;
mod call;
mod config;
mod events;
mod keys;
pub(crate) mod kv;
mod lease;
mod lifetime;
mod opened;
mod read;
mod relocate;
mod routing;
mod targets;
mod tensor;
mod weights;
mod write;

pub use api::Client;
pub use blocking::Blocking;
pub(crate) use call::Call;
pub use config::Config;
pub use events::{Event, EventKind, EventOptions, Events, Location};
pub use keys::{Part, Presence, Removal, Stat};
pub use kv::{KvCache, KvOptions, KvPrefix, Prompt};
pub use lease::Lease;
pub use read::{Get, Got};
pub use routing::{ByTier, HostPrefix, Route};
pub use tensor::{Tensor, TensorInfo, TensorSource, TensorTarget, TensorView};
pub use weights::{Draft, Publication, PublishOptions, Pull, TensorSpec, Version, VersionInfo};
pub use write::{Fill, Put, PutOptions, Shard, Staged, StartedPut, Tier};
