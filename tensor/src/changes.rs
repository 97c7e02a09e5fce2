//! The elements in which two states of a shard differ. It is a stored format.
//!
//! A shard is seen as rows of its last dimension, and cut into tiles, so that a reader in any layout fetches little more than
//! its own changes. Tiles are numbered down each band of columns in turn. A tile's bytes list its changed elements in row-major
//! order: how many unchanged ones came before each, in LEB128, and then its new bytes.

use std::ops::Range;

use crate::{GeometryError, Layout, Region, TensorMeta, invalid};

const TILE_ELEMENTS: u64 = 1 << 16;
const BANDS: u64 = 16;
const NARROWEST_BAND: u64 = 64;

/// Calls a method with the size of the shard's elements as its constant.
macro_rules! by_size {
    ($tiles:ident.$method:ident($($argument:expr),*)) => {
        match $tiles.shard.dtype.size() {
            1 => $tiles.$method::<1>($($argument),*),
            2 => $tiles.$method::<2>($($argument),*),
            3 => $tiles.$method::<3>($($argument),*),
            4 => $tiles.$method::<4>($($argument),*),
            8 => $tiles.$method::<8>($($argument),*),
            _ => $tiles.$method::<16>($($argument),*),
        }
    };
}

/// How one shard is cut into tiles.
#[derive(Debug, Clone, Copy)]
pub struct Tiles<'a> {
    shard: &'a TensorMeta,
    rows: u64,
    columns: u64,
    height: u64,
    width: u64,
}

/// A box of a tensor in memory, whose first element is at `first`.
#[derive(Debug, Clone, Copy)]
pub struct Placement<'a> {
    pub region: &'a Region,
    pub layout: &'a Layout,
    pub first: u64,
}

/// Elements to overwrite: where each lies in memory, and their bytes one after another.
#[derive(Debug, Default)]
pub struct Updates {
    pub offsets: Vec<u64>,
    pub values: Vec<u8>,
}

impl<'a> Tiles<'a> {
    pub fn of(shard: &'a TensorMeta) -> Self {
        let (elements, columns) =
            (shard.region.volume(), shard.region.shape.last().map_or(1, |last| *last).max(1));
        let width = match elements {
            ..=TILE_ELEMENTS => columns,
            _ => columns.div_ceil(BANDS).clamp(NARROWEST_BAND, TILE_ELEMENTS).min(columns),
        };
        Self { shard, rows: elements / columns, columns, height: (TILE_ELEMENTS / width).max(1), width }
    }

    pub fn count(&self) -> u64 {
        self.rows.div_ceil(self.height) * self.columns.div_ceil(self.width)
    }

    /// The shard's bytes from a tile's first to its last.
    pub fn span(&self, tile: u64) -> Range<u64> {
        let ((rows, columns), size) = (self.bounds(tile), self.shard.dtype.size());
        (rows.start * self.columns + columns.start) * size
            ..((rows.end - 1) * self.columns + columns.end) * size
    }

    /// Whether a tile has elements of a box of the tensor.
    pub fn touches(&self, tile: u64, wanted: Placement<'_>) -> bool {
        let ((mut rows, columns), ours) = (self.bounds(tile), self.wanted_columns(wanted.region));
        columns.start.max(ours.start) < columns.end.min(ours.end)
            && rows.any(|row| self.locate_row(row, wanted).is_some())
    }

    /// One tile's changes, from two row-major states of the shard.
    pub fn encode(&self, tile: u64, old: &[u8], new: &[u8]) -> Vec<u8> {
        by_size!(self.encode_sized(tile, old, new))
    }

    /// Those of a tile's changes that fall in a box.
    pub fn decode(&self, tile: u64, bytes: &[u8], wanted: Placement<'_>) -> Result<Updates, GeometryError> {
        by_size!(self.decode_sized(tile, bytes, wanted))
    }

