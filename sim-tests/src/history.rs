//! What the clients saw, and the check that one order of their calls explains it.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use parking_lot::Mutex;
use porcupine_rs::{CheckResult, Model, Operation};

use crate::{Failure, determinism};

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
}

#[derive(Debug, Clone, Copy)]
pub struct Event {
    pub call: Call,
    /// Whether the key may vanish by itself, through eviction or the loss of its last replica.
    pub losable: bool,
    /// Whether it may lie on a disk that is away, where `exists` does not see it.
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

/// Everything that a run records.
#[derive(Default)]
pub struct Record(Mutex<State>);

#[derive(Default)]
struct State {
    /// Orders calls and returns. The whole simulation is one thread, so the order is exact.
    clock: i64,
    values: Value,
    /// By key, and then by when they were made.
    calls: BTreeMap<String, BTreeMap<i64, Operation<Register>>>,
    /// What pulls have shown of each step.
    steps: BTreeMap<u64, [u64; 2]>,
    faults: Vec<String>,
    violation: Option<String>,
    trace: DefaultHasher,
}

impl Record {
    /// Adds something, and the time, to the hash that tells runs apart.
    pub fn trace(&self, what: impl Hash) {
        (determinism::elapsed(), what).hash(&mut self.0.lock().trace);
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

    /// Every pull of a step must give the same.
    pub fn pulled(&self, step: u64, rows: [u64; 2]) {
        if self.0.lock().steps.insert(step, rows).is_some_and(|earlier| earlier != rows) {
            self.violation(format!("two pulls of step {step} differ"));
        }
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
        format!(
            "{}; {} calls, {hits} hits, {} steps pulled; trace {:016x}",
            state.faults.join(" "),
            calls().count(),
            state.steps.len(),
            state.trace.finish()
        )
    }

    pub fn check(&self) -> Result<(), Failure> {
        let state = self.0.lock();
        if let Some(violation) = &state.violation {
            return Err(violation.as_str().into());
        }
        for (key, calls) in &state.calls {
            let calls: Vec<_> = calls.values().cloned().collect();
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
