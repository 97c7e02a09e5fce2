//! Endpoints, regions, plans and transfers.

use std::{
    sync::{Mutex, PoisonError},
    time::Duration,
};

use pyo3::{prelude::*, types::PyBytes};
use shardwell::{
    Error,
    direct::{self, Descriptor, Direction, EndpointConfig, Reach, Span},
};

use crate::{
    arguments::{bounded, duration, to_token, to_transport},
    classes::add_class,
    errors::{exception, invalid},
    interrupt::interruptible,
    kv::Fence,
    memory::{self, View, numbers},
};

#[pyclass(frozen, module = "shardwell._native")]
pub struct Endpoint(pub direct::Endpoint);

#[pyclass(frozen, module = "shardwell._native")]
struct Region(direct::Region);

#[pyclass(frozen, module = "shardwell._native")]
#[derive(Default)]
struct Plan(Mutex<direct::Plan>);

#[pyclass(frozen, module = "shardwell._native")]
pub struct Transfer(pub direct::Transfer);

pub fn direction(is_write: bool) -> Direction {
    if is_write { Direction::Write } else { Direction::Read }
}

#[pymethods]
impl Endpoint {
    /// `by_address` is for Mooncake's engine, whose callers name no token and pick the address themselves.
    #[new]
    #[pyo3(signature = (listen, timeout, *, advertise = None, transport = None, rdma_devices = None, token = None, tls = None, insecure = None, by_address = false))]
    #[expect(clippy::too_many_arguments)]
    fn new(
        py: Python<'_>,
        listen: String,
        timeout: f64,
        advertise: Option<String>,
        transport: Option<&str>,
        rdma_devices: Option<String>,
        token: Option<&str>,
        tls: Option<bool>,
        insecure: Option<bool>,
        by_address: bool,
    ) -> PyResult<Self> {
        shardwell_cli::start_library_logging();
        let mut config = EndpointConfig::default();
        (config.listen, config.advertise, config.rdma_devices) = (listen, advertise, rdma_devices);
        (config.is_listed, config.may_stay_local) = (by_address, by_address);
        config.timeout = duration(py, "the timeout", timeout)?;
        config.access.token = to_token(py, token)?;
        (config.access.tls, config.access.insecure) = (tls, insecure);
        config.transport = to_transport(py, transport)?;
        py.detach(|| direct::Endpoint::start(config)).map(Self).map_err(|error| exception(py, &error))
    }

    fn address(&self) -> &str {
        self.0.address()
    }

    fn expose(&self, py: Python<'_>, view: View, peers: &str, is_writable: bool) -> PyResult<Region> {
        let reach = match peers {
            "none" => Reach::Private,
            "read" => Reach::Read,
            "write" => Reach::Write,
            other => return Err(invalid(py, format!("peers is 'none', 'read' or 'write', not {other:?}"))),
        };
        memory::expose(py, &self.0, view, reach, is_writable).map(Region)
    }

    fn submit(
        &self,
        py: Python<'_>,
        plan: &Plan,
        is_write: bool,
        after: Vec<Py<Fence>>,
        timeout: Option<f64>,
    ) -> PyResult<Transfer> {
        let hurried = timeout.map(|seconds| duration(py, "the timeout", seconds)).transpose()?;
        let hurried = hurried.map(|timeout| self.0.with_timeout(timeout));
        let fences = after.iter().map(|fence| fence.get().0.clone()).collect();
        Ok(Transfer(hurried.as_ref().unwrap_or(&self.0).submit(&plan.lock(), direction(is_write), fences)))
    }

    /// `(gpu, shm, rdma, tcp)`
    fn moved(&self) -> (u64, u64, u64, u64) {
        let moved = self.0.moved();
        (moved.gpu, moved.shm, moved.rdma, moved.tcp)
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }
}

#[pymethods]
impl Region {
    fn descriptor<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.0.descriptor().to_bytes())
    }

    fn size(&self) -> u64 {
        self.0.descriptor().size()
    }

    fn release(&self, py: Python<'_>) {
        py.detach(|| self.0.release());
    }
}

impl Plan {
    fn lock(&self) -> std::sync::MutexGuard<'_, direct::Plan> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Plan {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Each of `repeats` is `(count, local stride, remote stride)`.
    fn add(
        &self,
        py: Python<'_>,
        local: &Region,
        remote: &[u8],
        offsets: (i128, i128),
        size: Option<i128>,
        repeats: Vec<(i128, i128, i128)>,
    ) -> PyResult<()> {
        let remote = Descriptor::from_bytes(remote).map_err(|error| exception(py, &error))?;
        let (ours, theirs) = (bounded(py, "an offset", offsets.0)?, bounded(py, "an offset", offsets.1)?);
        let left = (local.size().saturating_sub(ours), remote.size().saturating_sub(theirs));
        let size = match size {
            Some(size) => bounded(py, "a size", size)?,
            None if left.0 == left.1 && left.0 > 0 => left.0,
            None => {
                return Err(invalid(
                    py,
                    format!("the regions have {} and {} bytes left; give a size", left.0, left.1),
                ));
            }
        };
        let mut span = Span::new(ours, theirs, size);
        for (count, ours, theirs) in repeats {
            let strides = (bounded(py, "a local stride", ours)?, bounded(py, "a remote stride", theirs)?);
            span = span.repeat(bounded(py, "a count", count)?, strides.0, strides.1);
        }
        let added = self.lock().add(&local.0, &remote, span).map(drop);
        added.map_err(|error| exception(py, &error))
    }

    fn add_pages(
        &self,
        py: Python<'_>,
        local: &Region,
        remote: &[u8],
        page_size: i128,
        local_pages: &Bound<'_, PyAny>,
        remote_pages: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let remote = Descriptor::from_bytes(remote).map_err(|error| exception(py, &error))?;
        let (ours, theirs, page_size) =
            (numbers(local_pages)?, numbers(remote_pages)?, bounded(py, "page_size", page_size)?);
        if ours.len() != theirs.len() {
            return Err(invalid(
                py,
                format!("{} local pages were given for {} remote ones", ours.len(), theirs.len()),
            ));
        }
        let added =
            self.lock().add_pages(&local.0, &remote, page_size, ours.into_iter().zip(theirs)).map(drop);
        added.map_err(|error| exception(py, &error))
    }

    fn size(&self) -> u64 {
        self.lock().size()
    }
}

#[pymethods]
impl Transfer {
    fn is_done(&self) -> bool {
        self.0.poll().is_some()
    }

    /// The exception that it has ended with, if any.
    fn error(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        Some(exception(py, &self.0.poll()?.err()?).into_value(py).into_any())
    }

    /// Raises its failure. An interruption cancels it, and is raised once it has ended.
    pub fn wait(&self, py: Python<'_>) -> PyResult<()> {
        interruptible(py, |interrupted| {
            loop {
                match self.0.wait_for(Duration::from_millis(100)) {
                    Some(outcome) => return outcome,
                    None if interrupted() => break,
                    None => {}
                }
            }
            self.0.cancel();
            self.0.wait().ok();
            Err(Error::Interrupted)
        })
    }

    /// Waits a moment for it to be done.
    fn linger(&self, py: Python<'_>, milliseconds: u16) {
        py.detach(|| self.0.wait_for(Duration::from_millis(milliseconds.into())));
    }

    fn cancel(&self) {
        self.0.cancel();
    }
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    add_class::<Endpoint>(module)?;
    add_class::<Region>(module)?;
    add_class::<Plan>(module)?;
    add_class::<Transfer>(module)
}
