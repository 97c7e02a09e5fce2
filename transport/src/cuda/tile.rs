//! Cuts strided copies into the units that the kernel's blocks take.

use shardwell_tensor::{Dim, StridedCopy};

use crate::Access;

const TILE_DIMS: usize = 3;

/// It must match `Tile` in copy.cu.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub(super) struct Tile {
    from: u64,
    to: u64,
    from_stride: [i64; TILE_DIMS],
    to_stride: [i64; TILE_DIMS],
    count: [u32; TILE_DIMS],
    run: u32,
}

impl Tile {
    #[inline]
    pub fn contiguous(from: u64, to: u64, run: u32) -> Self {
        Self { from, to, from_stride: [0; TILE_DIMS], to_stride: [0; TILE_DIMS], count: [1; TILE_DIMS], run }
    }
}

/// The most payload for a tile. Small ones let a megabyte keep many blocks busy; large ones let the CPU make them
/// as fast as the GPU takes them.
pub(super) fn size_for(total: u64) -> u64 {
    (total / 4096).next_power_of_two().clamp(32 << 10, 256 << 10)
}

/// Emits tiles that together make `copy`, whose object side counts from the address `base`.
pub(super) fn cut<A: Access>(base: u64, copy: &StridedCopy, tile_bytes: u64, emit: &mut impl FnMut(Tile)) {
    let mut emit_small = |small: &StridedCopy| {
        let outer = small.dims.len().saturating_sub(TILE_DIMS);
        let mut dims = [Dim { count: 1, object_stride: 0, memory_stride: 0 }; TILE_DIMS];
        dims[TILE_DIMS - (small.dims.len() - outer)..].copy_from_slice(&small.dims[outer..]);
        let (count, run) = (dims.map(|dim| dim.count as u32), small.run as u32);
        small.for_each_outer(outer, &mut |object, memory| {
            let stored = (base + object, dims.map(|dim| dim.object_stride as i64));
            let held = (memory, dims.map(|dim| dim.memory_stride));
            let ((from, from_stride), (to, to_stride)) =
                if A::FILLS_MEMORY { (stored, held) } else { (held, stored) };
            emit(Tile { from, to, from_stride, to_stride, count, run });
        });
    };
    if copy.len() <= tile_bytes {
        return emit_small(copy);
    }
    // Cutting only the outermost dimension is the cheapest, and suits pages.
    if let Some(&outer) = copy.dims.first()
        && let step @ 1.. = tile_bytes / (copy.len() / outer.count)
    {
        let mut part = copy.clone();
        for start in (0..outer.count).step_by(step as usize) {
            part.dims[0].count = step.min(outer.count - start);
            part.object = copy.object + start * outer.object_stride;
            part.memory = copy.memory.wrapping_add_signed(start as i64 * outer.memory_stride);
            emit_small(&part);
        }
        return;
    }
    // Whole runs where they fit, so that a cut adds no fragments.
    let step = if copy.run < tile_bytes { tile_bytes / copy.run * copy.run } else { tile_bytes };
    for start in (0..copy.len()).step_by(step as usize) {
        copy.slice(start..start + step, &mut |small| emit_small(&small));
    }
}

#[cfg(test)]
mod tests {
    use shardwell_tensor::{DType, Layout};

    use super::*;
    use crate::Writable;

    #[test]
    fn the_shipped_ptx_was_built_from_the_source_beside_it() {
        for (ptx, source) in [
            (include_str!("copy.ptx"), include_str!("copy.cu")),
            (include_str!("compute.ptx"), include_str!("compute.cu")),
        ] {
            let checksum = format!("{:08x}", crc32fast::hash(source.as_bytes()));
            assert!(ptx.lines().next().unwrap().ends_with(&checksum), "run build_ptx.py");
        }
        assert_eq!((size_of::<Tile>(), size_of::<crate::compute::Step>()), (80, 48));
    }

    #[test]
    fn tiles_pair_the_same_bytes_as_their_copy() {
        let strides = [
            [1 << 20, 1 << 16, 1 << 12, 128, 2],
            [2, 6, 30, 210, 2310],
            [30800, 6160, 880, 80, 2],
            [-30800, 6160, 880, 80, 2],
        ];
        let shapes = [[3, 5, 7, 11, 40], [3, 5, 7, 11, 90], [7, 5, 2, 11, 40]];
        for (shape, strides) in shapes.into_iter().flat_map(|shape| strides.map(|strides| (shape, strides))) {
            let copy = Layout::strided(DType::F16, &shape, &strides).unwrap().plan_whole(0, 1 << 20);
            let (mut expected, mut tiled) = (Vec::new(), Vec::new());
            copy.for_each_run(&mut |object, memory| {
                expected.extend((0..copy.run).map(|i| (9 + object + i, memory + i)))
            });
            cut::<Writable>(9, &copy, size_for(0), &mut |tile| {
                let dim = |d: usize| Dim {
                    count: tile.count[d].into(),
                    object_stride: tile.from_stride[d] as u64,
                    memory_stride: tile.to_stride[d],
                };
                let run = tile.run.into();
                let piece =
                    StridedCopy { object: tile.from, memory: tile.to, run, dims: (0..3).map(dim).collect() };
                assert!(piece.len() <= size_for(0));
                piece.for_each_run(&mut |from, to| tiled.extend((0..run).map(|i| (from + i, to + i))));
            });
            assert_eq!(tiled, expected);
        }
    }
}
