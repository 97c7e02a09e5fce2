//! The formats and groups of a KV cache, which `shardwell.compat.lmcache` shows.

use pyo3::prelude::*;
use shardwell_tensor::kv::{self, EngineGroup, KvFormat};

use crate::{arguments::bounded, errors::invalid, memory::to_layout};

/// `(table, layers, tokens for each block, window, tag, recurrent)`
pub type PyGroup = (i128, Vec<i128>, Option<i128>, Option<i128>, i128, bool);
/// `(dtype, shape, byte strides)`
type PyLayout = (String, Vec<u64>, Vec<i64>);
/// `(layers, table, tokens for each block, window, format, dtype, its first layer's shape, bytes between blocks)`
type PyKernelGroup = (Vec<usize>, usize, u64, Option<u64>, String, &'static str, [u64; 4], i64);

pub fn to_formats(py: Python<'_>, names: &[String]) -> PyResult<Vec<KvFormat>> {
    names.iter().map(|name| name.parse().map_err(|cause| invalid(py, cause))).collect()
}

pub fn to_groups(py: Python<'_>, groups: Vec<PyGroup>) -> PyResult<Vec<EngineGroup>> {
    let convert = |(table, layers, tokens_per_block, window, tag, recurrent): PyGroup| {
        let mut group = EngineGroup::default();
        (group.table, group.tag) = (bounded(py, "a group's number", table)?, bounded(py, "a tag", tag)?);
        group.layers =
            layers.into_iter().map(|layer| bounded(py, "a layer", layer)).collect::<PyResult<_>>()?;
        group.tokens_per_block = tokens_per_block.map(|n| bounded(py, "tokens_per_block", n)).transpose()?;
        (group.window, group.recurrent) =
            (window.map(|n| bounded(py, "a window", n)).transpose()?, recurrent);
        Ok(group)
    };
    groups.into_iter().map(convert).collect()
}

#[pyclass(frozen, module = "shardwell._native")]
struct KvLayout(kv::KvLayout);

#[pymethods]
impl KvLayout {
    #[new]
    fn new(
        py: Python<'_>,
        items: Vec<Vec<PyLayout>>,
        formats: Vec<String>,
        groups: Vec<PyGroup>,
        chunk: i128,
        separate: bool,
    ) -> PyResult<Self> {
        let layout = |(dtype, shape, strides): &PyLayout| to_layout(py, dtype, shape, strides);
        let items =
            items.iter().map(|item| item.iter().map(layout).collect()).collect::<PyResult<Vec<_>>>()?;
        let (formats, groups, chunk) =
            (to_formats(py, &formats)?, to_groups(py, groups)?, bounded(py, "the chunk", chunk)?);
        let layout = KvFormat::layers(&formats, &items, 1)
            .and_then(|layers| kv::KvLayout::new(layers, &groups, chunk, separate));
        layout.map(Self).map_err(|cause| invalid(py, cause))
    }

    /// For each layer, the positions of its tensors among all.
    fn layers(&self) -> Vec<Vec<usize>> {
        let tensors = |layer: &kv::Layer| {
            let mut tensors = Vec::from_iter(layer.planes.iter().map(|plane| plane.tensor));
            tensors.dedup();
            tensors
        };
        self.0.layers.iter().map(tensors).collect()
    }

    fn kernel_groups(&self) -> Vec<PyKernelGroup> {
        let describe = |group: &kv::KernelGroup| {
            let layer = &self.0.layers[group.layers[0]];
            let (format, stride) = (layer.format.to_string(), layer.planes[0].layout.strides()[0]);
            let kv::KernelGroup { table, tokens_per_block, window, .. } = *group;
            (
                group.layers.clone(),
                table,
                tokens_per_block,
                window,
                format,
                layer.dtype().name(),
                layer.shape(),
                stride,
            )
        };
        self.0.kernel_groups.iter().map(describe).collect()
    }

    /// Each is `(kernel groups, window in chunks)`.
    fn object_groups(&self) -> Vec<(Vec<usize>, Option<u64>)> {
        self.0.object_groups.iter().map(|group| (group.kernel_groups.clone(), group.window_chunks)).collect()
    }

    /// For each kernel group: `(first byte, end, shape)`.
    fn staging(&self, whole_windows: bool) -> Vec<(u64, u64, [u64; 4])> {
        self.0
            .staging(whole_windows)
            .into_iter()
            .map(|(bytes, shape)| (bytes.start, bytes.end, shape))
            .collect()
    }
}

/// By number: `(name, kv size, whether it is MLA)`.
#[pyfunction]
fn kv_formats() -> Vec<(String, u64, bool)> {
    KvFormat::all().map(|format| (format.to_string(), format.kv_size(), format.is_mla())).collect()
}

#[pyfunction]
fn detect_kv_format(py: Python<'_>, tensor: PyLayout, heads_first: bool) -> PyResult<String> {
    let format = KvFormat::detect(&to_layout(py, &tensor.0, &tensor.1, &tensor.2)?, heads_first);
    format.map(|format| format.to_string()).map_err(|cause| invalid(py, cause))
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::classes::add_class::<KvLayout>(module)?;
    module.add_function(wrap_pyfunction!(kv_formats, module)?)?;
    module.add_function(wrap_pyfunction!(detect_kv_format, module)?)
}
