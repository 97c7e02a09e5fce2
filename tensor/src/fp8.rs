//! Block-scaled FP8, as in DeepSeek's checkpoints: each 128 x 128 block of a tensor's last two dimensions has one float32
//! scale, and an element stands for its `float8_e4m3fn` value times that. `compute.cu` has the same arithmetic.
//!
//! KV has a scale for each row instead, which follows the row's values.

use crate::{GeometryError, Region, invalid};

/// The side of a block.
pub const BLOCK: u64 = 128;
/// What follows a tensor's name in that of its scales.
pub const SCALES_SUFFIX: &str = "_scale_inv";
/// What a row's little-endian scale adds to its values.
pub const ROW_SCALE_BYTES: u64 = 4;
const LARGEST: f32 = 448.0;
const SMALLEST_NORMAL: f32 = 1.0 / 64.0;
/// Subnormal values are multiples of its inverse.
const SUBNORMAL_STEPS: f32 = 512.0;
/// float32's exponent bias less this format's.
const REBIAS: u32 = 120;

/// Fills `values` from one block's elements, and returns its scale.
pub fn quantize(block: &[f32], values: &mut [u8]) -> f32 {
    // Magnitudes order like their bits, and a NaN comes last.
    let largest = f32::from_bits(block.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0));
    let scale = Some(largest / LARGEST).filter(|scale| *scale > 0.0).unwrap_or(1.0);
    values.iter_mut().zip(block).for_each(|(value, wide)| *value = encode(wide / scale));
    scale
}

pub fn dequantize(values: &[u8], scale: f32, block: &mut [f32]) {
    block.iter_mut().zip(values).for_each(|(wide, value)| *wide = decode(*value) * scale);
}

/// Fills `row` with the values of `wide`, and then their scale.
pub fn quantize_row(wide: &[f32], row: &mut [u8]) {
    let (values, scale) = row.split_at_mut(wide.len());
    scale.copy_from_slice(&quantize(wide, values).to_le_bytes());
}

pub fn dequantize_row(row: &[u8], wide: &mut [f32]) {
    let (values, scale) = row.split_at(wide.len());
    dequantize(values, f32::from_le_bytes(bytemuck::pod_read_unaligned(scale)), wide);
}

/// It saturates, and rounds to the nearest even value.
fn encode(value: f32) -> u8 {
    let (sign, magnitude) = ((value.to_bits() >> 24) as u8 & 0x80, value.abs().min(LARGEST));
    let bits = magnitude.to_bits();
    sign | match magnitude < SMALLEST_NORMAL {
        _ if value.is_nan() => 0x7f,
        true => (magnitude * SUBNORMAL_STEPS).round_ties_even() as u8,
        false => (((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20) - (REBIAS << 3)) as u8,
    }
}

fn decode(value: u8) -> f32 {
    let magnitude = match u32::from(value & 0x7f) {
        0x7f => f32::NAN,
        subnormal @ ..8 => subnormal as f32 / SUBNORMAL_STEPS,
        normal => f32::from_bits((normal + (REBIAS << 3)) << 20),
    };
    if value < 0x80 { magnitude } else { -magnitude }
}

/// The box of the scales that belong to a box of a tensor.
pub fn scales_of(region: &Region) -> Result<Region, GeometryError> {
    let (mut scales, dims) = (region.clone(), region.shape.len());
    for dim in dims.checked_sub(2).ok_or_else(|| invalid!("blocks of FP8 need at least 2 dimensions"))?..dims
    {
        let (start, len) = (region.offset[dim], region.shape[dim]);
        scales.offset[dim] = start / BLOCK;
        scales.shape[dim] = if len == 0 { 0 } else { (start + len).div_ceil(BLOCK) - start / BLOCK };
    }
    Ok(scales)
}

/// A scale depends on its whole block, so only whole blocks can be quantised.
pub fn check_whole_blocks(region: &Region, shape: &[u64]) -> Result<(), GeometryError> {
    let is_whole = |((start, len), extent): ((&u64, &u64), &u64)| {
        start % BLOCK == 0 && ((start + len) % BLOCK == 0 || start + len == *extent)
    };
    match region.volume() == 0
        || region.offset.iter().zip(&region.shape).zip(shape).rev().take(2).all(is_whole)
    {
        true => Ok(()),
        false => Err(invalid!("the part {region} cuts through blocks of {BLOCK} x {BLOCK}")),
    }
}

/// What a box has of one block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Block {
    /// The position of its first element in the box, which is row-major.
    pub first: u64,
    pub rows: u64,
    pub columns: u64,
}

/// The blocks that a box of at least 2 dimensions touches, in the order of their scales.
pub fn blocks(region: &Region) -> impl Iterator<Item = Block> + use<> {
    let dims = region.shape.len();
    let [rows, columns] = [dims - 2, dims - 1].map(|dim| (region.offset[dim], region.shape[dim]));
    let spans = |(start, len): (u64, u64)| {
        (start / BLOCK..(start + len).div_ceil(BLOCK)).map(move |block| {
            let from = (block * BLOCK).max(start);
            (from - start, ((block + 1) * BLOCK).min(start + len) - from)
        })
    };
    (0..region.volume().checked_div(rows.1 * columns.1).unwrap_or(0)).flat_map(move |matrix| {
        spans(rows).flat_map(move |(row, height)| {
            let first = (matrix * rows.1 + row) * columns.1;
            spans(columns).map(move |(column, width)| Block {
                first: first + column,
                rows: height,
                columns: width,
            })
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_comes_back_and_ties_go_to_the_even_one() {
        for value in 0..=u8::MAX {
            assert_eq!(encode(decode(value)), value);
        }
        for low in 0..0x7e {
            let middle = (decode(low) + decode(low + 1)) / 2.0;
            assert_eq!(
                [middle.next_down(), middle, middle.next_up()].map(encode),
                [low, low + low % 2, low + 1]
            );
        }
        assert_eq!([decode(0x7e), decode(1)], [448.0, 1.0 / 512.0]);
        assert_eq!([1e9, f32::NEG_INFINITY].map(encode), [0x7e, 0xfe]);
    }

    #[test]
    fn the_blocks_of_a_box_match_its_scales() {
        let region = Region { offset: vec![1, 100, 128], shape: vec![2, 60, 130] };
        assert_eq!(scales_of(&region).unwrap(), Region { offset: vec![1, 0, 1], shape: vec![2, 2, 2] });
        let found: Vec<_> = blocks(&region).map(|block| (block.first, block.rows, block.columns)).collect();
        assert_eq!(found[..5], [(0, 28, 128), (128, 28, 2), (3640, 32, 128), (3768, 32, 2), (7800, 28, 128)]);
        assert!(found.len() == 8 && check_whole_blocks(&region, &[3, 160, 258]).is_err());
    }
}
