//! A worker's KV tensors as regions, and the copies between two workers' heads.

use std::ops::Range;

use super::messages::{Description, LayerPlace};
use crate::{
    Result,
    direct::{Region, Span},
    error::invalid,
};

const HEADS: usize = 2;

pub struct KvLayer {
    /// Equal in two engines if the layer's bytes mean the same.
    pub identity: String,
    /// The number of its block table.
    pub table: usize,
    pub region: usize,
    pub offset: u64,
    /// Blocks, slots, heads and bytes.
    pub shape: [u64; 4],
    pub strides: [u64; 4],
}

pub struct PagedCache {
    pub(super) regions: Vec<Region>,
    pub(super) description: Description,
}

impl PagedCache {
    /// This worker is one of `ranks` that have different heads.
    pub fn new(regions: Vec<Region>, layers: Vec<KvLayer>, rank: u64, ranks: u64) -> Result<Self> {
        let place = |KvLayer { identity, table, region, offset, shape, strides }| {
            if region >= regions.len() || strides[3] != 1 || rank >= ranks {
                return Err(invalid!("the KV tensor of {identity} cannot be handed over"));
            }
            let identity =
                format!("{identity} {:?}", [shape[1], shape[HEADS].saturating_mul(ranks), shape[3]]);
            let (identity, first_head) =
                (blake3::hash(identity.as_bytes()).into(), shape[HEADS].saturating_mul(rank));
            Ok(LayerPlace { identity, table, region, offset, first_head, shape, strides })
        };
        let layers = layers.into_iter().map(place).collect::<Result<_>>()?;
        let descriptors = regions.iter().map(|region| region.descriptor().to_bytes()).collect();
        Ok(Self { regions, description: Description { regions: descriptors, layers } })
    }

    /// Returns when nothing touches the tensors.
    pub fn release(&self) {
        self.regions.iter().for_each(Region::release);
    }
}

impl LayerPlace {
    pub fn heads(&self) -> Range<u64> {
        self.first_head..self.first_head.saturating_add(self.shape[HEADS])
    }

    /// The copy of some heads, which both have, for `count` consecutive blocks on each side. A plan checks its bounds.
    pub fn span(&self, theirs: &Self, heads: &Range<u64>, blocks: (u64, u64), count: u64) -> Span {
        let start = |layer: &Self, block: u64| {
            let head = (heads.start - layer.first_head).saturating_mul(layer.strides[HEADS]);
            layer.offset.saturating_add(block.saturating_mul(layer.strides[0])).saturating_add(head)
        };
        let counts = [count, self.shape[1], heads.end - heads.start];
        let one = Span::new(start(self, blocks.0), start(theirs, blocks.1), self.shape[3]);
        (0..3)
            .filter(|dim| counts[*dim] > 1)
            .fold(one, |span, dim| span.repeat(counts[dim], self.strides[dim] as i64, theirs.strides[dim]))
    }
}
