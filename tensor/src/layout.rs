use crate::{DType, Dim, GeometryError, MAX_DIMS, StridedCopy, invalid, region::volume};

/// How a tensor lies in the caller's memory.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layout {
    dtype: DType,
    shape: Vec<u64>,
    strides: Vec<i64>,
}

impl Layout {
    /// A row-major tensor without gaps.
    pub fn contiguous(dtype: DType, shape: &[u64]) -> Result<Self, GeometryError> {
        check_shape(dtype, shape)?;
        let strides = row_major_strides(dtype, shape).into_iter().map(|stride| stride as i64).collect();
        Ok(Self { dtype, shape: shape.to_vec(), strides })
    }

    /// A tensor with any strides, in bytes. They may be negative or zero.
    pub fn strided(dtype: DType, shape: &[u64], strides: &[i64]) -> Result<Self, GeometryError> {
        check_shape(dtype, shape)?;
        if strides.len() != shape.len() {
            return Err(invalid!("a shape of {} dimensions has {} strides", shape.len(), strides.len()));
        }
        let reach = |(extent, stride): (&u64, &i64)| extent.saturating_mul(stride.unsigned_abs());
        if shape.iter().zip(strides).map(reach).fold(0, u64::saturating_add) > MAX_BYTES * 2 {
            return Err(invalid!("strides {strides:?} reach past any address space"));
        }
        Ok(Self { dtype, shape: shape.to_vec(), strides: strides.to_vec() })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The extent of each dimension.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// Bytes between neighbours along each dimension.
    pub fn strides(&self) -> &[i64] {
        &self.strides
    }

    /// Bytes of data, not counting gaps.
    pub fn data_len(&self) -> u64 {
        volume(&self.shape) * self.dtype.size()
    }

    /// How many bytes the tensor reaches before its first element's address, and how many from there on.
    pub fn reach(&self) -> (u64, u64) {
        if self.data_len() == 0 {
            return (0, 0);
        }
        let (mut before, mut after) = (0, self.dtype.size());
        for (extent, stride) in self.shape.iter().zip(&self.strides) {
            *(if *stride < 0 { &mut before } else { &mut after }) += (extent - 1) * stride.unsigned_abs();
        }
        (before, after)
    }

    /// Whether two elements may share an address, as in a broadcast view. Such a tensor cannot be filled.
    pub fn may_overlap(&self) -> bool {
        let mut dims: Vec<_> = self.strides.iter().map(|s| s.unsigned_abs()).zip(&self.shape).collect();
        dims.retain(|(_, extent)| **extent > 1);
        dims.sort_unstable();
        let mut reach = self.dtype.size();
        self.data_len() > 0
            && dims.into_iter().any(|(stride, extent)| {
                let overlaps = stride < reach;
                reach += stride * (extent - 1);
                overlaps
            })
    }

    /// The copy between this tensor, whose first element is at `memory`, and its row-major image at `object`.
    pub fn plan_whole(&self, object: u64, memory: u64) -> StridedCopy {
        self.plan_box(&self.shape, object, &row_major_strides(self.dtype, &self.shape), memory)
    }

    pub(crate) fn plan_box(
        &self,
        shape: &[u64],
        object: u64,
        object_strides: &[u64],
        memory: u64,
    ) -> StridedCopy {
        let dims = shape.iter().zip(object_strides).zip(&self.strides);
        let dims = dims.map(|((&count, &object_stride), &memory_stride)| Dim {
            count,
            object_stride,
            memory_stride,
        });
        StridedCopy { object, memory, run: self.dtype.size(), dims: dims.collect() }.simplified()
    }
}

/// Keeps every offset and stride far from overflow.
const MAX_BYTES: u64 = 1 << 56;

pub(crate) fn check_shape(dtype: DType, shape: &[u64]) -> Result<(), GeometryError> {
    if shape.len() > MAX_DIMS {
        return Err(invalid!("a tensor has {} dimensions; the limit is {MAX_DIMS}", shape.len()));
    }
    if shape.iter().fold(dtype.size(), |bytes, extent| bytes.saturating_mul(*extent.max(&1))) > MAX_BYTES {
        return Err(invalid!("a {dtype} tensor of shape {shape:?} is larger than any memory"));
    }
    Ok(())
}

pub(crate) fn row_major_strides(dtype: DType, shape: &[u64]) -> Vec<u64> {
    let mut strides = vec![dtype.size(); shape.len()];
    for dim in (1..shape.len()).rev() {
        strides[dim - 1] = strides[dim] * shape[dim].max(1);
    }
    strides
}
