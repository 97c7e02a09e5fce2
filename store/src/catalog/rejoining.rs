//! Memory that comes back: after a silence, or in another process.
//!
//! Such a node keeps its own account of its extents, committed or not. So unlike a disk it needs no fence against late commits.

use super::{Catalog, NodeState, Outcome};
use crate::{Medium, NodeId, NodeInfo};

impl Catalog {
    /// Whether the node's memory outlasts its process.
    pub fn is_persistent(&self, node: NodeId) -> bool {
        self.kept(node).is_some_and(|node| node.epoch > 0)
    }

    /// Before cluster version 2 only a disk could be away.
    pub(super) fn park(&mut self, id: NodeId) {
        if self.kept(id).is_some_and(|node| node.info.medium == Medium::Disk || self.cluster_version >= 2) {
            self.set_state(id, NodeState::Away);
        }
    }

    /// The epoch keeps the late request of a dead process from taking its successor's place.
    pub(super) fn rejoin(&mut self, id: NodeId, epoch: u64, info: NodeInfo) -> Outcome {
        let is_same = |known: &NodeInfo| (known.medium, known.capacity) == (info.medium, info.capacity);
        let known = self.kept(id).filter(|node| is_same(&node.info) && info.medium != Medium::Disk);
        let Some((before, known_epoch)) = known.map(|node| (node.info.process, node.epoch)) else {
            return Outcome::Missing;
        };
        let has_restarted = before != info.process;
        if epoch < known_epoch.saturating_add(has_restarted.into()) {
            return Outcome::Conflict;
        }
        for (other, node) in &mut self.nodes {
            if *other == id {
                if has_restarted || node.state == NodeState::Away {
                    node.state = NodeState::Serving;
                }
                (node.info, node.epoch) = (info.clone(), epoch);
            } else if has_restarted
                && (node.info.process, node.info.medium) == (before, Medium::Gpu)
                && !matches!(node.state, NodeState::Expired { .. })
            {
                node.state = NodeState::Expired { swept: 0 };
            }
        }
        Outcome::Done
    }

    pub(super) fn is_absent_memory(&self, node: NodeId) -> bool {
        self.kept(node).is_some_and(|node| node.state == NodeState::Away && node.info.medium != Medium::Disk)
    }
}
