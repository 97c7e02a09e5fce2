//! An engine's paged KV tensors, and the keys of their chunks.

use shardwell_store::Key;
use shardwell_tensor::{
    Layout,
    kv::{EngineGroup, KvFormat, KvLayout, Stack},
};
use shardwell_transport::Float;

use super::{
    KvModel, Prompt, SHARED_MODEL_PREFIX,
    names::{KvNames, add},
};
use crate::{Result, TensorView, error::invalid};

/// It is part of every key. A change to what a chunk stores needs another.
const KEY_CONTEXT: &str = "shardwell kv chunk 1";
/// Likewise, for chunks in FP8.
const FP8_FORM: &str = "float8_e4m3fn rows, each followed by a float32 scale";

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
    /// Whether to store chunks in FP8, with a scale for each head of each token. They then have keys of their own.
    pub fp8: bool,
}

impl Default for KvOptions {
    fn default() -> Self {
        Self {
            formats: Vec::new(),
            chunk_tokens: 256,
            block_slots: 1,
            groups: Vec::new(),
            rank: 0,
            ranks: 1,
            fp8: false,
        }
    }
}

/// The geometry of an engine's KV tensors. Calls take the tensors' memory, in the order that they had here.
#[derive(Debug)]
pub struct KvCache {
    pub(super) layout: KvLayout,
    pub(in crate::client) stacks: Vec<Stack>,
    /// The same stacks as they are stored, if that is in FP8.
    fp8: Option<Vec<Stack>>,
    tensors: Vec<Layout>,
    /// Token ids are hashed on from this state.
    identity: blake3::Hasher,
    pub(crate) names: KvNames,
    /// If the model's name is one that engines share.
    shared: Option<KvModel>,
}

impl KvCache {
    /// `model` must differ whenever the weights do. `items` is the engine's list, in which each item is one
    /// tensor or a list of them.
    ///
    /// With the identity that an engine logs as `model`, which starts with `shardwell/kv1/`, it has that engine's keys.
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
        let fp8 = options.fp8.then(|| in_fp8(&stacks, &options.groups)).transpose()?;

        let mut identity = blake3::Hasher::new_derive_key(KEY_CONTEXT);
        // An engine's weights change while its tensors stay, so a shared name counts as the scope of each prompt.
        let is_shared = model.starts_with(SHARED_MODEL_PREFIX);
        add(&mut identity, if is_shared { SHARED_MODEL_PREFIX } else { model }.as_bytes());
        for stack in &stacks {
            let window = layout.object_groups[stack.object_group].window_chunks.unwrap_or(0);
            let layers = stack.planes.iter().map(|(layer, _)| *layer as u64);
            let numbers =
                [layout.chunk_tokens, window].into_iter().chain(stack.shard.shape.clone()).chain(layers);
            add(&mut identity, stack.shard.dtype.name().as_bytes());
            add(&mut identity, &numbers.flat_map(u64::to_le_bytes).collect::<Vec<_>>());
        }
        if options.fp8 {
            add(&mut identity, FP8_FORM.as_bytes());
        }
        let windows = stacks.iter().map(|stack| layout.object_groups[stack.object_group].window_chunks);
        let names = KvNames::new(identity.finalize(), windows.collect());
        let shared = is_shared.then(|| KvModel {
            stages: vec![names.clone()],
            scope: model.into(),
            chunk_tokens: layout.chunk_tokens,
        });
        Ok(Self { layout, stacks, fp8, tensors: items.concat(), identity, names, shared })
    }

    /// What it takes to find its chunks without the tensors, if the model's name is one that engines share.
    pub fn model(&self) -> Option<&KvModel> {
        self.shared.as_ref()
    }

    /// Tokens that are saved and found together.
    pub fn chunk_tokens(&self) -> usize {
        self.layout.chunk_tokens as usize
    }

    /// How many layers it has.
    pub fn layers(&self) -> usize {
        self.layout.layers.len()
    }

    pub(super) fn is_fp8(&self) -> bool {
        self.fp8.is_some()
    }

    /// Its stacks as the store has them.
    pub(super) fn stored_stacks(&self) -> &[Stack] {
        self.fp8.as_ref().unwrap_or(&self.stacks)
    }

    /// Bytes that this rank's tensors have of a chunk.
    pub(crate) fn chunk_bytes(&self) -> u64 {
        self.stacks.iter().map(|stack| stack.shard.data_len()).sum()
    }

    /// A key for each stack of each whole chunk. A chunk's hash covers the one before it.
    pub(in crate::client) fn keys(&self, prompt: Prompt<'_>) -> Result<Vec<Key>> {
        let chunks = prompt.tokens.chunks_exact(self.chunk_tokens());
        self.names.check_len(chunks.len())?;
        if let Some(model) = &self.shared {
            return self.names.keys(&model.prompt(prompt)?);
        }
        let (mut root, mut keys, mut bytes) = (self.identity.clone(), Vec::new(), Vec::new());
        add(&mut root, prompt.salt);
        let mut hash = root.finalize();
        for chunk in chunks {
            bytes.clear();
            bytes.extend(chunk.iter().flat_map(|token| token.to_le_bytes()));
            hash = blake3::keyed_hash(hash.as_bytes(), &bytes);
            keys.extend(self.names.keys_of(hash));
        }
        Ok(keys)
    }

    /// Whether checked tables name any block of a chunk.
    pub(crate) fn has_blocks(&self, tables: &[&[i64]], chunk: usize) -> bool {
        self.stacks
            .iter()
            .any(|stack| stack.blocks(tables[stack.table], chunk).iter().any(|block| *block >= 0))
    }

    /// Checks a call's tensors, and the block tables as far as `chunks` chunks.
    pub(crate) fn check<A>(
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

    /// Like `check`, for a load of a prefix of `chunks` chunks.
    pub(super) fn check_targets<A>(
        &self,
        tensors: &[TensorView<'_, A>],
        tables: &[&[i64]],
        chunks: usize,
    ) -> Result<()> {
        self.check(tensors, tables, chunks)?;
        for (number, stack) in self.stacks.iter().enumerate() {
            let mut filled = vec![false; stack.page.shape()[0] as usize];
            let needed = (0..chunks).filter(|chunk| self.names.needs(number, *chunk, chunks));
            let mut blocks = needed.flat_map(|chunk| stack.blocks(tables[stack.table], chunk));
            let again = |block: &&i64| **block >= 0 && std::mem::replace(&mut filled[**block as usize], true);
            if let Some(twice) = blocks.find(again) {
                return Err(invalid!("block {twice} would be filled twice; give -1 for blocks to leave out"));
            }
        }
        Ok(())
    }
}

fn in_fp8(stacks: &[Stack], groups: &[EngineGroup]) -> Result<Vec<Stack>> {
    if groups.iter().any(|group| group.recurrent) {
        return Err(invalid!("recurrent state cannot be stored in FP8"));
    }
    let convert = |stack: &Stack| match (stack.page.dtype(), stack.planes[0].0) {
        (dtype, _) if Float::of(dtype).is_some() => Ok(stack.in_fp8()?),
        (dtype, layer) => Err(invalid!(
            "layer {layer} is {dtype}, and only float32, bfloat16 and float16 can be stored in FP8"
        )),
    };
    stacks.iter().map(convert).collect()
}
