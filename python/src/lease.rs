use pyo3::prelude::*;

#[pyclass(frozen, module = "shardwell._native")]
pub struct Lease(pub shardwell::Lease);

#[pymethods]
impl Lease {
    #[getter]
    fn valid(&self) -> bool {
        self.0.is_valid()
    }

    #[getter]
    fn place(&self) -> (u64, u64) {
        (self.0.address(), self.0.size())
    }
}
