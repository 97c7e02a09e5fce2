//! The calls behind engines' connectors.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
};

use pyo3::{prelude::*, pybacked::PyBackedBytes, types::PyBytes};
use shardwell::{
    Config, DiskConfig,
    offload::{self, HashedPrompt, KvModel, KvNames, LoadOrder, OffloadConfig, Save},
};
use shardwell_transport::codec;

use crate::{
    arguments::{PyOptions, bounded, duration, to_token, to_transport},
    errors::exception,
    kv::{Fence, KvCache, KvJob, with_prompt},
};

/// `(scope, a hash for each chunk)`
type PyPrompt = (PyBackedBytes, Vec<PyBackedBytes>);

fn to_prompt((scope, hashes): PyPrompt) -> HashedPrompt {
    HashedPrompt { scope: scope.to_vec(), hashes: hashes.iter().map(|hash| hash.to_vec()).collect() }
}

/// `stages` are results of `kv_names`.
fn to_stages(stages: &[PyBackedBytes]) -> PyResult<Vec<KvNames>> {
    Ok(stages.iter().map(|names| codec::decode(names)).collect::<Result<_, _>>()?)
}

#[pyclass(frozen, module = "shardwell._native")]
struct EmbeddedStore {
    address: String,
    store: Mutex<Option<Box<offload::EmbeddedStore>>>,
}

#[pymethods]
impl EmbeddedStore {
    #[new]
    fn new(
        py: Python<'_>,
        memory: i128,
        disk: Option<PathBuf>,
        disk_size: Option<i128>,
        token: &str,
    ) -> PyResult<Self> {
        shardwell_cli::start_library_logging();
        let mut config = Config::embedded(bounded(py, "memory", memory)?);
        config.disk = disk.map(DiskConfig::new);
        if let Some(disk) = &mut config.disk {
            disk.size = disk_size.map(|size| bounded(py, "disk_size", size)).transpose()?;
        }
        let store = py.detach(|| offload::EmbeddedStore::start(&config, token));
        let store = store.map_err(|error| exception(py, &error))?;
        Ok(Self { address: store.address().into(), store: Mutex::new(Some(Box::new(store))) })
    }

    fn address(&self) -> &str {
        &self.address
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.store.lock().unwrap_or_else(PoisonError::into_inner).take()));
    }
}

#[pyclass(frozen, module = "shardwell._native")]
pub struct Offload(pub Arc<offload::Offload>);

#[pyclass(frozen, module = "shardwell._native")]
struct Lookup(Mutex<offload::Lookup>);

#[pyclass(frozen, module = "shardwell._native")]
struct ChunkWatch(offload::ChunkWatch);

#[pymethods]
impl ChunkWatch {
    fn add(
        &self,
        py: Python<'_>,
        stages: Vec<PyBackedBytes>,
        prompt: PyPrompt,
    ) -> PyResult<Vec<Option<u64>>> {
        self.0.add(&to_stages(&stages)?, &to_prompt(prompt)).map_err(|error| exception(py, &error))
    }

    /// `(id, where it was, where it is)`
    fn take(&self) -> Vec<(u64, Option<&'static str>, Option<&'static str>)> {
        let name = |residence| match residence {
            offload::Residence::Memory => "memory",
            offload::Residence::Disk => "disk",
        };
        self.0
            .take()
            .into_iter()
            .map(|change| (change.id, change.before.map(name), change.now.map(name)))
            .collect()
    }

    fn clear(&self) {
        self.0.clear();
    }
}

#[pymethods]
impl Offload {
    /// With a `token` the store is an embedded one, to which the environment's TLS settings do not apply.
    #[new]
    #[pyo3(signature = (masters, model, gpu, timeout, options, *, namespace = None, transport = None, token = None))]
    #[expect(clippy::too_many_arguments)]
    fn new(
        py: Python<'_>,
        masters: &str,
        model: String,
        gpu: Option<u32>,
        timeout: f64,
        options: PyOptions,
        namespace: Option<String>,
        transport: Option<&str>,
        token: Option<&str>,
    ) -> PyResult<Self> {
        shardwell_cli::start_library_logging();
        let mut client = Config::cluster(masters);
        client.namespace = namespace;
        client.transport = to_transport(py, transport)?;
        if token.is_some() {
            client.access.token = to_token(py, token)?;
            (client.access.tls, client.rdma_devices) = (Some(false), Some("none".into()));
        }
        let config =
            OffloadConfig { client, model, gpu, timeout: duration(py, "timeout", timeout)?, put: options.0 };
        py.detach(|| offload::Offload::start(config).map(Arc::new))
            .map(Self)
            .map_err(|error| exception(py, &error))
    }

