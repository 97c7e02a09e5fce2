//! Listing and pulling versions of models.

use pyo3::prelude::*;
use shardwell::{Pull, VersionInfo, Which};

use crate::{
    arguments::{PySelection, bounded, duration, to_selection},
    buffer::Buffer,
    client::Client,
    memory::View,
    reports::{self, TensorReport},
    views::Chain,
};

/// `(model, step, tensors, bytes)`
type Info = (String, u64, u64, u64);
/// `(name, selection, chain or None, target, whether blocks of FP8 are involved, their scales or None)`
type Item = (String, PySelection, Option<Py<Chain>>, View, bool, Option<View>);

fn info(info: &VersionInfo) -> Info {
    (info.model.clone(), info.step, info.tensors, info.bytes)
}

#[pyclass(frozen, module = "shardwell._native")]
pub struct Version(shardwell::Version);

#[pymethods]
impl Version {
    fn info(&self) -> Info {
        info(self.0.info())
    }

    fn id(&self) -> u64 {
        self.0.id()
    }

    /// Each is `(name, dtype, shape)`.
    fn tensors(&self) -> Vec<(&str, &'static str, &[u64])> {
        self.0.tensors().map(|(name, spec)| (name, spec.dtype.name(), &spec.shape[..])).collect()
    }

    fn pull(&self, store: &Client, py: Python<'_>, items: Vec<Item>) -> PyResult<()> {
        let (wanted, targets): (Vec<_>, Vec<_>) = items
            .into_iter()
            .map(|(name, selection, chain, view, is_fp8, scales)| {
                ((name, selection), (chain, view, is_fp8, scales))
            })
            .unzip();
        let mut classifier = store.registry.classifier();
        let pulls =
            wanted.into_iter().zip(&targets).map(|((name, selection), (chain, view, is_fp8, scales))| {
                let pull = Pull::new(name, view.tensor(py, &mut classifier)?).select(to_selection(selection));
                let pull = match scales {
                    Some(scales) => pull.block_fp8(scales.tensor(py, &mut classifier)?),
                    None if *is_fp8 => pull.dequantized(),
                    None => pull,
                };
                Ok(pull.view(chain.as_ref().map_or(&[], |chain| &chain.get().0)))
            });
        let pulls: Vec<_> = pulls.collect::<PyResult<_>>()?;
        store.run(py, async |client| client.pull(&self.0, &pulls).await)
    }

    fn get(
        &self,
        store: &Client,
        py: Python<'_>,
        name: &str,
        selection: PySelection,
    ) -> PyResult<TensorReport> {
        let tensor =
            store.run(py, async |client| client.pull_tensor(&self.0, name, to_selection(selection)).await)?;
        Ok(reports::tensor(tensor.info, Some(Buffer::from(tensor.data))))
    }

    fn release(&self, store: &Client, py: Python<'_>) -> PyResult<()> {
        store.run(py, async |client| {
            client.release_version(&self.0).await;
            Ok(())
        })
    }
}

#[pyfunction]
fn open_version(
    store: &Client,
    py: Python<'_>,
    model: &str,
    step: Option<i128>,
    after: Option<i128>,
    wait: f64,
    relay: bool,
) -> PyResult<Version> {
    let which = match (step, after) {
        (Some(step), _) => Which::Step(bounded(py, "a step", step)?),
        (None, Some(after @ 0..)) => Which::After(bounded(py, "a step", after)?),
        (None, _) => Which::Latest,
    };
    let wait = duration(py, "wait", wait)?;
    let version = store.run(py, async |client| client.open_version(model, which, wait).await)?;
    Ok(Version(if relay { version } else { version.without_relays() }))
}

#[pyfunction]
fn versions(store: &Client, py: Python<'_>, model: Option<&str>) -> PyResult<Vec<Info>> {
    Ok(store.run(py, async |client| client.versions(model).await)?.iter().map(info).collect())
}

#[pyfunction]
fn remove_versions(store: &Client, py: Python<'_>, model: &str, step: Option<i128>) -> PyResult<u64> {
    let step = step.map(|step| bounded(py, "a step", step)).transpose()?;
    store.run(py, async |client| client.remove_versions(model, step).await)
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::classes::add_class::<Version>(module)?;
    module.add_function(wrap_pyfunction!(open_version, module)?)?;
    module.add_function(wrap_pyfunction!(versions, module)?)?;
    module.add_function(wrap_pyfunction!(remove_versions, module)?)
}
