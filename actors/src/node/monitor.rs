use std::{sync::Weak, time::Duration};

use super::state::NodeState;
use crate::{cluster::LocalNode, monitor::NodeFigures};

/// Several times what one heartbeat may take, or a disk to resume.
const STUCK_AFTER: Duration = Duration::from_secs(120);

/// Watches a node without keeping it alive.
pub struct NodeMonitor(pub(super) Weak<NodeState>);

impl NodeMonitor {
    /// `None` once the node has stopped.
    pub fn figures(&self) -> Option<NodeFigures> {
        let state = self.0.upgrade()?;
        let drains = state.drain.borrow().is_some();
        Some(NodeFigures {
            is_live: drains || state.last_beat.lock().elapsed() < STUCK_AFTER,
            is_ready: !drains && state.storage.incarnation().is_some(),
        })
    }
}
