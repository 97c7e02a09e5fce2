use std::ops::Range;

use shardwell_store::{AllocationId, NodeId};

use crate::{Engine, Segment};

/// The node whose segment is served.
pub trait Owner: Send + Sync {
    fn segment(&self) -> &Segment;

    fn engine(&self) -> &Engine;

    fn is_incarnation(&self, node: NodeId) -> bool;

    /// Holds all of these uncommitted extents in place and returns their ranges, or holds none.
    fn begin_writes(&self, ids: &[AllocationId]) -> Option<Vec<Range<u64>>>;

    fn end_writes(&self, ids: &[AllocationId]);

    /// Where an extent lies, while it is allocated.
    fn extent(&self, id: AllocationId) -> Option<Range<u64>>;

    /// Hears that an extent did not read back from the disk. It may have been freed meanwhile.
    fn damaged(&self, id: AllocationId);
}
