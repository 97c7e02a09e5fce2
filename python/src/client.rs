//! The batch calls. Each converts its arguments, and then runs without the GIL.

use std::time::Duration;

use pyo3::{prelude::*, pybacked::PyBackedBytes, types::PyBytes};
use shardwell::{Blocking, Config, Error, Get, Got, Put, PutOptions, Removal, Result};
use shardwell_transport::{Access, Plan, ReadOnly, Registry, Writable};

use crate::{
    arguments::{PyKey, PyOptions, PySelection, PyShard, bounded, key_text, to_selection, to_shard},
    buffer::{Buffer, to_bytes},
    errors::{exception, invalid, per_item},
    memory::{Value, View, pieces},
    reports,
};

type Items = PyResult<Vec<Py<PyAny>>>;

#[pyclass(frozen, module = "shardwell._native")]
pub struct Client {
    store: Blocking,
    registry: Registry,
}

/// Runs `work` without the GIL. The check that it is given runs Python's signal handlers.
fn interruptible<T: Send>(
    py: Python<'_>,
    work: impl FnOnce(&mut dyn FnMut() -> bool) -> Result<T> + Send,
) -> PyResult<T> {
    let mut raised = None;
    let result = py.detach(|| {
        work(&mut || {
            raised = Python::try_attach(|py| py.check_signals().err()).flatten();
            raised.is_some()
        })
    });
    result.map_err(|error| raised.unwrap_or_else(|| exception(py, &error)))
}

/// Runs a batch call on the usable items, and puts the refusals back among its results.
fn with_usable<I, T>(
    items: Vec<Result<I>>,
    call: impl FnOnce(Vec<I>) -> PyResult<Vec<Result<T>>>,
) -> PyResult<Vec<Result<T>>> {
    let refusals: Vec<_> = items.iter().map(|item| item.as_ref().err().cloned()).collect();
    let mut results = call(items.into_iter().flatten().collect())?.into_iter();
    Ok(refusals.into_iter().filter_map(|refusal| refusal.map(Err).or_else(|| results.next())).collect())
}

fn removal(spare_leased: bool) -> Removal {
    if spare_leased { Removal::UnlessLeased } else { Removal::Always }
}

impl Client {
    fn run<T: Send>(
        &self,
        py: Python<'_>,
        calls: impl AsyncFnOnce(&shardwell::Client) -> Result<T> + Send,
    ) -> PyResult<T> {
        interruptible(py, |interrupted| self.store.run_unless(calls, interrupted))
    }

    fn write(&self, py: Python<'_>, puts: Vec<Put<'_>>, options: &PutOptions) -> PyResult<Vec<Result<bool>>> {
        self.run(py, async move |client| Ok(client.write(&puts, options).await))
    }

    fn read(&self, py: Python<'_>, mut gets: Vec<Get<'_>>) -> PyResult<Vec<Result<Got>>> {
        self.run(py, async move |client| Ok(client.read(&mut gets).await))
    }

    /// Copies between `bytes` and a view, which may be on a GPU.
    fn exchange<A: Access>(&self, py: Python<'_>, view: &View, bytes: &mut [u8]) -> PyResult<()> {
        let mut plan = Plan::<A>::default();
        let memory = view.bytes(py, &mut self.registry.classifier())?;
        plan.push_pieces(&[memory], 0..bytes.len() as u64).map_err(|cause| invalid(py, cause))?;
        self.run(py, async |client| client.run_on_bytes(bytes, &plan))
    }
}

