//! Saves and restores an engine's paged KV cache by token ids, or the engine's own hashes, and block ids.

mod cache;
mod fill;
mod known;
pub(crate) mod load;
pub(crate) mod lookup;
mod model;
mod names;
mod pages;
pub(super) mod route;
pub(crate) mod save;

pub use cache::{KvCache, KvOptions};
pub(super) use known::KnownModels;
pub use load::KvPrefix;
pub use lookup::KvHit;
pub use model::{KvModel, Prompt, SHARED_MODEL_PREFIX, chunk_hashes};
pub use names::{HashedPrompt, KvNames};
pub(super) use pages::Pages;

/// Adds up the bytes of each chunk's stacks, unless one of them failed.
fn by_chunk(
    chunks: std::ops::Range<usize>,
    stacks: impl Iterator<Item = (usize, crate::Result<u64>)>,
) -> Vec<crate::Result<u64>> {
    let mut results = vec![Ok(0); chunks.len()];
    for (chunk, bytes) in stacks {
        let result = &mut results[chunk - chunks.start];
        if let Ok(so_far) = *result {
            *result = bytes.map(|bytes| so_far + bytes);
        }
    }
    results
}
