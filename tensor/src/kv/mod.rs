//! Paged KV caches: how engines lay them out, how their layers are grouped, and the copies for one chunk.

mod format;
mod groups;
mod stack;

pub use format::{KvFormat, Layer, Plane};
pub use groups::{EngineGroup, KernelGroup, KvLayout, ObjectGroup};
pub use stack::Stack;

/// The most tensors that one cache may have, and the most layers.
pub const MAX_LAYERS: usize = 1 << 16;
/// The most tokens in a chunk.
pub const MAX_CHUNK_TOKENS: u64 = 1 << 24;
