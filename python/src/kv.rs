//! An engine's paged KV cache.

use std::{sync::Arc, time::Duration};

use pyo3::{
    prelude::*,
    types::{PyBytes, PyList},
};
use shardwell::{After, Error, KvOptions, Prompt, TensorView, offload::KvTensors};

use crate::{
    arguments::{PyOptions, bounded},
    client::Client,
    errors::{exception, per_item},
    interrupt::interruptible,
    kv_layout::{PyGroup, to_formats, to_groups},
    memory::{self, View},
};

/// `(formats, chunk tokens, block slots, groups, rank, ranks)`
type Options = (Vec<String>, i128, i128, Vec<PyGroup>, i128, i128);
/// `(token ids as native 32-bit numbers, salt)`
type PyPrompt<'a> = (&'a [u8], &'a [u8]);

#[pyclass(frozen, module = "shardwell._native")]
pub struct KvCache {
    pub shared: Arc<KvTensors>,
    views: Arc<[View]>,
}

/// The work that a stream had at one moment.
#[pyclass(frozen, module = "shardwell._native")]
pub struct Fence(pub Arc<shardwell_transport::Fence>);

#[pyclass(frozen, module = "shardwell._native")]
pub struct KvJob(pub shardwell::offload::KvJob);

pub fn with_prompt<T>((tokens, salt): PyPrompt<'_>, call: impl FnOnce(Prompt<'_>) -> T) -> T {
    let tokens: Vec<_> = tokens.as_chunks().0.iter().map(|bytes| u32::from_ne_bytes(*bytes)).collect();
    let mut prompt = Prompt::new(&tokens);
    prompt.salt = salt;
    call(prompt)
}

impl KvCache {
    fn tensors<A>(
        &self,
        store: &Client,
        py: Python<'_>,
        stream: Option<u64>,
    ) -> PyResult<Vec<TensorView<'_, A>>> {
        let (mut classifier, work) =
            (store.registry.classifier(), stream.map_or(After::NOTHING, After::Stream));
        self.views.iter().map(|view| view.tensor_after(py, &mut classifier, work)).collect()
    }
}

#[pymethods]
impl KvCache {
    #[new]
    #[pyo3(signature = (model, items, options, fp8 = false))]
    fn new(
        py: Python<'_>,
        model: &str,
        items: Vec<Vec<View>>,
        options: Options,
        fp8: bool,
    ) -> PyResult<Self> {
        let ((formats, chunk, slots, groups, rank, ranks), mut options) = (options, KvOptions::default());
        (options.formats, options.groups) = (to_formats(py, &formats)?, to_groups(py, groups)?);
        (options.chunk_tokens, options.block_slots) =
            (bounded(py, "chunk", chunk)?, bounded(py, "block_size", slots)?);
        (options.rank, options.ranks) = (bounded(py, "rank", rank)?, bounded(py, "ranks", ranks)?);
        options.fp8 = fp8;
        let layouts = items.iter().map(|item| item.iter().map(|view| view.layout(py)).collect());
        let cache = shardwell::KvCache::new(model, &layouts.collect::<PyResult<Vec<_>>>()?, &options);
        let views: Arc<[View]> = items.into_iter().flatten().collect();
        let shared = memory::share(py, cache.map_err(|error| exception(py, &error))?, views.clone())?;
        Ok(Self { shared: Arc::new(shared), views })
    }

    /// Sets up now what the first copy would.
    fn prepare(&self, store: &Client, py: Python<'_>) -> PyResult<()> {
        store.run(py, async |client| {
            self.shared.register(client);
            client.prepare(self.views.first().and_then(View::gpu))
        })
    }

    fn layers(&self) -> usize {
        self.shared.cache().layers()
    }

    fn lookup(&self, store: &Client, py: Python<'_>, prompt: PyPrompt<'_>) -> PyResult<usize> {
        with_prompt(prompt, |prompt| {
            store.run(py, async |client| client.lookup_kv(self.shared.cache(), prompt).await)
        })
    }

