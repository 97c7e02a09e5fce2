//! Moves bytes: memory segments, buffer pools, and one module for each path between them.
//!
//! All of Shardwell's `unsafe` code is here, apart from the Python binding's pointer boundary.
#![allow(unsafe_code)]

// The shared test code in `golden/` names this crate as the others do.
#[cfg(test)]
extern crate self as shardwell_transport;

mod access;
mod allocator;
mod buffer;
pub mod codec;
mod compute;
mod cuda;
pub mod direct;
pub mod disk;
mod engine;
pub mod fork;
#[cfg(test)]
#[path = "../../golden/check.rs"]
mod golden;
#[cfg(test)]
mod golden_tests;
pub mod host;
mod journal;
mod mapping;
mod memory;
mod memory_file;
pub mod net;
mod owner;
mod pages;
mod plan;
mod pointers;
mod pool;
pub mod rdma;
mod segment;
pub mod shm;
pub mod tcp;
mod threads;
pub mod window;

pub use access::Access;
pub use allocator::Allocator;
pub use buffer::Buffer;
pub use compute::{FP8_SCRATCH_BYTES, Float, Rows, Scratch, Task};
pub use cuda::{Fence, prepare_gpu, wait_for_unpinning};
pub use engine::Engine;
pub use journal::{Journal, SlotRecord};
pub use memory::{After, Alias, Memory, Place, ReadOnly, Source, Target, Writable};
pub use memory_file::MemoryFile;
pub use owner::Owner;
pub use plan::{Comb, Placed, Plan};
pub use pointers::{Classifier, GpuWait, Registry};
pub use segment::Segment;

/// Why bytes could not be moved.
#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    #[error("{0}")]
    Io(#[from] std::io::Error),
    #[error("{0}")]
    Device(String),
    /// RDMA failed, and the node may well be fine.
    #[error("{0}")]
    Fabric(String),
    /// A direct transfer's region was released, or its endpoint is gone.
    #[error("{0}")]
    Stale(String),
    #[error("CUDA cannot pin host memory")]
    CannotPin,
    #[error("a copy reaches outside its buffer")]
    OutOfBounds,
    #[error("the deadline passed during a copy")]
    Deadline,
}
