//! The path between hosts with verbs. Bytes only ever move by RDMA READ, so nobody holds remote write access.
//!
//! A connection is a reliable queue pair and the stream that it was set up over, and both end together. A client
//! reads long runs straight from a segment, and then the extents' ids. For anything else it sends a request on the
//! stream: the node gathers what is wanted, or reads the client's bytes itself.
//!
//! A rail is one of our NICs and one of a node's. The verbs take seconds to report that a rail does not work, so a
//! request only takes a rail that a probe in the background has crossed.

mod client;
mod connection;
mod direct;
mod discovery;
mod health;
mod link;
mod nic;
mod nics;
mod pairing;
mod pins;
mod port;
mod prober;
mod pull;
mod rails;
mod server;
mod settings;
mod topology;
#[cfg_attr(not(feature = "rdma"), path = "no_verbs.rs")]
mod verbs;

use std::{borrow::Cow, fmt, io, time::Duration};

pub use client::Connections;
pub use connection::Remote;
pub(crate) use direct::serve_direct;
pub use link::Exposed;
pub use nic::Nic;
pub use nics::Nics;
pub use pins::Pinned;
pub(crate) use pins::Pins;
pub use rails::{Rails, Survey};
use serde::{Deserialize, Serialize};
pub use server::serve;
use shardwell_store::{AllocationId, NodeId};

use crate::{TransferError, tcp::Piece};

/// Whether this build has the verbs. Without them no device is ever found.
pub const IS_BUILT_IN: bool = cfg!(feature = "rdma");
/// The most payload in one request, which is the most that it stages.
pub const REQUEST_BYTES: u64 = 4 << 20;
const MAX_NICS: usize = 64;
/// A probe fills a packet of the largest MTU, since a switch may drop only those.
const PROBE_BYTES: u64 = 4096;
/// One post has at most this many reads.
const BATCH_READS: usize = 32;
const BATCHES_IN_FLIGHT: usize = 4;
/// How often a node that is still reading says so.
const SIGN_OF_LIFE: Duration = Duration::from_secs(1);

/// What the other side of a queue pair needs to know.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Endpoint {
    gid: [u8; 16],
    lid: u16,
    queue_pair: u32,
    /// Random, so that packets for an earlier queue pair of the same number are refused.
    first_packet: u32,
    mtu: u32,
    /// Reads that it takes at a time.
    reads: u8,
}

/// A run of registered memory. `key` is its local or its remote one, as the use requires.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Run {
    address: u64,
    len: u64,
    key: u32,
}

/// One RDMA READ: a remote run, and the local ones that it is scattered over.
#[derive(Debug, PartialEq, Eq)]
struct Read {
    from: Run,
    into: Vec<Run>,
}

/// One of a node's NICs, as its clients see it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct NicInfo {
    device: String,
    port: u8,
    gid: [u8; 16],
    is_ethernet: bool,
    needs_grh: bool,
    /// Whether another of the node's NICs is nearer to the GPU memory that it lends.
    is_far: bool,
}

/// The first message from protocol version 2 on. In version 1 that is a bare [`Hello`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Opening {
    ListNics(NodeId),
    /// A port may drop packets that differ from its own in having a global routing header, so the client decides.
    Connect {
        hello: Hello,
        with_grh: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    node: NodeId,
    /// Which of the node's NICs.
    nic: u8,
    endpoint: Endpoint,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Ask<'a> {
    /// For the part of the id table that has this extent's slot.
    Table(AllocationId),
    /// The node keeps what it has gathered until `Done`.
    Gather(Cow<'a, [Piece]>),
    Done,
    /// The payload is in these runs.
    Write(Cow<'a, [Piece]>, Vec<Run>),
    /// From version 2 on. The node reads this run, only to show that it can.
    Probe(Run),
    /// A write to a direct endpoint, of which nothing may land after this time on its clock.
    WriteUntil(u64, Cow<'a, [Piece]>, Vec<Run>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    /// With the regions of the segment, in order, or none if it cannot be read directly.
    Welcome(Endpoint, Vec<Run>),
    /// The first slot of the part, and where it is. `None` if the extent is gone.
    Table(Option<(u32, Run)>),
    /// Whether each piece's extent was valid, and for a gather where the payload is.
    Moved(Vec<bool>, Vec<Run>),
    Working,
    /// The node's side of the fabric failed, and it has closed the connection.
    Failed(String),
    /// From version 2 on.
    NicList(Vec<NicInfo>),
}

fn fabric(cause: impl fmt::Display) -> TransferError {
    TransferError::Fabric(cause.to_string())
}

fn unexpected() -> TransferError {
    io::Error::new(io::ErrorKind::InvalidData, "the answer does not match the request").into()
}
