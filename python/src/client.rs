//! The batch calls. Each converts its arguments, and then runs without the GIL.

use std::{path::PathBuf, sync::Arc, time::Duration};

use pyo3::{prelude::*, pybacked::PyBackedBytes, sync::PyOnceLock, types::PyBytes};
use shardwell::{
    Blocking, Config, DiskConfig, Error, Get, Got, Put, PutOptions, Removal, Result, Source,
    offload::LayerLoader,
};
use shardwell_transport::{Access, GpuWait, Plan, ReadOnly, Registry, Writable};

use crate::{
    arguments::{
        PyKey, PyOptions, PySelection, PyShard, bounded, duration, key_text, to_selection, to_shard,
        to_token, to_transport,
    },
    buffer::{Buffer, to_bytes},
    errors::{exception, invalid, per_item},
    interrupt::interruptible,
    lease::Lease,
    memory::{Value, View, pieces, register},
    reports,
    slices::{Raw, Slice, in_slices},
    started::StartedPut,
};

pub type Items = PyResult<Vec<Py<PyAny>>>;

#[pyclass(frozen, module = "shardwell._native")]
pub struct Client {
    store: Arc<Blocking>,
    pub timeout: Duration,
    layer_loader: PyOnceLock<LayerLoader>,
    pub registry: Registry,
}

/// Runs a batch call on the usable items, and puts the refusals back among its results.
pub fn with_usable<I, T>(
    items: Vec<Result<I>>,
    call: impl FnOnce(Vec<I>) -> PyResult<Vec<Result<T>>>,
) -> PyResult<Vec<Result<T>>> {
    let refusals: Vec<_> = items.iter().map(|item| item.as_ref().err().cloned()).collect();
    let mut results = call(items.into_iter().flatten().collect())?.into_iter();
    Ok(refusals.into_iter().filter_map(|refusal| refusal.map(Err).or_else(|| results.next())).collect())
}

/// A lease for each item, or none at all.
type Leases = Vec<Py<Lease>>;

fn under<'a>(
    leases: &'a [Py<Lease>],
    gets: impl Iterator<Item = PyResult<Get<'a>>>,
) -> PyResult<Vec<Get<'a>>> {
    let mut leases = leases.iter();
    gets.map(|get| {
        Ok(match leases.next() {
            Some(lease) => get?.under(&lease.get().0),
            None => get?,
        })
    })
    .collect()
}

fn removal(spare_leased: bool) -> Removal {
    if spare_leased { Removal::UnlessLeased } else { Removal::Always }
}

impl Client {
    pub fn run<T: Send>(
        &self,
        py: Python<'_>,
        calls: impl AsyncFnOnce(&shardwell::Client) -> Result<T> + Send,
    ) -> PyResult<T> {
        interruptible(py, |interrupted| self.store.run_unless(calls, interrupted))
    }

    /// Its threads start with the first call.
    pub fn layer_loader(&self, py: Python<'_>) -> PyResult<&LayerLoader> {
        let start = || LayerLoader::new(self.store.clone()).map_err(|error| exception(py, &error));
        self.layer_loader.get_or_try_init(py, start)
    }

    pub fn run_slice<T: Send>(
        &self,
        py: Python<'_>,
        slice: &Slice,
        call: impl AsyncFnOnce(&shardwell::Client) -> T + Send,
    ) -> PyResult<T> {
        self.run(py, async |client| {
            let hurried = slice.timeout.map(|timeout| client.with_timeout(timeout));
            Ok(call(hurried.as_ref().unwrap_or(client)).await)
        })
    }

    fn write(
        &self,
        py: Python<'_>,
        slice: &Slice,
        puts: Vec<Put<'_>>,
        options: &PutOptions,
    ) -> PyResult<Vec<Result<bool>>> {
        self.run_slice(py, slice, async move |client| client.write(&puts, options).await)
    }

