//! What endpoints say to each other. The server speaks first, with [`Answer::Welcome`].

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use shardwell_tensor::StridedCopy;

use super::Descriptor;
use crate::{cuda::ipc::Handle, tcp::Piece};

/// Names one export of a region: its endpoint, and a number that this never uses again.
pub(super) type Serial = (u64, u64);

/// `until` is a time on the server's clock.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Ask<'a> {
    Ping,
    /// The payload follows [`Answer::Done`]. Through a pipe the client then sends a byte, when it has read all.
    Read {
        until: u64,
        pieces: Cow<'a, [Piece]>,
    },
    /// The payload follows at once.
    Write {
        until: u64,
        pieces: Cow<'a, [Piece]>,
    },
    List,
    /// For the endpoint's [`Responder`](super::Responder).
    Question(Cow<'a, [u8]>),
    /// For the current export of each of these regions. This and the rest are only for peers on one host.
    Serials(Vec<u64>),
    /// The server [shares](super::sharing) this region.
    Export(u64),
    /// For whether the server has mapped each export for the GPU that has the region beside it.
    Mappings(Vec<(Serial, u64)>),
    /// The client shares an export, for the GPU that has this region.
    Import(u64),
    /// The server copies from the client's exports into its regions.
    Fetch {
        until: u64,
        legs: Vec<FetchLeg>,
    },
    /// For the digest of each of these ranges: its region, its start and its length. Any peer may ask.
    Digest(Vec<[u64; 3]>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct FetchLeg {
    pub source: Serial,
    pub region: u64,
    /// The bytes of some [`Run`](super::leg::Run)s, as the client has them.
    pub runs: bytes::Bytes,
    pub copies: Vec<StridedCopy>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Reply {
    pub clock: u64,
    pub answer: Answer,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Answer {
    Welcome {
        endpoint: u64,
        nics: u8,
    },
    Done,
    /// A region is not exposed, or not for this.
    Stale,
    /// `until` had passed, and nothing was moved.
    Late,
    /// The server's GPU failed.
    Failed(String),
    /// Each region's address in the server's process, and its descriptor.
    Listing(Vec<(u64, Descriptor)>),
    Reply(Vec<u8>),
    /// For each region its export, or why it has none.
    Serials(Vec<Result<Serial, String>>),
    Mappings(Vec<Mapping>),
    Digests(Vec<u64>),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Mapping {
    Missing,
    Ready,
    Impossible(String),
}

/// The start of sharing an export.
pub(super) type Share = (Serial, Handle);

#[cfg(test)]
mod tests {
    use std::convert::identity;

    use super::*;
    use crate::golden;

    #[test]
    fn released_messages_keep_their_bytes() {
        golden::check::<Ask<'_>>("v2/direct-requests", identity);
        golden::check::<Reply>("v2/direct-responses", identity);
    }
}
