//! The keys of a KV cache's chunks, and which of them a prefix needs. None of this takes the tensors, which an engine's
//! scheduler lacks.

use serde::{Deserialize, Serialize};
use shardwell_store::{Key, limits::MAX_BATCH};

use crate::{Result, error::invalid};

/// It keeps keys from an engine's hashes apart from keys from token ids.
const HASHED_CONTEXT: &str = "shardwell kv chunk by hash 1";

/// The same on all tensor-parallel ranks, of any size, that can share chunks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KvNames {
    /// A digest of the model's name and of what a chunk stores.
    identity: [u8; 32],
    /// For each stack: how many of a prefix's last chunks it needs, if not all.
    windows: Vec<Option<u64>>,
}

/// A prompt as its engine names it.
#[derive(Debug, Clone, Default)]
pub struct HashedPrompt {
    /// Whatever the KV depends on and the hashes do not cover, such as the weights.
    pub scope: Vec<u8>,
    /// For each chunk from the first on, a hash that covers it and all before it.
    pub hashes: Vec<Vec<u8>>,
}

impl KvNames {
    pub(super) fn new(identity: blake3::Hash, windows: Vec<Option<u64>>) -> Self {
        Self { identity: identity.into(), windows }
    }

    /// Several stages as one, for counting prefixes. Its keys are of no use.
    pub(super) fn of_all(stages: &[Self]) -> Self {
        Self { identity: [0; 32], windows: stages.iter().flat_map(|stage| stage.windows.clone()).collect() }
    }

    pub(crate) fn stacks(&self) -> usize {
        self.windows.len()
    }

    /// The stacks that every longer prefix needs too, or all if there are none.
    pub(crate) fn lasting_stacks(&self) -> Vec<usize> {
        let has_any = self.windows.contains(&None);
        (0..self.stacks()).filter(|stack| !has_any || self.windows[*stack].is_none()).collect()
    }

    pub(super) fn check_len(&self, chunks: usize) -> Result<()> {
        match chunks.saturating_mul(self.stacks()) {
            ..=MAX_BATCH => Ok(()),
            _ => Err(invalid!("the prompt would need more than {MAX_BATCH} keys")),
        }
    }

    /// A chunk's key for each stack.
    pub(super) fn keys_of(&self, chunk: blake3::Hash) -> impl Iterator<Item = Key> + use<> {
        let name = chunk.to_hex();
        (0..self.stacks()).map(move |stack| Key::from(format!("kv/{}/{stack}", &name[..40])))
    }

    /// A key for each stack of each chunk.
    pub(crate) fn keys(&self, prompt: &HashedPrompt) -> Result<Vec<Key>> {
        self.check_len(prompt.hashes.len())?;
        let mut root = blake3::Hasher::new_derive_key(HASHED_CONTEXT);
        add(root.update(&self.identity), &prompt.scope);
        let root = root.finalize();
        Ok(prompt
            .hashes
            .iter()
            .flat_map(|hash| self.keys_of(blake3::keyed_hash(root.as_bytes(), hash)))
            .collect())
    }

    /// Whether a prefix of `chunks` chunks needs this one of a stack.
    pub(super) fn needs(&self, stack: usize, chunk: usize, chunks: usize) -> bool {
        chunk < chunks && self.windows[stack].is_none_or(|window| (chunks - chunk) as u64 <= window)
    }

    /// For prefixes of 1, 2 and so on chunks, whether all that they need is there. `stored` has an entry for each key.
    pub(super) fn whole_prefixes(&self, stored: &[bool]) -> Vec<bool> {
        let mut last_gaps = vec![None; self.stacks()];
        let is_whole = |(chunk, stored): (usize, &[bool])| {
            for (gap, _) in last_gaps.iter_mut().zip(stored).filter(|(_, stored)| !**stored) {
                *gap = Some(chunk);
            }
            !last_gaps
                .iter()
                .enumerate()
                .any(|(stack, gap)| gap.is_some_and(|gap| self.needs(stack, gap, chunk + 1)))
        };
        stored.chunks(self.stacks().max(1)).enumerate().map(is_whole).collect()
    }
}

/// The chunks in the longest of these prefixes.
pub(super) fn longest(whole_prefixes: &[bool]) -> usize {
    whole_prefixes.iter().rposition(|is_whole| *is_whole).map_or(0, |last| last + 1)
}

/// With its length, so that two fields cannot pass for two others.
pub(super) fn add(hasher: &mut blake3::Hasher, field: &[u8]) {
    hasher.update(&(field.len() as u64).to_le_bytes()).update(field);
}
