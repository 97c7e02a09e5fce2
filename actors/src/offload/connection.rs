//! An engine's connection to a store that may be slow, full or gone. A monitor thread makes it, notices when the store is
//! back, and reports to the status page, so that no request waits for any of that.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use shardwell_store::Touch;
use shardwell_transport::codec;

use super::{
    OffloadConfig,
    breaker::Breaker,
    counts::{Counts, Operation},
};
use crate::{
    Blocking, Error, Result,
    client::{
        Call,
        kv::{KvModel, lookup::next_version},
    },
    monitor::ModelActivity,
};

const PROBE_EVERY: Duration = Duration::from_millis(250);
const REPORT_EVERY: Duration = Duration::from_secs(2);

pub(super) struct Connection {
    pub config: OffloadConfig,
    store: OnceLock<Blocking>,
    pub counts: Mutex<Counts>,
    /// How the engine names its chunks now, if it has said.
    pub model: Mutex<Option<KvModel>>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Whether the masters have answered since the last call that ran out of time.
    is_reachable: bool,
    /// Why the last attempt to connect failed.
    refusal: Option<Error>,
    /// By operation.
    breakers: [Breaker; 3],
    resets: u64,
    /// Values below this version are from before the last reset. `None` until the masters have been asked for it.
    oldest_version: Option<u64>,
    /// Whether a lookup has passed over such a value since the last probe.
    saw_old: bool,
    is_closed: bool,
}

impl Connection {
    /// Waits for the first attempt for at most `patience`, and fails if that shows the settings to be wrong.
    pub fn open(config: OffloadConfig, patience: Duration) -> Result<Arc<Self>> {
        let state = Mutex::new(State { oldest_version: Some(0), ..State::default() });
        let connection = Arc::new(Self {
            config,
            store: OnceLock::new(),
            counts: Mutex::default(),
            model: Mutex::default(),
            state,
            changed: Condvar::new(),
        });
        let monitor = connection.clone();
        std::thread::Builder::new().name("shardwell-monitor".into()).spawn(move || monitor.monitor())?;

        let mut state = connection.state.lock();
        connection.changed.wait_while_for(
            &mut state,
            |state| !state.is_reachable && state.refusal.is_none(),
            patience,
        );
        match state.refusal.clone() {
            _ if state.is_reachable => {}
            None | Some(Error::Unavailable(_)) => {
                tracing::warn!("the store does not answer yet; the engine computes without it until it does");
            }
            Some(error) => {
                state.is_closed = true;
                return Err(error);
            }
        }
        drop(state);
        Ok(connection)
    }

    /// The store, unless calls of this kind are being skipped.
    pub fn admit(&self, operation: Operation) -> Result<&Blocking> {
        let state = self.state.lock();
        let is_admitted = state.is_reachable && state.breakers[operation as usize].admits(Instant::now());
        let skipped = || Error::Unavailable(format!("{} are paused after a failure", operation.plural()));
        self.store.get().filter(|_| is_admitted).ok_or_else(skipped)
    }

    /// Takes note of how an admitted call ended.
    pub fn conclude(&self, operation: Operation, failure: Option<&Error>) {
        let (state, name) = (&mut *self.state.lock(), operation.plural());
        let breaker = &mut state.breakers[operation as usize];
        match failure {
            // Neither an eviction nor a cancellation says anything about the store's health.
            Some(Error::NotFound(_) | Error::Incomplete(_) | Error::Interrupted | Error::Closed) => {}
            Some(error) => {
                if breaker.fail(Instant::now()) {
                    tracing::warn!("KV {name} are paused, and the engine goes on without them: {error}");
                }
                if matches!(error, Error::Unavailable(_) | Error::OutcomeUnknown(_)) {
                    state.is_reachable = false;
                    self.changed.notify_all();
                }
            }
            None if breaker.succeed(Instant::now()) => tracing::warn!("KV {name} work again"),
            None => {}
        }
    }

