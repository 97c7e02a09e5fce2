//! Versions of models: all ranks publish a training step together, and any reader pulls its own slices of it.
//!
//! A model can be far larger than one timeout allows for. So the work here is cut into steps, and each step is a call.

mod baseline;
mod encoding;
mod loans;
mod manifest;
pub(super) mod publish;
pub(super) mod pull;
mod pulled;
pub(super) mod state;
pub(super) mod versions;
mod view;

pub use manifest::TensorSpec;
pub use publish::{Draft, Publication, PublishOptions};
pub use pull::{Pull, Version};
pub use versions::VersionInfo;

/// Payload that one read or write of a version takes on, so that each part of a large model gets a timeout.
const WAVE_BYTES: u64 = 2 << 30;
/// Bytes that pass through a scratch are cut into parts of at most this size. A wave of them stays within 128 MiB.
const PART_BYTES: u64 = 32 << 20;
const SCRATCH_WAVE_BYTES: u64 = 95 << 20;
/// The unit in which shards are relayed, and checked in their publisher's memory. It is part of the stored format.
const CHUNK_BYTES: u64 = 16 << 20;

/// Cuts items into consecutive groups, each of which closes once it has `limit` bytes.
fn waves<T>(items: &[T], limit: u64, size: impl Fn(&T) -> u64) -> impl Iterator<Item = &[T]> {
    let (counts, mut rest) = (crate::batch::cut(items, limit, 1 << 16, |item| size(item)), items);
    let counts = Vec::from_iter(counts.iter().map(Vec::len));
    counts.into_iter().map(move |count| rest.split_off(..count).unwrap_or_default())
}

/// The room that so many bytes take in a scratch.
fn padded(bytes: u64) -> u64 {
    bytes.next_multiple_of(shardwell_transport::Scratch::ALIGNMENT)
}