    pub fn read_slice(
        &self,
        py: Python<'_>,
        slice: &Slice,
        mut gets: Vec<Get<'_>>,
    ) -> PyResult<Vec<Result<Got>>> {
        self.run_slice(py, slice, async move |client| client.read(&mut gets).await)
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
    #[pyo3(signature = (masters, memory, listen, name, timeout, transport, *, through_node = false, rdma_devices = None, namespace = None, disk = None, disk_size = None, advertise = None, domain = None, token = None, tls = None, insecure = None))]
    #[expect(clippy::too_many_arguments)]
    fn new(
        py: Python<'_>,
        masters: Option<String>,
        memory: i128,
        listen: Option<String>,
        name: Option<String>,
        timeout: f64,
        transport: Option<&str>,
        through_node: bool,
        rdma_devices: Option<String>,
        namespace: Option<String>,
        disk: Option<PathBuf>,
        disk_size: Option<i128>,
        advertise: Option<String>,
        domain: Option<String>,
        token: Option<&str>,
        tls: Option<bool>,
        insecure: Option<bool>,
    ) -> PyResult<Self> {
        shardwell_cli::start_library_logging();
        let mut config = Config::embedded(bounded(py, "the memory to lend", memory)?);
        (config.masters, config.name, config.listen) = (masters, name, listen.unwrap_or(config.listen));
        (config.timeout, config.through_node) = (duration(py, "the timeout", timeout)?, through_node);
        (config.namespace, config.disk) = (namespace, disk.map(DiskConfig::new));
        match (&mut config.disk, disk_size.map(|size| bounded(py, "disk_size", size)).transpose()?) {
            (Some(disk), size) => disk.size = size,
            (None, Some(_)) => return Err(invalid(py, "disk_size needs a disk")),
            (None, None) => {}
        }
        (config.rdma_devices, config.advertise, config.domain) = (rdma_devices, advertise, domain);
        config.access.token = to_token(py, token)?;
        (config.access.tls, config.access.insecure) = (tls, insecure);
        config.transport = to_transport(py, transport)?;
        let registry = Registry::new(GpuWait::from_environment().map_err(|cause| invalid(py, cause))?);
        let timeout = config.timeout;
        let store = interruptible(py, |interrupted| Blocking::start_unless(config, interrupted))?;
        Ok(Self { store: Arc::new(store), timeout, layer_loader: PyOnceLock::new(), registry })
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        interruptible(py, |interrupted| self.store.close_unless(interrupted))
    }

    fn put_bytes<'py>(&self, py: Python<'py>, items: Raw<'py>, mut options: PyOptions) -> Items {
        in_slices(py, &items, self.timeout, |items: Vec<(PyKey, Value)>, slice| {
            let options = slice.options(&mut options.0);
            let mut classifier = self.registry.classifier();
            let puts = items.iter().map(|(PyKey(key), value)| value.to_put(py, key.clone(), &mut classifier));
            per_item(py, self.write(py, &slice, puts.collect::<PyResult<_>>()?, &options)?, Ok)
        })
    }

    fn start_put(
        &self,
        py: Python<'_>,
        key: PyKey,
        value: Value,
        options: PyOptions,
    ) -> PyResult<StartedPut> {
        let put = value.to_put(py, key.0, &mut self.registry.classifier())?;
        self.run(py, async move |client| client.start_put(&put, &options.0).await).map(StartedPut::from)
    }

