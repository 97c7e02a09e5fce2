//! An engine's paged KV tensors, and the keys of their chunks.

use shardwell_store::{Key, limits::MAX_BATCH};
use shardwell_tensor::{
    Layout,
    kv::{EngineGroup, KvFormat, KvLayout, Stack},
};

use crate::{Result, TensorView, error::invalid};

/// It is part of every key. A change to what a chunk stores needs another.
const KEY_CONTEXT: &str = "shardwell kv chunk 1";

/// How to read an engine's KV tensors.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct KvOptions {
    /// The format of all layers, or of each. Without any they are taken to be vLLM's, with slots before heads.
    pub formats: Vec<KvFormat>,
    /// Tokens that are saved and found together.
    pub chunk_tokens: u64,
    /// Slots in a block, for the formats that do not show it.
    pub block_slots: u64,
    /// Needed for more than one block table, sliding windows and compression.
    pub groups: Vec<EngineGroup>,
    /// This rank among those that split the heads.
    pub rank: u64,
    /// How many ranks split the heads.
    pub ranks: u64,
}

impl Default for KvOptions {
    fn default() -> Self {
        Self { formats: Vec::new(), chunk_tokens: 256, block_slots: 1, groups: Vec::new(), rank: 0, ranks: 1 }
    }
}

/// The geometry of an engine's KV tensors. Calls take the tensors' memory, in the order that they had here.
#[derive(Debug)]
pub struct KvCache {
    pub(super) layout: KvLayout,
    pub(super) stacks: Vec<Stack>,
    tensors: Vec<Layout>,
    identity: blake3::Hasher,
}

/// The tokens of one request.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Prompt<'a> {
    /// Their ids, from the first on.
    pub tokens: &'a [u32],
    /// Whatever else their KV depends on, such as an adapter or an image.
    pub salt: &'a [u8],
}

impl<'a> Prompt<'a> {
    /// Without salt.
    pub fn new(tokens: &'a [u32]) -> Self {
        Self { tokens, salt: &[] }
    }
}

impl KvCache {
    /// `model` must differ whenever the weights do. `items` is the engine's list, in which each item is one
    /// tensor or a list of them.
    pub fn new(model: &str, items: &[Vec<Layout>], options: &KvOptions) -> Result<Self> {
        if model.is_empty() {
            return Err(invalid!("a KV cache needs the name of its model"));
        }
        let detect = |item: &Vec<Layout>| match &item[..] {
            [tensor] => Ok(KvFormat::detect(tensor, false)?),
            _ => Err(invalid!("KV tensors in lists of lists need their format named")),
        };
        let formats = match &options.formats[..] {
            [] => items.iter().map(detect).collect::<Result<_>>()?,
            formats => formats.to_vec(),
        };
        let layers = KvFormat::layers(&formats, items, options.block_slots)?;
        let layout = KvLayout::new(layers, &options.groups, options.chunk_tokens, true)?;
        let stacks = layout.stacks(options.rank, options.ranks)?;

        let mut identity = blake3::Hasher::new_derive_key(KEY_CONTEXT);
        add(&mut identity, model.as_bytes());
        for stack in &stacks {
            let window = layout.object_groups[stack.object_group].window_chunks.unwrap_or(0);
            let layers = stack.planes.iter().map(|(layer, _)| *layer as u64);
            let numbers =
                [layout.chunk_tokens, window].into_iter().chain(stack.shard.shape.clone()).chain(layers);
            add(&mut identity, stack.shard.dtype.name().as_bytes());
            add(&mut identity, &numbers.flat_map(u64::to_le_bytes).collect::<Vec<_>>());
        }
        Ok(Self { layout, stacks, tensors: items.concat(), identity })
    }

    /// Tokens that are saved and found together.
    pub fn chunk_tokens(&self) -> usize {
        self.layout.chunk_tokens as usize
    }

    /// How many layers it has.
    pub fn layers(&self) -> usize {
        self.layout.layers.len()
    }

    pub(super) fn identity(&self) -> blake3::Hash {
        self.identity.finalize()
    }

    /// A key for each stack of each whole chunk. A chunk's hash covers the one before it.
    pub(super) fn keys(&self, prompt: Prompt<'_>) -> Result<Vec<Key>> {
        let chunks = prompt.tokens.chunks_exact(self.chunk_tokens());
        if chunks.len().saturating_mul(self.stacks.len()) > MAX_BATCH {
            return Err(invalid!("the prompt would need more than {MAX_BATCH} keys"));
        }
        let (mut root, mut keys, mut bytes) = (self.identity.clone(), Vec::new(), Vec::new());
        add(&mut root, prompt.salt);
        let mut hash = root.finalize();
        for chunk in chunks {
            bytes.clear();
            bytes.extend(chunk.iter().flat_map(|token| token.to_le_bytes()));
            hash = blake3::keyed_hash(hash.as_bytes(), &bytes);
            let name = hash.to_hex();
            keys.extend((0..self.stacks.len()).map(|stack| Key::from(format!("kv/{}/{stack}", &name[..40]))));
        }
        Ok(keys)
    }

    /// Whether a prefix of `chunks` chunks needs this one of a stack.
    pub(super) fn needs(&self, stack: &Stack, chunk: usize, chunks: usize) -> bool {
        let window = self.layout.object_groups[stack.object_group].window_chunks;
        chunk < chunks && window.is_none_or(|window| (chunks - chunk) as u64 <= window)
    }

    /// The most chunks for which all that is needed is there. `stored` has an entry for each key.
    pub(super) fn longest_prefix(&self, stored: &[bool]) -> usize {
        let (mut last_gaps, mut longest) = (vec![None; self.stacks.len()], 0);
        for (chunk, stored) in stored.chunks(self.stacks.len()).enumerate() {
            for (gap, _) in last_gaps.iter_mut().zip(stored).filter(|(_, stored)| !**stored) {
                *gap = Some(chunk);
            }
            let mut gaps = self.stacks.iter().zip(&last_gaps);
            if !gaps.any(|(stack, gap)| gap.is_some_and(|gap| self.needs(stack, gap, chunk + 1))) {
                longest = chunk + 1;
            }
        }
        longest
    }

    /// Checks a call's tensors, and the block tables as far as `chunks` chunks.
    pub(super) fn check<A>(
        &self,
        tensors: &[TensorView<'_, A>],
        tables: &[&[i64]],
        chunks: usize,
    ) -> Result<()> {
        if !tensors.iter().map(|tensor| &tensor.layout).eq(&self.tensors) {
            return Err(invalid!("these are not the tensors that the KV cache was made for"));
        }
        for stack in &self.stacks {
            let (number, needed, blocks) =
                (stack.table, stack.table_len(chunks), stack.page.shape()[0] as i64);
            let table = tables.get(number).ok_or_else(|| invalid!("block table {number} is missing"))?;
            let Some(table) = table.get(..needed) else {
                return Err(invalid!("block table {number} has {} blocks, and needs {needed}", table.len()));
            };
            if let Some(block) = table.iter().find(|block| !(-1..blocks).contains(block)) {
                return Err(invalid!("block {block} is neither among the cache's {blocks}, nor -1"));
            }
        }
        Ok(())
    }
}

/// With its length, so that two fields cannot pass for two others.
fn add(hasher: &mut blake3::Hasher, field: &[u8]) {
    hasher.update(&(field.len() as u64).to_le_bytes()).update(field);
}
