//! Moves payload to and from nodes: finds room, copies, and commits. Clients and nodes' replicators both use it.

mod allocator;
mod connection;
mod fetch;
mod heartbeat;
mod mover;
mod pending;
mod remote;
mod search;
mod shortlist;
mod spares;
mod transfers;

pub(crate) use connection::Connection;
pub(crate) use fetch::{Fetch, fetch, rank_replicas};
pub(crate) use heartbeat::Heartbeat;
pub(crate) use pending::{NewObject, PendingWrite, Room};
pub(crate) use search::{AllocateError, Placement};
pub(crate) use transfers::Fault;

/// A copy between nodes gets its usual time, plus what it would take at this many bytes a second.
pub(crate) const SLOWEST_COPY: u64 = 16 << 20;
