//! Stores some chunks of a prompt, in parts, behind any loads.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use shardwell_transport::Fence;

use super::{
    HashedPrompt, KvTensors, OffloadConfig,
    config::SAVE_PART_BYTES,
    job::Running,
    parts::{cut, slices},
};
use crate::{
    Blocking, Client, Error, Result,
    client::kv::{lookup::find_chunks, save::save_chunks},
};

/// Some chunks of a prompt to store.
pub struct Save {
    /// It ends with the last of them.
    pub prompt: HashedPrompt,
    /// Each group's blocks from the prompt's start, with -1 for those that are not to be stored.
    pub tables: Vec<Vec<i64>>,
    /// Whether to store even what the store has.
    pub overwrite: bool,
    /// The work that computes the blocks.
    pub after: Option<Arc<Fence>>,
}

pub(super) fn run(
    store: &Blocking,
    config: &OffloadConfig,
    tensors: &KvTensors,
    save: &Save,
    job: &Running,
    is_loading: impl Fn() -> bool,
) -> Result<()> {
    let (cache, sources, tables) = (&tensors.cache, tensors.sources(), slices(&save.tables));
    let (keys, chunks) = (cache.names.keys(&save.prompt)?, save.prompt.hashes.len());
    cache.check(&sources, &tables, chunks)?;
    let find = || {
        let find =
            async |client: &Client| find_chunks(client.begin_within(config.timeout)?, keys.clone()).await;
        store.run_unless(find, || job.is_cancelled())
    };
    let found = if save.overwrite { vec![None; keys.len()] } else { find()? };
    let first = (0..chunks).find(|chunk| cache.has_blocks(&tables, *chunk)).unwrap_or(chunks);
    for part in cut(first..chunks, cache.chunk_bytes(), SAVE_PART_BYTES) {
        // Loads go first, but a stream of them must not keep the engine's blocks held.
        let latest_start = Instant::now() + config.timeout / 10;
        while is_loading() && Instant::now() < latest_start {
            std::thread::sleep(Duration::from_millis(1));
        }
        if job.is_cancelled() {
            return Err(Error::Interrupted);
        }
        let timeout = config.timeout_for(part.len() as u64 * cache.chunk_bytes());
        let write = async |client: &Client| {
            tensors.register(client);
            let call = client.begin_within(timeout)?;
            save_chunks(call, cache, &sources, (&keys, &found), &tables, part.clone(), &config.put).await
        };
        job.record(part.clone(), store.run_unless(write, || job.is_cancelled()));
        if let Some((_, error)) = job.first_failure() {
            job.fail_from(part.end, &error);
            return Ok(());
        }
    }
    // The last chunks are now the newest. Using all again makes them the first to be evicted.
    if job.bytes() > 0 {
        find().ok();
    }
    Ok(())
}
