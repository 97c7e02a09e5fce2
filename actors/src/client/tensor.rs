//! Tensors in the caller's memory, and tensors that a read returns.

use shardwell_tensor::{DType, Element, Layout, Origin, Region};
use shardwell_transport::{Alias, Buffer, Memory, ReadOnly, Writable};

use crate::{Result, error::invalid};

/// A strided tensor in borrowed host or GPU memory.
#[derive(Debug)]
pub struct TensorView<'a, A> {
    pub(crate) memory: Memory<'a, A>,
    /// Where in `memory` the first element is.
    pub(super) first: u64,
    pub(super) layout: Layout,
}

/// A tensor that a write takes its elements from.
pub type TensorSource<'a> = TensorView<'a, ReadOnly>;
/// A tensor that a read fills. Calls that share one which was made from a slice take turns.
///
/// Safe code cannot make a second view of its memory:
///
/// ```compile_fail
/// let mut bytes = [0u8; 4];
/// let target = shardwell::Target::from(&mut bytes[..]);
/// let views = (target.reborrow(), target.reborrow());
/// ```
pub type TensorTarget<'a> = TensorView<'a, Writable>;

impl<'a, A> TensorView<'a, A> {
    /// A tensor whose first element is `first` bytes into `memory`.
    pub fn new(memory: Memory<'a, A>, first: u64, layout: Layout) -> Result<Self> {
        let (before, after) = layout.reach();
        if before > first || first.saturating_add(after) > memory.len() {
            return Err(invalid!(
                "a tensor of shape {:?} does not fit its {} bytes",
                layout.shape(),
                memory.len()
            ));
        }
        Ok(Self { memory, first, layout })
    }

    fn row_major(memory: Memory<'a, A>, dtype: DType, shape: &[u64]) -> Result<Self> {
        let layout = Layout::contiguous(dtype, shape)?;
        if layout.data_len() != memory.len() {
            return Err(invalid!("{} elements do not have shape {shape:?}", memory.len() / dtype.size()));
        }
        Self::new(memory, 0, layout)
    }
}

impl<'a> TensorSource<'a> {
    /// A row-major tensor.
    pub fn from_slice<T: Element>(elements: &'a [T], shape: &[u64]) -> Result<Self> {
        Self::row_major(bytemuck::cast_slice::<T, u8>(elements).into(), T::DTYPE, shape)
    }
}

impl<'a> TensorTarget<'a> {
    pub(crate) fn as_source(&self) -> TensorSource<'_> {
        TensorView { memory: self.memory.as_source(), first: self.first, layout: self.layout.clone() }
    }

    /// A row-major tensor.
    pub fn from_slice<T: Element>(elements: &'a mut [T], shape: &[u64]) -> Result<Self> {
        Self::row_major(bytemuck::cast_slice_mut::<T, u8>(elements).into(), T::DTYPE, shape)
    }
}

/// What a tensor read delivered.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The type of the elements.
    pub dtype: DType,
    /// The shape of the whole tensor.
    pub full_shape: Vec<u64>,
    /// The part of it that was read.
    pub region: Region,
    /// The library that it was written from.
    pub origin: Origin,
}

/// A row-major tensor in host memory.
#[derive(Debug)]
#[non_exhaustive]
pub struct Tensor {
    /// Its type, and which part of the stored tensor it is.
    pub info: TensorInfo,
    /// Its elements.
    pub data: Buffer,
}

impl Tensor {
    /// The extent of each dimension.
    pub fn shape(&self) -> &[u64] {
        &self.info.region.shape
    }

    /// The elements, if they are of type `T`.
    pub fn elements<T: Element>(&self) -> Result<&[T]> {
        if T::DTYPE != self.info.dtype {
            return Err(invalid!("the tensor holds {}, not {}", self.info.dtype, T::DTYPE));
        }
        Ok(bytemuck::cast_slice(&self.data))
    }
}
