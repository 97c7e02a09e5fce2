use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{GeometryError, Region, invalid};

/// A way of spreading a model over ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum AxisKind {
    /// Data parallel.
    Dp,
    /// Tensor parallel.
    Tp,
    /// Expert parallel.
    Ep,
    /// Pipeline parallel.
    Pp,
}

impl AxisKind {
    /// `dp`, `tp`, `ep` or `pp`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Dp => "dp",
            Self::Tp => "tp",
            Self::Ep => "ep",
            Self::Pp => "pp",
        }
    }
}

impl FromStr for AxisKind {
    type Err = GeometryError;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let known = [Self::Dp, Self::Tp, Self::Ep, Self::Pp];
        let found = known.into_iter().find(|kind| kind.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| invalid!("axis kind {name:?} is not one of dp, tp, ep, pp"))
    }
}

/// One rank's place along one axis of a parallel layout.
///
/// An axis with a `dim` splits the tensor as `torch.chunk` does: every part has the extent divided by
/// `size` and rounded up, until the tensor runs out. An axis without one tells whole tensors apart: copies
/// under `dp` and `tp`, different experts under `ep`, different stages under `pp`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Axis {
    /// Which kind of parallelism this is.
    pub kind: AxisKind,
    /// This rank, from 0.
    pub rank: u32,
    /// The number of ranks.
    pub size: u32,
    /// The dimension that the axis splits. A negative one counts from the end.
    pub dim: Option<i32>,
}

impl Axis {
    /// Rank `rank` of `size` tensor-parallel ranks that split dimension `dim`.
    pub const fn tp(rank: u32, size: u32, dim: i32) -> Self {
        Self { kind: AxisKind::Tp, rank, size, dim: Some(dim) }
    }

    /// Whether the ranks of this axis all hold the same elements.
    pub(crate) fn replicates(&self) -> bool {
        self.dim.is_none() && matches!(self.kind, AxisKind::Dp | AxisKind::Tp)
    }
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} of {}", self.kind.name(), self.rank, self.size)?;
        self.dim.map_or(Ok(()), |dim| write!(f, " along dim {dim}"))
    }
}

/// Checks `axes` against a tensor of `ndim` dimensions, and makes every `dim` count from the front.
pub(crate) fn normalize(axes: &[Axis], ndim: usize) -> Result<Vec<Axis>, GeometryError> {
    let check = |(position, axis): (usize, &Axis)| {
        if axes[..position].iter().any(|earlier| earlier.kind == axis.kind) {
            return Err(invalid!("axis {} is given twice", axis.kind.name()));
        }
        if axis.rank >= axis.size {
            return Err(invalid!("axis {axis}: the rank must be below the size"));
        }
        let dim = axis.dim.map(|dim| if dim < 0 { dim + ndim as i32 } else { dim });
        if dim.is_some_and(|dim| !(0..ndim as i32).contains(&dim)) {
            return Err(invalid!("axis {axis}: the tensor has {ndim} dimensions"));
        }
        Ok(Axis { dim, ..*axis })
    };
    axes.iter().enumerate().map(check).collect()
}

/// The box that normalized `axes` own. Axes that split the same dimension apply in the order given.
pub(crate) fn shard_region(shape: &[u64], axes: &[Axis]) -> Region {
    let mut region = Region::whole(shape);
    for axis in axes {
        let Some(dim) = axis.dim.map(|dim| dim as usize) else { continue };
        let extent = region.shape[dim];
        let chunk = extent.div_ceil(axis.size.into());
        let start = extent.min(chunk * u64::from(axis.rank));
        region.offset[dim] += start;
        region.shape[dim] = chunk.min(extent - start);
    }
    region
}
