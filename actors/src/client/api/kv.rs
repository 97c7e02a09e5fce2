//! An engine's paged KV cache.

use std::ops::Range;

use super::Client;
use crate::{
    Result,
    client::{
        KvCache, KvPrefix, Prompt, PutOptions, TensorSource, TensorTarget,
        kv::{load, lookup, save},
    },
};

impl Client {
    /// Stores this rank's heads of a prompt's whole chunks, and returns how many tokens that added. It leaves out
    /// what is stored already, and chunks that have a block of -1. `tables` has each engine group's block ids.
    pub async fn save_kv(
        &self,
        cache: &KvCache,
        tensors: &[TensorSource<'_>],
        prompt: Prompt<'_>,
        tables: &[&[i64]],
        options: &PutOptions,
    ) -> Result<usize> {
        save::save(self.core.begin(0)?, cache, tensors, prompt, tables, options).await
    }

    /// How many of a prompt's first tokens are cached, with the heads of all ranks. It takes one trip.
    pub async fn lookup_kv(&self, cache: &KvCache, prompt: Prompt<'_>) -> Result<usize> {
        lookup::lookup(self.core.begin(0)?, cache, prompt).await
    }

    /// Fills the blocks of the prefix that [`lookup_kv`](Self::lookup_kv) counts, as [`load_kv`](Self::load_kv)
    /// does, and returns its length in tokens.
    pub async fn restore_kv(
        &self,
        cache: &KvCache,
        tensors: &[TensorTarget<'_>],
        prompt: Prompt<'_>,
        tables: &[&[i64]],
    ) -> Result<usize> {
        load::restore(self.core.begin(0)?, cache, tensors, prompt, tables).await
    }

    /// Finds the prefix that [`lookup_kv`](Self::lookup_kv) counts, and holds it for loading.
    pub async fn open_kv(&self, cache: &KvCache, prompt: Prompt<'_>) -> Result<KvPrefix> {
        load::open(self.core.begin(0)?, cache, prompt).await
    }

    /// Fills the prefix's blocks in a range of layers. Blocks of -1 are left out, and so are chunks that a sliding
    /// window has left behind. After a failure the blocks' contents are undefined.
    pub async fn load_kv(
        &self,
        cache: &KvCache,
        tensors: &[TensorTarget<'_>],
        prefix: &KvPrefix,
        tables: &[&[i64]],
        layers: Range<usize>,
    ) -> Result<()> {
        load::load(self.core.begin(0)?, cache, tensors, prefix, tables, layers).await
    }

    /// Lets a prefix go now. Dropping it does the same, a moment later.
    pub async fn release_kv(&self, prefix: &KvPrefix) -> Result<()> {
        load::release(self.core.begin(0)?, prefix).await
    }
}
