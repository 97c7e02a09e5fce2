//! The memory side of one chunk of one stack, for the write path and the read path.

use std::ops::Range;

use shardwell_tensor::{TensorMeta, kv::Stack};
use shardwell_transport::{Alias, Comb, Plan, TransferError};

use crate::{Result, TensorView, error::invalid};

/// Planes of a stack in the caller's memory. Those that are evenly spaced there share each copy, which keeps a
/// plan as short as the list of blocks.
#[derive(Debug)]
pub(crate) struct Planes<'a, A> {
    stack: &'a Stack,
    /// Each with the positions of its planes in the stack.
    combs: Vec<(Range<u64>, Comb<'a, A>)>,
}

#[derive(Debug)]
pub(crate) struct Pages<'a, A> {
    pub planes: &'a Planes<'a, A>,
    pub blocks: &'a [i64],
}

impl<'a, A> Planes<'a, A> {
    pub fn new(stack: &'a Stack, tensors: &'a [TensorView<'_, A>], layers: &Range<usize>) -> Result<Self> {
        let ((before, after), mut combs) = (stack.page.reach(), Vec::<(Range<u64>, Comb<'a, A>)>::new());
        for (position, (_, plane)) in
            (0..).zip(&stack.planes).filter(|(_, (layer, _))| layers.contains(layer))
        {
            let tensor = &tensors[plane.tensor];
            let start = tensor.first.wrapping_add_signed(plane.offset).wrapping_sub(before);
            let tooth = tensor.memory.part(start, before + after)?;
            let last = combs.last_mut().filter(|(positions, _)| positions.end == position);
            match last.and_then(|(positions, comb)| comb.extend(&tooth).then_some(positions)) {
                Some(positions) => positions.end += 1,
                None => combs.push((position..position + 1, tooth.into())),
            }
        }
        Ok(Self { stack, combs })
    }
}

impl<'a, A> Pages<'a, A> {
    pub fn shard(&self) -> &'a TensorMeta {
        &self.planes.stack.shard
    }

    /// The bytes of the blocks that are not left out.
    pub fn bytes(&self) -> u64 {
        let Planes { stack, combs } = self.planes;
        let planes: u64 = combs.iter().map(|(positions, _)| positions.end - positions.start).sum();
        let blocks = self.blocks.iter().filter(|block| **block >= 0).count() as u64;
        planes * blocks * (stack.page.data_len() / stack.page.shape()[0])
    }

    /// The copies to or from a stored shard, for the heads that it shares with this rank.
    pub fn plan(&self, stored: &TensorMeta) -> Result<Plan<'a, A>> {
        let Planes { stack, combs } = self.planes;
        if !stack.matches(stored) {
            return Err(invalid!(
                "a stored chunk is {} {:?}, which is not this cache's",
                stored.dtype,
                stored.shape
            ));
        }
        let (mut plan, mut result, stride) =
            (Plan::default(), Ok::<_, TransferError>(()), Stack::plane_stride(stored));
        stack.plan(stored, self.blocks, stack.page.reach().0, &mut |copy| {
            for (positions, comb) in combs {
                if result.is_ok() {
                    result = plan.push_comb(comb, positions.start * stride, stride, &copy);
                }
            }
        });
        Ok(result.map(|()| plan)?)
    }
}
