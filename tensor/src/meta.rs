use serde::{Deserialize, Serialize};

use crate::{
    Axis, DType, GeometryError, Layout, Region, StridedCopy, invalid,
    layout::{check_shape, row_major_strides},
    parallel::{normalize, shard_region},
};

/// The library that a tensor was written from, so that a reader can hand back the same kind.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Origin {
    /// Rust, a plain buffer or another library.
    #[default]
    Other,
    /// PyTorch.
    Torch,
    /// NumPy.
    NumPy,
}

/// Says which elements of which tensor a stored object holds. They are stored row-major.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TensorMeta {
    /// The type of the elements.
    pub dtype: DType,
    /// The shape of the whole tensor.
    pub shape: Vec<u64>,
    /// The part of it that is in this object.
    pub region: Region,
    /// The writer's place in its parallel layout.
    pub axes: Vec<Axis>,
    /// Bytes in the object before the elements.
    pub data_offset: u64,
    /// The writer's library.
    pub origin: Origin,
}

impl TensorMeta {
    /// Describes a shard of shape `local` under `axes`; without axes, a whole tensor.
    ///
    /// Without `full_shape` the splits are taken to be even. Without `offset` they follow [`Axis`].
    pub fn describe(
        dtype: DType,
        local: &[u64],
        axes: &[Axis],
        full_shape: Option<&[u64]>,
        offset: Option<&[u64]>,
    ) -> Result<Self, GeometryError> {
        check_shape(dtype, local)?;
        let axes = normalize(axes, local.len())?;
        let shape = match (full_shape, offset) {
            (Some(shape), _) => shape.to_vec(),
            (None, Some(_)) => return Err(invalid!("a shard with an offset also needs the full shape")),
            (None, None) => axes.iter().fold(local.to_vec(), |mut shape, axis| {
                if let Some(dim) = axis.dim {
                    shape[dim as usize] = shape[dim as usize].saturating_mul(axis.size.into());
                }
                shape
            }),
        };
        check_shape(dtype, &shape)?;
        if shape.len() != local.len() {
            return Err(invalid!("a shard of shape {local:?} cannot be part of a tensor of shape {shape:?}"));
        }
        let region = match offset {
            Some(offset) => Region { offset: offset.to_vec(), shape: local.to_vec() },
            None => shard_region(&shape, &axes),
        };
        if region.shape != local {
            return Err(invalid!(
                "this rank's shard of a tensor of shape {shape:?} has shape {:?}, not {local:?}; \
                 give its offset if the tensor is split in another way",
                region.shape
            ));
        }
        let meta = Self { dtype, shape, region, axes, data_offset: 0, origin: Origin::Other };
        meta.validate(meta.data_len())?;
        Ok(meta)
    }

    /// Bytes of elements in the object.
    pub fn data_len(&self) -> u64 {
        self.region.volume().saturating_mul(self.dtype.size())
    }

    /// Checks a description that came from elsewhere against the size of its object.
    pub fn validate(&self, object_size: u64) -> Result<(), GeometryError> {
        check_shape(self.dtype, &self.shape)?;
        if normalize(&self.axes, self.shape.len())? != self.axes {
            return Err(invalid!("a stored axis has a negative dimension"));
        }
        if !self.region.fits(&self.shape) {
            return Err(invalid!("shard {} lies outside a tensor of shape {:?}", self.region, self.shape));
        }
        if self.data_offset.checked_add(self.data_len()) != Some(object_size) {
            return Err(invalid!("{object_size} bytes do not hold shard {} of {}", self.region, self.dtype));
        }
        Ok(())
    }

    /// Whether both are shards of one tensor under one parallel layout, and so may be joined.
    pub fn same_layout(&self, other: &Self) -> bool {
        let matches = |a: &Axis, b: &Axis| (a.kind, a.size, a.dim) == (b.kind, b.size, b.dim);
        (self.dtype, &self.shape, self.axes.len()) == (other.dtype, &other.shape, other.axes.len())
            && self.axes.iter().all(|a| other.axes.iter().any(|b| matches(a, b)))
    }

    /// Whether two shards of the same layout are the same one.
    pub fn same_shard(&self, other: &Self) -> bool {
        self.region == other.region && self.same_scope(other)
    }

    /// Whether two shards of the same layout claim the same elements.
    pub fn collides(&self, other: &Self) -> bool {
        self.same_scope(other) && self.region.overlaps(&other.region)
    }

    /// The copy of this shard's share of `wanted` into a tensor that holds `wanted` and starts at `memory`.
    pub fn plan_read(&self, wanted: &Region, layout: &Layout, memory: u64) -> Option<StridedCopy> {
        let shared = self.region.intersect(wanted)?;
        let strides = row_major_strides(self.dtype, &self.region.shape);
        let (mut object, mut memory) = (self.data_offset, memory);
        for (dim, start) in shared.offset.iter().enumerate() {
            object += (start - self.region.offset[dim]) * strides[dim];
            memory = memory.wrapping_add_signed((start - wanted.offset[dim]) as i64 * layout.strides()[dim]);
        }
        Some(layout.plan_box(&shared.shape, object, &strides, memory))
    }

    /// The axes that do not split. Shards are joined only with others of the same scope.
    pub(crate) fn scope(&self) -> impl Iterator<Item = &Axis> {
        self.axes.iter().filter(|axis| axis.dim.is_none())
    }

    /// The axes that do not split, in an order that is the same for all shards.
    #[doc(hidden)]
    pub fn sorted_scope(&self) -> Vec<Axis> {
        let mut scope: Vec<_> = self.scope().copied().collect();
        scope.sort_unstable();
        scope
    }

    fn same_scope(&self, other: &Self) -> bool {
        self.scope().all(|axis| other.axes.contains(axis))
    }
}
