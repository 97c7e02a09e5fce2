//! Puts many shards under one key in one command, with the same outcomes as one at a time.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use shardwell_tensor::{Axis, TensorMeta};

use super::{Catalog, Freed, Mode, Outcome, Put, lookahead::Lookahead, revision::Revision};
use crate::{
    Found, GroupId, Key, Object, SessionId,
    eviction::history::Access,
    limits::{MAX_KEY_EXTENTS, MAX_SHARDS},
    models,
    usage::Usage,
};

/// A key with fewer shards is cheaper to store anew.
const MANY_SHARDS: usize = 16;

/// A key that takes shard after shard. They all have one layout and one group.
struct Joining {
    revision: Revision,
    usage: Usage,
    layout: Arc<TensorMeta>,
    group: Option<GroupId>,
    /// The position of the first part that is left.
    first: usize,
    /// The dimension that is cut into the most pieces, and the longest of those.
    dim: usize,
    longest: u64,
    /// Each part's position, after its scope and its start along `dim`.
    by_start: BTreeSet<(Vec<Axis>, u64, usize)>,
}

impl Joining {
    fn takes(&self, object: &Object) -> bool {
        let is_alike = object.tensor.as_ref().is_some_and(|shard| self.layout.same_layout(shard));
        is_alike && object.policy.shard && object.policy.group == self.group
    }

    fn span(&self, shard: &TensorMeta) -> (u64, u64) {
        let along = |numbers: &[u64]| numbers.get(self.dim).copied().unwrap_or(0);
        (along(&shard.region.offset), along(&shard.region.shape))
    }

    fn list(&mut self, position: usize, shard: &TensorMeta) {
        let (start, len) = self.span(shard);
        self.longest = self.longest.max(len);
        self.by_start.insert((shard.sorted_scope(), start, position));
    }

    /// The parts that are the same shard, or claim any of its elements.
    fn in_the_way(&self, shard: &TensorMeta) -> Vec<(usize, &Object, &TensorMeta)> {
        let ((start, len), scope) = (self.span(shard), shard.sorted_scope());
        let near = self
            .by_start
            .range((scope.clone(), start.saturating_sub(self.longest), 0)..=(scope, start + len, usize::MAX));
        let parts = near.filter_map(|(.., position)| {
            let part = self.revision.part(*position)?;
            Some((*position, part, part.tensor.as_deref()?))
        });
        parts.filter(|(.., stored)| stored.same_shard(shard) || stored.collides(shard)).collect()
    }
}

impl Catalog {
    pub(super) fn put_all(
        &mut self,
        puts: Vec<Put>,
        author: SessionId,
        max_keys: u64,
        freed: &mut Freed,
    ) -> Vec<Outcome> {
        let (mut outcomes, accesses) = (Vec::with_capacity(puts.len()), self.history.batch(puts.len()));
        // `None` after a key's first put, since one alone is not worth the index.
        let mut large = BTreeMap::<Key, Option<Joining>>::new();
        let mut puts = Lookahead::new(puts, |put| &put.key);
        for access in accesses {
            let Some((put, place)) = puts.next(self) else { break };
            if let Some(joining) = large.get_mut(&put.key) {
                if joining.is_none() {
                    *joining = self.begin_joining(&put.key);
                }
                if let Some(joining) = joining.as_mut().filter(|joining| joining.takes(&put.object)) {
                    outcomes.push(self.join_shard(joining, put, access, author, freed));
                    continue;
                }
                joining
                    .take()
                    .into_iter()
                    .for_each(|joining| self.finish(joining.revision, joining.usage, freed));
            } else if put.object.policy.shard
                && self
                    .index
                    .table
                    .get(place, put.key.as_bytes())
                    .is_some_and(|old| old.part_count() >= MANY_SHARDS)
            {
                large.insert(put.key.clone(), None);
            }
            outcomes.push(self.put(put, place, access, author, max_keys, freed));
        }
        large.into_values().flatten().for_each(|joining| self.finish(joining.revision, joining.usage, freed));
        outcomes
    }

    /// `None` if the key's puts need the general rules.
    fn begin_joining(&self, key: &Key) -> Option<Joining> {
        let is_plain =
            models::parse_key(key.as_bytes()).is_none() && !self.reservations.by_key.contains_key(key);
        let entry = self.index.get(key.as_bytes()).filter(|entry| is_plain && self.is_intact(entry))?;
        let found = entry.found();
        let shards: Vec<_> = found.parts.iter().map(|part| part.tensor.as_ref()).collect::<Option<_>>()?;
        let starts =
            |dim: &usize| BTreeSet::from_iter(shards.iter().map(|shard| shard.region.offset.get(*dim))).len();
        let mut joining = Joining {
            revision: Revision::of(entry, Found::clone(&found)),
            usage: entry.usage.inherited(),
            layout: shards[0].clone(),
            group: entry.group(),
            first: 0,
            dim: (0..shards[0].shape.len()).max_by_key(starts).unwrap_or(0),
            longest: 0,
            by_start: BTreeSet::new(),
        };
        shards.iter().enumerate().for_each(|(position, shard)| joining.list(position, shard));
        found.parts.iter().all(|part| joining.takes(part)).then_some(joining)
    }

    fn join_shard(
        &mut self,
        joining: &mut Joining,
        put: Put,
        access: Access,
        author: SessionId,
        freed: &mut Freed,
    ) -> Outcome {
        let Put { key, mut object, mode } = put;
        let (Some(shard), Some(first)) = (object.tensor.clone(), joining.revision.part(joining.first)) else {
            return Outcome::Malformed;
        };
        if !object.is_well_formed() {
            return Outcome::Malformed;
        }
        if mode == Mode::Update {
            object.policy.keep_firmer_pin(first.policy);
        }
        let admit = |catalog: &Self| {
            let (revision, in_the_way) = (&joining.revision, joining.in_the_way(&shard));
            if let Some((.., stored)) = in_the_way.first().filter(|_| !mode.replaces()) {
                return Err(if stored.same_shard(&shard) { Outcome::Exists } else { Outcome::Conflict });
            }
            let replaced = || in_the_way.iter().map(|(_, part, _)| part);
            let extents = revision.extent_count - replaced().map(|part| part.extents.len()).sum::<usize>();
            if revision.part_count - in_the_way.len() >= MAX_SHARDS
                || extents + object.extents.len() > MAX_KEY_EXTENTS
            {
                return Err(Outcome::TooManyParts);
            }
            catalog.check_revised(revision, replaced().map(|part| part.charge()).sum(), object.charge())?;
            let listed = |(position, _, stored): &(usize, _, &TensorMeta)| {
                (stored.sorted_scope(), joining.span(stored).0, *position)
            };
            Ok(Vec::from_iter(in_the_way.iter().map(listed)))
        };
        let replaced = match self.claim(&object.extents, freed, admit) {
            Ok(replaced) => replaced,
            Err(outcome) => return outcome,
        };
        let stamp = self.history.used(self.index.hash(key.as_bytes()), joining.usage.stamp(), access);
        joining.usage = Usage::written(
            Some(&joining.usage),
            first.size == object.size,
            stamp,
            self.clock.load(Relaxed),
            author,
        );
        joining.revision.version = self.new_version(object.size);
        for listed in replaced {
            joining.by_start.remove(&listed);
            self.revise(&mut joining.revision, listed.2, None, freed);
        }
        let position = joining.revision.end();
        joining.list(position, &shard);
        self.revise(&mut joining.revision, position, Some(object), freed);
        joining.first =
            (joining.first..).find(|first| joining.revision.part(*first).is_some()).unwrap_or(position);
        Outcome::Done
    }
}
