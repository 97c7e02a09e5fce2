//! Decides which node copies what: to restore replica counts, and to empty nodes that are draining.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

pub use crate::catalog::{Copied, Purpose};
use crate::{
    AllocationId, Entry, Extent, Key, NodeId, Object, Pin, Policy,
    catalog::{Catalog, NodeState},
    limits::{MAX_REPLICAS, REQUEST_BYTES_TARGET},
    placement::{self, Candidate, PlacementRequest},
};

/// Objects that lack replicas, and slots of each draining node, that one round of planning looks at.
const SLICE: usize = 2048;
/// A node's batch closes at this many jobs or this much payload.
const BATCH_JOBS: usize = 1024;
const BATCH_BYTES: u64 = 64 << 20;
/// For a node that is stopping, these limits and the slice are this many times as high.
const HASTE: usize = 4;

/// An order to a node to make a replica of its own.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub key: Key,
    pub source: Object,
    /// Whether the replica is worth an eviction.
    pub evict: bool,
    pub purpose: Purpose,
}

/// What the loss of an object would cost.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Worth {
    Cache,
    /// Soft-pinned or replicated.
    Kept,
    /// Hard-pinned, as the shards of versions are.
    #[default]
    Vital,
}

impl Worth {
    pub fn of(object: &Object) -> Self {
        match (object.policy.pin, object.policy.replicas) {
            (Pin::Hard, _) => Self::Vital,
            (Pin::None, ..=1) => Self::Cache,
            _ => Self::Kept,
        }
    }
}

/// Promotions from a disk take at most one part in this many of the memory at a time, so that they do not push each other
/// out. What is beyond that is read from the disk.
pub const PROMOTION_SHARE: u64 = 4;

/// Cached replicas of hot objects take at most one part in this many of a node's memory.
pub const CACHE_SHARE: u64 = 8;

impl Job {
    /// Copies one of an object's replicas to the other tier of its process.
    pub fn change_tier(key: Key, object: &Object, replica: &[Extent]) -> Self {
        let policy = Policy { shard: false, ..object.policy };
        let source = Object { size: object.size, policy, tensor: None, extents: replica.into() };
        Self { key, source, evict: true, purpose: Purpose::ChangeTier }
    }
}

/// Later variants take precedence within one pass over a node.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Drain {
    #[default]
    Done,
    /// The last copy of a pinned or replicated object has nowhere to go.
    Blocked,
    Running,
}

/// Names an object by its first extent.
type Anchor = (NodeId, AllocationId);

#[derive(Debug, Default)]
struct Queue {
    waiting: Vec<Job>,
    payload: u64,
    encoded: usize,
    running: Vec<Anchor>,
}

#[derive(Debug, Default)]
struct Pass {
    next_slot: u32,
    so_far: Drain,
    last: Option<Drain>,
    /// Objects that are worth less wait until a whole pass has found a node for all of the others.
    least: Worth,
    is_behind: bool,
}

/// The leader's plan. It is not replicated: a new leader finds the same work in the catalog.
#[derive(Debug, Default)]
pub struct Repairs {
    /// Where the scan of keys that lack replicas goes on.
    after: Option<Key>,
    queues: BTreeMap<NodeId, Queue>,
    assigned: BTreeSet<Anchor>,
    drains: BTreeMap<NodeId, Pass>,
    stopping: BTreeSet<NodeId>,
}

/// The serving nodes, for one round of planning.
struct Targets<'a> {
    catalog: &'a Catalog,
    ids: Vec<NodeId>,
    candidates: Vec<Candidate<'a>>,
    seed: u64,
    is_urgent: bool,
    /// Set when an object has to wait, because its target's batch is full.
    is_behind: bool,
}

fn anchor(object: &Object) -> Anchor {
    (object.extents[0].node, object.extents[0].id)
}

