//! Puts, whose bytes are all at hand: each round allocates, copies and commits.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use shardwell_store::{Found, Key, Touch, catalog::Outcome};
use shardwell_tensor::TensorMeta;

use super::{
    Put, PutOptions,
    fp8::copy_as_fp8,
    outcome::{commit_result, copy_error},
    request::Content,
    rounds::{Rounds, State},
};
use crate::{
    Error, Result,
    client::Call,
    cluster::{Patience, Peer},
    data::{Fault, NewObject, PendingWrite, Room},
    statistics::CallKind,
};

/// From this size on, asking which keys exist costs much less than copying them for nothing.
const WORTH_ASKING_FIRST: u64 = 4 << 20;

struct Batch<'a> {
    call: Call<'a>,
    puts: &'a [Put<'a>],
    /// Empty for a put that was refused at once.
    contents: Vec<Content<'a>>,
    options: &'a PutOptions,
}

/// Says of each put whether it was stored.
pub(in crate::client) async fn write(
    call: Call<'_>,
    puts: &[Put<'_>],
    options: &PutOptions,
) -> Vec<Result<bool>> {
    let _timed = call.counters.time(CallKind::Write);
    if let Err(error) = options.check(puts.len()) {
        return vec![Err(error); puts.len()];
    }
    let check = |put| match Put::content(put) {
        Ok(content) => (content, State::Unfinished(None)),
        Err(error) => (Content::default(), State::Finished(Err(error))),
    };
    let (contents, states) = puts.iter().map(check).unzip();
    let batch = Batch { call, puts, contents, options };
    let (mut rounds, mut ask_first) = (Rounds::new(call, states, call.deadline), batch.may_be_wasted());
    while rounds.next().await {
        if std::mem::replace(&mut ask_first, true) && !options.replace {
            Box::pin(batch.skip_existing(&mut rounds)).await;
        }
        batch.try_once(&mut rounds).await;
    }
    let results = rounds.into_results();
    call.last_write_repeated.store(results.contains(&Ok(false)), Relaxed);
    call.counters.add_refusals(&results);
    results
}

impl Batch<'_> {
    /// Engines usually ask which keys exist before they write, so asking again pays only for a caller that has just repeated
    /// a key, or where the write would evict something.
    fn may_be_wasted(&self) -> bool {
        let bytes = self.contents.iter().map(|content| content.size).fold(0, u64::saturating_add);
        let has_room = |peer: &&Arc<Peer>| peer.takes_writes() && peer.candidate().free >= bytes;
        let replicas = usize::from(self.options.replicas);
        let would_evict =
            || self.call.view.peers().values().filter(has_room).take(replicas).count() < replicas;
        bytes >= WORTH_ASKING_FIRST && (self.call.last_write_repeated.load(Relaxed) || would_evict())
    }

    /// Finishes the puts whose key or shard is already there.
    async fn skip_existing(&self, rounds: &mut Rounds<'_, bool>) {
        let mut by_key = BTreeMap::<&Key, Vec<usize>>::new();
        rounds
            .open()
            .iter()
            .for_each(|position| by_key.entry(&self.puts[*position].key).or_default().push(*position));
        let keys = by_key.keys().copied().cloned().collect();
        let found = self.call.catalog.lookup(keys, Touch::Peek, self.call.deadline).await;
        for (number, mut positions) in by_key.into_values().enumerate() {
            let result = match found.as_ref().map(|found| &found[number]) {
                Ok(None) => continue,
                Ok(Some(found)) => {
                    self.keep_those_in(found, &mut positions);
                    Ok(false)
                }
                Err(error) => Err(error.clone()),
            };
            positions.into_iter().for_each(|position| rounds.set(position, State::Finished(result.clone())));
        }
    }

    async fn try_once(&self, rounds: &mut Rounds<'_, bool>) {
        let (write, placed) = rounds.allocate(|position| self.contents[position].size, self.options).await;
        let rooms: Vec<_> = placed
            .iter()
            .filter_map(|(position, number)| Some((*position, write.room(*number).ok()?)))
            .collect();
        let faults = self.copy(&rooms, write.patience(self.options.placement())).await;

        let (mut copied, mut objects) = (Vec::with_capacity(rooms.len()), Vec::with_capacity(rooms.len()));
        for ((position, room), fault) in rooms.into_iter().zip(faults) {
            match fault {
                None => {
                    copied.push(position);
                    objects.push((room, self.object(position)));
                }
                Some(Fault::Fatal(error)) => rounds.set(position, State::Finished(Err(error))),
                Some(fault) => {
                    rounds.set(position, State::Unfinished(Some(copy_error(&self.puts[position].key, fault))))
                }
            }
        }
        let outcomes = PendingWrite::commit(&self.call, objects, self.call.deadline).await;
        for (position, outcome) in copied.into_iter().zip(outcomes) {
            rounds.set(position, self.after_commit(position, outcome));
        }
    }

    /// Fills each put's room, and returns its fault, if any.
    async fn copy(&self, rooms: &[(usize, Room<'_>)], patience: Patience) -> Vec<Option<Fault>> {
        // The puts of a call are all converted, or none is.
        let rows = rooms.iter().map(|(position, room)| Some((*room, &self.puts[*position].fp8.as_ref()?.0)));
        if let Some(rows) = rows.collect::<Option<Vec<_>>>() {
            return Box::pin(copy_as_fp8(self.call, rows, patience)).await;
        }
        let copies: Vec<_> =
            rooms.iter().map(|(position, room)| (*room, &self.contents[*position].plan)).collect();
        PendingWrite::copy(&self.call, &copies, patience, self.call.deadline).await
    }

    /// Keeps the puts that their key holds already.
    fn keep_those_in(&self, found: &Found, positions: &mut Vec<usize>) {
        let place = |shard: &TensorMeta| {
            (shard.sorted_scope(), shard.region.offset.clone(), shard.region.shape.clone())
        };
        let shards =
            found.parts.iter().filter(|part| part.policy.shard).filter_map(|part| part.tensor.as_deref());
        let stored: BTreeMap<_, _> = shards.map(|shard| (place(shard), shard)).collect();
        positions.retain(|position| match self.contents[*position].tensor.as_deref() {
            Some(shard) if self.puts[*position].joins => {
                stored.get(&place(shard)).is_some_and(|stored| stored.same_layout(shard))
            }
            _ => !found.is_staged(),
        });
    }

    fn object(&self, position: usize) -> NewObject {
        let (put, content) = (&self.puts[position], &self.contents[position]);
        NewObject {
            key: put.key.clone(),
            size: content.size,
            policy: self.options.policy(position, put.joins, self.call.catalog.namespace()),
            tensor: content.tensor.clone(),
            mode: self.options.mode(),
        }
    }

    fn after_commit(&self, position: usize, outcome: Result<Outcome>) -> State<bool> {
        let is_stale = outcome == Ok(Outcome::StaleExtent);
        match outcome.and_then(|outcome| commit_result(&self.puts[position].key, outcome)) {
            Err(error) if is_stale => State::Unfinished(Some(error)),
            Err(error @ (Error::OverQuota(_) | Error::NoSpace(_))) => State::Refused(error),
            result => State::Finished(result),
        }
    }
}
