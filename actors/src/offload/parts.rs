//! What loads and saves share in order to work in parts.

use std::ops::Range;

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::{Error, Result};

/// Cuts chunks into parts of about `part_bytes`.
pub(super) fn cut(
    chunks: Range<usize>,
    chunk_bytes: u64,
    part_bytes: u64,
) -> impl Iterator<Item = Range<usize>> {
    let (step, end) = ((part_bytes / chunk_bytes.max(1)).max(1) as usize, chunks.end);
    chunks.step_by(step).map(move |first| first..end.min(first + step))
}

pub(super) fn slices(tables: &[Vec<i64>]) -> Vec<&[i64]> {
    tables.iter().map(Vec::as_slice).collect()
}

pub(super) fn thread_pool(name: &'static str, threads: usize) -> Result<ThreadPool> {
    // Without a handler a panic would abort the engine. The job that it hit has failed.
    let builder =
        ThreadPoolBuilder::new().num_threads(threads).thread_name(move |_| name.into()).panic_handler(drop);
    builder.build().map_err(|error| Error::System(format!("cannot start threads: {error}")))
}
