//! Publishing and pulling versions of models.

use pyo3::prelude::*;
use shardwell::{PublishOptions, Pull, Put, VersionInfo, Which};

use crate::{
    arguments::{PySelection, PyShard, bounded, duration, to_selection, to_shard},
    buffer::Buffer,
    client::Client,
    memory::View,
    reports::{self, TensorReport},
    views::Chain,
};

/// `(model, step, tensors, bytes)`
type Info = (String, u64, u64, u64);
/// `(rank, ranks, keep, replicas, preferred nodes, seconds to wait, run)`
type Options = (i128, i128, i128, i128, Vec<String>, f64, Option<String>);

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

    /// Each is `(name, dtype, shape)`.
    fn tensors(&self) -> Vec<(&str, &'static str, &[u64])> {
        self.0.tensors().map(|(name, spec)| (name, spec.dtype.name(), &spec.shape[..])).collect()
    }

    /// Each item is `(name, selection, chain or None, target)`.
    fn pull(
        &self,
        store: &Client,
        py: Python<'_>,
        items: Vec<(String, PySelection, Option<Py<Chain>>, View)>,
    ) -> PyResult<()> {
        let (wanted, targets): (Vec<_>, Vec<_>) = items
            .into_iter()
            .map(|(name, selection, chain, view)| ((name, selection), (chain, view)))
            .unzip();
        let mut classifier = store.registry.classifier();
        let pulls = wanted.into_iter().zip(&targets).map(|((name, selection), (chain, view))| {
            let pull = Pull::new(name, view.tensor(py, &mut classifier)?).select(to_selection(selection));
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

/// `items` gives a list of `(name, view, shard or None, whether it is this rank's turn or None)`. If that fails, or an item
/// is wrong, the other ranks are told.
#[pyfunction]
fn publish(
    store: &Client,
    py: Python<'_>,
    model: &str,
    step: i128,
    items: &Bound<'_, PyAny>,
    options: Options,
) -> PyResult<()> {
    let (rank, ranks, keep, replicas, preferred, wait, run) = options;
    let (step, mut options) = (bounded(py, "a step", step)?, PublishOptions::default());
    (options.rank, options.ranks) = (bounded(py, "rank", rank)?, bounded(py, "ranks", ranks)?);
    (options.keep, options.replicas) = (bounded(py, "keep", keep)?, bounded(py, "replicas", replicas)?);
    (options.preferred_nodes, options.wait, options.run) = (preferred, duration(py, "wait", wait)?, run);
    let decline = |error: &PyErr| {
        let cause = error.to_string();
        if options.ranks > 1 {
            store.run(py, async |client| client.decline(model, step, &options, cause).await).ok();
        }
    };
    let mut items: Vec<(String, View, Option<PyShard>, Option<bool>)> =
        items.call0().and_then(|items| items.extract()).inspect_err(decline)?;
    let mut classifier = store.registry.classifier();
    let puts = items.iter_mut().map(|(name, view, shard, has_turn)| {
        let shard = shard.take().map(|shard| to_shard(py, shard)).transpose()?.unwrap_or_default();
        let put = Put::shard(&*name, view.tensor(py, &mut classifier)?, shard).origin(view.origin());
        Ok(match has_turn {
            Some(has_turn) => put.replicated(*has_turn),
            None => put,
        })
    });
    let puts = puts.collect::<PyResult<Vec<_>>>().inspect_err(decline)?;
    store.run(py, async |client| client.publish(model, step, &puts, &options).await)
}

#[pyfunction]
fn open_version(
    store: &Client,
    py: Python<'_>,
    model: &str,
    step: Option<i128>,
    after: Option<i128>,
    wait: f64,
) -> PyResult<Version> {
    let which = match (step, after) {
        (Some(step), _) => Which::Step(bounded(py, "a step", step)?),
        (None, Some(after @ 0..)) => Which::After(bounded(py, "a step", after)?),
        (None, _) => Which::Latest,
    };
    let wait = duration(py, "wait", wait)?;
    store.run(py, async |client| client.open_version(model, which, wait).await).map(Version)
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
    module.add_function(wrap_pyfunction!(publish, module)?)?;
    module.add_function(wrap_pyfunction!(open_version, module)?)?;
    module.add_function(wrap_pyfunction!(versions, module)?)?;
    module.add_function(wrap_pyfunction!(remove_versions, module)?)
}
