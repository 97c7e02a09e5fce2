//! Shares a large host copy among threads.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use rayon_core::{ThreadPool, ThreadPoolBuilder};
use shardwell_tensor::StridedCopy;

use super::runs::{self, Stores};
use crate::{
    Access, TransferError,
    plan::Copies,
    threads::{copy_threads, run_with_helpers},
};

/// The payload that a thread takes at a time.
const SHARE: u64 = 512 << 10;
/// The payload that makes it worth waking one more thread.
const BYTES_PER_THREAD: u64 = 1 << 20;
/// A copy this large would only push everything else out of the cache.
const STREAMING_FROM: u64 = 4 << 20;

#[derive(Debug, Default)]
pub(crate) struct HostCopier {
    /// Started by the first large copy. The caller's thread works too.
    helpers: OnceLock<Option<ThreadPool>>,
}

impl HostCopier {
    /// # Safety
    ///
    /// Each copy's memory side, and its object side counted from the address `base`, must be valid host
    /// memory for the copy's direction.
    pub unsafe fn run<A: Access>(
        &self,
        base: u64,
        copies: &Copies<'_>,
        deadline: Instant,
    ) -> Result<(), TransferError> {
        let total = copies.len();
        if total <= SHARE {
            // SAFETY: the caller's promise.
            copies.at(base).for_each(|(base, copy)| unsafe { runs::copy::<A>(base, copy, Stores::Cached) });
            return Ok(());
        }
        let stores = if total >= STREAMING_FROM { Stores::Streaming } else { Stores::Cached };
        let mut position = 0;
        let locate = |(base, copy): (u64, _)| {
            let start = position;
            position += StridedCopy::len(copy);
            (start, base, copy)
        };
        let copies: Vec<_> = copies.at(base).map(locate).collect();
        let next = AtomicU64::new(0);
        let work = || {
            while Instant::now() < deadline
                && let start = next.fetch_add(SHARE, Relaxed)
                && start < total
            {
                let first = copies.partition_point(|(at, ..)| *at <= start) - 1;
                for &(at, base, copy) in copies[first..].iter().take_while(|(at, ..)| *at < start + SHARE) {
                    // SAFETY: a slice of a copy touches nothing that the copy does not.
                    let mut run = |part| unsafe { runs::copy::<A>(base, &part, stores) };
                    copy.slice(start.saturating_sub(at)..start + SHARE - at, &mut run);
                }
            }
            runs::finish(stores);
        };
        self.share(total, work);
        if next.into_inner() < total { Err(TransferError::Deadline) } else { Ok(()) }
    }

    /// Runs `work` on as many threads as are worth it for so many bytes.
    pub fn share(&self, bytes: u64, work: impl Fn() + Sync) {
        let helpers = ((bytes / BYTES_PER_THREAD) as usize).clamp(1, copy_threads()) - 1;
        match (helpers > 0).then(|| self.helpers()).flatten() {
            Some(pool) => run_with_helpers(pool, helpers, &work),
            None => work(),
        }
    }

    fn helpers(&self) -> Option<&ThreadPool> {
        let builder = || {
            ThreadPoolBuilder::new().num_threads(copy_threads() - 1).thread_name(|_| "shardwell-copy".into())
        };
        self.helpers.get_or_init(|| builder().build().ok()).as_ref()
    }
}
