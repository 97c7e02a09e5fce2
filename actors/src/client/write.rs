//! The one write path: allocate, copy, commit, and start over for whatever did not get through.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use shardwell_store::{
    Found, Key, Namespace, Object, Touch,
    catalog::{self, Outcome},
    limits::{MAX_GROUP_KEYS, MAX_KEY_EXTENTS, MAX_SHARDS},
};
use tokio::time::Instant;

use super::{
    Backoff, Client, Put, PutOptions,
    allocate::{Hold, Lack, Replicas},
    cluster::Peer,
    put::Content,
    session::BeatNow,
    transfer::{Fault, Transfers},
};
use crate::{
    Error, Result,
    batch::requests,
    error::invalid,
    protocol::{MasterRpcClient, Urgency},
    statistics::{Call, Counter},
};

/// From this size on, asking which keys exist costs much less than copying them for nothing.
const WORTH_ASKING_FIRST: u64 = 4 << 20;

struct Write<'p, 'a> {
    put: &'p Put<'a>,
    content: Content<'a>,
    position: usize,
    state: State,
}

enum State {
    /// With the error to give if time runs out.
    Unfinished(Option<Error>),
    /// Refused room, which stands unless the cluster map was stale or the key exists anyway.
    Refused(Error),
    Finished(Result<bool>),
}

impl Client {
    /// Writes a batch, and says of each item whether it was stored: false means that it already existed.
    /// Each item succeeds or fails alone, and becomes visible only when all its replicas are in place.
    pub async fn write(&self, puts: &[Put<'_>], options: &PutOptions) -> Vec<Result<bool>> {
        let _timed = self.shared.counters.time(Call::Write);
        let deadline =
            match self.begin(puts.len()).and_then(|deadline| options.check(puts.len()).map(|()| deadline)) {
                Ok(deadline) => deadline,
                Err(error) => return vec![Err(error); puts.len()],
            };
        let (mut results, mut writes) = (vec![Ok(false); puts.len()], Vec::with_capacity(puts.len()));
        for (position, put) in puts.iter().enumerate() {
            match put.content() {
                Ok(content) => writes.push(Write { put, content, position, state: State::Unfinished(None) }),
                Err(error) => results[position] = Err(error),
            }
        }
        let mut collect = |writes: &mut Vec<Write<'_, '_>>| {
            for write in writes.extract_if(.., |write| matches!(write.state, State::Finished(_))) {
                if let State::Finished(result) = write.state {
                    results[write.position] = result;
                }
            }
        };

        let bytes = writes.iter().map(|write| write.content.size).fold(0, u64::saturating_add);
        let mut ask_first = bytes >= WORTH_ASKING_FIRST && self.may_be_wasted(bytes, options);
        let (mut backoff, mut map_is_fresh) = (Backoff::until(deadline), false);
        while !writes.is_empty() && backoff.pause().await {
            if ask_first && !options.replace {
                Box::pin(self.skip_existing(&mut writes, deadline)).await;
                collect(&mut writes);
            }
            self.try_writes(&mut writes, options, backoff.urgency(), deadline).await;
            // What was just stored may be evicted for the rest.
            let advanced = writes.iter().any(|write| matches!(write.state, State::Finished(Ok(_))));
            if advanced {
                backoff.reset();
            }
            for write in writes.iter_mut().filter(|_| map_is_fresh && !advanced) {
                if let State::Refused(error) = &write.state {
                    write.state = State::Finished(Err(error.clone()));
                }
            }
            collect(&mut writes);
            if !writes.is_empty() {
                self.shared.session.heartbeat.offer(BeatNow);
                map_is_fresh = Box::pin(self.refresh_map(deadline)).await.is_ok();
                ask_first = true;
            }
        }
        for write in writes {
            results[write.position] = match write.state {
                State::Finished(result) => result,
                State::Refused(error) | State::Unfinished(Some(error)) => Err(error),
                State::Unfinished(None) => {
                    Err(Error::Unavailable("the deadline passed before the write began".into()))
                }
            };
        }
        self.shared.last_write_repeated.store(results.contains(&Ok(false)), Relaxed);
        self.shared.counters.add_refusals(&results);
        results
    }

    /// Engines usually ask which keys exist before they write, so asking again pays only for a caller that has
    /// just repeated a key, or where the write would evict something.
    fn may_be_wasted(&self, bytes: u64, options: &PutOptions) -> bool {
        let has_room = |peer: &&Arc<Peer>| peer.takes_writes() && peer.candidate().free >= bytes;
        self.shared.last_write_repeated.load(Relaxed)
            || self.shared.cluster.peers().values().filter(has_room).count() < options.replicas.into()
    }

    /// Finishes the writes whose key or shard is already there.
    async fn skip_existing(&self, writes: &mut [Write<'_, '_>], deadline: Instant) {
        let keys = writes.iter().map(|write| write.put.key.clone()).collect();
        match self.lookup(keys, Touch::Peek, deadline).await {
            Ok(found) => {
                let existing = writes
                    .iter_mut()
                    .zip(found)
                    .filter(|(write, found)| found.iter().any(|found| write.is_in(found)));
                existing.for_each(|(write, _)| write.state = State::Finished(Ok(false)));
            }
            Err(error) => {
                writes.iter_mut().for_each(|write| write.state = State::Finished(Err(error.clone())))
            }
        }
    }

    async fn try_writes(
        &self,
        writes: &mut [Write<'_, '_>],
        options: &PutOptions,
        urgency: Urgency,
        deadline: Instant,
    ) {
        // Both must outlive the copies: one keeps the mappings, the other the extents.
        let (peers, hold) = (self.shared.cluster.peers(), Hold::default());
        let sizes = writes.iter().map(|write| write.content.size).collect();
        let rooms = self.allocate(&peers, sizes, options, urgency, &hold, deadline).await;

        let mut placed = Vec::with_capacity(writes.len());
        for (write, room) in writes.iter_mut().zip(rooms) {
            match room {
                Ok(replicas) => placed.push((write, replicas)),
                Err(Lack::ForNow(error)) => write.state = State::Unfinished(Some(error)),
                Err(Lack::Lasting(error)) => write.state = State::Refused(error),
            }
        }
        let mut transfers = Transfers::new();
        for (write, replicas) in &placed {
            replicas.iter().for_each(|replica| transfers.add(&write.content.plan, replica));
        }
        let mut faults = self.transfer(&peers, transfers, deadline).await.into_iter();

        let (mut copied, mut records) = (Vec::with_capacity(placed.len()), Vec::with_capacity(placed.len()));
        for (write, replicas) in placed {
            match faults.by_ref().take(replicas.len()).flatten().last() {
                None => {
                    records.push(write.record(replicas, options, &self.namespace));
                    copied.push(write);
                }
                Some(Fault::Fatal(error)) => write.state = State::Finished(Err(error)),
                Some(Fault::Node(cause)) => write.state = State::Unfinished(Some(Error::Unavailable(cause))),
                Some(Fault::Stale) => write.state = write.after(Outcome::StaleExtent),
            }
        }
        for (write, outcome) in copied.into_iter().zip(self.commit_records(records, deadline).await) {
            write.state =
                outcome.map_or_else(|error| State::Finished(Err(error)), |outcome| write.after(outcome));
        }
        if writes.iter().any(|write| matches!(write.state, State::Unfinished(_))) {
            // If one spare extent was taken back, so were its siblings.
            peers.values().for_each(|peer| peer.grants.clear());
        }
    }

    /// Commits objects whose bytes are in place.
    pub(super) async fn commit_records(
        &self,
        mut records: Vec<catalog::Put>,
        deadline: Instant,
    ) -> Vec<Result<Outcome>> {
        for record in &mut records {
            record.key = self.namespace.enclose(std::mem::take(&mut record.key));
        }
        let mut results = Vec::with_capacity(records.len());
        for batch in requests(records, catalog::Put::encoded_len) {
            let send = async |master: MasterRpcClient, context, request| {
                master.put(context, request, batch.clone()).await
            };
            match self
                .shared
                .session
                .change(&self.links.masters, &self.shared.env, deadline, batch.len(), send)
                .await
            {
                Ok(outcomes) => results.extend(outcomes.into_iter().map(Ok)),
                Err(error) => results.extend(batch.iter().map(|_| Err(error.clone()))),
            }
        }
        let stored = results.iter().filter(|result| **result == Ok(Outcome::Done)).count();
        self.shared.counters.add(Counter::Stored, stored as u64);
        results
    }
}

impl Write<'_, '_> {
    fn is_in(&self, found: &Found) -> bool {
        let Some(shard) = self.content.tensor.as_deref().filter(|_| self.put.joins) else {
            return !found.is_staged();
        };
        let mut stored = found.parts.iter().filter_map(|part| part.tensor.as_deref());
        found.is_sharded() && stored.any(|stored| stored.same_layout(shard) && stored.same_shard(shard))
    }

