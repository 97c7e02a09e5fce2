//! What each node has yet to free. The leader keeps this outside the log.
//!
//! A node acknowledges a position in its queue with each heartbeat. Whenever frees may have been lost, the queue gets a
//! new name, and a node that sees a new name compares its whole inventory with the catalog.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use crate::{AllocationId, NodeId};

/// Frees kept for one node. Beyond this the node is told to compare its whole inventory instead.
const MAX_QUEUED_FREES: usize = 1 << 20;
const MAX_FREES_PER_REPLY: usize = 1 << 16;

/// A position in one leader's list of frees for one node.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// Changes whenever frees may have been lost.
    pub list: u64,
    pub position: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frees {
    pub ids: Vec<AllocationId>,
    /// What to acknowledge once they are freed.
    pub cursor: Cursor,
}

#[derive(Debug)]
struct Queue {
    ids: VecDeque<AllocationId>,
    /// The position of the first of `ids`.
    front: Cursor,
}

#[derive(Debug)]
pub struct FreeQueues {
    next_list: u64,
    queues: BTreeMap<NodeId, Queue>,
}

impl FreeQueues {
    /// `seed` must be random: it keeps these cursors apart from any other leader's.
    pub fn new(seed: u64) -> Self {
        Self { next_list: seed, queues: BTreeMap::new() }
    }

    pub fn push(&mut self, node: NodeId, id: AllocationId) {
        if self.queue(node).ids.len() == MAX_QUEUED_FREES {
            self.retain(|other| other != node);
        }
        self.queue(node).ids.push_back(id);
    }

    pub fn acknowledge(&mut self, node: NodeId, cursor: Cursor) {
        let queue = self.queue(node);
        if cursor.list == queue.front.list {
            let done = cursor.position.saturating_sub(queue.front.position).min(queue.ids.len() as u64);
            queue.ids.drain(..done as usize);
            queue.front.position += done;
        }
    }

    /// The oldest frees that the node has not acknowledged.
    pub fn pending(&mut self, node: NodeId) -> Frees {
        let queue = self.queue(node);
        let ids: Vec<_> = queue.ids.iter().copied().take(MAX_FREES_PER_REPLY).collect();
        Frees { cursor: Cursor { position: queue.front.position + ids.len() as u64, ..queue.front }, ids }
    }

    /// Drops the queues of all other nodes, which makes those compare their inventories.
    pub fn retain(&mut self, keeps: impl Fn(NodeId) -> bool) {
        self.queues.retain(|node, _| keeps(*node));
    }

    fn queue(&mut self, node: NodeId) -> &mut Queue {
        self.queues.entry(node).or_insert_with(|| {
            self.next_list = self.next_list.wrapping_add(1);
            Queue { ids: VecDeque::new(), front: Cursor { list: self.next_list, position: 0 } }
        })
    }
}