    /// Each item is `(key, view, shard or None, header, joins)`.
    fn put_tensors<'py>(&self, py: Python<'py>, items: Raw<'py>, mut options: PyOptions) -> Items {
        in_slices(
            py,
            &items,
            self.timeout,
            |mut items: Vec<(PyKey, View, Option<PyShard>, PyBackedBytes, bool)>, slice| {
                let options = slice.options(&mut options.0);
                let mut classifier = self.registry.classifier();
                let puts = items.iter_mut().map(|(PyKey(key), view, shard, header, joins)| {
                    let shard =
                        shard.take().map(|shard| to_shard(py, shard)).transpose()?.unwrap_or_default();
                    let put = Put::shard(key.clone(), view.tensor(py, &mut classifier)?, shard)
                        .origin(view.origin())
                        .header(header);
                    Ok(if *joins { put } else { put.standalone() })
                });
                per_item(py, self.write(py, &slice, puts.collect::<PyResult<_>>()?, &options)?, Ok)
            },
        )
    }

    /// Each item is `(key, addresses, sizes)`. The APIs that take addresses have no empty values.
    fn put_addresses<'py>(&self, py: Python<'py>, items: Raw<'py>, mut options: PyOptions) -> Items {
        in_slices(
            py,
            &items,
            self.timeout,
            |items: Vec<(PyKey, Bound<'_, PyAny>, Bound<'_, PyAny>)>, slice| {
                let mut options = slice.options(&mut options.0);
                let mut classifier = self.registry.classifier();
                let puts = items.into_iter().map(|(key, addresses, sizes)| {
                    Ok(pieces(&addresses, &sizes, &mut classifier)?.and_then(|pieces| {
                        match pieces.iter().all(Source::is_empty) {
                            true => Err(Error::InvalidArgument("a value cannot be empty".into())),
                            false => Ok(Put::pieces(key, pieces)),
                        }
                    }))
                });
                let puts: Vec<_> = puts.collect::<PyResult<_>>()?;
                if options.groups.len() == puts.len() {
                    let mut usable = puts.iter().map(Result::is_ok);
                    options.groups.retain(|_| usable.next() == Some(true));
                }
                per_item(py, with_usable(puts, |puts| self.write(py, &slice, puts, &options))?, Ok)
            },
        )
    }

    /// Each item is `(key, start, stop, target or None)`. A result is `bytes`, or a count if it has a target.
    #[pyo3(signature = (items, leases = Vec::new()))]
    fn get_bytes<'py>(&self, py: Python<'py>, items: Raw<'py>, leases: Leases) -> Items {
        in_slices(py, &items, self.timeout, |items: Vec<(PyKey, i128, Option<i128>, Option<View>)>, slice| {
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
            per_item(py, self.read_slice(py, &slice, under(slice.part(&leases), gets)?)?, |got| {
                match got.buffer {
                    Some(buffer) => to_bytes(py, &buffer),
                    None => Ok(got.size.into_pyobject(py)?.into_any()),
                }
            })
        })
    }

    fn get_buffers<'py>(&self, py: Python<'py>, keys: Raw<'py>) -> Items {
        in_slices(py, &keys, self.timeout, |keys: Vec<PyKey>, slice| {
            per_item(py, self.read_slice(py, &slice, keys.into_iter().map(Get::bytes).collect())?, |got| {
                Ok(got.buffer.map(Buffer::from))
            })
        })
    }

    /// Each item is `(keys to join, selection, target or None, whether the target is only room for bytes)`.
    #[pyo3(signature = (items, leases = Vec::new()))]
    fn get_tensors<'py>(&self, py: Python<'py>, items: Raw<'py>, leases: Leases) -> Items {
        in_slices(
            py,
            &items,
            self.timeout,
            |items: Vec<(Vec<PyKey>, PySelection, Option<View>, bool)>, slice| {
                let (reads, targets): (Vec<_>, Vec<_>) = items
                    .into_iter()
                    .map(|(keys, selection, target, untyped)| ((keys, selection), (target, untyped)))
                    .unzip();
                let mut classifier = self.registry.classifier();
                let gets = reads.into_iter().zip(&targets).map(|((keys, selection), target)| {
                    let get =
                        Get::joined(keys.into_iter().map(Into::into).collect(), to_selection(selection));
                    Ok(match target {
                        (Some(target), true) => get.into_pieces(vec![target.bytes(py, &mut classifier)?]),
                        (Some(target), false) => get.into_tensor(target.tensor(py, &mut classifier)?),
                        (None, _) => get,
                    })
                });
                per_item(py, self.read_slice(py, &slice, under(slice.part(&leases), gets)?)?, |got| {
                    Ok(got.tensor.map(|info| reports::tensor(info, got.buffer.map(Buffer::from))))
                })
            },
        )
    }

    /// Each item is `(key, addresses, sizes)`. A result is a count of bytes.
    fn get_addresses<'py>(&self, py: Python<'py>, items: Raw<'py>) -> Items {
        in_slices(
            py,
            &items,
            self.timeout,
            |items: Vec<(PyKey, Bound<'_, PyAny>, Bound<'_, PyAny>)>, slice| {
                let mut classifier = self.registry.classifier();
                let gets = items.into_iter().map(|(key, addresses, sizes)| {
                    Ok(pieces(&addresses, &sizes, &mut classifier)?
                        .map(|pieces| Get::bytes(key).into_pieces(pieces)))
                });
                per_item(
                    py,
                    with_usable(gets.collect::<PyResult<_>>()?, |gets| self.read_slice(py, &slice, gets))?,
                    |got| Ok(got.size),
                )
            },
        )
    }

    fn exists(&self, py: Python<'_>, keys: Vec<PyKey>, lease: bool) -> PyResult<Vec<bool>> {
        self.run(py, async |client| client.probe(keys, lease).await)
    }

    fn exists_and_prefetch(&self, py: Python<'_>, keys: Vec<PyKey>) -> PyResult<Vec<bool>> {
        self.run(py, async |client| client.exists_and_prefetch(keys).await)
    }

    fn stat(
        &self,
        py: Python<'_>,
        keys: Vec<PyKey>,
        lease: bool,
    ) -> PyResult<Vec<Option<reports::StatReport>>> {
        let stats = self.run(py, async |client| client.describe(keys, lease).await)?;
        Ok(stats.into_iter().map(|stat| stat.map(reports::stat)).collect())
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

    fn remove_own(&self, py: Python<'_>, keys: Vec<PyKey>, node: Option<&str>) -> Items {
        per_item(py, self.run(py, async |client| client.remove_own(keys, node).await)?, Ok)
    }

    /// Without a source it is a copy.
    fn relocate(&self, py: Python<'_>, key: PyKey, source: Option<&str>, target: &str) -> PyResult<()> {
        self.run(py, async |client| match source {
            Some(source) => client.move_to(key, source, target).await,
            None => client.copy_to(key, target).await,
        })
    }

    fn is_reachable(&self, py: Python<'_>) -> PyResult<bool> {
        // Longer than an election.
        const PATIENCE: Duration = Duration::from_secs(2);
        self.run(py, async |client| {
            Ok(matches!(tokio::time::timeout(PATIENCE, client.status()).await, Ok(Ok(_))))
        })
    }

    fn status(&self, py: Python<'_>) -> PyResult<String> {
        self.run(py, async |client| client.status().await).map(|status| reports::json(&status))
    }

    fn statistics(&self, py: Python<'_>) -> PyResult<String> {
        self.run(py, async |client| Ok(reports::json(&client.statistics())))
    }

    fn node_name(&self, py: Python<'_>) -> PyResult<Option<String>> {
        self.run(py, async |client| Ok(client.node_name()))
    }

    fn register(&self, py: Python<'_>, address: u64, size: u64) -> PyResult<()> {
        self.run(py, async |client| register(&self.registry, client, address, size))
    }

    fn unregister(&self, py: Python<'_>, address: u64) -> PyResult<()> {
        self.registry.unregister(address).map_err(|cause| invalid(py, cause))
    }

    /// How many bytes are registered from an address on.
    fn registered_from(&self, address: u64) -> u64 {
        self.registry.bytes_from(address)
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
