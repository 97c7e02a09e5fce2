//! Staged writes: the write path's three steps as separate calls, so that a value can be filled piece by
//! piece, such as a layer at a time, with no trip to a master in between.

use std::{ops::Range, sync::Arc, time::Duration};

use parking_lot::Mutex;
use shardwell_store::{
    Key, Object, Ticket,
    catalog::{self, Mode, Outcome, Reserved},
    limits::MAX_RESERVATIONS,
};
use tokio::time::Instant;

use super::{
    Backoff, Client, PutOptions,
    allocate::{Hold, Lack},
    cluster::Peers,
    keys::short_answer,
    put::check_size,
    session::BeatNow,
    staged::{Fill, Progress, Room, Staged, State},
    transfer::{Fault, Transfers},
    write::conclude,
};
use crate::{Error, Result, batch::requests, masters::ask};

/// How long staging waits for memory that other unfinished writes hold. They may be this caller's own.
const ROOM_PATIENCE: Duration = Duration::from_secs(3);
const ZEROS: usize = 1 << 20;

impl Client {
    /// Sets room aside for values of the given sizes. Readers find each key incomplete until it is
    /// [committed](Self::commit), and of several writers of one key the first to commit wins.
    pub async fn stage(&self, items: &[(Key, u64)], options: &PutOptions) -> Vec<Result<Staged>> {
        let admitted =
            self.begin(items.len()).and_then(|deadline| options.check(items.len()).map(|()| deadline));
        let deadline = match admitted {
            Ok(deadline) => deadline,
            Err(error) => return items.iter().map(|_| Err(error.clone())).collect(),
        };
        let ticket = self.shared.session.tickets.open();
        let mut results = self.reserve(ticket.ticket, items, options.mode(), deadline).await;
        let needs_room = |position: &usize| {
            results[*position].as_ref().is_ok_and(|staged| staged.reserved.outcome == Outcome::Done)
        };
        let mut waiting: Vec<_> =
            (0..items.len()).filter(needs_room).map(|position| (position, None)).collect();

        let (mut backoff, mut map_is_fresh) =
            (Backoff::until(deadline.min(Instant::now() + ROOM_PATIENCE)), false);
        while !waiting.is_empty() {
            let (peers, hold) = (self.shared.cluster.peers(), Arc::new(Hold::default()));
            let sizes = waiting.iter().map(|(position, _)| items[*position].1).collect();
            let mut rooms =
                self.allocate(&peers, sizes, options, backoff.urgency(), &hold, deadline).await.into_iter();
            waiting.retain_mut(|(position, lack)| match (rooms.next(), &results[*position]) {
                (Some(Ok(replicas)), Ok(staged)) => {
                    // Its own reservation is no reason to give way.
                    let mode = if options.replace { options.mode() } else { Mode::Create };
                    let (policy, peers) = (options.policy(*position, false, &self.namespace), peers.clone());
                    let room = Room {
                        replicas,
                        policy,
                        mode,
                        peers,
                        _extents: hold.clone(),
                        _reservation: ticket.clone(),
                    };
                    *staged.state.lock() =
                        State::Open(Progress { room: Arc::new(room), filled: Vec::new(), unconfirmed: 0 });
                    false
                }
                (room, _) => {
                    *lack = room.and_then(Result::err);
                    true
                }
            });
            let hopeful =
                waiting.iter().any(|(_, lack)| !map_is_fresh || matches!(lack, Some(Lack::ForNow(_))));
            if !hopeful || !backoff.pause().await {
                break;
            }
            self.shared.session.heartbeat.offer(BeatNow);
            map_is_fresh = Box::pin(self.refresh_map(deadline)).await.is_ok();
        }

        let refused = waiting.iter().filter_map(|(position, _)| results[*position].as_ref().ok());
        self.unreserve(refused.collect(), deadline).await.ok();
        for (position, lack) in waiting {
            if let Some(Lack::ForNow(error) | Lack::Lasting(error)) = lack {
                results[position] = Err(error);
            }
        }
        self.shared.counters.add_refusals(&results);
        results
    }

