//! What the clients do: random batches on a few keys, with every byte that they read checked.

use std::{pin::pin, sync::Arc, task::Poll, time::Duration};

use fastrand::Rng;
use shardwell::{Client, Error, Get, Pin, Put, PutOptions, Removal};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::{
    history::{Call, Event, Record, Value},
    plan::Plan,
};

const KEYS_OF_EACH_KIND: u8 = 5;
/// Every pinned value has this size, so that a replica of one could pass for a replica of another.
const PINNED_WORDS: usize = 128;
/// How long after its deadline a call may still return.
const DEADLINE_SLACK: Duration = Duration::from_millis(50);

/// What the director tells one client's workers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Work,
    /// Calls stop half-way, as if the process were frozen.
    Pause,
    Rest,
}

pub struct Worker {
    pub client: Client,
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
            let (mode, began, limit) =
                (self.mode.clone(), Instant::now(), self.plan.call_timeout + DEADLINE_SLACK);
            let stop_at = self.random.u32(1..=3);
            if !pausable(mode, stop_at, self.call(&keys)).await && began.elapsed() > limit {
                self.record.violation(format!("a call took {:?}, beyond its deadline", began.elapsed()));
            }
            sleep(Duration::from_millis(self.random.u64(..120))).await;
        }
    }

    /// Reads every key, and says whether each read gave an answer.
    pub async fn read_everything(&self) -> bool {
        let keys: Vec<_> =
            (0..KEYS_OF_EACH_KIND).flat_map(|number| [key(true, number), key(false, number)]).collect();
        self.get(&keys, 0).await
    }

    async fn call(&mut self, keys: &[String]) {
        match self.random.u8(..10) {
            0..4 => {
                let first_word = self.random.usize(..3);
                self.get(keys, first_word).await;
            }
            4 => self.exists(keys).await,
            5 => self.remove(keys).await,
            kind => self.write(keys, kind >= 8).await,
        }
    }

    async fn write(&mut self, keys: &[String], replace: bool) {
        let mut options = PutOptions::default();
        let pinned = keys[0].starts_with("pinned");
        (options.replace, options.replicas) = (replace, if pinned { 2 } else { self.random.u8(1..=2) });
        options.pin = if pinned { Pin::Hard } else { Pin::None };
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
        let puts: Vec<_> = keys.iter().zip(&values).map(|(key, (_, bytes))| Put::bytes(key, bytes)).collect();
        self.change(keys, call, self.client.write(&puts, &options)).await;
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
            self.record.begin(key, Some(self.event(key, call(position, None))))
        };
        let began: Vec<_> = keys.iter().enumerate().map(begin).collect();
        for (position, result) in change.await.into_iter().enumerate() {
            let seen = match result {
                Ok(answer) => Some(call(position, Some(answer))),
                Err(Error::OutcomeUnknown(_)) => Some(call(position, None)),
                Err(error) => self.refused(error),
            };
            self.answer(&keys[position], began[position], seen);
        }
    }

    async fn exists(&self, keys: &[String]) {
        let began = self.record.begin(&keys[0], None);
        match self.client.exists(keys).await {
            Ok(found) => keys
                .iter()
                .zip(found)
                .for_each(|(key, found)| self.answer(key, began, Some(Call::Exists(found)))),
            Err(error) => drop(self.refused(error)),
        }
    }

    async fn get(&self, keys: &[String], first_word: usize) -> bool {
        let (began, mut answered) = (self.record.begin(&keys[0], None), true);
        let mut gets: Vec<_> = keys.iter().map(|key| Get::range(key, first_word as u64 * 8..)).collect();
        for (key, result) in keys.iter().zip(self.client.read(&mut gets).await) {
            let seen = match result.map(|got| got.buffer.and_then(|bytes| value_of(&bytes, first_word))) {
                Ok(None) => {
                    self.record.violation(format!("a read of key {key} gave bytes that nobody wrote"));
                    None
                }
                Ok(value) => Some(Call::Get(value)),
                Err(Error::NotFound(_)) => Some(Call::Get(None)),
                Err(error) => self.refused(error),
            };
            answered &= seen.is_some();
            self.answer(key, began, seen);
        }
        answered
    }

    fn refused(&self, error: Error) -> Option<Call> {
        tracing::debug!("refused: {error}");
        if !matches!(error, Error::Unavailable(_) | Error::NoSpace(_)) {
            self.record.violation(format!("a call failed with an error that no fault explains: {error}"));
        }
        None
    }

    fn event(&self, key: &str, call: Call) -> Event {
        Event { call, losable: self.plan.reckless || !key.starts_with("pinned") }
    }

    fn answer(&self, key: &str, began: i64, call: Option<Call>) {
        self.record.answer(key, began, call.map(|call| self.event(key, call)));
    }
}

/// Runs a call. If its client is paused when it wakes for the `stop_at`th time, it stays there until the pause
/// ends, so that pauses fall inside calls and not between them. Says whether that happened.
async fn pausable(mut mode: watch::Receiver<Mode>, stop_at: u32, call: impl Future<Output = ()>) -> bool {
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