    fn record(&self, replicas: Replicas, options: &PutOptions, namespace: &Namespace) -> catalog::Put {
        let object = Object {
            size: self.content.size,
            policy: options.policy(self.position, self.put.joins, namespace),
            tensor: self.content.tensor.clone(),
            extents: replicas.into_iter().flatten().collect(),
        };
        catalog::Put { key: self.put.key.clone(), object, mode: options.mode() }
    }

    fn after(&self, outcome: Outcome) -> State {
        match conclude(&self.put.key, outcome) {
            Err(error) if outcome == Outcome::StaleExtent => State::Unfinished(Some(error)),
            Err(error @ (Error::OverQuota(_) | Error::NoSpace(_))) => State::Refused(error),
            result => State::Finished(result),
        }
    }
}

/// Whether a commit stored its object.
pub(super) fn conclude(key: &Key, outcome: Outcome) -> Result<bool> {
    match outcome {
        Outcome::Done => Ok(true),
        Outcome::Exists => Ok(false),
        Outcome::StaleExtent => Err(Error::Unavailable(format!(
            "the room for key {key:?} was taken back before the write was committed"
        ))),
        Outcome::Conflict => Err(Error::Conflict(format!(
            "key {key:?} holds a value that this shard cannot join: another dtype, shape or layout, or the same \
             elements; remove the key or upsert"
        ))),
        Outcome::TooManyParts => Err(invalid!(
            "key {key:?} would exceed {MAX_SHARDS} shards or {MAX_KEY_EXTENTS} extents, or its group {MAX_GROUP_KEYS} keys"
        )),
        Outcome::Missing => {
            Err(invalid!("key {key:?} belongs to a version of a model, which takes no more shards"))
        }
        Outcome::OverQuota => Err(Error::OverQuota(format!(
            "no room for key {key:?} in its namespace's quota: it is larger, or the rest is pinned or leased"
        ))),
        Outcome::TooManyKeys => Err(Error::NoSpace(format!(
            "no room for key {key:?}: the masters hold as many keys as they may, and those are pinned or leased"
        ))),
        Outcome::Malformed | Outcome::Leased => Err(invalid!("the master refused key {key:?}: {outcome:?}")),
    }
}