impl Repairs {
    /// Does a bounded amount of planning. `health` gives a node's used bytes and whether it is suspect.
    pub fn plan(&mut self, catalog: &Catalog, health: impl Fn(NodeId) -> (u64, bool), seed: u64) {
        let serving =
            catalog.nodes().filter(|(.., state)| *state == NodeState::Serving).map(|(id, info, _)| {
                let ((used, suspect), queued) =
                    (health(id), self.queues.get(&id).map_or(0, |queue| queue.payload));
                let free = info.capacity.saturating_sub(used.saturating_add(queued));
                (id, Candidate::new(info, free, suspect))
            });
        let (ids, candidates) = serving.unzip();
        let mut targets = Targets { catalog, ids, candidates, seed, is_urgent: false, is_behind: false };
        let unfit =
            |node: &NodeId, _: &mut Queue| targets.ids.binary_search(node).is_err() || health(*node).1;
        for (_, queue) in self.queues.extract_if(.., unfit) {
            for anchor in queue.waiting.iter().map(|job| anchor(&job.source)).chain(queue.running) {
                self.assigned.remove(&anchor);
            }
        }

        let after = self.after.take();
        let mut visited = 0;
        for entry in catalog.lacking_replicas(after.as_ref()) {
            self.consider(entry, &mut targets, |_| true);
            visited += entry.part_count();
            if visited >= SLICE {
                self.after = Some(entry.to_key());
                break;
            }
        }

        // The same pass finds the objects that a node left short of replicas when it went away.
        let mut passes = std::mem::take(&mut self.drains);
        self.stopping.retain(|node| catalog.is_member(*node));
        for (node, _, state) in catalog.nodes() {
            let cheapest = match state {
                NodeState::Draining { cache: true } => Worth::Cache,
                NodeState::Draining { cache: false } | NodeState::Away => Worth::Kept,
                _ => continue,
            };
            let least = if state == NodeState::Away { cheapest } else { Worth::Vital };
            let pass = passes.remove(&node).unwrap_or(Pass { least, ..Pass::default() });
            let pass = self.go_on(pass, node, cheapest, &mut targets);
            self.drains.insert(node, pass);
        }
    }

    /// Has a draining node's objects moved at full speed.
    pub fn hurry(&mut self, node: NodeId) {
        self.stopping.insert(node);
    }

    /// Takes a pass one slice further.
    fn go_on(&mut self, mut pass: Pass, node: NodeId, cheapest: Worth, targets: &mut Targets<'_>) -> Pass {
        (targets.is_urgent, targets.is_behind) = (self.stopping.contains(&node), pass.is_behind);
        let (catalog, slice) = (targets.catalog, if targets.is_urgent { SLICE * HASTE } else { SLICE });
        let (left, is_away) = (catalog.slot_count(node) - pass.next_slot as usize, !catalog.is_member(node));
        let moves = |object: &Object| {
            Worth::of(object) >= pass.least
                && (is_away || object.extents.iter().any(|extent| extent.node == node))
        };
        let mut sharded = BTreeSet::new();
        for entry in
            catalog.entries_on(node, pass.next_slot).take(left.min(slice)).filter_map(|(_, entry)| entry)
        {
            let is_new = entry.part_count() == 1 || sharded.insert(entry.version());
            if is_new && entry.found().parts.iter().any(moves) {
                pass.so_far = pass.so_far.max(self.consider(entry, targets, moves));
            }
        }
        if left > slice {
            return Pass { next_slot: pass.next_slot + slice as u32, is_behind: targets.is_behind, ..pass };
        }
        let least = match pass.least {
            Worth::Vital if !targets.is_behind => Worth::Kept,
            Worth::Kept if !targets.is_behind => cheapest,
            least => least,
        };
        Pass { last: (pass.least <= cheapest).then_some(pass.so_far), least, ..Pass::default() }
    }

    /// A node's next batch. Asking for it says that the one before is over, however it ended.
    pub fn take(&mut self, node: NodeId) -> Vec<Job> {
        let Some(queue) = self.queues.get_mut(&node) else { return Vec::new() };
        let running = queue.waiting.iter().map(|job| anchor(&job.source)).collect();
        let taken = std::mem::replace(queue, Queue { running, ..Queue::default() });
        for anchor in &taken.running {
            self.assigned.remove(anchor);
        }
        taken.waiting
    }

