//! The memory side of one chunk of one stack, for the write path and the read path.

use std::ops::Range;

use shardwell_tensor::{TensorMeta, kv::Stack};
use shardwell_transport::{Alias, Comb, Float, Memory, Plan, Rows, TransferError};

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
        let ((before, after), mut planes) = (stack.page.reach(), Self { stack, combs: Vec::new() });
        for (position, (_, plane)) in
            (0..).zip(&stack.planes).filter(|(_, (layer, _))| layers.contains(layer))
        {
            let tensor = &tensors[plane.tensor];
            let start = tensor.first.wrapping_add_signed(plane.offset).wrapping_sub(before);
            planes.add(position, tensor.memory.part(start, before + after)?);
        }
        Ok(planes)
    }

    fn add(&mut self, position: u64, tooth: Memory<'a, A>) {
        let last = self.combs.last_mut().filter(|(positions, _)| positions.end == position);
        match last.and_then(|(positions, comb)| comb.extend(&tooth).then_some(positions)) {
            Some(positions) => positions.end += 1,
            None => self.combs.push((position..position + 1, tooth.into())),
        }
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
        planes * self.plane_bytes(stack)
    }

    /// The same for one plane, in this or another form of the stack.
    fn plane_bytes(&self, form: &Stack) -> u64 {
        let blocks = self.blocks.iter().filter(|block| **block >= 0).count() as u64;
        blocks * (form.page.data_len() / form.page.shape()[0])
    }

    /// Its heads, by plane, block and slot, without the planes and blocks that are left out.
    pub fn rows(&self) -> Result<Rows<'a, A>> {
        let stack = self.planes.stack;
        let (float, width) = (Float::of(stack.page.dtype()), u32::try_from(stack.page.shape()[3]).ok());
        let (float, width) = float.zip(width).ok_or_else(|| invalid!("these KV tensors have no FP8 form"))?;
        let blocks: Vec<_> = self.blocks.iter().copied().filter(|block| *block >= 0).collect();
        let plan = self.plan_with(&stack.shard, &blocks, self.plane_bytes(stack), |_, earlier| earlier)?;
        Ok(Rows { plan, float, width })
    }

    /// The planes and blocks of the FP8 form of its [rows](Self::rows), which lies in `scratch` from `start` on.
    pub fn in_scratch<'s>(
        &self,
        fp8: &'s Stack,
        scratch: &'s Memory<'_, A>,
        start: u64,
    ) -> Result<(Planes<'s, A>, Vec<i64>)> {
        let (mut planes, len) = (Planes { stack: fp8, combs: Vec::new() }, self.plane_bytes(fp8));
        for (number, position) in
            (0..).zip(self.planes.combs.iter().flat_map(|(positions, _)| positions.clone()))
        {
            planes.add(position, scratch.part(start + number * len, len)?);
        }
        let mut numbers = 0..;
        let renumbered = |block: &i64| if *block < 0 { -1 } else { numbers.next().unwrap_or(-1) };
        Ok((planes, self.blocks.iter().map(renumbered).collect()))
    }

    /// The copies to or from a stored shard, for the heads that it shares with this rank.
    pub fn plan(&self, stored: &TensorMeta) -> Result<Plan<'a, A>> {
        if !self.planes.stack.matches(stored) {
            return Err(invalid!(
                "a stored chunk is {} {:?}, which is not this cache's",
                stored.dtype,
                stored.shape
            ));
        }
        self.plan_with(stored, self.blocks, Stack::plane_stride(stored), |position, _| position)
    }

    /// Planes are `stride` apart in the object. `place` picks a plane's place there from its position in the stack, and the
    /// number of these planes that come before it.
    fn plan_with(
        &self,
        stored: &TensorMeta,
        blocks: &[i64],
        stride: u64,
        place: impl Fn(u64, u64) -> u64,
    ) -> Result<Plan<'a, A>> {
        let Planes { stack, combs } = self.planes;
        let (mut plan, mut result) = (Plan::default(), Ok::<_, TransferError>(()));
        stack.plan(stored, blocks, stack.page.reach().0, &mut |copy| {
            let mut earlier = 0;
            for (positions, comb) in combs {
                if result.is_ok() {
                    result = plan.push_comb(comb, place(positions.start, earlier) * stride, stride, &copy);
                }
                earlier += positions.end - positions.start;
            }
        });
        Ok(result.map(|()| plan)?)
    }
}
