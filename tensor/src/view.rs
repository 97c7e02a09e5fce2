//! Follows a chain of torch's view operations over a row-major tensor, and finds the box that it shows.

use crate::{
    DType, GeometryError, Layout, MAX_DIMS, Origin, Region, Slice, StridedCopy, TensorMeta, invalid,
    layout::{check_shape, row_major_strides},
    region::volume,
};

/// One of torch's view operations, with its rules for negative numbers. One with several outputs names the
/// output that is taken.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names are torch's")]
pub enum ViewOp {
    Narrow {
        dim: i64,
        start: i64,
        length: i64,
    },
    /// `select`, or one output of `unbind`.
    Select {
        dim: i64,
        index: i64,
    },
    Index(Vec<Index>),
    Split {
        size: i64,
        dim: i64,
        output: i64,
    },
    SplitSizes {
        sizes: Vec<i64>,
        dim: i64,
        output: i64,
    },
    Chunk {
        chunks: i64,
        dim: i64,
        output: i64,
    },
    Transpose(i64, i64),
    /// `t()` or `T`: all dimensions in reverse.
    Reverse,
    Permute(Vec<i64>),
    Contiguous,
    /// `reshape` or `view`.
    Reshape(Vec<i64>),
    Flatten {
        start: i64,
        end: i64,
    },
    Unsqueeze(i64),
    /// The given dimensions, or all.
    Squeeze(Option<Vec<i64>>),
}

/// One item between square brackets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Index {
    /// A number, which drops its dimension.
    At(i64),
    /// A slice with a step of 1.
    Slice(Slice),
    /// `None`.
    NewAxis,
    /// `...`.
    Ellipsis,
}

/// A box of a tensor, seen with its dimensions permuted and perhaps some dropped.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Window {
    pub region: Region,
    /// The shape of the view.
    pub shape: Vec<u64>,
    /// The dimension of the tensor that each of the view's walks, if it has more than one element.
    walks: Vec<Option<usize>>,
}

/// Counted in elements.
#[derive(Debug, Clone, Copy)]
struct Axis {
    extent: u64,
    stride: u64,
}

struct View {
    offset: u64,
    axes: Vec<Axis>,
}

fn not_a_box(cause: &str) -> GeometryError {
    GeometryError::NotABox(format!("the view is not a box of its tensor: {cause}"))
}

/// A position among `count`, where a negative one counts from the end.
fn wrap(what: &str, index: i64, count: u64) -> Result<u64, GeometryError> {
    let position = if index < 0 { count.checked_add_signed(index) } else { Some(index as u64) };
    position
        .filter(|position| *position < count)
        .ok_or_else(|| invalid!("{what} {index} is not among {count}"))
}

impl Window {
    /// What `chain` shows of a row-major tensor of this shape.
    pub fn of(shape: &[u64], chain: &[ViewOp]) -> Result<Self, GeometryError> {
        check_shape(DType::U8, shape)?;
        let strides = row_major_strides(DType::U8, shape);
        let axes = shape.iter().zip(&strides).map(|(&extent, &stride)| Axis { extent, stride }).collect();
        let mut view = View { offset: 0, axes };
        for op in chain {
            view.apply(op)?;
            if view.axes.len() > MAX_DIMS {
                return Err(invalid!("a view has more than {MAX_DIMS} dimensions"));
            }
        }
        if view.axes.len() > shape.len() {
            return Err(not_a_box("it has more dimensions"));
        }
        let mut window = Self {
            region: Region::whole(&vec![0; shape.len()]),
            shape: view.extents(),
            walks: vec![None; view.axes.len()],
        };
        if volume(&window.shape) == 0 {
            return Ok(window);
        }
        let Region { offset, shape: extents } = &mut window.region;
        for dim in 0..shape.len() {
            (offset[dim], extents[dim]) = (view.offset / strides[dim] % shape[dim], 1);
        }
        for (axis, walks) in view.axes.iter().zip(&mut window.walks).filter(|(axis, _)| axis.extent > 1) {
            let fits =
                |dim: &usize| strides[*dim] == axis.stride && offset[*dim] + axis.extent <= shape[*dim];
            let dim =
                (0..shape.len()).find(fits).ok_or_else(|| not_a_box("it merges or regroups dimensions"))?;
            (extents[dim], *walks) = (axis.extent, Some(dim));
        }
        Ok(window)
    }

    /// The memory of a tensor that has the view's shape, as a tensor of the box's.
    pub fn arrange(&self, target: &Layout) -> Result<Layout, GeometryError> {
        if target.shape() != self.shape {
            return Err(invalid!("the view has shape {:?}, and its target {:?}", self.shape, target.shape()));
        }
        let mut strides = vec![0; self.region.shape.len()];
        for (dim, stride) in self.walks.iter().zip(target.strides()) {
            dim.iter().for_each(|dim| strides[*dim] = *stride);
        }
        Layout::strided(target.dtype(), &self.region.shape, &strides)
    }

