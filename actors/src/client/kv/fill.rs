//! Reads chunks into pages: straight, or from FP8 by way of a scratch.

use shardwell_store::Key;
use shardwell_tensor::kv::Stack;
use shardwell_transport::{FP8_SCRATCH_BYTES, Rows, Writable};

use super::Pages;
use crate::{
    Get, Result,
    batch::cut,
    client::{
        Call,
        read::{Locations, read},
    },
};

/// One stack of one chunk.
pub(super) struct Wanted<'a> {
    pub chunk: usize,
    pub key: &'a Key,
    pub locations: Locations<'a>,
    /// Whether this read has the stack's first layer, and so counts as its hit.
    pub is_counted: bool,
    pub stored: &'a Stack,
    /// The engine's.
    pub pages: Pages<'a, Writable>,
}

/// Reads each into pages that have the stored form, and returns its bytes.
pub(super) async fn fill(call: Call<'_>, items: Vec<(&Wanted<'_>, Pages<'_, Writable>)>) -> Vec<Result<u64>> {
    let (mut gets, mut sizes) = (Vec::with_capacity(items.len()), Vec::with_capacity(items.len()));
    for (wanted, pages) in items {
        sizes.push(pages.bytes());
        gets.push(Get::pages(wanted.key.clone(), pages).at(wanted.locations).counted(wanted.is_counted));
    }
    read(call, &gets).await.into_iter().zip(sizes).map(|(got, size)| got.map(|_| size)).collect()
}

/// Like [`fill`], into the engine's pages.
pub(super) async fn fill_from_fp8(call: Call<'_>, all: &[Wanted<'_>]) -> Result<Vec<Result<u64>>> {
    let rows = all.iter().map(|wanted| wanted.pages.rows()).collect::<Result<Vec<_>>>()?;
    let mut filled = Vec::with_capacity(all.len());
    for wave in cut(all.iter().zip(&rows), FP8_SCRATCH_BYTES, usize::MAX, |(_, rows)| rows.fp8_len()) {
        filled.extend(fill_wave(call, &wave).await?);
    }
    Ok(filled)
}

async fn fill_wave(call: Call<'_>, wave: &[(&Wanted<'_>, &Rows<'_, Writable>)]) -> Result<Vec<Result<u64>>> {
    let engine = call.mover.engine();
    let (mut scratch, placed) = engine.scratch_for(wave.iter().map(|(_, rows)| *rows))?;
    let filled = {
        let (target, mut staged) = (scratch.target(), Vec::with_capacity(wave.len()));
        for ((wanted, _), (start, _)) in wave.iter().zip(&placed) {
            staged.push((*wanted, wanted.pages.in_scratch(wanted.stored, &target, *start)?));
        }
        let items = staged.iter().map(|(wanted, (planes, blocks))| (*wanted, Pages { planes, blocks }));
        fill(call, items.collect()).await
    };
    let arrived = placed.into_iter().zip(&filled).filter_map(|(rows, bytes)| bytes.is_ok().then_some(rows));
    engine.dequantize_rows(&scratch, &Vec::from_iter(arrived), call.deadline)?;
    Ok(filled)
}
