//! The path that works everywhere: pooled TCP streams, with vectored I/O straight to and from memory.
//!
//! A request is a four-byte length and a [`Header`]. A write's payload follows its header; a read's is the
//! start of the answer. Every answer ends with one byte for each piece: 1 if its extent was valid once its
//! bytes had been moved.

mod client;
pub(crate) mod frames;
pub(crate) mod payload;
mod screened;
mod server;

use std::{borrow::Cow, time::Duration};

pub use client::{Connections, Request, requests};
pub use screened::{Allotment, Screen, serve_screened};
use serde::{Deserialize, Serialize};
pub use server::serve;
pub(crate) use server::{REQUEST_TIMEOUT, Writing, check_limits, gather_from_disk, plan};
use shardwell_store::{AllocationId, NodeId};
use shardwell_tensor::StridedCopy;

pub(crate) const MAX_PAYLOAD_BYTES: u64 = 64 << 20;
/// Strided copies in one request, at most. Each takes under 1 KiB of header.
pub(crate) const MAX_SPANS: usize = 8192;
/// A transfer fails when no byte has moved for this long.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Header<'a> {
    node: NodeId,
    write: bool,
    pieces: Cow<'a, [Piece]>,
}

/// The bytes wanted of one extent. Only the memory side of a span counts: it is an offset in the segment.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Piece {
    pub id: AllocationId,
    pub spans: Vec<StridedCopy>,
}
