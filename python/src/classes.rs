use pyo3::prelude::*;

pub fn add_class<T: pyo3::PyClass>(module: &Bound<'_, PyModule>) -> PyResult<()> {
    const { assert!(align_of::<T>() <= 16, "Python aligns its objects to 16 bytes; box the field") };
    module.add_class::<T>()
}
