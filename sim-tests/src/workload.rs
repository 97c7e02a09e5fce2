//! What the clients do: random batches on a few keys, with every byte that they read checked.

use std::{pin::pin, sync::Arc, task::Poll, time::Duration};

use fastrand::Rng;
use futures::future::join_all;
use shardwell::{
    Axis, Client, Error, Fill, Get, Got, Key, Pin, Put, PutOptions, Removal, Selection, Shard, Slice,
    TensorSource,
};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::{
    blocking::Caller,
    history::{Call, Event, Record, Value},
    plan::Plan,
};

const KEYS_OF_EACH_KIND: u8 = 5;
/// Every pinned value has this size, so that a replica of one could pass for a replica of another.
const PINNED_WORDS: usize = 128;
/// Each row of a tensor is a shard, and has a history of its own.
const ROWS: u32 = 2;
const ROW_WORDS: usize = 48;
/// The longest pause between the steps of a staged write, or a lease and its read.
const DAWDLE: Duration = Duration::from_millis(400);
/// How long after its deadline a call may still return.
pub const DEADLINE_SLACK: Duration = Duration::from_millis(50);

/// What the director tells one client's workers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Work,
    /// Nothing is written, so values stay where they are.
    Read,
    /// Calls stop half-way, as if the process were frozen.
    Pause,
    Rest,
}

#[derive(Debug, Clone, Copy)]
enum Action {
    Get,
    Exists,
    GetLeased,
    GetRows,
    Put,
    Upsert,
    UpsertRow,
    Stage,
    Remove,
    Relocate,
}

const ACTIONS: [Action; 18] = {
    use Action::*;
    [
        Get, Get, Get, Get, Get, Exists, GetLeased, GetRows, Put, Put, Upsert, Upsert, Upsert, UpsertRow,
        Stage, Remove, Remove, Relocate,
    ]
};

impl Action {
    fn only_reads(self) -> bool {
        matches!(self, Self::Get | Self::Exists | Self::GetLeased | Self::GetRows)
    }

    /// How many calls of the client it makes, each with a deadline of its own.
    fn calls(self) -> u32 {
        match self {
            Self::Stage => 4,
            Self::GetLeased => 3,
            _ => 1,
        }
    }
}

pub struct Worker {
    pub client: Client,
    /// Makes some of the plain reads and writes.
    pub blocking: Option<Caller>,
    pub namespace: &'static str,
    pub plan: Plan,
    pub record: Arc<Record>,
    pub mode: watch::Receiver<Mode>,
    pub random: Rng,
}

fn key(pinned: bool, number: u8) -> String {
    format!("{}/{number}", if pinned { "pinned" } else { "cache" })
}

/// Each word names its value, the value's length and its own position.
fn bytes_of(value: Value, words: usize) -> Vec<u8> {
    (0..words as u64)
        .flat_map(|word| (u64::from(value) << 32 | (words as u64) << 16 | word).to_le_bytes())
        .collect()
}

/// The value that `bytes` are the end of, from word `first` on.
fn value_of(bytes: &[u8], first: usize) -> Option<Value> {
    let word = u64::from_le_bytes(*bytes.first_chunk()?);
    let value = (word >> 32) as Value;
    (bytes_of(value, (word >> 16) as u16 as usize).get(first * 8..) == Some(bytes)).then_some(value)
}

impl Worker {
    /// Works until it is told to rest.
    pub async fn run(mut self) {
        while *self.mode.borrow() != Mode::Rest {
            let pinned = self.random.bool();
            let mut keys: Vec<_> = (0..KEYS_OF_EACH_KIND).map(|number| key(pinned, number)).collect();
            self.random.shuffle(&mut keys);
            keys.truncate(self.random.usize(1..=2));
            let reading = *self.mode.borrow() == Mode::Read;
            let action = self
                .random
                .choice(ACTIONS.iter().filter(|action| !reading || action.only_reads()).collect::<Vec<_>>());
            let action = *action.expect("some actions only read");
            let limit = action.calls() * (self.plan.call_timeout + DEADLINE_SLACK + DAWDLE) - DAWDLE;
            let (mode, began, stop_at) =
                (self.mode.clone(), Instant::now(), self.random.u32(1..=3 * action.calls()));
            if !pausable(mode, stop_at, self.act(action, &keys)).await && began.elapsed() > limit {
                self.record.violation(format!("{action:?} took {:?}, beyond its deadline", began.elapsed()));
            }
            sleep(Duration::from_millis(self.random.u64(..120))).await;
        }
    }