#[pymethods]
impl Client {
    #[new]
    fn new(
        py: Python<'_>,
        masters: Option<String>,
        memory: i128,
        listen: Option<String>,
        name: Option<String>,
        timeout: f64,
        transport: Option<&str>,
    ) -> PyResult<Self> {
        shardwell_cli::start_logging("warn");
        let mut config = Config::embedded(bounded(py, "the memory to lend", memory)?);
        (config.masters, config.name, config.listen) = (masters, name, listen.unwrap_or(config.listen));
        config.timeout = match Duration::try_from_secs_f64(timeout) {
            Ok(timeout) => timeout,
            Err(_) if timeout > 0.0 => Duration::MAX,
            Err(_) => return Err(invalid(py, format!("the timeout cannot be {timeout}"))),
        };
        config.transport =
            transport.map(str::parse).transpose().map_err(|error: Error| exception(py, &error))?;
        let store = interruptible(py, |interrupted| Blocking::start_unless(config, interrupted))?;
        Ok(Self { store, registry: Registry::default() })
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.store.close());
    }

    fn put_bytes(&self, py: Python<'_>, items: Vec<(PyKey, Value)>, options: PyOptions) -> Items {
        let mut classifier = self.registry.classifier();
        let puts = items.iter().map(|(PyKey(key), value)| match value {
            Value::Bytes(bytes) => Ok(Put::bytes(key.clone(), bytes)),
            Value::View(view) => Ok(Put::elements(key.clone(), view.tensor(py, &mut classifier)?)),
        });
        per_item(py, self.write(py, puts.collect::<PyResult<_>>()?, &options.0)?, Ok)
    }

    /// Each item is `(key, view, shard or None, header, joins)`.
    fn put_tensors(
        &self,
        py: Python<'_>,
        mut items: Vec<(PyKey, View, Option<PyShard>, PyBackedBytes, bool)>,
        options: PyOptions,
    ) -> Items {
        let mut classifier = self.registry.classifier();
        let puts = items.iter_mut().map(|(PyKey(key), view, shard, header, joins)| {
            let shard = shard.take().map(|shard| to_shard(py, shard)).transpose()?.unwrap_or_default();
            let put = Put::shard(key.clone(), view.tensor(py, &mut classifier)?, shard)
                .origin(view.origin())
                .header(header);
            Ok(if *joins { put } else { put.standalone() })
        });
        per_item(py, self.write(py, puts.collect::<PyResult<_>>()?, &options.0)?, Ok)
    }

    /// Each item is `(key, addresses, sizes)`.
    fn put_addresses(
        &self,
        py: Python<'_>,
        items: Vec<(PyKey, Bound<'_, PyAny>, Bound<'_, PyAny>)>,
        options: PyOptions,
    ) -> Items {
        let mut classifier = self.registry.classifier();
        let puts = items.into_iter().map(|(key, addresses, sizes)| {
            Ok(pieces(&addresses, &sizes, &mut classifier)?.map(|pieces| Put::pieces(key, pieces)))
        });
        per_item(
            py,
            with_usable(puts.collect::<PyResult<_>>()?, |puts| self.write(py, puts, &options.0))?,
            Ok,
        )
    }

    /// Each item is `(key, start, stop, target or None)`. A result is `bytes`, or a count if it has a target.
    fn get_bytes(&self, py: Python<'_>, items: Vec<(PyKey, i128, Option<i128>, Option<View>)>) -> Items {
        let mut classifier = self.registry.classifier();
        let gets = items.iter().map(|(PyKey(key), start, stop, target)| {
            let (key, start) = (key.clone(), bounded::<u64>(py, "start", *start)?);
            let get = match stop {
                Some(stop) => Get::range(key, start..bounded(py, "stop", *stop)?),
                None => Get::range(key, start..),
            };
            Ok(match target {
                Some(target) => get.into_pieces(vec![target.bytes(py, &mut classifier)?]),
                None => get,
            })
        });
        per_item(py, self.read(py, gets.collect::<PyResult<_>>()?)?, |got| match got.buffer {
            Some(buffer) => to_bytes(py, &buffer),
            None => Ok(got.size.into_pyobject(py)?.into_any()),
        })
    }

    fn get_buffers(&self, py: Python<'_>, keys: Vec<PyKey>) -> Items {
        per_item(py, self.read(py, keys.into_iter().map(Get::bytes).collect())?, |got| {
            Ok(got.buffer.map(Buffer::from))
        })
    }

    /// Each item is `(keys to join, selection, target or None, whether the target is only room for bytes)`.
    fn get_tensors(
        &self,
        py: Python<'_>,
        items: Vec<(Vec<PyKey>, PySelection, Option<View>, bool)>,
    ) -> Items {
        let (reads, targets): (Vec<_>, Vec<_>) = items
            .into_iter()
            .map(|(keys, selection, target, untyped)| ((keys, selection), (target, untyped)))
            .unzip();
        let mut classifier = self.registry.classifier();
        let gets = reads.into_iter().zip(&targets).map(|((keys, selection), target)| {
            let get = Get::joined(keys.into_iter().map(Into::into).collect(), to_selection(selection));
            Ok(match target {
                (Some(target), true) => get.into_pieces(vec![target.bytes(py, &mut classifier)?]),
                (Some(target), false) => get.into_tensor(target.tensor(py, &mut classifier)?),
                (None, _) => get,
            })
        });
        per_item(py, self.read(py, gets.collect::<PyResult<_>>()?)?, |got| Ok(reports::tensor(got)))
    }

    /// Each item is `(key, addresses, sizes)`. A result is a count of bytes.
    fn get_addresses(
        &self,
        py: Python<'_>,
        items: Vec<(PyKey, Bound<'_, PyAny>, Bound<'_, PyAny>)>,
    ) -> Items {
        let mut classifier = self.registry.classifier();
        let gets = items.into_iter().map(|(key, addresses, sizes)| {
            Ok(pieces(&addresses, &sizes, &mut classifier)?.map(|pieces| Get::bytes(key).into_pieces(pieces)))
        });
        per_item(py, with_usable(gets.collect::<PyResult<_>>()?, |gets| self.read(py, gets))?, |got| {
            Ok(got.size)
        })
    }

    fn exists(&self, py: Python<'_>, keys: Vec<PyKey>) -> PyResult<Vec<bool>> {
        self.run(py, async |client| client.exists(keys).await)
    }

    fn stat(&self, py: Python<'_>, keys: Vec<PyKey>) -> PyResult<Vec<Option<reports::StatReport>>> {
        Ok(self
            .run(py, async |client| client.stat(keys).await)?
            .into_iter()
            .map(|stat| stat.map(reports::stat))
            .collect())
    }

    fn list_keys<'py>(&self, py: Python<'py>, prefix: PyKey) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.run(py, async |client| client.list(prefix).await)?.iter().map(|key| key_text(py, key)).collect()
    }

    fn remove(&self, py: Python<'_>, keys: Vec<PyKey>, spare_leased: bool) -> Items {
        per_item(py, self.run(py, async |client| client.remove(keys, removal(spare_leased)).await)?, Ok)
    }

    fn remove_prefix(&self, py: Python<'_>, prefix: PyKey, spare_leased: bool) -> PyResult<u64> {
        self.run(py, async |client| client.remove_prefix(prefix, removal(spare_leased)).await)
    }

    fn status(&self, py: Python<'_>) -> PyResult<String> {
        self.run(py, async |client| client.status().await).map(|status| reports::status(&status))
    }

    fn traffic(&self, py: Python<'_>) -> PyResult<(u64, u64, u64, u64)> {
        let traffic = self.run(py, async |client| Ok(client.traffic()))?;
        Ok((traffic.shm_read, traffic.shm_written, traffic.tcp_read, traffic.tcp_written))
    }

    fn node_name(&self, py: Python<'_>) -> PyResult<Option<String>> {
        self.run(py, async |client| Ok(client.node_name()))
    }

    fn register(&self, py: Python<'_>, address: u64, size: u64) -> PyResult<()> {
        self.registry.register(address, size).map_err(|cause| invalid(py, cause))
    }

    fn unregister(&self, py: Python<'_>, address: u64) -> PyResult<()> {
        self.registry.unregister(address).map_err(|cause| invalid(py, cause))
    }

    /// The number of the GPU that an address is on, if it is on one.
    fn device_of(&self, address: u64) -> Option<u32> {
        match self.registry.classifier().place(address) {
            shardwell::Place::Cuda { ordinal, .. } => Some(ordinal),
            _ => None,
        }
    }

    /// The first `count` bytes of a view.
    fn peek<'py>(&self, py: Python<'py>, view: View, count: u16) -> PyResult<Bound<'py, PyBytes>> {
        let mut bytes = vec![0; count.into()];
        self.exchange::<ReadOnly>(py, &view, &mut bytes).map(|()| PyBytes::new(py, &bytes))
    }

    /// Overwrites the first bytes of a view.
    fn poke(&self, py: Python<'_>, view: View, mut bytes: Vec<u8>) -> PyResult<()> {
        self.exchange::<Writable>(py, &view, &mut bytes)
    }
}
