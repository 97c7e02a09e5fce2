//! Chains of view operations, and the planner that `shardwell.compat.modelexpress` is built on.

use pyo3::prelude::*;
use shardwell_tensor::{Dim, GeometryError, Index, Region, Slice, StridedCopy, ViewOp, Window, check_tiling};

use crate::errors::{invalid, named};

/// Runs that one call lists, at most. Each costs a Python object.
const MAX_RUNS: u64 = 1 << 26;

/// A chain that `shardwell._chains` has put in order.
#[pyclass(frozen, module = "shardwell._native")]
pub struct Chain(pub Vec<ViewOp>);

/// `(name, numbers, [(kind, start, stop), ...])`
type Op = (String, Vec<i64>, Vec<(String, Option<i64>, Option<i64>)>);
/// `(offset, shape)`
type Place = (Vec<u64>, Vec<u64>);
/// `(source element, target element, length)`
type Run = (u64, u64, u64);

fn parse((name, numbers, items): Op) -> Option<ViewOp> {
    let index = |(kind, start, stop): (String, _, _)| match &*kind {
        "at" => Some(Index::At(start?)),
        "slice" => Some(Index::Slice(Slice { start, stop })),
        "new" => Some(Index::NewAxis),
        "..." => Some(Index::Ellipsis),
        _ => None,
    };
    Some(match (&*name, &numbers[..]) {
        ("narrow", &[dim, start, length]) => ViewOp::Narrow { dim, start, length },
        ("select", &[dim, index]) => ViewOp::Select { dim, index },
        ("index", []) => ViewOp::Index(items.into_iter().map(index).collect::<Option<_>>()?),
        ("split", &[size, dim, output]) => ViewOp::Split { size, dim, output },
        ("split_sizes", &[ref sizes @ .., dim, output]) => {
            ViewOp::SplitSizes { sizes: sizes.into(), dim, output }
        }
        ("chunk", &[chunks, dim, output]) => ViewOp::Chunk { chunks, dim, output },
        ("transpose", &[a, b]) => ViewOp::Transpose(a, b),
        ("t", []) => ViewOp::Reverse,
        ("permute", _) => ViewOp::Permute(numbers),
        ("contiguous", []) => ViewOp::Contiguous,
        ("reshape", _) => ViewOp::Reshape(numbers),
        ("flatten", &[start, end]) => ViewOp::Flatten { start, end },
        ("unsqueeze", &[dim]) => ViewOp::Unsqueeze(dim),
        ("squeeze", _) => ViewOp::Squeeze(Some(numbers)),
        ("squeeze_all", []) => ViewOp::Squeeze(None),
        _ => return None,
    })
}

fn refusal(py: Python<'_>, error: GeometryError) -> PyErr {
    match error {
        GeometryError::NotABox(cause) => named(py, "UnsupportedViewError", cause),
        other => invalid(py, other),
    }
}

#[pymethods]
impl Chain {
    #[new]
    fn new(py: Python<'_>, ops: Vec<Op>) -> PyResult<Self> {
        let ops = ops.into_iter().map(parse).collect::<Option<_>>();
        ops.map(Self).ok_or_else(|| invalid(py, "a view operation has the wrong arguments"))
    }

    /// The box that it shows of a tensor, and the view's own shape.
    fn window(&self, py: Python<'_>, shape: Vec<u64>) -> PyResult<(Place, Vec<u64>)> {
        let Window { region, shape, .. } = Window::of(&shape, &self.0).map_err(|error| refusal(py, error))?;
        Ok(((region.offset, region.shape), shape))
    }

    /// For each shard, its runs into a target.
    fn runs(
        &self,
        py: Python<'_>,
        shape: Vec<u64>,
        strides: Vec<i64>,
        first: u64,
        shards: Vec<Place>,
    ) -> PyResult<Vec<Vec<Run>>> {
        let (window, mut total) = (Window::of(&shape, &self.0).map_err(|error| refusal(py, error))?, 0);
        let runs_of = |(offset, shape): Place| {
            let copy = window
                .plan_elements(Region { offset, shape }, &strides, first)
                .map_err(|error| refusal(py, error))?;
            copy.map_or(Ok(Vec::new()), |copy| list_runs(py, &copy, &mut total))
        };
        shards.into_iter().map(runs_of).collect()
    }
}

fn list_runs(py: Python<'_>, copy: &StridedCopy, total: &mut u64) -> PyResult<Vec<Run>> {
    let mut runs = Vec::new();
    if copy.is_empty() {
        return Ok(runs);
    }
    *total = total.saturating_add(copy.len() / copy.run);
    if *total > MAX_RUNS || copy.memory_bounds().is_none() || copy.object_end() == u64::MAX {
        return Err(invalid(py, format!("the copy has over {MAX_RUNS} runs, or leaves its tensors")));
    }
    copy.for_each_run(&mut |source, target| runs.push((source, target, copy.run)));
    Ok(runs)
}

/// Each dimension is `(count, source stride, target stride)`.
#[pyfunction]
fn paired_runs(py: Python<'_>, source: u64, target: u64, dims: Vec<(u64, u64, i64)>) -> PyResult<Vec<Run>> {
    let dim = |(count, object_stride, memory_stride)| Dim { count, object_stride, memory_stride };
    let copy =
        StridedCopy { object: source, memory: target, run: 1, dims: dims.into_iter().map(dim).collect() };
    if copy.len() == u64::MAX || copy.dims.len() > shardwell_tensor::MAX_DIMS {
        return Err(invalid(py, "the box is too large"));
    }
    list_runs(py, &copy.simplified(), &mut 0)
}

/// Whether boxes hold each element of a tensor exactly once.
#[pyfunction]
fn tiles(shape: Vec<u64>, boxes: Vec<Place>) -> bool {
    let boxes: Vec<_> = boxes.into_iter().map(|(offset, shape)| Region { offset, shape }).collect();
    boxes.iter().all(|part| part.fits(&shape)) && check_tiling(&shape, &Vec::from_iter(&boxes)).is_ok()
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::classes::add_class::<Chain>(module)?;
    module.add_function(wrap_pyfunction!(paired_runs, module)?)?;
    module.add_function(wrap_pyfunction!(tiles, module)?)
}
