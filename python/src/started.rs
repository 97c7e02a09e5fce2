use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::{exception, invalid};

#[pyclass(frozen, module = "shardwell._native")]
pub struct StartedPut(Mutex<Option<shardwell::StartedPut>>);

impl From<shardwell::StartedPut> for StartedPut {
    fn from(put: shardwell::StartedPut) -> Self {
        Self(Mutex::new(Some(put)))
    }
}

#[pymethods]
impl StartedPut {
    /// Most puts end with the one before, and then keep the GIL.
    fn wait(&self, py: Python<'_>) -> PyResult<bool> {
        let mut put = self.0.lock().take().ok_or_else(|| invalid(py, "a started put has only one result"))?;
        let ended = futures::FutureExt::now_or_never(&mut put);
        ended
            .unwrap_or_else(|| py.detach(|| futures::executor::block_on(put)))
            .map_err(|error| exception(py, &error))
    }
}
