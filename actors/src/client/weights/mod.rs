//! Versions of models: all ranks publish a training step together, and any reader pulls its own slices of it.
//!
//! A model can be far larger than one timeout allows for. So the work here is cut into steps, and each step is a call.

mod duplicates;
mod follow;
mod manifest;
mod overlap;
pub(super) mod publish;
pub(super) mod pull;
mod shards;
pub(super) mod versions;

pub use manifest::TensorSpec;
pub use publish::{Draft, PublishOptions};
pub use pull::{Pull, Version};
pub use versions::VersionInfo;

/// Payload that one read or write of a version takes on, so that each part of a large model gets a timeout.
const WAVE_BYTES: u64 = 2 << 30;

/// Cuts items into consecutive groups, each of which closes once it has `limit` bytes.
fn waves<T>(items: &[T], limit: u64, size: impl Fn(&T) -> u64) -> Vec<Vec<&T>> {
    crate::batch::cut(items, limit, 1 << 16, |item| size(item))
}