    fn save(
        &self,
        store: &Client,
        py: Python<'_>,
        prompt: PyPrompt<'_>,
        tables: Vec<Vec<i64>>,
        options: PyOptions,
        stream: Option<u64>,
    ) -> PyResult<usize> {
        let (tensors, tables) =
            (self.tensors(store, py, stream)?, Vec::from_iter(tables.iter().map(Vec::as_slice)));
        with_prompt(prompt, |prompt| {
            store.run(py, async |client| {
                client.save_kv(self.shared.cache(), &tensors, prompt, &tables, &options.0).await
            })
        })
    }

    fn restore(
        &self,
        store: &Client,
        py: Python<'_>,
        prompt: PyPrompt<'_>,
        tables: Vec<Vec<i64>>,
        stream: Option<u64>,
    ) -> PyResult<usize> {
        let (tensors, tables) =
            (self.tensors(store, py, stream)?, Vec::from_iter(tables.iter().map(Vec::as_slice)));
        with_prompt(prompt, |prompt| {
            store.run(py, async |client| {
                client.restore_kv(self.shared.cache(), &tensors, prompt, &tables).await
            })
        })
    }

    /// Returns the prefix's length too.
    fn start_load(
        &self,
        store: &Client,
        py: Python<'_>,
        prompt: PyPrompt<'_>,
        tables: Vec<Vec<i64>>,
        layers_at_once: i128,
        after: Option<&Fence>,
    ) -> PyResult<(usize, KvJob)> {
        let layers_at_once = bounded(py, "layers_at_once", layers_at_once.min(u32::MAX.into()))?;
        let prefix = with_prompt(prompt, |prompt| {
            store.run(py, async |client| client.open_kv(self.shared.cache(), prompt).await)
        })?;
        let (tokens, after) = (prefix.tokens(), after.map(|fence| fence.0.clone()));
        let job = store.layer_loader(py)?.submit(self.shared.clone(), prefix, tables, layers_at_once, after);
        Ok((tokens, KvJob(job.map_err(|error| exception(py, &error))?)))
    }
}

#[pymethods]
impl Fence {
    #[new]
    fn new(py: Python<'_>, gpu: u32, stream: u64) -> PyResult<Self> {
        memory::fence(py, gpu, stream).map(|fence| Self(Arc::new(fence)))
    }

    /// Waits for as long as a call of the store may take.
    fn wait(&self, store: &Client, py: Python<'_>) -> PyResult<()> {
        store.run(py, async |client| client.wait_for_fence(&self.0))
    }
}

#[pymethods]
impl KvJob {
    fn is_done(&self) -> bool {
        self.0.is_done()
    }

    fn layers_loaded(&self) -> usize {
        self.0.layers_loaded()
    }

    /// For each chunk, its bytes or an exception.
    fn results(&self, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        per_item(py, self.0.results(), Ok)
    }

    fn first_failure(&self) -> Option<usize> {
        self.0.results().iter().position(Result::is_err)
    }

    /// Waits until it is done, or so many layers are in place.
    #[pyo3(signature = (layers = None))]
    fn wait(&self, py: Python<'_>, layers: Option<usize>) -> PyResult<()> {
        interruptible(py, |interrupted| {
            while !self.0.wait(layers, Duration::from_millis(100)) {
                if interrupted() {
                    return Err(Error::Interrupted);
                }
            }
            Ok(())
        })
    }

    /// Waits a moment for it to be done.
    fn linger(&self, py: Python<'_>, milliseconds: u16) {
        py.detach(|| self.0.wait(None, Duration::from_millis(milliseconds.into())));
    }

    fn cancel(&self) {
        self.0.cancel();
    }
}

/// Twice as quick as the `array` module, which counts with a long prompt.
#[pyfunction]
fn pack_tokens<'py>(tokens: &Bound<'py, PyList>) -> PyResult<Bound<'py, PyBytes>> {
    PyBytes::new_with(tokens.py(), 4 * tokens.len(), |bytes| {
        for (packed, token) in bytes.as_chunks_mut().0.iter_mut().zip(tokens) {
            *packed = token.extract::<u32>()?.to_ne_bytes();
        }
        Ok(())
    })
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(pack_tokens, module)?)?;
    crate::classes::add_class::<KvCache>(module)?;
    crate::classes::add_class::<Fence>(module)?;
    crate::classes::add_class::<KvJob>(module)
}
