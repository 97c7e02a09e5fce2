//! What is stored of a chunk, in a form that no engine format or block size shows through.

use std::ops::Range;

use super::{KvLayout, Plane};
use crate::{
    DType, GeometryError, Layout, StridedCopy, TensorMeta, fp8::ROW_SCALE_BYTES, invalid,
    layout::row_major_strides,
};

const HEADS: usize = 2;

/// The planes of a kernel group that have one width. A chunk of them is stored as a tensor of planes, slots,
/// heads and elements, which tensor-parallel ranks shard by heads.
#[derive(Debug, Clone)]
pub struct Stack {
    /// Each with its layer. All keys come before all values.
    pub planes: Vec<(usize, Plane)>,
    /// The layout of every plane.
    pub page: Layout,
    /// This rank's shard.
    pub shard: TensorMeta,
    pub table: usize,
    pub object_group: usize,
    /// Which of a chunk's blocks it holds. They end where the chunk does.
    kept: Range<usize>,
}

impl KvLayout {
    /// The stacks of one of `ranks` that each hold different heads.
    pub fn stacks(&self, rank: u64, ranks: u64) -> Result<Vec<Stack>, GeometryError> {
        if rank >= ranks {
            return Err(invalid!("there is no rank {rank} of {ranks}"));
        }
        let mut stacks = Vec::new();
        let objects = self.object_groups.iter().enumerate();
        for (object_group, number) in
            objects.flat_map(|(at, object)| object.kernel_groups.iter().map(move |n| (at, *n)))
        {
            let group = &self.kernel_groups[number];
            let (kept, mla) = (self.kept_blocks(group, false), self.layers[group.layers[0]].format.is_mla());
            let parts = |layer: &usize| {
                let layer = *layer;
                self.layers[layer].planes.iter().enumerate().map(move |(part, plane)| (part, layer, plane))
            };
            let mut planes: Vec<_> = group.layers.iter().flat_map(parts).collect();
            planes.sort_by_key(|(part, layer, plane)| (plane.layout.shape()[3], *part, *layer));
            for alike in planes.chunk_by(|a, b| a.2.layout.shape()[3] == b.2.layout.shape()[3]) {
                let page = alike[0].2.layout.clone();
                if let Some((_, layer, _)) = alike.iter().find(|(.., plane)| plane.layout != page) {
                    return Err(invalid!(
                        "layer {layer} has other strides or blocks than those of its shape"
                    ));
                }
                if page.may_overlap() {
                    return Err(invalid!("the elements of layer {} share memory", alike[0].1));
                }
                let (heads, (rank, ranks)) = (page.shape()[HEADS], if mla { (0, 1) } else { (rank, ranks) });
                let shape = |heads| {
                    [alike.len() as u64, (kept.end - kept.start) * page.shape()[1], heads, page.shape()[3]]
                };
                let (whole, offset) =
                    (shape(heads.saturating_mul(ranks)), [0, 0, heads.saturating_mul(rank), 0]);
                stacks.push(Stack {
                    planes: alike.iter().map(|(_, layer, plane)| (*layer, (*plane).clone())).collect(),
                    shard: TensorMeta::describe(
                        page.dtype(),
                        &shape(heads),
                        &[],
                        Some(&whole),
                        Some(&offset),
                    )?,
                    page,
                    table: group.table,
                    object_group,
                    kept: kept.start as usize..kept.end as usize,
                });
            }
        }
        Ok(stacks)
    }
}

impl Stack {
    /// The same stack in FP8, where each head of each slot is a row with a scale of its own. So it is sharded by heads
    /// as before, and no block size shows. Its page is a gapless plane of one chunk.
    pub fn in_fp8(&self) -> Result<Self, GeometryError> {
        let widened = |shape: &[u64]| [shape[0], shape[1], shape[HEADS], shape[3] + ROW_SCALE_BYTES];
        let (TensorMeta { shape, region, .. }, mut page) = (&self.shard, widened(self.page.shape()));
        page[0] = self.kept.len() as u64;
        let (own, whole) = (widened(&region.shape), widened(shape));
        let shard = TensorMeta::describe(DType::U8, &own, &[], Some(&whole), Some(&region.offset))?;
        Ok(Self { page: Layout::contiguous(DType::U8, &page)?, shard, ..self.clone() })
    }

    /// The entries of a block table that `chunks` chunks take up.
    pub fn table_len(&self, chunks: usize) -> usize {
        chunks * self.kept.end
    }

    /// A chunk's blocks in a table that is long enough.
    pub fn blocks<'t>(&self, table: &'t [i64], chunk: usize) -> &'t [i64] {
        &table[self.table_len(chunk)..][self.kept.clone()]
    }

    /// Whether a stored shard is a range of heads of the same tensor.
    pub fn matches(&self, stored: &TensorMeta) -> bool {
        let whole = |dim: usize| dim == HEADS || stored.region.shape[dim] == stored.shape[dim];
        (stored.dtype, &stored.shape) == (self.shard.dtype, &self.shard.shape) && (0..4).all(whole)
    }

    /// Bytes from one plane to the next in a shard that [`matches`](Self::matches).
    pub fn plane_stride(stored: &TensorMeta) -> u64 {
        row_major_strides(stored.dtype, &stored.region.shape)[0]
    }

    /// Emits the copies between such a shard's first plane and a plane whose first element is at `memory`. Blocks
    /// must be within the plane, or negative, which leaves them out.
    pub fn plan(&self, stored: &TensorMeta, blocks: &[i64], memory: u64, emit: &mut impl FnMut(StridedCopy)) {
        let Some(shared) = stored.region.intersect(&self.shard.region) else { return };
        let (row, page) = (row_major_strides(stored.dtype, &stored.region.shape), self.page.shape());
        let (strides, first_head) = ([page[1] * row[1], row[1], row[2], row[3]], shared.offset[HEADS]);
        let mut object = stored.data_offset + (first_head - stored.region.offset[HEADS]) * row[HEADS];
        let head = (first_head - self.shard.region.offset[HEADS]) as i64 * self.page.strides()[HEADS];
        let of_blocks =
            |count| self.page.plan_box(&[count, page[1], shared.shape[HEADS], page[3]], 0, &strides, 0);
        let of_one = of_blocks(1);
        for run in blocks.chunk_by(|a, b| *a >= 0 && *b == a + 1) {
            if run[0] >= 0 {
                let copy = if run.len() == 1 { of_one.clone() } else { of_blocks(run.len() as u64) };
                let memory = memory.wrapping_add_signed(head + run[0] * self.page.strides()[0]);
                emit(StridedCopy { object, memory, ..copy });
            }
            object += run.len() as u64 * strides[0];
        }
    }
}