    /// The copy of one row-major shard's share into a target with these strides. All of it counts elements.
    pub fn plan_elements(
        &self,
        shard: Region,
        strides: &[i64],
        first: u64,
    ) -> Result<Option<StridedCopy>, GeometryError> {
        let (target, rank) =
            (self.arrange(&Layout::strided(DType::U8, &self.shape, strides)?)?, self.region.shape.len());
        if (shard.offset.len(), shard.shape.len()) != (rank, rank) {
            return Err(invalid!(
                "a shard at {:?} of shape {:?} does not have {rank} dimensions",
                shard.offset,
                shard.shape
            ));
        }
        check_shape(DType::U8, &shard.shape)?;
        let (shape, axes) = Default::default();
        let meta = TensorMeta {
            dtype: DType::U8,
            shape,
            region: shard,
            axes,
            data_offset: 0,
            origin: Origin::Other,
        };
        Ok(meta.plan_read(&self.region, &target, first).filter(|copy| !copy.is_empty()))
    }
}

impl View {
    fn apply(&mut self, op: &ViewOp) -> Result<(), GeometryError> {
        match *op {
            ViewOp::Narrow { dim, start, length } => {
                let (dim, extent) = self.axis(dim)?;
                let first = if start < 0 { extent.checked_add_signed(start) } else { Some(start as u64) };
                let first = first.filter(|first| length >= 0 && first + length as u64 <= extent);
                let first = first
                    .ok_or_else(|| invalid!("{length} elements from {start} are not within {extent}"))?;
                self.narrow(dim, first, length as u64);
            }
            ViewOp::Select { dim, index } => self.select(self.axis(dim)?.0, index)?,
            ViewOp::Index(ref items) => self.index(items)?,
            ViewOp::Split { size, dim, output } => {
                let (dim, extent) = self.axis(dim)?;
                if size < 0 || (size == 0 && extent > 0) {
                    return Err(invalid!("an extent of {extent} cannot be split by {size}"));
                }
                self.take_part(dim, size as u64, extent.div_ceil(size.max(1) as u64).max(1), output)?;
            }
            ViewOp::Chunk { chunks, dim, output } => {
                let (dim, extent) = self.axis(dim)?;
                let chunks = u64::try_from(chunks).ok().filter(|chunks| *chunks > 0);
                let chunks = chunks.ok_or_else(|| invalid!("the number of chunks must be above zero"))?;
                let size = extent.div_ceil(chunks);
                self.take_part(dim, size, if size == 0 { chunks } else { extent.div_ceil(size) }, output)?;
            }
            ViewOp::SplitSizes { ref sizes, dim, output } => {
                let ((dim, extent), output) =
                    (self.axis(dim)?, wrap("output", output, sizes.len() as u64)? as usize);
                if sizes.iter().try_fold(0u64, |sum, size| sum.checked_add((*size).try_into().ok()?))
                    != Some(extent)
                {
                    return Err(invalid!("sizes {sizes:?} do not add up to {extent}"));
                }
                self.narrow(dim, sizes[..output].iter().sum::<i64>() as u64, sizes[output] as u64);
            }
            ViewOp::Transpose(a, b) => {
                let (a, b) = (self.dim(a)?, self.dim(b)?);
                if a != b {
                    self.axes.swap(a, b);
                }
            }
            ViewOp::Reverse => self.axes.reverse(),
            ViewOp::Permute(ref order) => {
                let dims = order.iter().map(|dim| Ok(self.axis(*dim)?.0)).collect::<Result<Vec<_>, _>>()?;
                if dims.len() != self.axes.len() || (0..dims.len()).any(|dim| !dims.contains(&dim)) {
                    return Err(invalid!("{order:?} is not an order of {} dimensions", self.axes.len()));
                }
                self.axes = dims.into_iter().map(|dim| self.axes[dim]).collect();
            }
            ViewOp::Contiguous if matches!(self.blocks()[..], [] | [Axis { stride: 1, .. }]) => {}
            ViewOp::Contiguous => return Err(not_a_box("`contiguous` makes a copy")),
            ViewOp::Reshape(ref shape) => self.reshape(&infer_shape(shape, volume(&self.extents()))?)?,
            ViewOp::Flatten { start, end } => {
                let (start, end, mut shape) = (self.dim(start)?, self.dim(end)?, self.extents());
                if start > end {
                    return Err(invalid!("flatten starts after its end"));
                }
                let merged = shape.drain(start..shape.len().min(end + 1)).product();
                shape.insert(start, merged);
                self.reshape(&shape)?;
            }
            ViewOp::Unsqueeze(dim) => {
                let dim = wrap("dimension", dim, self.axes.len() as u64 + 1)?;
                self.axes.insert(dim as usize, Axis { extent: 1, stride: 0 });
            }
            ViewOp::Squeeze(ref dims) => {
                let named = dims.iter().flatten().map(|dim| self.dim(*dim)).collect::<Result<Vec<_>, _>>()?;
                let mut chosen = (0..).map(|dim| dims.is_none() || named.contains(&dim));
                self.axes.retain(|axis| chosen.next() == Some(false) || axis.extent != 1);
            }
        }
        Ok(())
    }

