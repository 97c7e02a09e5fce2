use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use super::{Core, Node};
use crate::monitor::NodeFigures;

/// Several times what one heartbeat may take, or a disk to resume.
const STUCK_AFTER: Duration = Duration::from_secs(120);

/// Watches a node without keeping it alive.
pub struct NodeMonitor(Weak<Core>);

impl Node {
    #[doc(hidden)]
    pub fn monitor(&self) -> NodeMonitor {
        NodeMonitor(Arc::downgrade(&self.core))
    }
}

impl NodeMonitor {
    /// `None` once the node has stopped.
    pub fn figures(&self) -> Option<NodeFigures> {
        let core = self.0.upgrade()?;
        let drains = core.drain.borrow().is_some();
        Some(NodeFigures {
            is_live: drains || core.last_beat.lock().elapsed() < STUCK_AFTER,
            is_ready: !drains && core.memory.incarnation().is_some(),
        })
    }
}