    fn decode_sized<const SIZE: usize>(
        &self,
        tile: u64,
        mut bytes: &[u8],
        wanted: Placement<'_>,
    ) -> Result<Updates, GeometryError> {
        let damaged = || invalid!("the changes of a shard are damaged");
        let ((rows, columns), ours) = (self.bounds(tile), self.wanted_columns(wanted.region));
        let width = columns.end - columns.start;
        let stride = wanted.layout.strides().last().copied().unwrap_or(0);
        let most = bytes.len() / (SIZE + 1);
        let mut updates =
            Updates { offsets: Vec::with_capacity(most), values: Vec::with_capacity(most * SIZE) };
        let (mut row, mut column, mut row_start) = (rows.start, 0, self.locate_row(rows.start, wanted));
        while !bytes.is_empty() {
            column += read_gap(&mut bytes).ok_or_else(damaged)?;
            if column >= width {
                (row, column) = (row + column / width, column % width);
                row_start =
                    self.locate_row(Some(row).filter(|row| *row < rows.end).ok_or_else(damaged)?, wanted);
            }
            let (value, at) = (bytes.split_off(..SIZE).ok_or_else(damaged)?, columns.start + column);
            if let Some(row_start) = row_start.filter(|_| ours.contains(&at)) {
                let within = at + self.first_column() - wanted.region.offset.last().unwrap_or(&0);
                updates.offsets.push(row_start.wrapping_add_signed(within as i64 * stride));
                updates.values.extend_from_slice(value);
            }
            column += 1;
        }
        Ok(updates)
    }

    fn encode_sized<const SIZE: usize>(&self, tile: u64, old: &[u8], new: &[u8]) -> Vec<u8> {
        let ((rows, columns), mut bytes) = (self.bounds(tile), Vec::new());
        let (old, new) = (old.as_chunks::<SIZE>().0, new.as_chunks::<SIZE>().0);
        let (mut position, mut next) = (0, 0);
        for row in rows {
            let elements =
                (row * self.columns + columns.start) as usize..(row * self.columns + columns.end) as usize;
            for (old, new) in old[elements.clone()].chunks(64).zip(new[elements].chunks(64)) {
                let mut changed = differences(old, new);
                while changed != 0 {
                    let index = changed.trailing_zeros() as usize;
                    write_gap(&mut bytes, position + index - next);
                    bytes.extend_from_slice(&new[index]);
                    (next, changed) = (position + index + 1, changed & (changed - 1));
                }
                position += new.len();
            }
        }
        bytes
    }

    fn bounds(&self, tile: u64) -> (Range<u64>, Range<u64>) {
        let per_band = self.rows.div_ceil(self.height);
        let (row, column) = (tile % per_band * self.height, tile / per_band * self.width);
        (row..self.rows.min(row + self.height), column..self.columns.min(column + self.width))
    }

    fn first_column(&self) -> u64 {
        self.shard.region.offset.last().copied().unwrap_or(0)
    }

    /// Counted from the shard's first column.
    fn wanted_columns(&self, wanted: &Region) -> Range<u64> {
        let (start, len) =
            wanted.offset.last().zip(wanted.shape.last()).map_or((0, 1), |(start, len)| (*start, *len));
        start.saturating_sub(self.first_column())..(start + len).saturating_sub(self.first_column())
    }

    /// Where the box's part of one of the shard's rows starts in memory, if it has that row.
    fn locate_row(&self, mut row: u64, wanted: Placement<'_>) -> Option<u64> {
        let (shard, mut start) = (&self.shard.region, wanted.first);
        for dim in (0..shard.shape.len().saturating_sub(1)).rev() {
            let index =
                (shard.offset[dim] + row % shard.shape[dim]).checked_sub(wanted.region.offset[dim])?;
            let index = Some(index).filter(|index| *index < wanted.region.shape[dim])?;
            start = start.wrapping_add_signed(index as i64 * wanted.layout.strides()[dim]);
            row /= shard.shape[dim];
        }
        Some(start)
    }
}

/// A bit for each of up to 64 elements. The compiler vectorises this form, which has no branch to mispredict at a change.
fn differences<const SIZE: usize>(old: &[[u8; SIZE]], new: &[[u8; SIZE]]) -> u64 {
    let mut flags = [0; 64];
    flags.iter_mut().zip(old.iter().zip(new)).for_each(|(flag, (old, new))| *flag = u8::from(old != new));
    // The product gathers the lowest bit of each byte in its highest byte.
    let gather = |flags: &[u8; 8]| u64::from_le_bytes(*flags).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    flags.as_chunks().0.iter().rev().fold(0, |mask, flags| mask << 8 | gather(flags))
}

