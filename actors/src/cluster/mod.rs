//! What a process knows of the cluster, and how it asks the masters and nodes. No payload passes through here.

mod catalog;
mod channel;
mod leader;
mod local;
mod map;
mod nodes;
mod peer;
mod pool;
mod probe;
mod session;
mod tickets;

pub(crate) use catalog::CatalogClient;
pub(crate) use leader::LeaderClient;
pub(crate) use local::LocalNode;
pub(crate) use map::{ClusterView, Patience};
pub(crate) use nodes::{NodeClient, masters_of_node};
pub(crate) use peer::{Peer, Peers, Route, has_replicas};
pub(crate) use pool::PerNode;
pub(crate) use tickets::{OpenTicket, Tickets};
