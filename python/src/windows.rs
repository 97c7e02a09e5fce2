//! Pools of registered buffers.

use std::sync::Arc;

use pyo3::prelude::*;
use shardwell::Error;
use shardwell_transport::window::{self, Limits, Stats, UNIQUE_ID_BYTES, Window, WindowError};

use crate::{
    arguments::bounded,
    errors::{exception, invalid, named},
};

/// `(address, number, size, token)`
type PyWindow = (u64, u64, u64, u64);
/// `(GPU, rank, ranks, unique id)`
type Nccl<'a> = (i128, i128, i128, &'a [u8]);

fn describe(Window { address, number, size, token }: Window) -> PyWindow {
    (address, number, size, token)
}

/// Runs without the GIL, since NCCL waits for the other ranks.
fn call<T: Send>(py: Python<'_>, call: impl FnOnce() -> Result<T, WindowError> + Send) -> PyResult<T> {
    py.detach(call).map_err(|error| match error {
        WindowError::Invalid(cause) => invalid(py, cause),
        WindowError::Full(cause) => exception(py, &Error::NoSpace(cause)),
        WindowError::Closed => named(py, "ClosedError", error.to_string()),
        WindowError::Transfer(_) => named(py, "ShardwellError", error.to_string()),
    })
}

#[pyclass(frozen, module = "shardwell._native")]
struct Comm(window::Comm);

#[pyclass(frozen, module = "shardwell._native")]
struct Lent(Arc<window::Lent>);

#[pymethods]
impl Lent {
    fn window(&self) -> PyWindow {
        describe(self.0.window())
    }
}

#[pymethods]
impl Comm {
    #[new]
    fn new(
        py: Python<'_>,
        nccl: Option<Nccl<'_>>,
        bytes: Option<i128>,
        oversize: Option<i128>,
    ) -> PyResult<Self> {
        shardwell_cli::start_library_logging();
        let limit = |what, number: Option<i128>| number.map(|number| bounded(py, what, number)).transpose();
        let limits = Limits { bytes: limit("max_bytes", bytes)?, oversize: limit("max_oversize", oversize)? };
        let Some((ordinal, rank, ranks, id)) = nccl else { return Ok(Self(window::Comm::host(limits))) };
        let id =
            id.try_into().map_err(|_| invalid(py, format!("a unique id has {UNIQUE_ID_BYTES} bytes")))?;
        let (ordinal, place) = (
            bounded(py, "a GPU's number", ordinal)?,
            (bounded(py, "rank", rank)?, bounded(py, "ranks", ranks)?),
        );
        call(py, || window::Comm::nccl(ordinal, place, id, limits)).map(Self)
    }

    fn split(&self, py: Python<'_>, colour: i128, key: i128) -> PyResult<Self> {
        let (colour, key) = (bounded(py, "a colour", colour)?, bounded(py, "a key", key)?);
        call(py, || self.0.split(colour, key)).map(Self)
    }

    fn id(&self) -> u64 {
        self.0.id()
    }

    fn nccl_handle(&self, py: Python<'_>) -> Option<u64> {
        py.detach(|| self.0.nccl_handle())
    }

    fn request(&self, py: Python<'_>, size: i128, capturing: bool) -> PyResult<Option<Lent>> {
        let size = bounded(py, "a buffer's size", size)?;
        Ok(call(py, || self.0.request(size, capturing))?.map(Lent))
    }

    fn capture(&self, lent: &Lent) {
        self.0.capture(&lent.0);
    }

    fn release_captured(&self) {
        self.0.release_captured();
    }

    fn search(&self, py: Python<'_>, address: i128) -> Option<PyWindow> {
        py.detach(|| self.0.search(address.try_into().ok()?)).map(describe)
    }

    fn trim(&self, py: Python<'_>, bytes: i128) -> PyResult<()> {
        let bytes = bounded(py, "the bytes to keep", bytes)?;
        py.detach(|| self.0.trim(bytes));
        Ok(())
    }

    fn stats(&self, py: Python<'_>) -> (usize, usize, usize, u64) {
        let Stats { resources, buffers, in_use, bytes } = py.detach(|| self.0.stats());
        (resources, buffers, in_use, bytes)
    }

    fn on_cleanup(&self, py: Python<'_>, name: String, callback: Py<PyAny>) -> PyResult<()> {
        let cleanup =
            move || Python::attach(|py| callback.call0(py).map(drop).map_err(|error| error.to_string()));
        call(py, || self.0.on_cleanup(name, Box::new(cleanup)))
    }

    fn clean_up(&self, py: Python<'_>) {
        py.detach(|| self.0.clean_up());
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }
}

#[pyfunction]
fn nccl_unique_id(py: Python<'_>) -> PyResult<Vec<u8>> {
    call(py, || Ok(window::unique_id()?.into()))
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::classes::add_class::<Comm>(module)?;
    crate::classes::add_class::<Lent>(module)?;
    module.add_function(wrap_pyfunction!(nccl_unique_id, module)?)
}