    /// Makes all that is stored now too old for this engine.
    pub fn reset(&self) {
        let mut state = self.state.lock();
        (state.resets, state.oldest_version) = (state.resets + 1, None);
        self.changed.notify_all();
    }

    /// The lowest version that was not stored before the last reset.
    pub async fn oldest_version(&self, call: Call<'_>) -> Result<u64> {
        let resets = match &*self.state.lock() {
            State { oldest_version: Some(version), .. } => return Ok(*version),
            State { resets, .. } => *resets,
        };
        let version = next_version(call).await?;
        let mut state = self.state.lock();
        Ok(if state.resets == resets { *state.oldest_version.get_or_insert(version) } else { u64::MAX })
    }

    /// Masters that began again from nothing count versions from the start, and then all their values look old.
    pub fn note_old_value(&self) {
        self.state.lock().saw_old = true;
    }

    pub fn close(&self) {
        let mut state = self.state.lock();
        (state.is_closed, state.is_reachable) = (true, false);
        self.changed.notify_all();
        drop(state);
        self.store.get().into_iter().for_each(Blocking::close);
    }

    fn monitor(&self) {
        let mut next_report = Instant::now();
        loop {
            match self.store.get() {
                None => self.connect(),
                Some(store) if !self.state.lock().is_reachable => self.probe(store),
                Some(store) => {
                    self.call(store, async |call| self.oldest_version(call).await).ok();
                    if self.state.lock().saw_old {
                        self.probe(store);
                    }
                    if Instant::now() >= next_report {
                        self.report(store);
                        next_report = Instant::now() + REPORT_EVERY;
                    }
                }
            }
            let mut state = self.state.lock();
            if !state.is_closed {
                self.changed.wait_for(&mut state, PROBE_EVERY);
            }
            if state.is_closed {
                drop(state);
                return self.store.get().into_iter().for_each(Blocking::close);
            }
        }
    }

    fn connect(&self) {
        let started = Blocking::start_unless(self.config.client.clone(), || self.state.lock().is_closed);
        let prepared = started.and_then(|store| {
            store.run(async |client| client.prepare(self.config.gpu))?;
            self.store.get_or_init(|| store);
            Ok(())
        });
        let mut state = self.state.lock();
        if let Some(error) = prepared.as_ref().err().filter(|error| state.refusal.as_ref() != Some(error)) {
            tracing::warn!("cannot connect to the store: {error}");
        }
        (state.is_reachable, state.refusal) = (prepared.is_ok() && !state.is_closed, prepared.err());
        self.changed.notify_all();
    }

    fn probe(&self, store: &Blocking) {
        let saw_old = std::mem::take(&mut self.state.lock().saw_old);
        let next = self.call(store, async |call| match saw_old {
            true => next_version(call).await,
            false => call
                .catalog
                .exists(vec!["kv/probe".into()], Touch::Peek, call.deadline)
                .await
                .map(|_| u64::MAX),
        });
        let mut state = self.state.lock();
        state.is_reachable = next.is_ok() && !state.is_closed;
        state.oldest_version = state.oldest_version.map(|oldest| oldest.min(next.unwrap_or(u64::MAX)));
    }

    /// A leader of protocol version 1 takes no reports, which is no failure of the store.
    fn report(&self, store: &Blocking) {
        let activity =
            ModelActivity { model: self.config.model.clone(), counts: self.counts.lock().totals() };
        let kind = self.model.lock().as_ref().and_then(|model| codec::encode(model).ok());
        let reported =
            self.call(store, async |call| call.catalog.report_engine(activity, kind, call.deadline).await);
        if let Err(Error::Unavailable(_)) = reported {
            // The probe spares the next request a timeout.
            self.probe(store);
        }
    }

    fn call<T>(&self, store: &Blocking, work: impl AsyncFnOnce(Call<'_>) -> Result<T>) -> Result<T> {
        store.run(async |client| work(client.begin_within(self.config.lookup_timeout())?).await)
    }
}