    /// Whether the node has a batch to take or to finish.
    pub fn has_work(&self, node: NodeId) -> bool {
        self.queues.get(&node).is_some_and(|queue| !queue.waiting.is_empty() || !queue.running.is_empty())
    }

    /// Whether any node is stopping.
    pub fn is_urgent(&self) -> bool {
        !self.stopping.is_empty()
    }

    /// What the last whole pass over a draining node found.
    pub fn drain(&self, node: NodeId) -> Drain {
        self.drains.get(&node).and_then(|pass| pass.last).unwrap_or(Drain::Running)
    }

    fn consider(
        &mut self,
        entry: &Entry,
        targets: &mut Targets<'_>,
        concerns: impl Fn(&Object) -> bool,
    ) -> Drain {
        let objects = targets.catalog.surviving(entry).into_iter().flat_map(|found| found.parts);
        let objects = objects.filter(|object| object.size > 0 && concerns(object));
        objects.map(|object| self.assign(entry.key(), object, targets)).max().unwrap_or_default()
    }

    /// Queues one more replica if the object needs it, and says what that means for a drain.
    fn assign(&mut self, key: &[u8], object: Object, targets: &mut Targets<'_>) -> Drain {
        let position = |extent: &Extent| targets.ids.binary_search(&extent.node).ok();
        let staying: Vec<Vec<usize>> =
            object.replicas().filter_map(|replica| replica.iter().map(position).collect()).collect();
        let safe = staying.iter().any(|nodes| nodes.iter().all(|node| !targets.candidates[*node].suspect));
        // A copy on a silent node proves nothing until that node speaks or expires.
        let as_it_is = if safe { Drain::Done } else { Drain::Running };
        if targets.catalog.copies(&object, |node| targets.catalog.is_serving(node)) >= object.policy.replicas
        {
            return as_it_is;
        }
        if self.assigned.contains(&anchor(&object)) {
            return Drain::Running;
        }

        let holders: Vec<usize> = object.extents.iter().filter_map(position).collect();
        let request = PlacementRequest {
            size: object.size,
            preferred: &[],
            holders: &holders,
            refused: &[],
            gpu: false,
        };
        let seed =
            (targets.seed ^ object.extents[0].id.0).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32);
        let evict = Worth::of(&object) > Worth::Cache;
        let fits = |target: &usize| evict || targets.candidates[*target].free >= object.size;
        let target = placement::choose(&targets.candidates, &request, seed).filter(fits);
        // The first node of a replica that has to span several passes the bytes on to the others.
        let target =
            target.or_else(|| Some(placement::spread(&targets.candidates, &request).filter(|_| evict)?[0].0));
        let Some(target) = target.filter(|_| object.replicas().count() < MAX_REPLICAS.into()) else {
            return match (evict, staying.is_empty()) {
                (false, _) => Drain::Done,
                (true, true) => Drain::Blocked,
                (true, false) => as_it_is,
            };
        };
        let (candidate, queue) =
            (&mut targets.candidates[target], self.queues.entry(targets.ids[target]).or_default());
        let scale = if targets.is_urgent { HASTE } else { 1 };
        let has_room = queue.waiting.len() < BATCH_JOBS * scale
            && queue.payload < BATCH_BYTES * scale as u64
            && queue.encoded < REQUEST_BYTES_TARGET;
        targets.is_behind |= !has_room;
        if has_room && !candidate.suspect {
            candidate.free = candidate.free.saturating_sub(object.size);
            queue.payload += object.size;
            queue.encoded += key.len() + object.encoded_len();
            self.assigned.insert(anchor(&object));
            queue.waiting.push(Job { key: key.into(), source: object, evict, purpose: Purpose::Restore });
        }
        Drain::Running
    }
}