    /// Reads every key, and says whether each read gave an answer.
    pub async fn read_everything(&self) -> bool {
        let keys: Vec<_> =
            (0..KEYS_OF_EACH_KIND).flat_map(|number| [key(true, number), key(false, number)]).collect();
        self.get(&keys, 0, None).await
    }

    async fn act(&mut self, action: Action, keys: &[String]) {
        let (first_word, tensor) = (self.random.usize(..3), format!("tensor/{}", self.random.u8(..2)));
        match action {
            Action::Get => {
                let thread = self.thread();
                self.get(keys, first_word, thread).await;
            }
            Action::Exists => self.exists(keys).await,
            Action::GetLeased => self.get_leased(&keys[0], first_word).await,
            Action::GetRows => self.get_rows(&tensor, first_word).await,
            Action::Put => self.write(keys, false, false).await,
            Action::Upsert => self.write(keys, true, false).await,
            Action::UpsertRow => self.upsert_row(&tensor).await,
            Action::Stage => {
                let replace = self.random.bool();
                self.write(keys, replace, true).await;
            }
            Action::Remove => self.remove(keys).await,
            Action::Relocate => self.relocate(&keys[0]).await,
        }
    }

    async fn write(&mut self, keys: &[String], replace: bool, staged: bool) {
        let mut options = PutOptions::default();
        let pinned = keys[0].starts_with("pinned");
        (options.replace, options.replicas) = (replace, if pinned { 2 } else { self.random.u8(1..=2) });
        options.pin = if pinned { Pin::Hard } else { Pin::None };
        options.groups.extend((!pinned && self.random.u8(..8) == 0).then(|| "group".into()));
        let mut new_value = || {
            let words = match self.random.u8(..3) {
                _ if pinned => PINNED_WORDS,
                0 => 32,
                _ => self.random.usize(4..2500),
            };
            let value = self.record.new_value();
            (value, bytes_of(value, words))
        };
        let values: Vec<_> = keys.iter().map(|_| new_value()).collect();
        let call = |position: usize, stored: Option<bool>| match (values[position].0, replace) {
            (value, true) => Call::Upsert { value, done: stored.is_some() },
            (value, false) => Call::Put { value, stored },
        };
        if staged {
            let (values, dawdle) = (values.iter().map(|(_, bytes)| &bytes[..]).collect(), self.dawdle());
            return self
                .change(keys, call, write_in_halves(&self.client, keys, values, &options, dawdle))
                .await;
        }
        let (items, thread): (Vec<_>, _) =
            (keys.iter().cloned().zip(values.clone()).collect(), self.thread());
        let is_started = values[0].0 % 4 == 0;
        let write = async move |client: &Client| {
            let puts: Vec<_> = items.iter().map(|(key, (_, bytes))| Put::bytes(key, bytes)).collect();
            match is_started {
                true => {
                    join_all(puts.iter().map(async |put| client.start_put(put, &options).await?.await)).await
                }
                false => client.write(&puts, &options).await,
            }
        };
        self.change(keys, call, self.call(thread, keys.len(), write)).await;
    }

    /// Decides whether the next call is a blocking one, and if so gives its thread's randomness.
    fn thread(&mut self) -> Option<Rng> {
        (self.blocking.is_some() && self.random.u8(..3) == 0).then(|| self.random.fork())
    }

