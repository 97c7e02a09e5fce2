//! Staged writes and leases, and the calls that take them.

use pyo3::prelude::*;
use shardwell::{Fill, Get};

use crate::{
    arguments::{PyKey, PyOptions, bounded, duration},
    client::{Client, Items, with_usable},
    errors::per_item,
    lease::Lease,
    memory::{Value, placed_pieces},
    slices::{Raw, in_slices},
};

/// `(handle, addresses, sizes, offsets)`. One offset in place of a list puts the pieces back to back.
type Placed<'py, T> = (Py<T>, Bound<'py, PyAny>, Bound<'py, PyAny>, Bound<'py, PyAny>);

#[pyclass(frozen, module = "shardwell._native")]
pub struct Staged(shardwell::Staged);

#[pymethods]
impl Staged {
    #[getter]
    fn needed(&self) -> bool {
        self.0.is_needed()
    }

    #[getter]
    fn place(&self) -> (u64, u64) {
        self.0.place()
    }
}

fn staged(handles: &[Py<Staged>]) -> Vec<&shardwell::Staged> {
    handles.iter().map(|handle| &handle.get().0).collect()
}

#[pyfunction]
fn stage<'py>(store: &Client, py: Python<'py>, items: Raw<'py>, mut options: PyOptions) -> Items {
    in_slices(py, &items, store.timeout, |items: Vec<(PyKey, i128)>, slice| {
        let items = items.into_iter().map(|(key, size)| Ok((key.0, bounded(py, "a size", size)?)));
        let (items, options): (Vec<_>, _) = (items.collect::<PyResult<_>>()?, slice.options(&mut options.0));
        let staged = store.run_slice(py, &slice, async |client| client.stage(&items, &options).await)?;
        per_item(py, staged, |staged| Ok(Staged(staged)))
    })
}

/// Each item is `(staged, offset, value)`. A result is a count of bytes.
#[pyfunction]
fn fill<'py>(store: &Client, py: Python<'py>, items: Raw<'py>) -> Items {
    in_slices(py, &items, store.timeout, |items: Vec<(Py<Staged>, i128, Value)>, slice| {
        let mut classifier = store.registry.classifier();
        let fills = items.iter().map(|(staged, offset, value)| {
            let (staged, offset) = (&staged.get().0, bounded(py, "an offset", *offset)?);
            Ok(match value {
                Value::Bytes(bytes) => Fill::bytes(staged, offset, bytes),
                Value::View(view) => Fill::elements(staged, offset, view.tensor(py, &mut classifier)?),
            })
        });
        let fills: Vec<_> = fills.collect::<PyResult<_>>()?;
        per_item(py, store.run_slice(py, &slice, async |client| client.fill(&fills).await)?, Ok)
    })
}

#[pyfunction]
fn fill_addresses<'py>(store: &Client, py: Python<'py>, items: Raw<'py>) -> Items {
    in_slices(py, &items, store.timeout, |items: Vec<Placed<'py, Staged>>, slice| {
        let mut classifier = store.registry.classifier();
        let fills = items.iter().map(|(staged, addresses, sizes, offsets)| {
            Ok(placed_pieces(addresses, sizes, offsets, &mut classifier)?
                .map(|pieces| Fill::ranges(&staged.get().0, pieces)))
        });
        let fill =
            |fills: Vec<Fill<'_>>| store.run_slice(py, &slice, async |client| client.fill(&fills).await);
        per_item(py, with_usable(fills.collect::<PyResult<_>>()?, fill)?, Ok)
    })
}

/// With `pad`, bytes that were never written become zeros.
#[pyfunction]
fn commit(store: &Client, py: Python<'_>, handles: Vec<Py<Staged>>, pad: bool) -> Items {
    let staged = staged(&handles);
    let commit = async |client: &shardwell::Client| {
        if pad {
            client.pad(&staged).await;
        }
        Ok(client.commit(&staged).await)
    };
    per_item(py, store.run(py, commit)?, Ok)
}

#[pyfunction]
fn abort(store: &Client, py: Python<'_>, handles: Vec<Py<Staged>>) -> PyResult<()> {
    store.run(py, async |client| client.abort(&staged(&handles)).await)
}

#[pyfunction]
fn lease(store: &Client, py: Python<'_>, keys: Vec<PyKey>, seconds: Option<f64>) -> Items {
    let ttl = seconds.map(|seconds| duration(py, "a lease's time", seconds)).transpose()?;
    per_item(py, store.run(py, async |client| client.lease(keys, ttl).await)?, |lease| Ok(Lease(lease)))
}

/// A result is a count of bytes.
#[pyfunction]
fn get_leased<'py>(store: &Client, py: Python<'py>, items: Raw<'py>) -> Items {
    in_slices(py, &items, store.timeout, |items: Vec<Placed<'py, Lease>>, slice| {
        let mut classifier = store.registry.classifier();
        let gets = items.iter().map(|(lease, addresses, sizes, offsets)| {
            let (lease, pieces) =
                (&lease.get().0, placed_pieces(addresses, sizes, offsets, &mut classifier)?);
            Ok(pieces.map(|pieces| Get::ranges(lease.key().clone(), pieces).under(lease)))
        });
        let read = |gets| store.read_slice(py, &slice, gets);
        per_item(py, with_usable(gets.collect::<PyResult<_>>()?, read)?, |got| Ok(got.size))
    })
}

#[pyfunction]
fn release(store: &Client, py: Python<'_>, handles: Vec<Py<Lease>>) -> PyResult<()> {
    let leases: Vec<_> = handles.iter().map(|handle| &handle.get().0).collect();
    store.run(py, async |client| client.release(&leases).await)
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::classes::add_class::<Staged>(module)?;
    crate::classes::add_class::<Lease>(module)?;
    module.add_function(wrap_pyfunction!(stage, module)?)?;
    module.add_function(wrap_pyfunction!(fill, module)?)?;
    module.add_function(wrap_pyfunction!(fill_addresses, module)?)?;
    module.add_function(wrap_pyfunction!(commit, module)?)?;
    module.add_function(wrap_pyfunction!(abort, module)?)?;
    module.add_function(wrap_pyfunction!(lease, module)?)?;
    module.add_function(wrap_pyfunction!(get_leased, module)?)?;
    module.add_function(wrap_pyfunction!(release, module)?)?;
    Ok(())
}