    fn extents(&self) -> Vec<u64> {
        self.axes.iter().map(|axis| axis.extent).collect()
    }

    /// A dimension that exists, and its extent.
    fn axis(&self, dim: i64) -> Result<(usize, u64), GeometryError> {
        wrap("dimension", dim, self.axes.len() as u64)
            .map(|dim| (dim as usize, self.axes[dim as usize].extent))
    }

    /// For the operations that let a 0-dim tensor pass for one with a dimension.
    fn dim(&self, dim: i64) -> Result<usize, GeometryError> {
        wrap("dimension", dim, self.axes.len().max(1) as u64).map(|dim| dim as usize)
    }

    fn narrow(&mut self, dim: usize, start: u64, length: u64) {
        let axis = &mut self.axes[dim];
        // Only an empty view can overflow it, and its offset is never used.
        self.offset = self.offset.wrapping_add(start.wrapping_mul(axis.stride));
        axis.extent = length;
    }

    fn select(&mut self, dim: usize, index: i64) -> Result<(), GeometryError> {
        self.narrow(dim, wrap("index", index, self.axes[dim].extent)?, 1);
        self.axes.remove(dim);
        Ok(())
    }

    fn take_part(&mut self, dim: usize, size: u64, parts: u64, output: i64) -> Result<(), GeometryError> {
        let start = wrap("output", output, parts)? * size;
        self.narrow(dim, start, size.min(self.axes[dim].extent - start));
        Ok(())
    }

    fn index(&mut self, items: &[Index]) -> Result<(), GeometryError> {
        let named = items.iter().filter(|item| matches!(item, Index::At(_) | Index::Slice(_))).count();
        let skipped = self.axes.len().checked_sub(named);
        let skipped = skipped.filter(|_| items.iter().filter(|item| **item == Index::Ellipsis).count() < 2);
        let (skipped, mut dim) =
            (skipped.ok_or_else(|| invalid!("too many indices for {} dimensions", self.axes.len()))?, 0);
        for item in items {
            match item {
                Index::At(index) => self.select(dim, *index)?,
                Index::Slice(slice) => {
                    let (start, length) = slice.within(self.axes[dim].extent);
                    self.narrow(dim, start, length);
                    dim += 1;
                }
                Index::NewAxis => {
                    self.axes.insert(dim, Axis { extent: 1, stride: 0 });
                    dim += 1;
                }
                Index::Ellipsis => dim += skipped,
            }
        }
        Ok(())
    }

    /// The dimensions with those merged that continue each other, innermost last. None if it is empty.
    fn blocks(&self) -> Vec<Axis> {
        let (mut blocks, empty) = (Vec::<Axis>::new(), volume(&self.extents()) == 0);
        for axis in self.axes.iter().filter(|axis| axis.extent > 1 && !empty) {
            match blocks.last_mut().filter(|outer| outer.stride == axis.stride * axis.extent) {
                Some(outer) => *outer = Axis { extent: outer.extent * axis.extent, ..*axis },
                None => blocks.push(*axis),
            }
        }
        blocks
    }

    fn reshape(&mut self, shape: &[u64]) -> Result<(), GeometryError> {
        let mut blocks = self.blocks();
        self.axes = shape.iter().map(|&extent| Axis { extent, stride: 0 }).collect();
        for axis in self.axes.iter_mut().rev().filter(|axis| axis.extent > 1) {
            let Some(block) = blocks.pop() else { break };
            if block.extent % axis.extent != 0 {
                return Err(not_a_box("reshaping it makes a copy"));
            }
            axis.stride = block.stride;
            let rest = Axis { extent: block.extent / axis.extent, stride: block.stride * axis.extent };
            blocks.extend((rest.extent > 1).then_some(rest));
        }
        Ok(())
    }
}

/// Resolves the one extent that may be -1.
fn infer_shape(shape: &[i64], elements: u64) -> Result<Vec<u64>, GeometryError> {
    let known: Vec<u64> = shape.iter().filter_map(|extent| (*extent).try_into().ok()).collect();
    let open = elements.checked_div(volume(&known)).filter(|_| shape.len() == known.len() + 1);
    let resolve = |extent: &i64| if *extent == -1 { open } else { (*extent).try_into().ok() };
    let resolved =
        shape.iter().map(resolve).collect::<Option<Vec<_>>>().filter(|shape| volume(shape) == elements);
    let resolved = resolved.ok_or_else(|| invalid!("{elements} elements cannot have shape {shape:?}"))?;
    check_shape(DType::U8, &resolved).map(|()| resolved)
}
