//! Every decision that Shardwell makes about keys and space.
//!
//! This crate has no I/O, clock, randomness or async: times and seeds are arguments, and effects are
//! returned for the actors to perform.

mod absence;
pub mod allocator;
pub mod catalog;
pub mod census;
mod entry;
pub mod eviction;
pub mod frees;
mod ids;
mod key_format;
pub mod leases;
pub mod ledger;
pub mod limits;
pub mod liveness;
pub mod load;
pub mod models;
pub mod namespace;
mod object;
pub mod placement;
pub mod repair;
pub mod size;
pub mod sizing;
pub mod turnover;
mod usage;
pub mod v1;

pub use entry::Entry;
pub use ids::{AllocationId, GroupId, Key, NodeId, SessionId, Ticket, WriterId};
pub use namespace::Namespace;
pub use object::{DISK_PAGE, Extent, Extents, Found, Medium, NodeInfo, Object, Pin, Policy};
pub use usage::{Millis, Touch};
