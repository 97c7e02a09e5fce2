use futures::future::BoxFuture;
use shardwell_store::NodeId;
use shardwell_transport::{Owner, shm::Visitors};

use crate::protocol::{Allocate, Allocated};

/// A node in this process, which is reached without a connection.
pub(crate) trait LocalNode: Owner + Visitors {
    /// `None` while the node is not a member of the cluster.
    fn incarnation(&self) -> Option<NodeId>;

    fn free_bytes(&self) -> u64;

    /// `None` if the request is for another incarnation, or exceeds a limit.
    fn allocate(&self, request: Allocate) -> BoxFuture<'_, Option<Allocated>>;
}
