//! Publishing versions of models.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use pyo3::prelude::*;
use shardwell::{DType, Error, PublishOptions, Put, TensorSource};
use shardwell_transport::host::available_memory;

use crate::{
    arguments::{PyShard, bounded, duration, to_shard},
    client::Client,
    errors::{exception, invalid},
    memory::{Kept, View},
};

/// `(rank, ranks, keep, replicas, preferred nodes, seconds to wait, run, delta)`
type Options = (i128, i128, i128, i128, Vec<String>, f64, Option<String>, bool);
/// `(name, shard or None, whether it is this rank's turn or None, the dtype to store or "block_fp8" or None)`
type Label = (String, Option<PyShard>, Option<bool>, Option<String>);

/// One rank's part in one step.
#[pyclass(frozen, module = "shardwell._native")]
pub struct Publisher {
    store: Py<Client>,
    model: String,
    step: u64,
    options: PublishOptions,
    /// With the memory that it borrows, which ends after it.
    started: Mutex<Option<(shardwell::Publication<'static>, Arc<[View]>)>>,
}

fn to_put<'a>(
    py: Python<'_>,
    (name, shard, has_turn, form): Label,
    view: &View,
    tensor: TensorSource<'a>,
) -> PyResult<Put<'a>> {
    let shard = shard.map(|shard| to_shard(py, shard)).transpose()?.unwrap_or_default();
    let put = Put::shard(name, tensor, shard).origin(view.origin());
    let put = match form.as_deref() {
        None => put,
        Some("block_fp8") => put.block_fp8(),
        Some(dtype) => put.converted(dtype.parse::<DType>().map_err(|cause| invalid(py, cause))?),
    };
    Ok(match has_turn {
        Some(has_turn) => put.replicated(has_turn),
        None => put,
    })
}

impl Publisher {
    /// Tells the other ranks that this one cannot do its part.
    fn decline(&self, py: Python<'_>, error: &PyErr) {
        let cause = error.to_string();
        if self.options.ranks > 1 {
            let decline = async |client: &shardwell::Client| {
                client.decline(&self.model, self.step, &self.options, cause).await
            };
            self.store.get().run(py, decline).ok();
        }
    }

    fn puts<'a>(&self, py: Python<'_>, labels: Vec<Label>, views: &'a [View]) -> PyResult<Vec<Put<'a>>> {
        let mut classifier = self.store.get().registry.classifier();
        let put =
            |(label, view): (Label, &'a View)| to_put(py, label, view, view.tensor(py, &mut classifier)?);
        labels.into_iter().zip(views).map(put).collect()
    }
}

/// `items` gives a list of `(label, view)`.
fn call_for_items(items: &Bound<'_, PyAny>) -> PyResult<(Vec<Label>, Vec<View>)> {
    Ok(items.call0()?.extract::<Vec<(Label, View)>>()?.into_iter().unzip())
}

#[pymethods]
impl Publisher {
    #[new]
    fn new(py: Python<'_>, store: Py<Client>, model: String, step: i128, options: Options) -> PyResult<Self> {
        let (rank, ranks, keep, replicas, preferred, wait, run, delta) = options;
        let (step, mut options) = (bounded(py, "a step", step)?, PublishOptions::default());
        (options.rank, options.ranks) = (bounded(py, "rank", rank)?, bounded(py, "ranks", ranks)?);
        (options.keep, options.replicas) = (bounded(py, "keep", keep)?, bounded(py, "replicas", replicas)?);
        (options.preferred_nodes, options.wait) = (preferred, duration(py, "wait", wait)?);
        (options.run, options.delta) = (run, delta);
        Ok(Self { store, model, step, options, started: Mutex::default() })
    }

    /// If `items` fails, or an item is wrong, the other ranks are told.
    fn publish(&self, py: Python<'_>, items: &Bound<'_, PyAny>) -> PyResult<()> {
        let decline = |error: &PyErr| self.decline(py, error);
        let (labels, views) = call_for_items(items).inspect_err(decline)?;
        let puts = self.puts(py, labels, &views).inspect_err(decline)?;
        self.store
            .get()
            .run(py, async |client| client.publish(&self.model, self.step, &puts, &self.options).await)
    }

    fn publish_in_place(&self, py: Python<'_>, items: &Bound<'_, PyAny>) -> PyResult<()> {
        let lend = || {
            let (labels, views) = call_for_items(items)?;
            let Kept { tensors, views } = Kept::tensors(py, views, &self.store.get().registry)?;
            let put = |((label, view), tensor)| to_put(py, label, view, tensor);
            Ok((labels.into_iter().zip(&*views).zip(tensors).map(put).collect::<PyResult<_>>()?, views))
        };
        let (puts, views) = lend().inspect_err(|error| self.decline(py, error))?;
        let publish = async |client: &shardwell::Client| {
            client.publish_in_place(&self.model, self.step, puts, views, &self.options).await
        };
        self.store.get().run(py, publish)
    }

    /// `items` is called again and again, until it gives none.
    fn publish_gradually(&self, py: Python<'_>, items: &Bound<'_, PyAny>) -> PyResult<()> {
        let store = self.store.get();
        let mut draft =
            store.run(py, async |client| client.draft(&self.model, self.step, &self.options).await)?;
        loop {
            let added = call_for_items(items).and_then(|(labels, views)| {
                let puts = self.puts(py, labels, &views)?;
                store.run(py, async |client| {
                    client.resume(&mut draft);
                    draft.add(&puts).await.map(|()| puts.len())
                })
            });
            let failure = match &added {
                Ok(1..) => continue,
                other => other.as_ref().err().map(PyErr::to_string),
            };
            let ended = store.run(py, async |client| {
                client.resume(&mut draft);
                let Some(cause) = failure else { return draft.publish().await };
                draft.abandon(cause).await;
                Ok(())
            });
            return added.and(ended);
        }
    }

    /// `rooms` takes the bytes needed on each GPU, and gives views of bytes.
    fn start(
        &self,
        py: Python<'_>,
        items: &Bound<'_, PyAny>,
        rooms: &Bound<'_, PyAny>,
        host_bytes: Option<i128>,
    ) -> PyResult<()> {
        let (store, decline) = (self.store.get(), |error: &PyErr| self.decline(py, error));
        let (labels, views) = call_for_items(items).inspect_err(decline)?;
        let prepare = || {
            let puts = self.puts(py, labels, &views)?;
            let needs: BTreeMap<_, _> =
                shardwell::Client::snapshot_sizes(&puts).map_err(|error| exception(py, &error))?;
            let host_bytes = host_bytes.map(|bytes| bounded(py, "budget", bytes)).transpose()?;
            let host_bytes = host_bytes.unwrap_or_else(|| available_memory().unwrap_or(0) / 2);
            Ok((puts, Kept::bytes(py, rooms.call1((needs,))?.extract()?, &store.registry)?, host_bytes))
        };
        let (puts, Kept { tensors: rooms, views }, host_bytes) = prepare().inspect_err(decline)?;
        let start = async |client: &shardwell::Client| {
            client.start_publish(&self.model, self.step, &puts, &self.options, rooms, host_bytes).await
        };
        *self.started.lock() = Some((store.run(py, start)?, views));
        Ok(())
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        let started = self.started.lock().take();
        let (publication, _rooms) = started.ok_or_else(|| exception(py, &Error::Closed))?;
        self.store.get().run(py, async |client| client.finish_publish(publication).await)
    }
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::classes::add_class::<Publisher>(module)
}
