//! Tensor geometry: element types, layouts, shards, and the planner that turns them into strided copies.
//!
//! Nothing here does I/O or reads a clock, so every result is a function of its arguments.

mod assemble;
mod convert;
mod copy;
mod dtype;
pub mod kv;
mod layout;
mod meta;
mod parallel;
mod region;
mod tiling;
mod view;

pub use assemble::{Assembly, Selection, Slice, assemble};
pub use convert::{Converter, converter};
pub use copy::{Dim, StridedCopy};
pub use dtype::{DType, Element};
pub use layout::Layout;
pub use meta::{Origin, TensorMeta};
pub use parallel::{Axis, AxisKind};
pub use region::Region;
pub use tiling::check_tiling;
pub use view::{Index, ViewOp, Window};

/// The most dimensions that a tensor may have.
pub const MAX_DIMS: usize = 32;

/// Why a tensor, shard or selection was refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum GeometryError {
    /// The request contradicts itself or the stored tensor.
    #[error("{0}")]
    Invalid(String),
    /// The stored shards do not hold all the elements asked for.
    #[error("{0}")]
    Incomplete(String),
    /// A chain of views is valid, but what it shows cannot be read as one box.
    #[error("{0}")]
    NotABox(String),
}

macro_rules! invalid {
    ($($message:tt)*) => { $crate::GeometryError::Invalid(format!($($message)*)) };
}
pub(crate) use invalid;
