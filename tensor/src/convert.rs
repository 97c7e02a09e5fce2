//! Conversion between float32, bfloat16 and float16. It rounds to the nearest even value, as torch does.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16, slice::HalfFloatSliceExt};

use crate::DType;

/// Converts the elements of one slice into another with as many. Both must be aligned for their types.
pub type Converter = fn(&[u8], &mut [u8]);

/// `None` unless the two are different ones of the three.
pub fn converter(from: DType, to: DType) -> Option<Converter> {
    Some(match (from, to) {
        (DType::F32, DType::BF16) => |from, to| map(from, to, bf16::from_f32),
        (DType::BF16, DType::F32) => |from, to| map(from, to, bf16::to_f32),
        (DType::F32, DType::F16) => {
            |from, to| cast_slice_mut::<_, f16>(to).convert_from_f32_slice(cast_slice(from))
        }
        (DType::F16, DType::F32) => {
            |from, to| cast_slice::<_, f16>(from).convert_to_f32_slice(cast_slice_mut(to))
        }
        (DType::BF16, DType::F16) => through_f32::<bf16, f16>,
        (DType::F16, DType::BF16) => through_f32::<f16, bf16>,
        _ => return None,
    })
}

fn map<A: Pod, B: Pod>(from: &[u8], to: &mut [u8], convert: impl Fn(A) -> B) {
    cast_slice_mut(to).iter_mut().zip(cast_slice(from)).for_each(|(to, from)| *to = convert(*from));
}

fn through_f32<A: Pod, B: Pod>(from: &[u8], to: &mut [u8])
where
    [A]: HalfFloatSliceExt,
    [B]: HalfFloatSliceExt,
{
    let mut wide = [0f32; 1024];
    for (from, to) in
        cast_slice::<_, A>(from).chunks(wide.len()).zip(cast_slice_mut::<_, B>(to).chunks_mut(1024))
    {
        from.convert_to_f32_slice(&mut wide[..from.len()]);
        to.convert_from_f32_slice(&wide[..from.len()]);
    }
}
