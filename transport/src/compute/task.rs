//! What can be computed on tensors, and how that is cut into steps.

use shardwell_tensor::{Region, fp8};

use super::step::{Float, Operation, Step};
use crate::{Plan, ReadOnly, TransferError, Writable};

/// The elements of one step of a conversion, and the bytes of one of a digest.
const CONVERTED: u64 = 32 << 10;
const DIGESTED: u64 = 128 << 10;

/// One computation. Each operand is the plan between a tensor in memory and its row-major image.
#[derive(Debug)]
pub struct Task<'a> {
    kind: Kind,
    /// Each with the size of its elements.
    pub(super) inputs: Vec<(Plan<'a, ReadOnly>, u64)>,
    pub(super) outputs: Vec<(Plan<'a, Writable>, u64)>,
}

#[derive(Debug)]
enum Kind {
    Convert(Float, Float),
    Quantize(Float, Region),
    Dequantize(Float, Region),
    Digest,
}

impl<'a> Task<'a> {
    pub fn convert(from: (Plan<'a, ReadOnly>, Float), to: (Plan<'a, Writable>, Float)) -> Self {
        let (inputs, outputs) = (vec![(from.0, from.1.size())], vec![(to.0, to.1.size())]);
        Self { kind: Kind::Convert(from.1, to.1), inputs, outputs }
    }

    /// `region` is the operands' box of the whole tensor.
    pub fn quantize(
        region: &Region,
        (wide, float): (Plan<'a, ReadOnly>, Float),
        values: Plan<'a, Writable>,
        scales: Plan<'a, Writable>,
    ) -> Self {
        let (inputs, outputs) = (vec![(wide, float.size())], vec![(values, 1), (scales, 4)]);
        Self { kind: Kind::Quantize(float, region.clone()), inputs, outputs }
    }

    /// Likewise.
    pub fn dequantize(
        region: &Region,
        values: Plan<'a, ReadOnly>,
        scales: Plan<'a, ReadOnly>,
        (wide, float): (Plan<'a, Writable>, Float),
    ) -> Self {
        let (inputs, outputs) = (vec![(values, 1), (scales, 4)], vec![(wide, float.size())]);
        Self { kind: Kind::Dequantize(float, region.clone()), inputs, outputs }
    }

    pub fn digest(bytes: Plan<'a, ReadOnly>) -> Self {
        Self { kind: Kind::Digest, inputs: vec![(bytes, 1)], outputs: Vec::new() }
    }

    /// The bytes of all its operands.
    pub fn bytes(&self) -> u64 {
        self.operands().map(|(len, _)| len).sum()
    }

    /// The bytes of each operand, and of one of its elements.
    fn operands(&self) -> impl Iterator<Item = (u64, u64)> {
        let inputs = self.inputs.iter().map(|(plan, size)| (plan.len(), *size));
        inputs.chain(self.outputs.iter().map(|(plan, size)| (plan.len(), *size)))
    }

    /// Adds steps that stay within images of its operands at these addresses: the inputs, and then the outputs.
    pub(super) fn cut(&self, at: &[u64], steps: &mut Vec<Step>) -> Result<(), TransferError> {
        let counts: Vec<_> = self.operands().map(|(len, size)| len / size).collect();
        let blocks = |region: &Region, expected: fn(u64, u64) -> [u64; 3]| {
            let scales = fp8::scales_of(region).map_err(|_| TransferError::OutOfBounds)?;
            if counts[..] != expected(region.volume(), scales.volume()) {
                return Err(TransferError::OutOfBounds);
            }
            let pitch = region.shape[region.shape.len() - 1];
            Ok((0u64..).zip(fp8::blocks(region)).map(move |(number, block)| {
                let (count, rows) = (block.columns as u32, block.rows as u32);
                (block.first, 4 * number, Step { pitch, count, rows, ..Step::default() })
            }))
        };
        let parts = |each: u64| {
            let total = counts[0];
            (0..total).step_by(each as usize).map(move |first| (first, each.min(total - first) as u32))
        };
        match self.kind {
            Kind::Convert(..) if counts[0] != counts[1] => return Err(TransferError::OutOfBounds),
            Kind::Convert(from_type, to_type) => steps.extend(parts(CONVERTED).map(|(first, count)| {
                let (from, to) = (at[0] + first * from_type.size(), at[1] + first * to_type.size());
                Step { operation: Operation::Convert, from, to, count, from_type, to_type, ..Step::default() }
            })),
            Kind::Quantize(from_type, ref region) => {
                let blocks = blocks(region, |elements, scales| [elements, elements, scales])?;
                steps.extend(blocks.map(|(first, scale, block)| {
                    let (from, to, extra) = (at[0] + first * from_type.size(), at[1] + first, at[2] + scale);
                    Step { operation: Operation::Quantize, from, to, extra, from_type, ..block }
                }));
            }
            Kind::Dequantize(to_type, ref region) => {
                let blocks = blocks(region, |elements, scales| [elements, scales, elements])?;
                steps.extend(blocks.map(|(first, scale, block)| {
                    let (from, extra, to) = (at[0] + first, at[1] + scale, at[2] + first * to_type.size());
                    Step { operation: Operation::Dequantize, from, to, extra, to_type, ..block }
                }));
            }
            Kind::Digest => steps.extend(parts(DIGESTED).map(|(first, count)| Step {
                operation: Operation::Digest,
                from: at[0] + first,
                extra: first / 8,
                count,
                ..Step::default()
            })),
        }
        Ok(())
    }
}
