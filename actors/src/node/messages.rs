//! What wakes a node's actors.

use tokio::sync::oneshot::Sender;

use crate::protocol::Room;

/// Asks for the unsettled extents to be judged without waiting for the next tick.
pub(super) struct AuditNow;

/// The leader has jobs for this node.
pub(super) struct RepairNow;

pub(super) enum Reclaim {
    /// Allocations from this size up failed when `free` bytes were free.
    MakeRoom {
        smallest: u64,
        free: u64,
        /// Whether the writer can no longer wait for the disk.
        hurry: bool,
        reply: Sender<Room<()>>,
    },
    RestoreHeadroom,
}
