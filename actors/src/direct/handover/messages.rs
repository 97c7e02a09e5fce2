//! What a decode worker asks a prefill worker. Engines of different releases may meet, so a question has a version.

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(super) const VERSION: u8 = 1;
/// How long [`Question::Follow`] waits for news.
pub(super) const HOLD: Duration = Duration::from_secs(1);
pub(super) const MAX_NAME_BYTES: usize = 1024;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Question {
    /// For the addresses of the engine's workers.
    Workers,
    /// For a [`Description`].
    Describe,
    /// For [`News`] after so many events.
    Follow { name: String, seen: u32 },
    /// One of so many readers needs the offer no more. The answer is whether the one with this serial stood until now.
    Finish { name: String, serial: u64, reader: u32, readers: u32 },
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Description {
    pub regions: Vec<Vec<u8>>,
    pub layers: Vec<LayerPlace>,
}

/// Where a worker has its heads of a layer.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct LayerPlace {
    /// Equal for layers whose bytes mean the same.
    pub identity: [u8; 32],
    pub table: usize,
    pub region: usize,
    pub offset: u64,
    pub first_head: u64,
    /// Blocks, slots, heads and bytes.
    pub shape: [u64; 4],
    pub strides: [u64; 4],
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum News {
    NotYet,
    Ended,
    Events { serial: u64, digest: Vec<u8>, events: Vec<Event> },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Event {
    /// For each table, the position of the first block, and the blocks from there on.
    Part { tables: Vec<(usize, Vec<i64>)> },
    /// These layers of the part with this number can be read.
    Ready { part: usize, layers: Vec<usize> },
    /// Nothing follows.
    Complete,
}

#[cfg(test)]
mod tests {
    use std::convert::identity;

    use super::*;
    use crate::golden;

    #[test]
    fn released_messages_keep_their_bytes() {
        golden::check::<Question>("v2/handover-questions", identity);
        golden::check::<Description>("v2/handover-descriptions", identity);
        golden::check::<News>("v2/handover-news", identity);
    }
}
