//! The unit of computing that one thread, or one block of a GPU's threads, takes.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use bytemuck::{cast_slice, cast_slice_mut};
use shardwell_tensor::{DType, converter, digest, fp8};

#[repr(u8)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Operation {
    /// `count` elements.
    #[default]
    Convert,
    /// `rows` of `count` elements, which are `pitch` elements apart. The scale is at `extra`.
    Quantize,
    /// Likewise.
    Dequantize,
    /// `count` bytes, which begin at word number `extra`.
    Digest,
    /// `count` elements of `size` bytes. Each goes to `to` plus its 64-bit offset in the list at `extra`.
    Scatter,
    /// `rows` of `count` elements, in groups of `inner`. The groups are `pitch` bytes apart, and a group's rows `extra` bytes;
    /// both may wrap around. In FP8 the rows follow each other, each with its scale.
    QuantizeRows,
    /// Likewise.
    DequantizeRows,
}

/// A type that elements are converted from and to.
#[repr(u8)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Float {
    #[default]
    F32,
    BF16,
    F16,
}

/// It must match `Step` in compute.cu.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Step {
    pub from: u64,
    pub to: u64,
    pub extra: u64,
    pub pitch: u64,
    pub count: u32,
    pub rows: u32,
    pub inner: u32,
    pub operation: Operation,
    pub from_type: Float,
    pub to_type: Float,
    pub size: u8,
}

impl Float {
    pub fn of(dtype: DType) -> Option<Self> {
        [Self::F32, Self::BF16, Self::F16].into_iter().find(|float| float.dtype() == dtype)
    }

    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::BF16 => DType::BF16,
            Self::F16 => DType::F16,
        }
    }

    pub fn size(self) -> u64 {
        self.dtype().size()
    }

    /// For bytes of any alignment.
    pub fn converted(self, from: &[u8], to_type: Self) -> Vec<u8> {
        let len = from.len() / self.size() as usize * to_type.size() as usize;
        let [mut source, mut target] = [from.len(), len].map(|len| vec![0u32; len.div_ceil(4)]);
        cast_slice_mut(&mut source)[..from.len()].copy_from_slice(from);
        self.convert(&cast_slice(&source)[..from.len()], to_type, &mut cast_slice_mut(&mut target)[..len]);
        cast_slice(&target)[..len].to_vec()
    }

    /// Both must be aligned, and have as many elements.
    fn convert(self, from: &[u8], to_type: Self, to: &mut [u8]) {
        match converter(self.dtype(), to_type.dtype()) {
            Some(convert) => convert(from, to),
            None => to.copy_from_slice(from),
        }
    }
}

impl Step {
    /// Returns a digest, or else 0.
    ///
    /// # Safety
    ///
    /// Its addresses must be aligned host memory for its operation, and nothing else may use what it writes.
    pub unsafe fn run_on_host(&self) -> u64 {
        let Self { from, to, extra, pitch, from_type, to_type, .. } = *self;
        let (count, rows) = (self.count as usize, u64::from(self.rows));
        // SAFETY: the caller's promise. It is only called for the step's sources.
        let source = |at: u64, size: u64| unsafe { from_raw_parts(at as *const u8, count * size as usize) };
        // SAFETY: the caller's promise. It is called once for each part of the step's targets.
        let target = |at: u64, size: u64| unsafe { from_raw_parts_mut(at as *mut u8, count * size as usize) };
        match self.operation {
            Operation::Convert => {
                from_type.convert(source(from, from_type.size()), to_type, target(to, to_type.size()));
            }
            Operation::Quantize => {
                let (size, len) = (from_type.size(), rows as usize * count);
                let (mut block, mut values) = (vec![0f32; len], vec![0; len]);
                for (row, wide) in (0..).zip(block.chunks_mut(count)) {
                    from_type.convert(
                        source(from + row * pitch * size, size),
                        Float::F32,
                        cast_slice_mut(wide),
                    );
                }
                // SAFETY: the caller's promise.
                unsafe { (extra as *mut f32).write(fp8::quantize(&block, &mut values)) };
                for (row, values) in (0..).zip(values.chunks(count)) {
                    target(to + row * pitch, 1).copy_from_slice(values);
                }
            }
            Operation::Dequantize => {
                // SAFETY: the caller's promise.
                let scale = unsafe { (extra as *const f32).read() };
                let (size, wide) = (to_type.size(), &mut [0f32; fp8::BLOCK as usize][..count]);
                for row in 0..rows {
                    fp8::dequantize(source(from + row * pitch, 1), scale, wide);
                    Float::F32.convert(cast_slice(wide), to_type, target(to + row * pitch * size, size));
                }
            }
            Operation::QuantizeRows | Operation::DequantizeRows => {
                let (inner, len) = (u64::from(self.inner), count + fp8::ROW_SCALE_BYTES as usize);
                let mut wide = vec![0f32; count];
                for row in 0..rows {
                    let offset =
                        (row / inner).wrapping_mul(pitch).wrapping_add((row % inner).wrapping_mul(extra));
                    if self.operation == Operation::QuantizeRows {
                        let elements = source(from.wrapping_add(offset), from_type.size());
                        from_type.convert(elements, Float::F32, cast_slice_mut(&mut wide));
                        // SAFETY: the caller's promise.
                        let narrow = unsafe { from_raw_parts_mut((to + row * len as u64) as *mut u8, len) };
                        fp8::quantize_row(&wide, narrow);
                    } else {
                        // SAFETY: the caller's promise.
                        let narrow = unsafe { from_raw_parts((from + row * len as u64) as *const u8, len) };
                        fp8::dequantize_row(narrow, &mut wide);
                        let elements = target(to.wrapping_add(offset), to_type.size());
                        Float::F32.convert(cast_slice(&wide), to_type, elements);
                    }
                }
            }
            Operation::Digest => return digest(source(from, 1), extra),
            Operation::Scatter => {
                let values = source(from, self.size.into()).chunks(self.size.into());
                for (offset, value) in cast_slice::<_, u64>(source(extra, 8)).iter().zip(values) {
                    // SAFETY: the caller's promise.
                    unsafe {
                        ((to + offset) as *mut u8).copy_from_nonoverlapping(value.as_ptr(), value.len())
                    };
                }
            }
        }
        0
    }
}
