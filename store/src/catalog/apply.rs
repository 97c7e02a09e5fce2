//! How each command changes the catalog.

use std::sync::Arc;

use super::{
    Catalog, Command, Freed, Node, NodeState, Outcome, Put, Removal, Reply, RequestId, slots::Slots,
};
use crate::{
    AllocationId, Entry, Extent, Found, Key, NodeId, NodeInfo, Object, SessionId,
    limits::{MAX_KEY_EXTENTS, MAX_SHARDS, MAX_SLOTS},
    repair::Copied,
    usage::Usage,
};

/// Slots cleared by one `Sweep`. Replaying a log depends on it, so it is part of the stored format.
const SWEEP_SLOTS: u32 = 256;

impl Catalog {
    /// Applies a committed command, and adds the extents that it orphans to `freed`.
    pub fn apply(&mut self, command: Command, freed: &mut Freed) -> Reply {
        match command {
            Command::OpenSession { nonce } => {
                let session = SessionId(self.new_identity(nonce));
                self.sessions.insert(session, Default::default());
                return Reply::Session(session);
            }
            Command::Join { nonce, info } => return Reply::Node(self.join(nonce, info)),
            Command::Put { request, puts } => {
                return self.once(request, |catalog| {
                    let ticks = catalog.take_ticks(puts.len());
                    puts.into_iter().zip(ticks).map(|(put, tick)| catalog.put(put, tick, freed)).collect()
                });
            }
            Command::Remove { request, removals } => {
                return self.once(request, |catalog| {
                    removals.iter().map(|removal| catalog.remove(removal, freed)).collect()
                });
            }
            Command::CloseSessions(sessions) => {
                for session in sessions {
                    self.sessions.remove(&session);
                }
            }
            Command::Expire(node) if self.is_member(node) => {
                self.set_state(node, NodeState::Expired { swept: 0 })
            }
            Command::Drain { node, cache } if self.is_serving(node) => {
                self.set_state(node, NodeState::Draining { cache })
            }
            Command::Expire(_) | Command::Drain { .. } => {}
            Command::AddReplicas(copies) => {
                return Reply::Outcomes(
                    copies.into_iter().map(|copy| self.add_replica(copy, freed)).collect(),
                );
            }
            Command::Sweep(node) => self.sweep(node, freed),
            Command::Evict(victims) => {
                for (key, version) in victims {
                    if self.index.get(key.as_bytes()).is_some_and(|entry| entry.found.version == version) {
                        self.discard(&key, freed);
                    }
                }
            }
            Command::Abandon { node, ids } => {
                for id in ids {
                    self.retire(node, id);
                }
            }
        }
        Reply::Done
    }

    fn new_identity(&mut self, nonce: u32) -> u64 {
        self.counters.identities = self.counters.identities.wrapping_add(1);
        u64::from(self.counters.identities) << 32 | u64::from(nonce)
    }

    fn join(&mut self, nonce: u32, info: NodeInfo) -> NodeId {
        let repeated = self.nodes().find(|(id, known, _)| id.0 as u32 == nonce && **known == info);
        if let Some((id, ..)) = repeated {
            return id;
        }
        let id = NodeId(self.new_identity(nonce));
        self.nodes.insert(id, Node { info, state: NodeState::Serving, slots: Slots::default() });
        id
    }

    fn set_state(&mut self, node: NodeId, state: NodeState) {
        self.nodes.entry(node).and_modify(|node| node.state = state);
    }

    /// Runs `change` unless this request was answered before.
    fn once(&mut self, request: RequestId, change: impl FnOnce(&mut Self) -> Vec<Outcome>) -> Reply {
        let Some(session) = self.sessions.get(&request.session) else { return Reply::UnknownSession };
        match session.get(&request.lane) {
            Some((sequence, _)) if *sequence > request.sequence => Reply::Superseded,
            Some((sequence, outcomes)) if *sequence == request.sequence => Reply::Outcomes(outcomes.clone()),
            _ => {
                let outcomes = change(self);
                if let Some(session) = self.sessions.get_mut(&request.session) {
                    session.insert(request.lane, (request.sequence, outcomes.clone()));
                }
                Reply::Outcomes(outcomes)
            }
        }
    }

    fn put(&mut self, put: Put, tick: u64, freed: &mut Freed) -> Outcome {
        if put.key.check().is_err()
            || !put.object.is_well_formed()
            || (put.shard && put.object.tensor.is_none())
        {
            return Outcome::Malformed;
        }
        let old = self.index.get(put.key.as_bytes()).cloned();
        let admit = |catalog: &Self| siblings(&put, old.as_ref().and_then(|old| catalog.surviving(old)));
        let mut parts = match self.claim(&put.object.extents, freed, admit) {
            Ok(parts) => parts,
            Err(outcome) => return outcome,
        };
        parts.push(put.object);
        self.counters.versions += 1;
        let found =
            Found { version: self.counters.versions, sharded: put.shard, parts: parts.into_iter().collect() };
        let usage = old.map_or_else(Usage::default, |old| old.usage.inherited());
        usage.set_last_use(tick);
        self.install(Entry { key: put.key, found, usage }, freed);
        Outcome::Done
    }

