//! A distributed store for tensors. It pools the memory of a cluster, and lets a tensor that was written in
//! one parallel layout be read in any other.
//!
//! [`Client`] is the async client and [`Blocking`] runs it from ordinary threads. [`server`] has the master
//! and the node.
//!
//! ```
//! use shardwell::{Axis, Client, Config, Selection, Shard, TensorSource};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> shardwell::Result<()> {
//! // An embedded store. `Config::cluster("host:port")` joins a cluster instead.
//! let client = Client::start(Config::embedded(16 << 20)).await?;
//! client.put("greeting", b"hello").await?;
//! assert_eq!(*client.get("greeting").await?, *b"hello");
//!
//! // Two ranks each write a column of a 2 x 2 tensor...
//! for (rank, column) in [(0, [1f32, 3.0]), (1, [2.0, 4.0])] {
//!     let tensor = TensorSource::from_slice(&column, &[2, 1])?;
//!     client.put_shard("weight", tensor, Shard::new(&[Axis::tp(rank, 2, 1)])).await?;
//! }
//! // ...and a reader takes a row.
//! let row = client.get_tensor("weight", Selection::shard(&[Axis::tp(1, 2, 0)])).await?;
//! assert_eq!(row.elements::<f32>()?, [3.0, 4.0]);
//! client.close().await;
//! # Ok(()) }
//! ```
#![warn(missing_docs)]

mod access;
mod address;
mod admin;
mod batch;
mod client;
mod cluster;
mod data;
mod deadline;
pub mod direct;
mod embedded;
mod env;
mod error;
#[cfg(test)]
#[path = "../../golden/check.rs"]
mod golden;
mod idle;
mod master;
#[doc(hidden)]
pub mod monitor;
mod node;
#[doc(hidden)]
pub mod offload;
mod paths;
mod protocol;
mod runtimes;
mod statistics;
mod status;
mod supervise;

/// Where a master listens, and where clients look for one, unless told otherwise.
pub const DEFAULT_MASTER: &str = "127.0.0.1:50051";

/// Whether this build has the `rdma` feature. Without it no RDMA device is ever found.
pub const HAS_RDMA: bool = shardwell_transport::rdma::IS_BUILT_IN;

pub use access::Access;
#[doc(hidden)]
pub use access::parse_switch;
pub use address::parse_addresses;
pub use admin::Admin;
#[doc(hidden)]
pub use client::Presence;
pub use client::{
    Blocking, ByTier, Client, Config, Draft, Event, EventKind, EventOptions, Events, Fill, Get, Got,
    HostPrefix, KvCache, KvOptions, KvPrefix, Lease, Location, Part, Prompt, Publication, PublishOptions,
    Pull, Put, PutOptions, Removal, Route, Shard, Staged, StartedPut, Stat, Tensor, TensorInfo, TensorSource,
    TensorSpec, TensorTarget, TensorView, Tier, Version, VersionInfo,
};
#[doc(hidden)]
pub use env::Env;
pub use error::{Error, Result};
pub use node::DiskConfig;
pub use paths::Transport;
pub use shardwell_store::{
    Key, Pin,
    models::Which,
    size::{format_size, parse_size},
};
pub use shardwell_tensor::{
    Axis, AxisKind, DType, Element, Index, Layout, Origin, Region, Selection, Slice, TensorMeta, ViewOp,
    kv::{EngineGroup, KvFormat},
};
pub use shardwell_transport::{After, Buffer, Place, Source, Target, net::Token};
pub use statistics::{Latency, Statistics, Traffic};
pub use status::{AwayNode, DiskStatus, MasterStatus, NamespaceStatus, NodeStatus, Status};

/// The two servers, for programs that embed them.
pub mod server {
    pub use shardwell_raft::SyncMode;
    pub use shardwell_store::eviction::Eviction;

    pub use crate::{
        master::{Master, MasterConfig},
        node::{Node, NodeConfig},
    };
}
