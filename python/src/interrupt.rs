//! Lets Ctrl-C, or the cancellation of an asyncio task, end a call that is waiting.

use std::{
    cell::RefCell,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use pyo3::prelude::*;

use crate::errors::exception;

thread_local! {
    static CANCELLED: RefCell<Option<Arc<AtomicBool>>> = const { RefCell::new(None) };
}

/// A switch that another thread can throw.
#[pyclass(frozen, module = "shardwell._native")]
#[derive(Default)]
pub struct Cancellation(Arc<AtomicBool>);

#[pymethods]
impl Cancellation {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn cancel(&self) {
        self.0.store(true, Relaxed);
    }

    /// Calls `function`, whose calls of a store give up once this is cancelled.
    fn run<'py>(&self, function: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let outer = CANCELLED.replace(Some(self.0.clone()));
        let result = function.call0();
        CANCELLED.set(outer);
        result
    }
}

/// Runs `work` without the GIL. The check that it is given runs Python's signal handlers.
pub fn interruptible<T: Send>(
    py: Python<'_>,
    work: impl FnOnce(&mut dyn FnMut() -> bool) -> shardwell::Result<T> + Send,
) -> PyResult<T> {
    let mut raised = None;
    let result = py.detach(|| {
        work(&mut || {
            raised = Python::try_attach(|py| py.check_signals().err()).flatten();
            raised.is_some()
                || CANCELLED.with_borrow(|switch| switch.iter().any(|switch| switch.load(Relaxed)))
        })
    });
    result.map_err(|error| raised.unwrap_or_else(|| exception(py, &error)))
}
