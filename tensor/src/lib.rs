//! Tensor geometry: element types, layouts, shards, and the planner that turns them into strided copies.
//!
//! Nothing here does I/O or reads a clock, so every result is a function of its arguments.

mod assemble;
pub mod changes;
mod convert;
mod copy;
mod digest;
mod dtype;
mod error;
pub mod fp8;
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
pub use digest::digest;
pub use dtype::{DType, Element};
pub use error::GeometryError;
pub(crate) use error::invalid;
pub use layout::Layout;
pub use meta::{Origin, TensorMeta};
pub use parallel::{Axis, AxisKind};
pub use region::{MAX_DIMS, Region};
pub use tiling::check_tiling;
pub use view::{Index, ViewOp, Window};
