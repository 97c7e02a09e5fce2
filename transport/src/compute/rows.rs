//! Converts rows to and from FP8 with a scale for each. The rows stay where they are, however scattered, and only their
//! FP8 form takes a scratch.

use std::sync::Once;

use shardwell_tensor::{Dim, StridedCopy, fp8::ROW_SCALE_BYTES};
use tokio::time::Instant;

use super::{
    Scratch,
    step::{Float, Operation, Step},
};
use crate::{Access, Alias, Engine, Plan, ReadOnly, TransferError, Writable, cuda, engine::in_real_time};

/// Callers close a scratch to further rows at this size. With the last ones it then mostly fits a pooled 64 MiB.
pub const FP8_SCRATCH_BYTES: u64 = 48 << 20;
/// The rows of one step, at most.
const STEP_ROWS: u64 = 256;

/// Rows of floats in the caller's memory.
#[derive(Debug)]
pub struct Rows<'a, A> {
    /// Between that memory and all of the rows' gapless image.
    pub plan: Plan<'a, A>,
    pub float: Float,
    /// Elements in a row.
    pub width: u32,
}

/// Rows, and the offset of their FP8 form in a scratch.
type PlacedRows<'r, 'a, A> = (u64, &'r Rows<'a, A>);

impl<A: Access> Rows<'_, A> {
    /// The bytes of their FP8 form.
    pub fn fp8_len(&self) -> u64 {
        self.plan.len().checked_div(self.row_bytes()).unwrap_or(0) * self.fp8_row_bytes()
    }

    fn row_bytes(&self) -> u64 {
        u64::from(self.width) * self.float.size()
    }

    fn fp8_row_bytes(&self) -> u64 {
        u64::from(self.width) + ROW_SCALE_BYTES
    }

    /// Whether steps on that GPU, or else on the host, can take the rows where they lie.
    fn are_in_reach(&self, gpu: Option<u32>) -> bool {
        let (row, size) = (self.row_bytes(), self.float.size());
        let suits = |dim: &Dim| {
            dim.object_stride.is_multiple_of(row) && dim.memory_stride.unsigned_abs().is_multiple_of(size)
        };
        self.plan.steps().iter().all(|crate::plan::Step { copy, place }| {
            (place.gpu() == gpu && copy.memory.is_multiple_of(size) && copy.dims.iter().all(suits))
                && (copy.run.is_multiple_of(row) && copy.object.is_multiple_of(row))
        })
    }

    /// Adds the steps for a copy of whole rows. The FP8 form of all rows begins at the address `fp8`.
    fn cut(&self, copy: &StridedCopy, fp8: u64, steps: &mut Vec<Step>) {
        let row = self.row_bytes();
        let in_run = Dim { count: copy.run / row, object_stride: row, memory_stride: row as i64 };
        let mut around = copy.clone();
        around.dims.extend(Some(in_run).filter(|dim| dim.count > 1));
        // A step takes the innermost two dimensions, as far as they have no gaps in the image.
        let mut take = |stride: u64, longest: u64| match around.dims.last().copied() {
            Some(dim) if dim.object_stride == stride && dim.count <= longest => {
                around.dims.pop().unwrap_or(dim)
            }
            _ => Dim { count: 1, object_stride: stride, memory_stride: 0 },
        };
        let inner = take(row, STEP_ROWS);
        let outer = take(inner.count * row, u64::MAX);
        let (pitch, extra) = (outer.memory_stride as u64, inner.memory_stride as u64);
        let (from_type, to_type, groups) = (self.float, self.float, STEP_ROWS / inner.count);
        let like = Step { pitch, extra, count: self.width, from_type, to_type, ..Step::default() };
        around.for_each_outer(around.dims.len(), &mut |object, memory| {
            for first in (0..outer.count).step_by(groups as usize) {
                let (object, wide) = outer.advance(object, memory, first);
                let narrow = fp8 + object / row * self.fp8_row_bytes();
                let (operation, from, to) = match A::FILLS_MEMORY {
                    true => (Operation::DequantizeRows, narrow, wide),
                    false => (Operation::QuantizeRows, wide, narrow),
                };
                let rows = (groups.min(outer.count - first) * inner.count) as u32;
                steps.push(Step { operation, from, to, rows, inner: inner.count as u32, ..like });
            }
        });
    }
}

