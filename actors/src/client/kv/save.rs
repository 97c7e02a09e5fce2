//! Stores the chunks of a prompt.

use std::ops::Range;

use shardwell_store::{Found, Key};
use shardwell_tensor::Selection;

use super::{
    KvCache, Pages, Prompt,
    lookup::{covers, find_chunks},
    pages::Planes,
};
use crate::{
    Put, PutOptions, Result, TensorSource,
    client::{Call, write::write},
};

/// Returns how many tokens were added.
pub(in crate::client) async fn save(
    call: Call<'_>,
    cache: &KvCache,
    tensors: &[TensorSource<'_>],
    prompt: Prompt<'_>,
    tables: &[&[i64]],
    options: &PutOptions,
) -> Result<usize> {
    let keys = cache.keys(prompt)?;
    let chunks = 0..keys.len() / cache.stacks.len();
    cache.check(tensors, tables, chunks.end)?;
    let found = find_chunks(call, keys.clone()).await?;
    let mut added = 0;
    for bytes in save_chunks(call, cache, tensors, (&keys, &found), tables, chunks, options).await? {
        added += usize::from(bytes? > 0);
    }
    Ok(added * cache.chunk_tokens())
}

/// Returns the bytes that it stored of each of `chunks`. The keys, what they hold and the checked tables all begin
/// with the prompt's first chunk.
pub(crate) async fn save_chunks(
    call: Call<'_>,
    cache: &KvCache,
    tensors: &[TensorSource<'_>],
    (keys, found): (&[Key], &[Option<Found>]),
    tables: &[&[i64]],
    chunks: Range<usize>,
    options: &PutOptions,
) -> Result<Vec<Result<u64>>> {
    let stacks = &cache.stacks;
    let planes = stacks.iter().map(|stack| Planes::new(stack, tensors, &(0..cache.layers())));
    let planes = planes.collect::<Result<Vec<_>>>()?;

    // Replacing clears away what ranks of another tensor-parallel size left half done.
    let mut options = PutOptions { replace: true, groups: Vec::new(), ..options.clone() };
    let (mut puts, mut sizes) = (Vec::new(), Vec::new());
    for position in chunks.start * stacks.len()..chunks.end * stacks.len() {
        let (chunk, number) = (position / stacks.len(), position % stacks.len());
        let stack = &cache.stored_stacks()[number];
        let blocks = stack.blocks(tables[stack.table], chunk);
        if blocks.contains(&-1)
            || covers(stack, found[position].as_ref(), &Selection::of(&stack.shard.region))
        {
            continue;
        }
        let mut fellows = (0..stacks.len()).filter(|other| stacks[*other].object_group == stack.object_group);
        let group = fellows.next().filter(|_| fellows.next().is_some());
        options.groups.push(group.map_or_else(|| "".into(), |first| keys[position - number + first].clone()));
        let (key, pages) = (keys[position].clone(), Pages { planes: &planes[number], blocks });
        puts.push(if cache.is_fp8() {
            Put::fp8(key, pages.rows()?, &stack.shard)
        } else {
            Put::pages(key, pages)
        });
        sizes.push((chunk, stack.shard.data_len()));
    }
    let written = write(call, &puts, &options).await.into_iter().zip(sizes);
    Ok(super::by_chunk(chunks, written.map(|(written, (chunk, size))| (chunk, written.map(|_| size)))))
}