    /// Copies bytes into staged values, and returns how many each item had. After a failed fill, its value
    /// can no longer be committed.
    pub async fn fill(&self, fills: &[Fill<'_>]) -> Vec<Result<u64>> {
        let deadline = match self.begin(fills.len()) {
            Ok(deadline) => deadline,
            Err(error) => return vec![Err(error); fills.len()],
        };
        let begun: Vec<_> = fills.iter().map(Fill::begin).collect();
        let (mut transfers, mut peers) = (Transfers::new(), None::<Peers>);
        for (room, plan) in begun.iter().flatten().flatten() {
            room.replicas.iter().for_each(|replica| transfers.add(plan, replica));
            // Only the mappings that were there when the room was allocated keep it from being reused.
            let known = peers.get_or_insert_with(|| room.peers.clone());
            if !Arc::ptr_eq(known, &room.peers) {
                Arc::make_mut(known).extend(room.peers.iter().map(|(id, peer)| (*id, peer.clone())));
            }
        }
        let mut faults = self.transfer(&peers.unwrap_or_default(), transfers, deadline).await.into_iter();
        let finish = |(fill, begun): (&Fill<'_>, Result<Option<(Arc<Room>, _)>>)| {
            let copies = begun?.map_or(0, |(room, _)| room.replicas.len());
            match faults.by_ref().take(copies).flatten().last() {
                Some(Fault::Fatal(error)) => return Err(error),
                Some(Fault::Node(cause)) => return Err(Error::Unavailable(cause)),
                Some(Fault::Stale) => return conclude(&fill.staged.key, Outcome::StaleExtent).map(|_| 0),
                None => {}
            }
            if let State::Open(progress) = &mut *fill.staged.state.lock() {
                progress.confirm(&fill.ranges);
            }
            Ok(fill.ranges.iter().map(|range| range.end - range.start).sum())
        };
        fills.iter().zip(begun).map(finish).collect()
    }

    /// Fills whatever has not been written with zeros.
    #[doc(hidden)]
    pub async fn pad(&self, staged: &[&Staged]) {
        let gaps = staged.iter().filter_map(|staged| match &*staged.state.lock() {
            State::Open(progress) => {
                Some((*staged, staged.gaps(progress))).filter(|(_, gaps)| !gaps.is_empty())
            }
            _ => None,
        });
        let gaps: Vec<_> = gaps.collect();
        if gaps.is_empty() {
            return;
        }
        let zeros = vec![0; ZEROS];
        let pieces = |gap: Range<u64>| {
            let zeros = &zeros;
            gap.clone()
                .step_by(ZEROS)
                .map(move |start| (start, zeros[..ZEROS.min((gap.end - start) as usize)].into()))
        };
        let fills: Vec<_> = gaps
            .into_iter()
            .map(|(staged, gaps)| Fill::ranges(staged, gaps.into_iter().flat_map(pieces).collect()))
            .collect();
        // A failure shows in the commit.
        self.fill(&fills).await;
    }

    /// Publishes staged values, and says of each whether it was stored: false means that the key already
    /// existed. One with bytes that were never written is refused. Either way they have ended.
    pub async fn commit(&self, staged: &[&Staged]) -> Vec<Result<bool>> {
        let deadline = match self.begin(staged.len()) {
            Ok(deadline) => deadline,
            Err(error) => return vec![Err(error); staged.len()],
        };
        let rooms: Vec<_> = staged.iter().map(|staged| staged.seal()).collect();
        let records = staged.iter().zip(&rooms).filter_map(|(staged, room)| {
            let room = room.as_ref().ok()?.as_ref()?;
            let extents = room.replicas.iter().flatten().copied().collect();
            let object = Object { size: staged.size, policy: room.policy, tensor: None, extents };
            Some(catalog::Put { key: staged.key.clone(), object, mode: room.mode })
        });
        let mut outcomes = self.commit_records(records.collect(), deadline).await.into_iter();
        let finish = |(staged, room): (&&Staged, &Result<Option<Arc<Room>>>)| match room
            .as_ref()
            .map_err(Error::clone)?
        {
            Some(_) => conclude(&staged.key, outcomes.next().ok_or_else(short_answer)??),
            None => Ok(false),
        };
        let results: Vec<_> = staged.iter().zip(&rooms).map(finish).collect();
        let failed = staged.iter().zip(&results).filter(|(_, result)| result.is_err());
        self.unreserve(failed.map(|(staged, _)| *staged).collect(), deadline).await.ok();
        results
    }

    /// Discards staged values. Unlike dropping them, it frees their keys before it returns. Their memory
    /// comes back once every value that was staged in the same call has ended.
    pub async fn abort(&self, staged: &[&Staged]) -> Result<()> {
        let was_open = |staged: &&Staged| {
            matches!(std::mem::replace(&mut *staged.state.lock(), State::Ended), State::Open(_))
        };
        let open = staged.iter().copied().filter(was_open).collect();
        self.unreserve(open, self.begin(staged.len())?).await
    }

    /// One result for each item, none of which has room yet.
    async fn reserve(
        &self,
        holder: Ticket,
        items: &[(Key, u64)],
        mode: Mode,
        deadline: Instant,
    ) -> Vec<Result<Staged>> {
        let checks: Vec<_> = items
            .iter()
            .map(|(key, size)| key.check().map_err(Error::InvalidArgument).and(check_size(*size)))
            .collect();
        let sound = items.iter().zip(&checks).filter(|(_, check)| check.is_ok());
        let sound = sound.map(|((key, size), _)| (self.namespace.enclose(key.clone()), *size));
        let (batches, mut answers) =
            (requests(sound, |(key, _)| key.as_bytes().len()), Vec::with_capacity(items.len()));
        for keys in batches {
            let answer = ask!(self.links.masters, deadline, reserve(holder, keys.clone(), mode));
            let answer_to = |position| {
                answer.as_ref().map_err(Error::clone)?.get(position).copied().ok_or_else(short_answer)
            };
            answers.extend((0..keys.len()).map(answer_to));
        }
        let mut answers = answers.into_iter();
        let describe = |((key, size), check): (&(Key, u64), Result<()>)| {
            check?;
            let reserved: Reserved = answers.next().ok_or_else(short_answer)??;
            match reserved.outcome {
                Outcome::Done | Outcome::Exists => Ok(Staged {
                    key: key.clone(),
                    size: *size,
                    reserved,
                    holder,
                    state: Mutex::new(State::Needless),
                }),
                Outcome::Conflict => {
                    Err(Error::Conflict(format!("key {key:?} is being written with another size")))
                }
                _ => Err(Error::NoSpace(format!(
                    "too many writes are staged; the cluster takes {MAX_RESERVATIONS}"
                ))),
            }
        };
        items.iter().zip(checks).map(describe).collect()
    }

    /// If this fails, the leader ends the reservations when their ticket is finished.
    async fn unreserve(&self, staged: Vec<&Staged>, deadline: Instant) -> Result<()> {
        if !staged.is_empty() {
            self.shared.session.heartbeat.offer(BeatNow);
        }
        let keys =
            staged.iter().map(|staged| (staged.holder, Some(self.namespace.enclose(staged.key.clone()))));
        let batches = requests(keys, |(_, key)| key.as_ref().map_or(0, |key| key.as_bytes().len()));
        for keys in batches {
            ask!(self.links.masters, deadline, unreserve(keys.clone()))?;
        }
        Ok(())
    }
}
