use std::ops::Range;

use futures::future::{BoxFuture, OptionFuture};
use shardwell_store::{AllocationId, NodeId};

use crate::{Engine, Segment};

/// The node whose segment is served.
pub trait Owner: Send + Sync {
    fn segment(&self) -> &Segment;

    fn engine(&self) -> &Engine;

    fn is_incarnation(&self, node: NodeId) -> bool;

    /// Waits briefly if the node is joining. The masters list a node before it hears so, and it must not refuse the
    /// clients that come meanwhile.
    fn await_join(&self) -> OptionFuture<BoxFuture<'_, ()>>;

    /// Holds all of these uncommitted extents in place and returns their ranges, or holds none.
    fn begin_writes(&self, ids: &[AllocationId]) -> Option<Vec<Range<u64>>>;

    fn end_writes(&self, ids: &[AllocationId]);

    /// Where an extent lies, while it is allocated.
    fn extent(&self, id: AllocationId) -> Option<Range<u64>>;

    /// Hears that an extent did not read back from the disk. It may have been freed meanwhile.
    fn damaged(&self, id: AllocationId);
}
