//! The control messages. Payload bytes never pass through here.
//!
//! A master offers three services on one connection: to clients, to nodes and to operators. The handshake settles the
//! connection's protocol version. Everything in this crate is written against the newest, and [`v1`] translates at both
//! ends of a connection that has version 1.
//!
//! Any request may arrive more than once, because its sender repeats it until a leader answers. So each is harmless to
//! repeat, or carries a `RequestId` by which the catalog recognises it.
//!
//! The messages of a released version never change. `golden/` has their bytes.

mod admin;
mod client;
mod envelope;
mod error;
mod node;
mod node_service;
#[cfg(test)]
mod tests;
pub(crate) mod v1;

pub(crate) use admin::AdminRpc;
pub(crate) use client::{
    Applied, ClientBeat, ClientRpc, ClusterMap, Located, LookupOptions, MapChanges, MapRevision, NodeHealth,
    NodeReport, Page, Pulse, Report, ShardPage, Spared, Whereabouts,
};
pub(crate) use envelope::{MasterRequest, MasterResponse, Request, request, requests, responses};
pub(crate) use error::{Answer, MasterError};
pub(crate) use node::{NodeBeat, NodeControlRpc, Orders, Room};
pub(crate) use node_service::{
    Allocate, Allocated, CopyError, NodeRpc, NodeRpcClient, NodeRpcRequest, NodeRpcResponse, Shortage,
    Urgency,
};

/// How long the leader holds a heartbeat, or a question about versions, when it has nothing to say.
pub(crate) const BEAT_HOLD: std::time::Duration = std::time::Duration::from_millis(250);
