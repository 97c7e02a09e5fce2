//! An engine's paged KV cache.

use std::sync::Arc;

use pyo3::{
    prelude::*,
    types::{PyBytes, PyList},
};
use shardwell::{KvOptions, Prompt, TensorView};
use shardwell_transport::rdma::Pinned;

use crate::{
    arguments::{PyOptions, bounded},
    client::Client,
    errors::exception,
    kv_layout::{PyGroup, to_formats, to_groups},
    memory::View,
};

/// `(formats, chunk tokens, block slots, groups, rank, ranks)`
type Options = (Vec<String>, i128, i128, Vec<PyGroup>, i128, i128);
/// `(token ids as native 32-bit numbers, salt)`
type PyPrompt<'a> = (&'a [u8], &'a [u8]);

#[pyclass(frozen, module = "shardwell._native")]
pub struct KvCache {
    cache: Box<shardwell::KvCache>,
    _pinned: Vec<Option<Arc<Pinned>>>,
    views: Vec<View>,
}

#[pyclass(frozen, module = "shardwell._native")]
pub struct KvPrefix(shardwell::KvPrefix);

fn with_prompt<T>((tokens, salt): PyPrompt<'_>, call: impl FnOnce(Prompt<'_>) -> T) -> T {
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
        let mut classifier = store.registry.classifier();
        self.views.iter().map(|view| view.tensor_after(py, &mut classifier, stream)).collect()
    }
}

#[pymethods]
impl KvCache {
    #[new]
    fn new(
        py: Python<'_>,
        store: &Client,
        model: &str,
        items: Vec<Vec<View>>,
        options: Options,
    ) -> PyResult<Self> {
        let ((formats, chunk, slots, groups, rank, ranks), mut options) = (options, KvOptions::default());
        (options.formats, options.groups) = (to_formats(py, &formats)?, to_groups(py, groups)?);
        (options.chunk_tokens, options.block_slots) =
            (bounded(py, "chunk", chunk)?, bounded(py, "block_size", slots)?);
        (options.rank, options.ranks) = (bounded(py, "rank", rank)?, bounded(py, "ranks", ranks)?);
        let layouts = items.iter().map(|item| item.iter().map(|view| view.layout(py)).collect());
        let cache = shardwell::KvCache::new(model, &layouts.collect::<PyResult<Vec<_>>>()?, &options);
        let (client, mut classifier) =
            (store.run(py, async |client| Ok(client.clone()))?, store.registry.classifier());
        Ok(Self {
            cache: Box::new(cache.map_err(|error| exception(py, &error))?),
            _pinned: items
                .iter()
                .flatten()
                .map(|view| view.pin(py, &mut classifier, client.engine()))
                .collect::<PyResult<_>>()?,
            views: items.into_iter().flatten().collect(),
        })
    }

    fn layers(&self) -> usize {
        self.cache.layers()
    }

    fn lookup(&self, store: &Client, py: Python<'_>, prompt: PyPrompt<'_>) -> PyResult<usize> {
        with_prompt(prompt, |prompt| {
            store.run(py, async |client| client.lookup_kv(&self.cache, prompt).await)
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
                client.save_kv(&self.cache, &tensors, prompt, &tables, &options.0).await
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
            store.run(py, async |client| client.restore_kv(&self.cache, &tensors, prompt, &tables).await)
        })
    }

    fn open(&self, store: &Client, py: Python<'_>, prompt: PyPrompt<'_>) -> PyResult<KvPrefix> {
        with_prompt(prompt, |prompt| store.run(py, async |client| client.open_kv(&self.cache, prompt).await))
            .map(KvPrefix)
    }

    fn load(
        &self,
        store: &Client,
        py: Python<'_>,
        prefix: &KvPrefix,
        tables: Vec<Vec<i64>>,
        layers: (usize, usize),
        stream: Option<u64>,
    ) -> PyResult<()> {
        let (tensors, tables) =
            (self.tensors(store, py, stream)?, Vec::from_iter(tables.iter().map(Vec::as_slice)));
        store.run(py, async |client| {
            client.load_kv(&self.cache, &tensors, &prefix.0, &tables, layers.0..layers.1).await
        })
    }
}

#[pymethods]
impl KvPrefix {
    fn tokens(&self) -> usize {
        self.0.tokens()
    }

    fn release(&self, store: &Client, py: Python<'_>) -> PyResult<()> {
        store.run(py, async |client| client.release_kv(&self.0).await)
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
    crate::add_class::<KvCache>(module)?;
    crate::add_class::<KvPrefix>(module)
}
