//! What the clients saw, and the check that one order of their calls explains it.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use parking_lot::Mutex;
use porcupine_rs::{CheckResult, Model, Operation};

use crate::{determinism, failure::Failure};

/// Names one write's value.
pub type Value = u32;

/// A call with its answer. `None` is the answer of a change that may or may not take effect.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Call {
    Put { value: Value, stored: Option<bool> },
    Upsert { value: Value, done: bool },
    Remove { existed: Option<bool> },
    Get(Option<Value>),
    Exists(bool),
}

impl Call {
    fn is_answered(&self) -> bool {
        !matches!(
            self,
            Call::Put { stored: None, .. }
                | Call::Upsert { done: false, .. }
                | Call::Remove { existed: None }
        )
    }

    /// The same call without its answer, unless it changes nothing.
    fn unanswered(self) -> Option<Self> {
        match self {
            Call::Put { value, .. } => Some(Call::Put { value, stored: None }),
            Call::Upsert { value, .. } => Some(Call::Upsert { value, done: false }),
            Call::Remove { .. } => Some(Call::Remove { existed: None }),
            Call::Get(_) | Call::Exists(_) => None,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Event {
    pub call: Call,
    /// Whether the key may vanish by itself, through eviction or the loss of its last replica.
    pub losable: bool,
    /// Whether it may lie on a node that is away, where `exists` does not see it.
    pub may_be_away: bool,
}

/// One key.
#[derive(Debug, Clone)]
struct Register;

impl Model for Register {
    type State = Option<Value>;
    type Op = Event;
    type Metadata = ();

    fn init() -> Option<Value> {
        None
    }

    fn step(state: &Option<Value>, event: &Event) -> (bool, Option<Value>) {
        let (present, may_be_absent) = (state.is_some(), state.is_none() || event.losable);
        match event.call {
            Call::Put { value, stored: Some(true) } => (may_be_absent, Some(value)),
            Call::Put { value, stored: None } => (true, if may_be_absent { Some(value) } else { *state }),
            Call::Put { stored: Some(false), .. } | Call::Exists(true) => (present, *state),
            Call::Upsert { value, .. } => (true, Some(value)),
            Call::Remove { existed: Some(true) } => (present, None),
            Call::Remove { existed: None } => (true, None),
            Call::Exists(false) if event.may_be_away => (true, *state),
            Call::Remove { existed: Some(false) } | Call::Exists(false) | Call::Get(None) => {
                (may_be_absent, None)
            }
            Call::Get(value) => (*state == value, *state),
        }
    }
}

/// The time that a power cut took back.
#[derive(Debug, Clone, Copy)]
struct Rollback {
    /// What was answered before this was synced.
    maybe_synced: i64,
    /// Nothing that began after this was.
    stalled: i64,
    cut: i64,
}

impl Rollback {
    fn overlaps(self, began: i64, ended: i64) -> bool {
        began < self.cut && ended > self.maybe_synced
    }

    /// What a call still says about its key.
    fn apply(self, call: Operation<Register>) -> Option<Operation<Register>> {
        if !self.overlaps(call.call_time, call.return_time) {
            return Some(call);
        }
        let is_lost = call.call_time > self.stalled && call.return_time < self.cut;
        let op = Event { call: call.op.call.unanswered().filter(|_| !is_lost)?, ..call.op };
        Some(Operation { op, return_time: i64::MAX, ..call })
    }
}

/// What one pull showed.
struct Pulled {
    step: u64,
    edition: u64,
    rows: [u64; 2],
    began: i64,
    ended: i64,
}

/// Everything that a run records.
#[derive(Default)]
pub struct Record(Mutex<State>);

#[derive(Default)]
struct State {
    /// Orders calls and returns. Only one thread of the simulation runs at a time, so the order is exact.
    clock: i64,
    values: Value,
    /// By key, and then by when they were made.
    calls: BTreeMap<String, BTreeMap<i64, Operation<Register>>>,
    pulls: Vec<Pulled>,
    trained: BTreeSet<Vec<u64>>,
    rollback: Option<Rollback>,
    /// How often something happened that a run is meant to reach.
    counts: BTreeMap<&'static str, usize>,
    faults: Vec<String>,
    violation: Option<String>,
    trace: DefaultHasher,
}

impl Record {
    /// Adds something, and the time, to the hash that tells runs apart.
    pub fn trace(&self, what: impl Hash) {
        (determinism::elapsed(), what).hash(&mut self.0.lock().trace);
    }

    pub fn trace_digest(&self) -> u64 {
        self.0.lock().trace.finish()
    }

    pub fn new_value(&self) -> Value {
        let state = &mut *self.0.lock();
        state.values += 1;
        state.values
    }

    /// Records a call as unanswered, which it stays if its client crashes. Returns its name for `answer`.
    pub fn begin(&self, key: &str, event: Option<Event>) -> i64 {
        let began = self.now();
        self.0.lock().set(key, began, i64::MAX, event);
        began
    }

    /// A moment after everything that has been recorded.
    pub fn now(&self) -> i64 {
        let state = &mut *self.0.lock();
        state.clock += 1;
        state.clock
    }

    /// `None` says that the call had no effect and showed nothing.
    pub fn answer(&self, key: &str, began: i64, ended: i64, event: Option<Event>) {
        tracing::debug!("{key}: call {began} gave {:?}", event.map(|event| event.call));
        self.trace((key, event.map(|event| event.call)));
        self.0.lock().set(key, began, ended, event);
    }

    /// Notes a state of one rank's weights.
    pub fn trained(&self, row: Vec<u64>) {
        self.0.lock().trained.insert(row);
    }

    pub fn was_trained(&self, row: &[u64]) -> bool {
        self.0.lock().trained.contains(row)
    }

    pub fn pulled(&self, (step, edition): (u64, u64), rows: [u64; 2], began: i64) {
        let ended = self.now();
        self.0.lock().pulls.push(Pulled { step, edition, rows, began, ended });
    }

    /// Says that the power was cut now.
    pub fn roll_back(&self, maybe_synced: i64, stalled: i64) {
        let cut = self.now();
        self.0.lock().rollback = Some(Rollback { maybe_synced, stalled, cut });
    }

    pub fn count(&self, what: &'static str, amount: usize) {
        *self.0.lock().counts.entry(what).or_default() += amount;
    }

    pub fn fault(&self, name: String) {
        self.0.lock().faults.push(name);
    }

    pub fn violation(&self, what: String) {
        self.0.lock().violation.get_or_insert(format!("at {:?}: {what}", determinism::elapsed()));
    }

    pub fn summary(&self) -> String {
        let state = self.0.lock();
        let calls = || state.calls.values().flat_map(BTreeMap::values);
        let hits = calls().filter(|call| matches!(call.op.call, Call::Get(Some(_)))).count();
        let counts: String = state.counts.iter().map(|(what, count)| format!(", {count} {what}")).collect();
        format!(
            "{}; {} calls, {hits} hits, {} steps pulled{counts}; trace {:016x}",
            state.faults.join(" "),
            calls().count(),
            BTreeSet::from_iter(state.pulls.iter().map(|pull| pull.step)).len(),
            state.trace.finish()
        )
    }

    pub fn check(&self) -> Result<(), Failure> {
        let state = self.0.lock();
        if let Some(violation) = &state.violation {
            return Err(violation.as_str().into());
        }
        let mut steps = BTreeMap::new();
        for Pulled { step, edition, rows, began, ended } in &state.pulls {
            let is_taken_back = state.rollback.is_some_and(|rollback| rollback.overlaps(*began, *ended));
            if !is_taken_back && steps.insert((step, edition), rows).is_some_and(|earlier| earlier != rows) {
                return Err(format!("two pulls of step {step} differ").into());
            }
        }
        for (key, calls) in &state.calls {
            let surviving = |call| match state.rollback {
                Some(rollback) => rollback.apply(call),
                None => Some(call),
            };
            let calls: Vec<_> = calls.values().cloned().filter_map(surviving).collect();
            match porcupine_rs::check_operations_timeout(&calls, Duration::from_secs(120)) {
                CheckResult::Ok => {}
                CheckResult::Illegal => {
                    return Err(format!("the history of key {key} is not linearizable").into());
                }
                _ => return Err(format!("the history of key {key} took too long to check").into()),
            }
        }
        Ok(())
    }
}

impl State {
    fn set(&mut self, key: &str, call_time: i64, ended: i64, event: Option<Event>) {
        let calls = self.calls.entry(key.into()).or_default();
        let Some(op) = event else {
            calls.remove(&call_time);
            return;
        };
        let return_time = if op.call.is_answered() { ended } else { i64::MAX };
        calls.insert(call_time, Operation { client_id: None, call_time, return_time, op, metadata: None });
    }
}
