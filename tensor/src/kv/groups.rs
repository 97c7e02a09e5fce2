//! Sorts layers into groups that are copied alike, and those into groups that are kept together.

use std::ops::Range;

use super::{Layer, MAX_CHUNK_TOKENS};
use crate::{GeometryError, invalid, region::volume};

/// Layers that share one of the engine's block tables.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EngineGroup {
    /// The number of its block table.
    pub table: usize,
    /// Its layers, by position.
    pub layers: Vec<usize>,
    /// Tokens that a block stands for, if compression makes them more than its slots.
    pub tokens_per_block: Option<u64>,
    /// How many of the latest tokens its attention looks at, if not all.
    pub window: Option<u64>,
    /// Groups with different tags are not kept together.
    pub tag: u32,
    /// Whether it holds a recurrent state, of which only the latest counts.
    pub recurrent: bool,
}

/// Layers of one engine group with the same format, dtype and shape.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KernelGroup {
    pub layers: Vec<usize>,
    pub table: usize,
    pub tokens_per_block: u64,
    pub window: Option<u64>,
    tag: u32,
    recurrent: bool,
}

/// Kernel groups whose chunks are of no use without each other.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ObjectGroup {
    pub kernel_groups: Vec<usize>,
    /// How many of a prefix's last chunks are needed, if not all.
    pub window_chunks: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KvLayout {
    pub layers: Vec<Layer>,
    pub chunk_tokens: u64,
    /// In the order of their first layers. There is at least one.
    pub kernel_groups: Vec<KernelGroup>,
    pub object_groups: Vec<ObjectGroup>,
}

impl KvLayout {
    /// Without engine groups all layers are in one. With them, a layer that none names is left out. Unless
    /// `separate`, there is one object group.
    pub fn new(
        layers: Vec<Layer>,
        engine_groups: &[EngineGroup],
        chunk_tokens: u64,
        separate: bool,
    ) -> Result<Self, GeometryError> {
        if !(1..=MAX_CHUNK_TOKENS).contains(&chunk_tokens) {
            return Err(invalid!("a chunk has from 1 to {MAX_CHUNK_TOKENS} tokens, not {chunk_tokens}"));
        }
        let all = EngineGroup::default();
        let mut owners = vec![engine_groups.is_empty().then_some(&all); layers.len()];
        for group in engine_groups {
            for layer in &group.layers {
                if owners.get_mut(*layer).is_none_or(|owner| owner.replace(group).is_some()) {
                    return Err(invalid!("layer {layer} is in two groups, or not among {}", layers.len()));
                }
            }
        }
        let mut kernel_groups = Vec::<KernelGroup>::new();
        for (number, (layer, owner)) in layers.iter().zip(owners).enumerate() {
            let Some(&EngineGroup { table, tokens_per_block, window, tag, recurrent, .. }) = owner else {
                continue;
            };
            let slots = layer.shape()[1];
            let tokens_per_block = tokens_per_block.unwrap_or(slots);
            let alike = |group: &&mut KernelGroup| {
                let first = &layers[group.layers[0]];
                (group.table, group.tokens_per_block, group.window, group.tag, group.recurrent)
                    == (table, tokens_per_block, window, tag, recurrent)
                    && (first.format, first.dtype()) == (layer.format, layer.dtype())
                    && first.shape()[1..] == layer.shape()[1..]
            };
            if let Some(group) = kernel_groups.iter_mut().find(alike) {
                group.layers.push(number);
                continue;
            }
            check_multiple("the tokens of a block", tokens_per_block, "its slots", slots)?;
            check_multiple("the chunk", chunk_tokens, "the tokens of a block", tokens_per_block)?;
            if let Some(window) = window.filter(|window| *window < chunk_tokens) {
                check_multiple(
                    "a window shorter than the chunk",
                    window,
                    "the tokens of a block",
                    tokens_per_block,
                )?;
            }
            kernel_groups.push(KernelGroup {
                layers: vec![number],
                table,
                tokens_per_block,
                window,
                tag,
                recurrent,
            });
        }
        if kernel_groups.is_empty() {
            return Err(invalid!("no group has a layer"));
        }
        let object_groups = object_groups(&kernel_groups, chunk_tokens, separate);
        Ok(Self { layers, chunk_tokens, kernel_groups, object_groups })
    }

    /// The blocks of a chunk that are kept: its last ones if the window is shorter, unless `whole`.
    pub fn kept_blocks(&self, group: &KernelGroup, whole: bool) -> Range<u64> {
        let kept = group.window.filter(|_| !whole).unwrap_or(u64::MAX).min(self.chunk_tokens);
        (self.chunk_tokens - kept) / group.tokens_per_block..self.chunk_tokens / group.tokens_per_block
    }

    /// Each kernel group's place in a packed chunk, in bytes, and its shape there: parts, layers, slots, elements.
    pub fn staging(&self, whole: bool) -> Vec<(Range<u64>, [u64; 4])> {
        let (mut places, mut end) = (vec![(0..0, [0; 4]); self.kernel_groups.len()], 0u64);
        for &number in self.object_groups.iter().flat_map(|object| &object.kernel_groups) {
            let group = &self.kernel_groups[number];
            let (layer, blocks) = (&self.layers[group.layers[0]], self.kept_blocks(group, whole));
            let [_, slots, heads, width] = layer.shape();
            let shape = [
                layer.format.kv_size(),
                group.layers.len() as u64,
                (blocks.end - blocks.start) * slots,
                heads * width,
            ];
            let start = end;
            end = end.saturating_add(volume(&shape).saturating_mul(layer.dtype().size()));
            places[number] = (start..end, shape);
        }
        places
    }
}

fn check_multiple(what: &str, number: u64, of: &str, unit: u64) -> Result<(), GeometryError> {
    if number > 0 && number.is_multiple_of(unit) {
        return Ok(());
    }
    Err(invalid!("{what} ({number}) must be a multiple of {of} ({unit})"))
}

fn object_groups(kernel_groups: &[KernelGroup], chunk_tokens: u64, separate: bool) -> Vec<ObjectGroup> {
    let mut kinds = Vec::<(_, Vec<usize>)>::new();
    for (number, group) in kernel_groups.iter().enumerate() {
        let chunks =
            group.window.map(|window| window.div_ceil(chunk_tokens)).or(group.recurrent.then_some(1));
        let kind = if separate { (group.tag, group.recurrent, chunks) } else { (0, false, None) };
        match kinds.iter_mut().find(|(known, _)| *known == kind) {
            Some((_, members)) => members.push(number),
            None => kinds.push((kind, vec![number])),
        }
    }
    kinds.sort_by_key(|((tag, ..), _)| *tag != 0);
    kinds
        .into_iter()
        .map(|((.., window_chunks), kernel_groups)| ObjectGroup { kernel_groups, window_chunks })
        .collect()
}
