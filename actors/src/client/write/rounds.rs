//! Asks for room again and again, until each item of a batch is finished or time runs out.

use tokio::time::Instant;

use super::PutOptions;
use crate::{
    Error, Result,
    client::Call,
    data::{AllocateError, PendingWrite},
    deadline::Backoff,
    protocol::Urgency,
};

pub(super) enum State<T> {
    /// With the error to give if time runs out.
    Unfinished(Option<Error>),
    /// Refused room, which stands unless the cluster map was stale or the key exists anyway.
    Refused(Error),
    Finished(Result<T>),
}

pub(super) struct Rounds<'c, T> {
    call: Call<'c>,
    states: Vec<State<T>>,
    /// The positions of the items that this round began with.
    open: Vec<usize>,
    backoff: Backoff,
    is_first: bool,
    map_is_fresh: bool,
}

impl<'c, T> Rounds<'c, T> {
    /// No round begins after `give_up`.
    pub fn new(call: Call<'c>, states: Vec<State<T>>, give_up: Instant) -> Self {
        let open = (0..states.len()).collect();
        Self { call, states, open, backoff: Backoff::until(give_up), is_first: true, map_is_fresh: false }
    }

    /// Ends a round, and returns whether there is to be another.
    pub async fn next(&mut self) -> bool {
        let is_retry = !std::mem::replace(&mut self.is_first, false);
        if is_retry {
            self.settle_refusals();
        }
        if self.open().is_empty() {
            return false;
        }
        if is_retry {
            self.call.beat_now();
            self.map_is_fresh = self.call.refresh_map(self.call.deadline).await.is_ok();
        }
        self.backoff.pause().await
    }

    /// The positions of the items that are not finished.
    pub fn open(&mut self) -> &[usize] {
        self.open.retain(|position| !matches!(self.states[*position], State::Finished(_)));
        &self.open
    }

    /// Asks for room for the open items. For each that got some, returns its position here and in the write.
    pub async fn allocate(
        &mut self,
        size_of: impl Fn(usize) -> u64,
        options: &PutOptions,
    ) -> (PendingWrite, Vec<(usize, usize)>) {
        // A slow disk must cost hits, and not the write.
        let urgency = if self.backoff.is_past_halfway() { Urgency::EvictAtOnce } else { Urgency::Evict };
        let (sizes, placement) =
            (Vec::from_iter(self.open().iter().map(|position| size_of(*position))), options.placement());
        let call = self.call;
        // A refusal stands only once every node has been asked.
        let peers = if self.map_is_fresh {
            call.view.peers()
        } else {
            call.allocator.likely_nodes(&sizes, placement)
        };
        let write = PendingWrite::allocate(&call, peers, sizes, placement, urgency, call.deadline).await;
        let mut placed = Vec::with_capacity(self.open.len());
        for (number, position) in self.open.iter().copied().enumerate() {
            match write.room(number) {
                Ok(_) => placed.push((position, number)),
                Err(AllocateError::ForNow(error)) => {
                    self.states[position] = State::Unfinished(Some(error.clone()))
                }
                Err(AllocateError::Lasting(error)) => self.states[position] = State::Refused(error.clone()),
            }
        }
        (write, placed)
    }

    pub fn set(&mut self, position: usize, state: State<T>) {
        self.states[position] = state;
    }

    pub fn into_results(self) -> Vec<Result<T>> {
        let result = |state| match state {
            State::Finished(result) => result,
            State::Refused(error) | State::Unfinished(Some(error)) => Err(error),
            State::Unfinished(None) => {
                Err(Error::Unavailable("the deadline passed before the write began".into()))
            }
        };
        self.states.into_iter().map(result).collect()
    }

    fn settle_refusals(&mut self) {
        if self.open.iter().any(|position| matches!(self.states[*position], State::Unfinished(_))) {
            self.call.allocator.forget_spares();
        }
        // Retry at once, because the items just committed can now be evicted to make room.
        if self.open.iter().any(|position| matches!(self.states[*position], State::Finished(Ok(_)))) {
            return self.backoff.reset();
        }
        for position in self.open.iter().filter(|_| self.map_is_fresh) {
            if let State::Refused(error) = &self.states[*position] {
                self.states[*position] = State::Finished(Err(error.clone()));
            }
        }
    }
}