fn write_gap(bytes: &mut Vec<u8>, mut gap: usize) {
    while gap >= 0x80 {
        bytes.push(gap as u8 | 0x80);
        gap >>= 7;
    }
    bytes.push(gap as u8);
}

/// A gap within a tile has at most 3 bytes.
fn read_gap(bytes: &mut &[u8]) -> Option<u64> {
    let mut gap = 0;
    for shift in [0, 7, 14] {
        let byte = *bytes.split_off_first()?;
        gap |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(gap);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    /// A box of a shard, from the shard's row-major bytes.
    fn part(shard: &TensorMeta, bytes: &[u8], wanted: Placement<'_>) -> Vec<u8> {
        let mut memory = vec![0; wanted.layout.data_len() as usize];
        if let Some(copy) = shard.plan_read(wanted.region, wanted.layout, 0) {
            let run = copy.run as usize;
            copy.for_each_run(&mut |from, to| {
                memory[to as usize..][..run].copy_from_slice(&bytes[from as usize..][..run])
            });
        }
        memory
    }

    #[test]
    fn the_changes_turn_any_box_of_the_old_state_into_that_of_the_new() {
        let shapes: [&[u64]; 6] = [&[], &[70_000], &[300, 700], &[3, 50, 1100], &[40_000, 3], &[5, 7]];
        for seed in 0..60 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let shape = shapes[seed as usize % shapes.len()];
            let dtype =
                random.choice([DType::U8, DType::BF16, DType::F6E2M3x4, DType::F32, DType::C128]).unwrap();
            let whole: Vec<_> = shape.iter().map(|extent| extent + 4).collect();
            let shard =
                TensorMeta::describe(dtype, shape, &[], Some(&whole), Some(&vec![2; shape.len()])).unwrap();
            let old: Vec<_> = (0..shard.data_len()).map(|_| random.u8(..)).collect();
            let (mut new, rarity) = (old.clone(), random.choice([1, 50, 40_000]).unwrap());
            new.iter_mut().for_each(|byte| *byte ^= u8::from(random.u32(..rarity) == 0));

            let offset: Vec<_> = whole.iter().map(|extent| random.u64(..extent / 2)).collect();
            let extents = whole.iter().zip(&offset).map(|(extent, start)| random.u64(1..=extent - start));
            let region = Region { shape: extents.collect(), offset };
            let layout = Layout::contiguous(dtype, &region.shape).unwrap();
            let (wanted, tiles) =
                (Placement { region: &region, layout: &layout, first: 0 }, Tiles::of(&shard));
            let mut memory = part(&shard, &old, wanted);
            for tile in (0..tiles.count()).filter(|tile| tiles.touches(*tile, wanted)) {
                let mut bytes = tiles.encode(tile, &old, &new);
                let Updates { offsets, values } = tiles.decode(tile, &bytes, wanted).unwrap();
                for (offset, value) in offsets.iter().zip(values.chunks(dtype.size() as usize)) {
                    memory[*offset as usize..][..value.len()].copy_from_slice(value);
                }
                bytes.extend([0xff, 0xff, 0x7f].into_iter().chain([0; 16]));
                assert!(tiles.decode(tile, &bytes, wanted).is_err());
            }
            assert!(memory == part(&shard, &new, wanted), "seed {seed}");
        }
    }

    #[test]
    fn the_format_stays() {
        assert!(DType::ALL.iter().all(|dtype| [1, 2, 3, 4, 8, 16].contains(&dtype.size())));
        let shard = TensorMeta::describe(DType::U8, &[1100, 1030], &[], None, None).unwrap();
        let (tiles, old) = (Tiles::of(&shard), vec![0; 1100 * 1030]);
        let mut new = old.clone();
        (new[65], new[2 * 1030 + 70]) = (7, 9);
        assert_eq!((tiles.count(), tiles.encode(2, &old, &new)), (32, vec![0, 7, 0x86, 1, 9]));
    }
}