    /// Without a scope, the engine's chunks cannot be found from token ids.
    fn describe(&self, stages: Vec<PyBackedBytes>, scope: Option<&[u8]>, chunk_tokens: u64) -> PyResult<()> {
        let stages = to_stages(&stages)?;
        self.0.describe(scope.map(|scope| KvModel { stages, scope: scope.into(), chunk_tokens }));
        Ok(())
    }

    fn lookup(&self, stages: Vec<PyBackedBytes>, prompt: PyPrompt) -> PyResult<Lookup> {
        Ok(Lookup(Mutex::new(self.0.lookup(to_stages(&stages)?.into(), to_prompt(prompt)))))
    }

    #[pyo3(signature = (cache, prompt, tables, by_layer = false))]
    fn load(&self, cache: &KvCache, prompt: PyPrompt, tables: Vec<Vec<i64>>, by_layer: bool) -> KvJob {
        let order = if by_layer { LoadOrder::ByLayer } else { LoadOrder::ByChunk };
        KvJob(self.0.load(cache.shared.clone(), to_prompt(prompt), tables, order))
    }

    fn save(
        &self,
        cache: &KvCache,
        prompt: PyPrompt,
        tables: Vec<Vec<i64>>,
        overwrite: bool,
        after: Option<&Fence>,
    ) -> KvJob {
        let save =
            Save { prompt: to_prompt(prompt), tables, overwrite, after: after.map(|fence| fence.0.clone()) };
        KvJob(self.0.save(cache.shared.clone(), save))
    }

    fn watch(&self, py: Python<'_>) -> PyResult<ChunkWatch> {
        self.0.watch().map(ChunkWatch).map_err(|error| exception(py, &error))
    }

    fn reset(&self) {
        self.0.reset();
    }

    /// One process of each engine calls it.
    fn count_engine(&self) {
        self.0.count("engines", 1);
    }

    fn count_request(&self, hit_tokens: u64, missed_tokens: u64) {
        self.0.count("hit_tokens", hit_tokens);
        self.0.count("missed_tokens", missed_tokens);
    }

    fn take_counts(&self) -> BTreeMap<&'static str, u64> {
        self.0.take_counts()
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }
}

#[pymethods]
impl Lookup {
    /// `(chunks, whether some were too old)`, or `None` while there is no answer.
    fn poll(&self, py: Python<'_>, patience: f64) -> PyResult<Option<(usize, bool)>> {
        let patience = duration(py, "patience", patience)?;
        let poll = || self.0.lock().unwrap_or_else(PoisonError::into_inner).poll(patience);
        let hit = if patience.is_zero() { poll() } else { py.detach(poll) };
        Ok(hit.map(|hit| (hit.chunks, hit.saw_old)))
    }
}

/// What a scheduler needs to look up the chunks of a worker's cache.
#[pyfunction]
fn kv_names<'py>(py: Python<'py>, cache: &KvCache) -> PyResult<Bound<'py, PyBytes>> {
    Ok(PyBytes::new(py, &codec::encode(cache.shared.names())?))
}

/// The hashes that all engines give the whole chunks of these packed tokens.
#[pyfunction]
fn chunk_hashes(py: Python<'_>, tokens: &[u8], salt: &[u8], chunk_tokens: u64) -> PyResult<Vec<Vec<u8>>> {
    with_prompt((tokens, salt), |prompt| offload::chunk_hashes(prompt, chunk_tokens))
        .map_err(|error| exception(py, &error))
}

#[pyfunction]
fn prepare_gpu(py: Python<'_>, gpu: u32) -> PyResult<()> {
    shardwell_cli::start_library_logging();
    py.detach(|| shardwell_transport::prepare_gpu(gpu)).map_err(|error| exception(py, &error.into()))
}

#[pyfunction]
fn available_memory() -> Option<u64> {
    shardwell_transport::host::available_memory()
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("SHARED_MODEL_PREFIX", offload::SHARED_MODEL_PREFIX)?;
    module.add_function(wrap_pyfunction!(chunk_hashes, module)?)?;
    module.add_function(wrap_pyfunction!(kv_names, module)?)?;
    module.add_function(wrap_pyfunction!(prepare_gpu, module)?)?;
    module.add_function(wrap_pyfunction!(available_memory, module)?)?;
    crate::classes::add_class::<EmbeddedStore>(module)?;
    crate::classes::add_class::<Offload>(module)?;
    crate::classes::add_class::<ChunkWatch>(module)?;
    crate::classes::add_class::<Lookup>(module)
}
