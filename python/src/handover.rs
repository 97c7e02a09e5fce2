//! The calls behind a connector's prefill and decode roles.

use std::sync::Arc;

use pyo3::{prelude::*, pybacked::PyBackedBytes};
use shardwell::direct::{
    Reach,
    handover::{self, KvLayer, NewPart, Wanted},
};

use crate::{
    arguments::duration,
    classes::add_class,
    direct::{Endpoint, Transfer},
    errors::exception,
    kv::Fence,
    memory::{self, View},
};

/// `(identity, table, buffer, offset, shape, strides)`
type PyLayer = (String, usize, usize, u64, [u64; 4], [u64; 4]);
/// `(address, name, digest, tables, whether it is due)`
type PyWanted = (String, String, PyBackedBytes, Vec<Vec<i64>>, bool);

#[pyclass(frozen, module = "shardwell._native")]
struct PagedCache(Arc<handover::PagedCache>);

#[pyclass(frozen, module = "shardwell._native")]
struct Producer(handover::Producer);

#[pyclass(frozen, module = "shardwell._native")]
struct OfferedPart(handover::Part);

#[pymethods]
impl PagedCache {
    #[new]
    fn new(
        py: Python<'_>,
        endpoint: &Endpoint,
        buffers: Vec<View>,
        layers: Vec<PyLayer>,
        ranks: (u64, u64),
        is_offered: bool,
    ) -> PyResult<Self> {
        let reach = if is_offered { Reach::Read } else { Reach::Private };
        let regions = buffers.into_iter().map(|view| memory::expose(py, &endpoint.0, view, reach, true));
        let layer = |(identity, table, region, offset, shape, strides)| KvLayer {
            identity,
            table,
            region,
            offset,
            shape,
            strides,
        };
        let layers = layers.into_iter().map(layer).collect();
        let cache = handover::PagedCache::new(regions.collect::<PyResult<_>>()?, layers, ranks.0, ranks.1);
        cache.map(|cache| Self(Arc::new(cache))).map_err(|error| exception(py, &error))
    }

    fn release(&self, py: Python<'_>) {
        py.detach(|| self.0.release());
    }
}

#[pymethods]
impl Producer {
    #[new]
    fn new(py: Python<'_>, endpoint: &Endpoint, patience: f64) -> PyResult<Self> {
        let producer = handover::Producer::start(&endpoint.0, duration(py, "handover_timeout", patience)?);
        producer.map(Self).map_err(|error| exception(py, &error))
    }

    fn set_workers(&self, addresses: Vec<String>) {
        self.0.set_workers(addresses);
    }

    fn set_cache(&self, cache: Option<&PagedCache>) {
        self.0.set_cache(cache.map(|cache| &*cache.0));
    }

    /// `None` if there are too many offers.
    fn offer(
        &self,
        name: String,
        digest: Option<&[u8]>,
        tables: Vec<Vec<i64>>,
        is_last: bool,
    ) -> Option<OfferedPart> {
        self.0.offer(NewPart { name, digest: digest.map(Into::into), tables, is_last }).ok().map(OfferedPart)
    }

    fn computed(&self, parts: Vec<Py<OfferedPart>>, layer: Option<usize>, fence: Option<&Fence>) {
        let parts = parts.iter().map(|part| part.get().0.clone()).collect();
        self.0.computed(parts, layer, fence.map(|fence| fence.0.clone()));
    }

    fn withdraw(&self, name: &str) {
        self.0.withdraw(name);
    }

    fn withdraw_all(&self) {
        self.0.withdraw_all();
    }
}

#[pymethods]
impl OfferedPart {
    fn is_over(&self) -> bool {
        self.0.is_over()
    }
}

#[pyfunction]
fn take_handover(
    py: Python<'_>,
    endpoint: &Endpoint,
    cache: Option<&PagedCache>,
    wanted: PyWanted,
    readers: (u32, u32),
    patience: f64,
) -> PyResult<Transfer> {
    let patience = duration(py, "handover_timeout", patience)?;
    let ((address, name, digest, tables, is_due), (reader, readers)) = (wanted, readers);
    let wanted = Wanted { address, name, digest: digest.to_vec(), tables, reader, readers, is_due, patience };
    Ok(Transfer(handover::take(&endpoint.0, cache.map(|cache| cache.0.clone()), wanted)))
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(take_handover, module)?)?;
    add_class::<PagedCache>(module)?;
    add_class::<Producer>(module)?;
    add_class::<OfferedPart>(module)
}