    async fn call<T: Send + 'static>(
        &self,
        thread: Option<Rng>,
        count: usize,
        call: impl AsyncFnOnce(&Client) -> Vec<Result<T, Error>> + Send + 'static,
    ) -> Vec<Result<T, Error>> {
        let Some((caller, random)) = self.blocking.as_ref().zip(thread) else {
            return call(&self.client).await;
        };
        caller
            .run(random, call)
            .await
            .unwrap_or_else(|error| (0..count).map(|_| Err(error.clone())).collect())
    }

    async fn upsert_row(&mut self, tensor: &str) {
        let (row, value, mut options) =
            (self.random.u32(..ROWS), self.record.new_value(), PutOptions::upsert());
        options.replicas = self.random.u8(1..=2);
        let bytes = bytes_of(value, ROW_WORDS);
        let elements = TensorSource::from_slice(&bytes, &[1, bytes.len() as u64]).expect("the shape fits");
        let puts = [Put::shard(tensor, elements, Shard::new(&[Axis::tp(row, ROWS, 0)]))];
        let call = |_, stored: Option<bool>| Call::Upsert { value, done: stored.is_some() };
        self.change(&[format!("{tensor}#{row}")], call, self.client.write(&puts, &options)).await;
    }

    /// No history shows it, so a pinned key only ever gains replicas.
    async fn relocate(&mut self, key: &str) {
        let [from, to] = [(); 2].map(|()| format!("node{}", self.random.usize(..self.plan.nodes)));
        let moves = !key.starts_with("pinned") && self.random.bool();
        let result = if moves {
            self.client.move_to(key, &from, &to).await
        } else {
            self.client.copy_to(key, &to).await
        };
        tracing::debug!("{key} to {to}: {result:?}");
    }

    fn dawdle(&mut self) -> Duration {
        DAWDLE.mul_f32(self.random.f32())
    }

    async fn remove(&self, keys: &[String]) {
        let remove = async {
            self.client
                .remove(keys, Removal::Always)
                .await
                .unwrap_or_else(|error| vec![Err(error); keys.len()])
        };
        self.change(keys, |_, existed| Call::Remove { existed }, remove).await;
    }

    async fn change(
        &self,
        keys: &[String],
        call: impl Fn(usize, Option<bool>) -> Call,
        change: impl Future<Output = Vec<Result<bool, Error>>>,
    ) {
        let begin = |(position, key): (usize, &String)| {
            self.record.begin(&self.history(key), Some(self.event(key, call(position, None))))
        };
        let began: Vec<_> = keys.iter().enumerate().map(begin).collect();
        for (position, result) in change.await.into_iter().enumerate() {
            let seen = match result {
                Ok(answer) => Some(call(position, Some(answer))),
                Err(Error::OutcomeUnknown(_) | Error::Interrupted) => Some(call(position, None)),
                Err(error) => self.refused(error),
            };
            self.answer(&keys[position], began[position], seen);
        }
    }

    async fn exists(&self, keys: &[String]) {
        let began = self.record.begin(&keys[0], None);
        match self.client.presence(keys, true).await {
            Ok(found) => keys.iter().zip(found).for_each(|(key, found)| {
                self.answer(key, began, Some(Call::Exists(found != shardwell::Presence::Absent)))
            }),
            Err(error) => drop(self.refused(error)),
        }
    }

    async fn get(&self, keys: &[String], first_word: usize, thread: Option<Rng>) -> bool {
        let (began, mut answered) = (self.record.begin(&keys[0], None), true);
        let wanted = keys.to_vec();
        let read = async move |client: &Client| {
            client
                .read(&mut Vec::from_iter(wanted.iter().map(|key| Get::range(key, first_word as u64 * 8..))))
                .await
        };
        for (key, result) in keys.iter().zip(self.call(thread, keys.len(), read).await) {
            let seen = self.judge(key, result.as_ref().map(bytes).map_err(Error::clone), first_word);
            answered &= seen.is_some();
            self.answer(key, began, seen);
        }
        answered
    }

    /// It must give what the key held while the lease was being taken, however much later it reads.
    async fn get_leased(&mut self, key: &str, first_word: usize) {
        let (began, ttl) = (self.record.begin(key, None), 2 * self.dawdle());
        let leased = self.client.lease([key], Some(ttl)).await.and_then(|mut leases| leases.remove(0));
        let taken = self.record.now();
        let got = match leased {
            Ok(lease) => {
                sleep(self.dawdle()).await;
                let got = self
                    .client
                    .read(&mut [Get::range(key, first_word as u64 * 8..).under(&lease)])
                    .await
                    .remove(0);
                if self.random.bool() {
                    self.client.release(&[&lease]).await.ok();
                }
                got
            }
            Err(error) => Err(error),
        };
        if !matches!(got, Err(Error::LeaseExpired(_))) {
            let seen = self.judge(key, got.as_ref().map(bytes).map_err(Error::clone), first_word);
            self.record.answer(&self.history(key), began, taken, seen.map(|call| self.event(key, call)));
        }
    }

    /// Reads the last columns of all rows, which is one strided copy from each shard.
    async fn get_rows(&self, tensor: &str, first_word: usize) {
        let began = self.record.begin(tensor, None);
        let columns =
            Selection::slices(&[Slice::default(), Slice { start: Some(first_word as i64 * 8), stop: None }]);
        match self.client.get_tensor(tensor, columns).await {
            Ok(got) => {
                for (row, bytes) in got.data.chunks((ROW_WORDS - first_word) * 8).enumerate() {
                    let key = format!("{tensor}#{row}");
                    self.answer(&key, began, self.judge(&key, Ok(bytes), first_word));
                }
            }
            Err(Error::NotFound(_) | Error::Incomplete(_)) => {}
            Err(error) => drop(self.refused(error)),
        }
    }

    fn judge(&self, key: &str, read: Result<&[u8], Error>, first_word: usize) -> Option<Call> {
        match read.map(|bytes| value_of(bytes, first_word)) {
            Ok(None) => {
                self.record.violation(format!("a read of key {key} gave bytes that nobody wrote"));
                None
            }
            Ok(value) => Some(Call::Get(value)),
            Err(Error::NotFound(_) | Error::Incomplete(_)) => Some(Call::Get(None)),
            Err(error) => self.refused(error),
        }
    }

    fn refused(&self, error: Error) -> Option<Call> {
        tracing::debug!("refused: {error}");
        if !matches!(
            error,
            Error::Unavailable(_) | Error::NoSpace(_) | Error::OverQuota(_) | Error::Interrupted
        ) {
            self.record.violation(format!("a call failed with an error that no fault explains: {error}"));
        }
        None
    }

    fn history(&self, key: &str) -> String {
        format!("{key} in {}", self.namespace)
    }

    fn event(&self, key: &str, call: Call) -> Event {
        Event {
            call,
            losable: self.plan.reckless || !key.starts_with("pinned"),
            may_be_away: match key.starts_with("pinned") {
                true => self.plan.reckless && !self.plan.rejoin_ttl.is_zero(),
                false => self.plan.disk_size > 0 || !self.plan.rejoin_ttl.is_zero(),
            },
        }
    }

    fn answer(&self, key: &str, began: i64, call: Option<Call>) {
        self.record.answer(
            &self.history(key),
            began,
            self.record.now(),
            call.map(|call| self.event(key, call)),
        );
    }
}

