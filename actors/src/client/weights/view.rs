//! Boxes of tensors in memory, and how they are cut.

use shardwell_tensor::{DType, Layout, Region, changes::Placement, fp8};
use shardwell_transport::{Float, Memory, Plan};

use super::{PART_BYTES, padded};
use crate::{Result, error::invalid};

/// A box of a tensor, and memory that is arranged like it.
#[derive(Debug)]
pub(super) struct View<'v, A> {
    pub region: Region,
    pub memory: &'v Memory<'v, A>,
    pub first: u64,
    pub layout: Layout,
}

impl<A> Clone for View<'_, A> {
    fn clone(&self) -> Self {
        Self { region: self.region.clone(), layout: self.layout.clone(), ..*self }
    }
}

impl<'v, A> View<'v, A> {
    /// A row-major box at `*next` in the memory. `next` moves past it.
    pub fn packed(memory: &'v Memory<'v, A>, next: &mut u64, dtype: DType, region: &Region) -> Result<Self> {
        let layout = Layout::contiguous(dtype, &region.shape)?;
        let first = std::mem::replace(next, *next + padded(layout.data_len()));
        Ok(Self { region: region.clone(), memory, first, layout })
    }

    pub fn bytes(&self) -> u64 {
        self.layout.data_len()
    }

    /// The part for a box that lies inside its own.
    pub fn narrow(&self, region: Region) -> Result<Self> {
        let (strides, starts) = (self.layout.strides(), region.offset.iter().zip(&self.region.offset));
        let shift =
            starts.zip(strides).map(|((start, origin), stride)| (start - origin) as i64 * stride).sum();
        let layout = Layout::strided(self.layout.dtype(), &region.shape, strides)?;
        Ok(Self { region, memory: self.memory, first: self.first.wrapping_add_signed(shift), layout })
    }

    /// The copy between its elements and their row-major image.
    pub fn plan(&self) -> Result<Plan<'v, A>> {
        let mut plan = Plan::default();
        self.add_to(&mut plan, 0).map(|()| plan)
    }

    /// Like [`plan`](Self::plan), for an image at `offset`.
    pub fn add_to(&self, plan: &mut Plan<'v, A>, offset: u64) -> Result<()> {
        Ok(plan.push(self.memory, self.layout.plan_whole(offset, self.first))?)
    }

    /// Its plan and its type, as an operand of a conversion.
    pub fn floats(&self) -> Result<(Plan<'v, A>, Float)> {
        let dtype = self.layout.dtype();
        Ok((self.plan()?, Float::of(dtype).ok_or_else(|| invalid!("{dtype} cannot be converted"))?))
    }

    pub fn placement(&self) -> Placement<'_> {
        Placement { region: &self.region, layout: &self.layout, first: self.first }
    }

    /// Parts that are small enough for a scratch if an element takes `size` bytes there. They split no block of FP8.
    pub fn parts(&self, size: u64) -> Result<Vec<Self>> {
        let (mut parts, mut left) = (Vec::new(), vec![self.region.clone()]);
        while let Some(mut front) = left.pop() {
            let dims = front.shape.len();
            let grain = |dim: usize| if dim + 2 >= dims { fp8::BLOCK } else { 1 };
            let dim = (0..dims).find(|dim| front.shape[*dim] > grain(*dim));
            let Some(dim) = dim.filter(|_| front.volume().saturating_mul(size) > PART_BYTES) else {
                parts.push(self.narrow(front)?);
                continue;
            };
            let (mut back, half) = (front.clone(), (front.shape[dim] / 2).next_multiple_of(grain(dim)));
            (front.shape[dim], back.offset[dim], back.shape[dim]) =
                (half, back.offset[dim] + half, back.shape[dim] - half);
            left.extend([back, front]);
        }
        Ok(parts)
    }
}