    fn add_replica(&mut self, copy: Copied, freed: &mut Freed) -> Outcome {
        let extend = |catalog: &Self| {
            let old = catalog.index.get(copy.key.as_bytes()).ok_or(Outcome::Missing)?;
            let mut found = catalog.surviving(old).ok_or(Outcome::Missing)?;
            let extent_count = found.extents().count() + copy.extents.len();
            let object = found
                .parts
                .iter_mut()
                .find(|part| part.extents.contains(&copy.source))
                .ok_or(Outcome::Missing)?;
            let staying = object
                .replicas()
                .filter(|replica| replica.iter().all(|extent| catalog.is_serving(extent.node)));
            let shares_node =
                object.extents.iter().any(|old| copy.extents.iter().any(|new| new.node == old.node));
            if staying.count() >= object.policy.replicas.into() || shares_node {
                return Err(Outcome::Exists);
            }
            object.extents.extend_from_slice(&copy.extents);
            if !object.is_well_formed() || extent_count > MAX_KEY_EXTENTS {
                return Err(Outcome::Malformed);
            }
            Ok(Entry { key: old.key.clone(), found, usage: old.usage.inherited() })
        };
        self.claim(&copy.extents, freed, extend)
            .map(|entry| self.install(entry, freed))
            .err()
            .unwrap_or(Outcome::Done)
    }

    /// Uses up extents for a change that `admit` decides on. If it is refused, they are freed.
    fn claim<T>(
        &mut self,
        extents: &[Extent],
        freed: &mut Freed,
        admit: impl FnOnce(&Self) -> Result<T, Outcome>,
    ) -> Result<T, Outcome> {
        // Retiring them first refuses an extent that is named twice, and leaves those of a refused change dead.
        let mut claimed = crate::Extents::from_slice(extents);
        claimed.retain(|extent| self.retire(extent.node, extent.id));
        let usable =
            claimed.len() == extents.len() && extents.iter().all(|extent| self.is_serving(extent.node));
        let admitted = if usable { admit(self) } else { Err(Outcome::StaleExtent) };
        admitted.inspect_err(|_| freed.extend(claimed.iter().map(|extent| (extent.node, extent.id))))
    }

    fn remove(&mut self, removal: &Removal, freed: &mut Freed) -> Outcome {
        match self.index.get(removal.key.as_bytes()) {
            Some(entry) if self.survives(entry) && removal.spare => Outcome::Leased,
            Some(entry) if self.survives(entry) => {
                self.discard(&removal.key, freed);
                Outcome::Done
            }
            _ => Outcome::Missing,
        }
    }

    fn sweep(&mut self, id: NodeId, freed: &mut Freed) {
        let Some(Node { state: NodeState::Expired { swept }, slots, .. }) = self.nodes.get(&id) else {
            return;
        };
        let (start, end, total) = (*swept, swept + SWEEP_SLOTS, slots.len());
        for slot in start..end {
            let Some(entry) = self.nodes[&id].slots.get(slot).and_then(|slot| slot.entry.clone()) else {
                continue;
            };
            match self.surviving(&entry) {
                Some(found) => self
                    .install(Entry { key: entry.key.clone(), found, usage: entry.usage.inherited() }, freed),
                None => self.discard(&entry.key, freed),
            }
        }
        self.set_state(id, NodeState::Expired { swept: end });
        if end >= total {
            self.nodes.remove(&id);
        }
    }

    /// Returns whether the extent could still have been committed.
    fn retire(&mut self, node: NodeId, id: AllocationId) -> bool {
        let open = id.slot() < MAX_SLOTS && self.member(node).is_some_and(|node| node.slots.is_open(id));
        if open {
            self.nodes.entry(node).and_modify(|node| node.slots.set(id, None));
        }
        open
    }

    /// Puts an entry under its key, and frees what only its predecessor referred to.
    pub(super) fn install(&mut self, entry: Entry, freed: &mut Freed) {
        let entry = Arc::new(entry);
        for extent in entry.found.extents() {
            self.nodes.entry(extent.node).and_modify(|node| node.slots.set(extent.id, Some(entry.clone())));
        }
        if let Some(old) = self.index.insert(entry) {
            self.unlink(&old, freed);
        }
    }

    fn discard(&mut self, key: &Key, freed: &mut Freed) {
        if let Some(old) = self.index.remove(key.as_bytes()) {
            self.unlink(&old, freed);
        }
    }

    fn unlink(&mut self, old: &Arc<Entry>, freed: &mut Freed) {
        for &Extent { node, id, .. } in old.found.extents() {
            let Some(slot) = self.nodes.get_mut(&node).map(|node| node.slots.get_mut(id.slot())) else {
                continue;
            };
            if slot.entry.take_if(|entry| Arc::ptr_eq(entry, old)).is_some() && self.is_member(node) {
                freed.push((node, id));
            }
        }
    }
}

/// The stored parts that stay beside a new object, or the reason to refuse it.
fn siblings(put: &Put, old: Option<Found>) -> Result<Vec<Object>, Outcome> {
    let Some(old) = old else { return Ok(Vec::new()) };
    let refuse = |outcome| if put.replace { Ok(Vec::new()) } else { Err(outcome) };
    let Some(shard) = put.object.tensor.as_deref().filter(|_| put.shard) else {
        return refuse(Outcome::Exists);
    };
    if !old.sharded || !old.parts[0].tensor.as_ref().is_some_and(|stored| stored.same_layout(shard)) {
        return refuse(Outcome::Conflict);
    }
    let mut kept = Vec::with_capacity(old.parts.len() + 1);
    for part in old.parts {
        match part.tensor.as_deref() {
            Some(stored) if stored.same_shard(shard) => refuse(Outcome::Exists).map(drop)?,
            Some(stored) if stored.collides(shard) => refuse(Outcome::Conflict).map(drop)?,
            _ => kept.push(part),
        }
    }
    let extents: usize = kept.iter().chain([&put.object]).map(|part| part.extents.len()).sum();
    if kept.len() >= MAX_SHARDS || extents > MAX_KEY_EXTENTS { Err(Outcome::TooManyParts) } else { Ok(kept) }
}