fn bytes(got: &Got) -> &[u8] {
    got.buffer.as_deref().unwrap_or_default()
}

/// A staged write of each value's second half and then its first.
async fn write_in_halves(
    client: &Client,
    keys: &[String],
    values: Vec<&[u8]>,
    options: &PutOptions,
    dawdle: Duration,
) -> Vec<Result<bool, Error>> {
    let items: Vec<(Key, _)> =
        keys.iter().zip(&values).map(|(key, value)| (key.into(), value.len() as u64)).collect();
    let results = client.stage(&items, options).await;
    let staged: Vec<_> = results
        .iter()
        .zip(values)
        .filter_map(|(staged, value)| Some((staged.as_ref().ok()?, value)))
        .collect();
    for second in [true, false] {
        let half = staged.iter().map(|(staged, value)| match value.split_at(value.len() / 2) {
            (head, tail) if second => Fill::bytes(staged, head.len() as u64, tail),
            (head, _) => Fill::bytes(staged, 0, head),
        });
        client.fill(&half.collect::<Vec<_>>()).await;
        sleep(dawdle).await;
    }
    let mut commits =
        client.commit(&staged.iter().map(|(staged, _)| *staged).collect::<Vec<_>>()).await.into_iter();
    let outcome = |staged: &Result<_, Error>| match staged {
        Ok(_) => commits.next().expect("each staged value has a result"),
        // Another writer has staged the key with another size.
        Err(Error::Conflict(cause)) => Err(Error::Unavailable(cause.clone())),
        Err(error) => Err(error.clone()),
    };
    results.iter().map(outcome).collect()
}

/// Runs a call. If its client is paused when it wakes for the `stop_at`th time, it stays there until the pause
/// ends, so that pauses fall inside calls and not between them. Says whether that happened.
pub async fn pausable(mut mode: watch::Receiver<Mode>, stop_at: u32, call: impl Future<Output = ()>) -> bool {
    let (mut call, mut polls) = (pin!(call), 0..);
    let step = |cx: &mut std::task::Context<'_>| match polls.next() == Some(stop_at)
        && *mode.borrow() == Mode::Pause
    {
        true => Poll::Ready(true),
        false => call.as_mut().poll(cx).map(|()| false),
    };
    let paused = std::future::poll_fn(step).await;
    if paused {
        mode.wait_for(|mode| *mode != Mode::Pause).await.ok();
        call.await;
    }
    paused
}
