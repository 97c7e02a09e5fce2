//! The calls behind a plug-in whose host packs KV into objects of its own.

use pyo3::{prelude::*, pybacked::PyBackedBytes};
use shardwell::offload::{self, PackedObjects};
use shardwell_transport::Registry;

use crate::{
    arguments::duration,
    errors::exception,
    kv::KvJob,
    memory::{Kept, View},
    offload::Offload,
};

#[pyclass(frozen, module = "shardwell._native")]
pub struct ObjectCalls(offload::ObjectCalls);

fn to_objects(py: Python<'_>, names: &[PyBackedBytes], views: Vec<View>) -> PyResult<PackedObjects> {
    let Kept { tensors, views } = Kept::bytes(py, views, &Registry::default())?;
    PackedObjects::new(names, tensors, views).map_err(|error| exception(py, &error))
}

#[pymethods]
impl ObjectCalls {
    #[new]
    fn new(offload: &Offload) -> Self {
        Self(offload::ObjectCalls::new(offload.0.clone()))
    }

    fn lookup(&self, id: u64, names: Vec<PyBackedBytes>) -> KvJob {
        KvJob(self.0.lookup(id, &names))
    }

    fn load(&self, py: Python<'_>, id: u64, names: Vec<PyBackedBytes>, views: Vec<View>) -> PyResult<KvJob> {
        Ok(KvJob(self.0.load(id, to_objects(py, &names, views)?)))
    }

    fn save(&self, py: Python<'_>, id: u64, names: Vec<PyBackedBytes>, views: Vec<View>) -> PyResult<KvJob> {
        Ok(KvJob(self.0.save(id, to_objects(py, &names, views)?)))
    }

    fn next_ended(&self, py: Python<'_>, patience: f64) -> PyResult<Option<u64>> {
        let patience = duration(py, "patience", patience)?;
        Ok(py.detach(|| self.0.next_ended(patience)))
    }
}
