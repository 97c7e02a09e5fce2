//! Direct transfers by bare addresses, for Mooncake's engine.

use pyo3::{prelude::*, types::PyBytes};
use shardwell::{
    Result,
    direct::addresses::{self, Ranges},
};
use shardwell_transport::{GpuWait, Registry};

use crate::{
    direct::{Endpoint, Transfer, direction},
    errors::{exception, invalid},
    memory::{self, numbers},
};

#[pyclass(frozen, module = "shardwell._native")]
pub struct ByAddress(addresses::ByAddress);

impl ByAddress {
    fn run<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&addresses::ByAddress) -> Result<T> + Send,
    ) -> PyResult<T> {
        py.detach(|| call(&self.0)).map_err(|error| exception(py, &error))
    }
}

#[pymethods]
impl ByAddress {
    #[new]
    fn new(py: Python<'_>, endpoint: &Endpoint) -> PyResult<Self> {
        let registry = Registry::new(GpuWait::from_environment().map_err(|cause| invalid(py, cause))?);
        Ok(Self(memory::by_address(endpoint.0.clone(), registry)))
    }

    fn register(&self, py: Python<'_>, address: u64, size: u64) -> PyResult<()> {
        self.run(py, |engine| engine.register(address, size))
    }

    fn unregister(&self, py: Python<'_>, address: u64) -> PyResult<()> {
        self.run(py, |engine| engine.unregister(address))
    }

    fn read_bytes<'py>(&self, py: Python<'py>, address: u64, size: u64) -> PyResult<Bound<'py, PyBytes>> {
        let bytes =
            self.run(py, |engine| engine.with_region(address, |region, at| region.read_bytes(at, size)))?;
        Ok(PyBytes::new(py, &bytes))
    }

    fn write_bytes(&self, py: Python<'_>, address: u64, bytes: &[u8]) -> PyResult<()> {
        self.run(py, |engine| engine.with_region(address, |region, at| region.write_bytes(at, bytes)))
    }

    /// The address and size of each of a peer's regions, the oldest first.
    fn regions(&self, py: Python<'_>, peer: &str) -> PyResult<Vec<(u64, u64)>> {
        self.run(py, |engine| engine.list(peer))
    }

    fn ping(&self, py: Python<'_>, peer: &str) -> PyResult<Transfer> {
        self.0.ping(peer).map(Transfer).map_err(|error| exception(py, &error))
    }

    fn submit(
        &self,
        py: Python<'_>,
        peer: &str,
        is_write: bool,
        local: &Bound<'_, PyAny>,
        remote: &Bound<'_, PyAny>,
        sizes: &Bound<'_, PyAny>,
    ) -> PyResult<Transfer> {
        let ranges = Ranges { local: numbers(local)?, remote: numbers(remote)?, sizes: numbers(sizes)? };
        self.0.submit(peer, direction(is_write), ranges).map(Transfer).map_err(|error| exception(py, &error))
    }
}
