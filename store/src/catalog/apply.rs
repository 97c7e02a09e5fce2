//! How each command changes the catalog.

use std::{iter::from_fn, sync::atomic::Ordering::Relaxed};

use smallvec::SmallVec;

use super::{
    Catalog, Command, Freed, Mode, Node, NodeState, Outcome, Put, Removal, Reply, RequestId, Reserved,
    lookahead::Lookahead, reservations::Reservation, slots::Slots, table::Place,
};
use crate::{
    AllocationId, Entry, Extent, Found, Key, NodeId, NodeInfo, Object, SessionId, Ticket,
    eviction::history::Access,
    limits::{
        MAX_GROUP_KEYS, MAX_KEY_EXTENTS, MAX_OBJECT_BYTES, MAX_RESERVATIONS, MAX_SHARDS, MAX_SLOTS,
        MAX_STAGERS,
    },
    models, namespace,
    object::ADDRESS_PAGE,
    usage::Usage,
};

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
            Command::Put { request, puts, max_keys } => {
                return self.once(request, |catalog| catalog.put_all(puts, request.session, max_keys, freed));
            }
            Command::Remove { request, removals } => {
                return self.once(request, |catalog| {
                    let mut removals = Lookahead::new(removals, |removal| &removal.key);
                    from_fn(|| {
                        removals.next(catalog).map(|(removal, place)| catalog.remove(&removal, place, freed))
                    })
                    .collect()
                });
            }
            Command::CloseSessions(sessions) => {
                for session in sessions {
                    self.sessions.remove(&session);
                }
            }
            Command::Expire(node) if self.kept(node).is_some() => {
                self.set_state(node, NodeState::Expired { swept: 0 })
            }
            Command::Drain { node, cache } if self.is_serving(node) => {
                self.set_state(node, NodeState::Draining { cache })
            }
            Command::Park(node) => self.park(node),
            Command::Rejoin { node, epoch, info } => return Reply::Outcome(self.rejoin(node, epoch, info)),
            Command::Expire(_) | Command::Drain { .. } => {}
            Command::AddReplicas(copies) => {
                let by_key = copies.chunk_by(|a, b| a.key == b.key);
                return Reply::Outcomes(by_key.flat_map(|copies| self.add_replicas(copies, freed)).collect());
            }
            Command::EvictGroup { group, newest, only_on } => {
                return Reply::Outcomes(self.evict_group(group, newest, only_on, freed));
            }
            Command::Sweep(node) => self.sweep(node, freed),
            Command::Evict(victims) => {
                return Reply::Outcomes(self.evict_all(victims, freed));
            }
            Command::SetQuota(namespace, quota) => {
                return Reply::Outcome(self.set_quota(namespace, quota));
            }
            Command::Resume { disk, floor, info } => {
                return Reply::Outcome(self.resume(disk, floor, info));
            }
            Command::RaiseVersion(version) => self.cluster_version = self.cluster_version.max(version),
            Command::KeepEvents { nonce, limit } => self.keep_events(nonce, limit),
            Command::Lose { node, ids } => self.lose(node, &ids, freed),
            Command::Abandon { node, ids } => {
                for id in ids {
                    self.retire(node, id);
                }
            }
            Command::Reserve { holder, keys, mode } => {
                return Reply::Reserved(
                    keys.into_iter().map(|(key, size)| self.reserve(holder, key, size, mode)).collect(),
                );
            }
            Command::Release(releases) => {
                let ended = releases.iter().filter(|(_, key)| key.is_none()).map(|(holder, _)| *holder);
                self.models.release(&ended.collect());
                releases.into_iter().for_each(|(holder, key)| self.reservations.release(holder, key));
                self.tidy(freed);
            }
            Command::Model(change) => {
                let answer = self.models.apply(change);
                self.tidy(freed);
                return Reply::Model(answer);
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
        self.nodes.insert(id, Node { info, state: NodeState::Serving, slots: Slots::default(), epoch: 0 });
        id
    }

    pub(super) fn set_state(&mut self, node: NodeId, state: NodeState) {
        self.nodes.entry(node).and_modify(|node| node.state = state);
    }

    /// Runs `change` unless this request was answered before.
    fn once(&mut self, request: RequestId, change: impl FnOnce(&mut Self) -> Vec<Outcome>) -> Reply {
        let Some(session) = self.sessions.get(&request.session) else { return Reply::UnknownSession };
        match session.get(&request.slot) {
            Some((sequence, _)) if *sequence > request.sequence => Reply::Superseded,
            Some((sequence, outcomes)) if *sequence == request.sequence => Reply::Outcomes(outcomes.clone()),
            _ => {
                let outcomes = change(self);
                if let Some(session) = self.sessions.get_mut(&request.session) {
                    session.insert(request.slot, (request.sequence, outcomes.clone()));
                }
                Reply::Outcomes(outcomes)
            }
        }
    }

    pub(super) fn new_version(&mut self, size: u64) -> u64 {
        let version = self.counters.versions.wrapping_add(1);
        self.counters.versions = self.counters.versions.wrapping_add(size.div_ceil(ADDRESS_PAGE).max(1));
        version
    }

    pub(super) fn put(
        &mut self,
        mut put: Put,
        place: Place,
        access: Access,
        author: SessionId,
        max_keys: u64,
        freed: &mut Freed,
    ) -> Outcome {
        if put.key.check_with_namespace().is_err() || !put.object.is_well_formed() {
            return Outcome::Malformed;
        }
        let (hash, old) = (place.hash, self.index.table.get(place, put.key.as_bytes()).cloned());
        let stored = old.as_ref().and_then(|old| self.surviving(old));
        if let Some(stored) = stored.as_ref().filter(|_| put.mode == Mode::Update) {
            put.object.policy.keep_firmer_pin(stored.parts[0].policy);
        }
        let admit = |catalog: &Self| {
            if models::parse_key(put.key.as_bytes())
                .is_some_and(|(id, _)| put.mode.replaces() || !catalog.takes_keys_of(id))
            {
                return Err(Outcome::Missing);
            }
            if put.mode == Mode::Defer && catalog.reservations.by_key.contains_key(&put.key) {
                return Err(Outcome::Exists);
            }
            let parts = siblings(&put, stored)?;
            let charge = parts.iter().chain([&put.object]).map(Object::charge).sum();
            catalog.check_limits(put.key.as_bytes(), old.as_ref(), charge, max_keys)?;
            let group = put.object.policy.group.and_then(|group| catalog.index.groups.get(&group));
            match group {
                Some(keys) if keys.len() >= MAX_GROUP_KEYS && !keys.contains(put.key.as_bytes()) => {
                    Err(Outcome::TooManyParts)
                }
                _ => Ok(parts),
            }
        };
        let mut parts = match self.claim(&put.object.extents, freed, admit) {
            Ok(parts) => parts,
            Err(outcome) => return outcome,
        };
        let version = match self.reservations.take(&put.key) {
            Some(reserved) if reserved.size == put.object.size => reserved.version,
            _ => self.new_version(put.object.size),
        };
        let same_size = old.as_ref().is_some_and(|old| old.found().parts[0].size == put.object.size);
        self.descriptions.share(&mut put.object);
        parts.push(put.object);
        let found = Found { version, parts };
        let stamp = match &old {
            Some(old) => self.history.used(hash, old.usage.stamp(), access),
            None => self.history.added(hash, access, self.key_count()),
        };
        let usage = Usage::written(
            old.as_ref().map(|old| &old.usage),
            same_size,
            stamp,
            self.clock.load(Relaxed),
            author,
        );
        self.recorder.wrote(put.key.as_bytes(), hash, access, &found);
        self.install_at(place, Entry::new(put.key.as_bytes(), found, usage), freed);
        Outcome::Done
    }

    fn reserve(&mut self, holder: Ticket, key: Key, size: u64, mode: Mode) -> Reserved {
        let refused = |outcome| Reserved { outcome, version: 0, size };
        if key.check_with_namespace().is_err() || size > MAX_OBJECT_BYTES {
            return refused(Outcome::Malformed);
        }
        if let Some(stored) = self.index.get(key.as_bytes()).and_then(|entry| self.surviving(entry)) {
            let outcome = if mode.replaces() { Outcome::Done } else { Outcome::Exists };
            return Reserved { outcome, version: stored.version, size: stored.parts[0].size };
        }
        let mut reservation = match self.reservations.by_key.get(&key).cloned() {
            Some(reservation) => reservation,
            None if self.reservations.by_key.len() >= MAX_RESERVATIONS => {
                return refused(Outcome::TooManyParts);
            }
            None => Reservation { version: self.new_version(size), size, holders: [holder].into() },
        };
        let answer =
            Reserved { outcome: Outcome::Done, version: reservation.version, size: reservation.size };
        match (reservation.holders.contains(&holder), mode) {
            (false, Mode::Defer) => return Reserved { outcome: Outcome::Exists, ..answer },
            (_, Mode::Create | Mode::Defer) if reservation.size != size => return refused(Outcome::Conflict),
            (false, _) if reservation.holders.len() >= MAX_STAGERS => return refused(Outcome::TooManyParts),
            (false, _) => reservation.holders.push(holder),
            (true, _) => {}
        }
        self.reservations.insert(key, reservation);
        answer
    }

    /// Uses up extents for a change that `admit` decides on. If it is refused, they are freed.
    pub(super) fn claim<T>(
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

    fn remove(&mut self, removal: &Removal, place: Place, freed: &mut Freed) -> Outcome {
        let entry = self
            .index
            .table
            .get(place, removal.key.as_bytes())
            .filter(|entry| self.is_retained(entry) && models::parse_key(entry.key()).is_none())
            .cloned();
        let key = removal.key.as_bytes();
        match (entry, removal.only_on) {
            (None, Some(_)) => Outcome::Missing,
            (None, None) => {
                self.recorder.removed(key, place.hash);
                Outcome::Missing
            }
            (Some(_), _) if removal.spare => Outcome::Leased,
            (Some(entry), Some(node)) => self.vacate(&entry, node, freed),
            (Some(_), None) => {
                self.discard_at(place, key, freed);
                self.recorder.removed(key, place.hash);
                if !self.index.accounts.contains_key(namespace::split(key).0) {
                    self.recorder.cleared(key);
                }
                Outcome::Done
            }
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
        self.install_at(self.index.table.locate(entry.key()), entry, freed);
    }

    fn install_at(&mut self, place: Place, entry: Entry, freed: &mut Freed) {
        self.link(&entry);
        let old = self.index.insert(place, &entry, self.lacks_replicas(&entry));
        self.record_change(old.as_ref(), Some(&entry));
        if let Some(old) = old {
            self.unlink(&old, old.extents(), freed);
        }
    }

    pub(super) fn link(&mut self, entry: &Entry) {
        for extent in entry.extents() {
            self.nodes.entry(extent.node).and_modify(|node| node.slots.set(extent.id, Some(entry.clone())));
        }
    }

    pub(super) fn lacks_replicas(&self, entry: &Entry) -> bool {
        let lacks = |part: &Object| {
            part.size > 0 && part.policy.replicas > 1 && self.copies(part, |_| true) < part.policy.replicas
        };
        entry.outline().any(|(_, policy)| policy.replicas > 1) && entry.found().parts.iter().any(lacks)
    }

    pub(super) fn discard(&mut self, key: &[u8], freed: &mut Freed) {
        self.discard_at(self.index.table.locate(key), key, freed);
    }

    pub(super) fn discard_at(&mut self, place: Place, key: &[u8], freed: &mut Freed) {
        if let Some(old) = self.index.remove(place, key) {
            self.record_change(Some(&old), None);
            self.unlink(&old, old.extents(), freed);
        }
    }

    /// Frees those of the extents that are still the entry's.
    pub(super) fn unlink<'a>(
        &mut self,
        old: &Entry,
        extents: impl Iterator<Item = &'a Extent>,
        freed: &mut Freed,
    ) {
        for &Extent { node, id, .. } in extents {
            if self.nodes.get_mut(&node).is_some_and(|node| node.slots.clear(id.slot(), old))
                && self.is_member(node)
            {
                freed.push((node, id));
            }
        }
    }
}

/// The stored parts that stay beside a new object, or the reason to refuse it.
fn siblings(put: &Put, old: Option<Found>) -> Result<SmallVec<[Object; 1]>, Outcome> {
    let Some(old) = old else { return Ok(SmallVec::new()) };
    let refuse = |outcome| if put.mode.replaces() { Ok(SmallVec::new()) } else { Err(outcome) };
    let Some(shard) = put.object.tensor.as_deref().filter(|_| put.object.policy.shard) else {
        return refuse(Outcome::Exists);
    };
    if !old.is_sharded() || !old.parts[0].tensor.as_ref().is_some_and(|stored| stored.same_layout(shard)) {
        return refuse(Outcome::Conflict);
    }
    let mut kept = SmallVec::<[Object; 1]>::with_capacity(old.parts.len() + 1);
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
