//! Names a prompt's chunks from its token ids, in the way that all engines share.

use ring::digest::{Context, Digest, SHA256};
use serde::{Deserialize, Serialize};

use super::names::{HashedPrompt, KvNames};
use crate::{Result, error::invalid};

/// A model's name that starts so is an identity which engines agree on. The rest of it is a digest.
pub const SHARED_MODEL_PREFIX: &str = "shardwell/kv1/";

/// The tokens of one request.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Prompt<'a> {
    /// Their ids, from the first on.
    pub tokens: &'a [u32],
    /// Whatever else their KV depends on, such as an adapter or an image.
    pub salt: &'a [u8],
}

/// All that it takes to find an engine's chunks from token ids.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KvModel {
    /// One for each pipeline stage.
    pub stages: Vec<KvNames>,
    /// The identity of the weights and settings.
    pub scope: Vec<u8>,
    /// Tokens that are saved and found together.
    pub chunk_tokens: u64,
}

impl<'a> Prompt<'a> {
    /// Without salt.
    pub fn new(tokens: &'a [u32]) -> Self {
        Self { tokens, salt: &[] }
    }
}

impl KvModel {
    /// The prompt's whole chunks. Its salt is what engines call `cache_salt`.
    pub fn prompt(&self, prompt: Prompt<'_>) -> Result<HashedPrompt> {
        Ok(HashedPrompt { scope: self.scope.clone(), hashes: chunk_hashes(prompt, self.chunk_tokens)? })
    }
}

/// A hash for each whole chunk, which covers those before it.
///
/// SGLang shows a store only its own hashes of pages, so these are the same.
pub fn chunk_hashes(prompt: Prompt<'_>, chunk_tokens: u64) -> Result<Vec<Vec<u8>>> {
    if chunk_tokens == 0 {
        return Err(invalid!("a chunk cannot have 0 tokens"));
    }
    let (mut last, mut bytes) = (seed(prompt.salt), Vec::new());
    let hash = |chunk: &[u32]| {
        bytes.clear();
        bytes.extend(last.iter().flat_map(Digest::as_ref));
        bytes.extend(chunk.iter().flat_map(|token| token.to_le_bytes()));
        last.insert(ring::digest::digest(&SHA256, &bytes)).as_ref().to_vec()
    };
    Ok(prompt.tokens.chunks_exact(chunk_tokens as usize).map(hash).collect())
}

fn seed(salt: &[u8]) -> Option<Digest> {
    (!salt.is_empty()).then(|| {
        let mut hasher = Context::new(&SHA256);
        // The last two bytes say that there is no adapter, and that there is a salt.
        hasher.update(b"sglang-cache-namespace-v1\x00\x01");
        hasher.update(&(salt.len() as u64).to_le_bytes());
        hasher.update(salt);
        hasher.finish()
    })
}