impl Engine {
    /// Room for the FP8 form of all these rows, with the offset of each. It is on their GPU, if that can convert them and has
    /// the room.
    pub fn scratch_for<'r, 'a, A: Access>(
        &self,
        all: impl Iterator<Item = &'r Rows<'a, A>>,
    ) -> Result<(Scratch, Vec<PlacedRows<'r, 'a, A>>), TransferError> {
        static WARNING: Once = Once::new();
        let mut end = 0u64;
        let place = |rows: &'r Rows<'a, A>| {
            let start = end.next_multiple_of(Scratch::ALIGNMENT);
            end = start + rows.fp8_len();
            (start, rows)
        };
        let all: Vec<_> = all.map(place).collect();
        let gpu = all.iter().flat_map(|(_, rows)| rows.plan.steps()).find_map(|step| step.place.gpu());
        let able = gpu
            .filter(|_| all.iter().all(|(_, rows)| rows.are_in_reach(gpu)))
            .filter(|gpu| cuda::can_compute(*gpu));
        let scratch = self.scratch(able, end)?;
        if scratch.source().gpu() != gpu {
            let cause = if able.is_some() { "has no room" } else { "cannot convert these tensors" };
            WARNING
                .call_once(|| tracing::warn!("the CPU converts KV to and from FP8, since the GPU {cause}"));
        }
        Ok((scratch, all))
    }

    /// Fills a scratch [for them](Self::scratch_for) with the FP8 form of the rows.
    pub fn quantize_rows(
        &self,
        scratch: &mut Scratch,
        all: &[PlacedRows<'_, '_, ReadOnly>],
        deadline: Instant,
    ) -> Result<(), TransferError> {
        self.convert_rows(scratch, all, deadline)
    }

    /// The reverse of [`quantize_rows`](Self::quantize_rows).
    pub fn dequantize_rows(
        &self,
        scratch: &Scratch,
        all: &[PlacedRows<'_, '_, Writable>],
        deadline: Instant,
    ) -> Result<(), TransferError> {
        self.convert_rows(scratch, all, deadline)
    }

    /// If the rows are read, nothing else may use the scratch.
    fn convert_rows<A: Access>(
        &self,
        scratch: &Scratch,
        all: &[PlacedRows<'_, '_, A>],
        deadline: Instant,
    ) -> Result<(), TransferError> {
        Self::wait_for_gpus(&Vec::from_iter(all.iter().map(|(_, rows)| (&rows.plan).into())), deadline)?;
        let (room, mut steps, mut bytes) = (scratch.source(), Vec::new(), 0);
        for (offset, rows) in all {
            let (fp8, len) = (room.part(*offset, rows.fp8_len())?.address(), rows.plan.len());
            let is_outside = |step: &crate::plan::Step| step.copy.object_end() > len;
            if rows.width == 0
                || !len.is_multiple_of(rows.row_bytes())
                || rows.plan.steps().iter().any(is_outside)
            {
                return Err(TransferError::OutOfBounds);
            } else if rows.are_in_reach(room.gpu()) {
                rows.plan.steps().iter().for_each(|step| rows.cut(&step.copy, fp8, &mut steps));
                bytes += len;
            } else if room.gpu().is_none() {
                self.convert_through_image(rows, fp8, deadline)?;
            } else {
                return Err(TransferError::OutOfBounds);
            }
        }
        match room.gpu() {
            // SAFETY: the steps stay within the rows and the scratch, which are borrowed, aligned and on this GPU.
            Some(ordinal) => drop(unsafe { cuda::run_steps(ordinal, &steps, in_real_time(deadline)) }?),
            // SAFETY: as above, on the host.
            None => drop(self.map(&steps, bytes, |step| unsafe { step.run_on_host() })),
        }
        Ok(())
    }

    /// For rows that steps cannot reach. `fp8` is the address of their part of a scratch on the host.
    fn convert_through_image<A: Access>(
        &self,
        rows: &Rows<'_, A>,
        fp8: u64,
        deadline: Instant,
    ) -> Result<(), TransferError> {
        let (image, mut steps) = (self.scratch(None, rows.plan.len())?, Vec::new());
        let copy = || self.run_on_scratch(&image, &[(&rows.plan).into()], deadline);
        rows.cut(&StridedCopy::contiguous(0, image.source().address(), rows.plan.len()), fp8, &mut steps);
        if !A::FILLS_MEMORY {
            copy()?;
        }
        // SAFETY: the steps stay within the image, which is ours alone, and the caller's part of its scratch.
        self.map(&steps, rows.plan.len(), |step| unsafe { step.run_on_host() });
        if A::FILLS_MEMORY { copy() } else { Ok(()) }
    }
}
