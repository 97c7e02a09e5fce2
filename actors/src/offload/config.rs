use std::time::Duration;

use crate::{Config, PutOptions};

/// A transfer has the configured timeout for each so many bytes, and a load is cut into parts of this size.
pub(super) const BYTES_PER_TIMEOUT: u64 = 128 << 20;
/// Eviction learns from the size of a batch, so a save is cut less finely.
pub(super) const SAVE_PART_BYTES: u64 = 4 * BYTES_PER_TIMEOUT;

#[derive(Debug, Clone)]
pub struct OffloadConfig {
    pub client: Config,
    /// The name that the status page shows.
    pub model: String,
    /// Where this process's KV tensors are.
    pub gpu: Option<u32>,
    /// What 128 MiB may take before the engine does better without the store.
    pub timeout: Duration,
    pub put: PutOptions,
}

impl OffloadConfig {
    pub(super) fn lookup_timeout(&self) -> Duration {
        self.timeout / 2
    }

    pub(super) fn timeout_for(&self, bytes: u64) -> Duration {
        self.timeout.mul_f64((bytes as f64 / BYTES_PER_TIMEOUT as f64).max(1.0))
    }
}
