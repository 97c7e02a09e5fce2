//! The pointer boundary: where addresses from Python become borrowed memory.
#![allow(unsafe_code)]

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use pyo3::{
    exceptions::PyTypeError,
    ffi,
    prelude::*,
    pybacked::PyBackedBytes,
    types::{PyBytes, PyInt, PyList},
};
use shardwell::{
    After, Key, KvCache, Layout, Origin, Place, Put, Target, TensorSource, TensorView,
    direct::{Endpoint, Reach, Region, addresses::ByAddress},
    offload::KvTensors,
};
use shardwell_transport::{Alias, Classifier, Fence, Memory, ReadOnly, Registry};

use crate::errors::{exception, invalid};

/// `View.device` for host memory, and for a bare address that could be anywhere.
const HOST: i32 = -1;
const UNKNOWN: i32 = -2;

/// A `shardwell._views.View`: `(owner, address, dtype, shape, byte strides, device, stream, library)`.
#[derive(FromPyObject)]
pub struct View(
    #[expect(dead_code, reason = "it keeps the memory alive")] Py<PyAny>,
    u64,
    String,
    Vec<u64>,
    Vec<i64>,
    i32,
    u64,
    String,
);

/// What a byte put takes.
#[derive(FromPyObject)]
pub enum Value {
    Bytes(PyBackedBytes),
    View(View),
}

impl Value {
    pub fn to_put(&self, py: Python<'_>, key: Key, classifier: &mut Classifier<'_>) -> PyResult<Put<'_>> {
        Ok(match self {
            Self::Bytes(bytes) => Put::bytes(key, bytes),
            Self::View(view) => Put::elements(key, view.tensor(py, classifier)?),
        })
    }
}

impl View {
    pub fn origin(&self) -> Origin {
        match self.7.as_str() {
            "torch" => Origin::Torch,
            "numpy" => Origin::NumPy,
            _ => Origin::Other,
        }
    }

    pub fn layout(&self, py: Python<'_>) -> PyResult<Layout> {
        to_layout(py, &self.2, &self.3, &self.4)
    }

    pub fn tensor<A>(&self, py: Python<'_>, classifier: &mut Classifier<'_>) -> PyResult<TensorView<'_, A>> {
        self.tensor_after(py, classifier, After::Stream(self.6))
    }

    /// Ordered after other work than that of the stream that was current when the view was made.
    pub fn tensor_after<A>(
        &self,
        py: Python<'_>,
        classifier: &mut Classifier<'_>,
        work: After,
    ) -> PyResult<TensorView<'_, A>> {
        let (memory, first, layout) = self.borrow(py, classifier, work)?;
        TensorView::new(memory, first, layout).map_err(|error| exception(py, &error))
    }

    pub fn gpu(&self) -> Option<u32> {
        self.5.try_into().ok()
    }

    /// The view's bytes, which must have no gaps.
    pub fn bytes<A>(&self, py: Python<'_>, classifier: &mut Classifier<'_>) -> PyResult<Memory<'_, A>> {
        let (memory, _, layout) = self.borrow(py, classifier, After::Stream(self.6))?;
        if layout.plan_whole(0, 0).dims.is_empty() {
            Ok(memory)
        } else {
            Err(invalid(py, "bytes are read into contiguous memory"))
        }
    }

    fn borrow<A>(
        &self,
        py: Python<'_>,
        classifier: &mut Classifier<'_>,
        work: After,
    ) -> PyResult<(Memory<'_, A>, u64, Layout)> {
        let (Self(_, address, _, _, _, device, ..), layout) = (self, self.layout(py)?);
        let (before, after) = layout.reach();
        if after > 0 && *address <= before {
            return Err(invalid(py, "the tensor has no memory"));
        }
        let place = match *device {
            HOST => Place::Host,
            UNKNOWN => classifier.place(*address),
            ordinal => Place::Cuda { ordinal: ordinal as u32, after: work },
        };
        // SAFETY: the package builds a view from its owner's own description of its memory, and checks that a
        // target is writable; the borrow of `self` keeps the owner alive. For a bare address, the API's caller
        // vouches for it.
        Ok((unsafe { Memory::from_raw(address - before, before + after, place) }, before, layout))
    }
}

/// Memory that outlasts the call that borrowed it. `views` must be kept for as long as `tensors` are used.
pub struct Kept<T> {
    pub tensors: Vec<T>,
    pub views: Arc<[View]>,
}

impl Kept<TensorSource<'static>> {
    pub fn tensors(py: Python<'_>, views: Vec<View>, registry: &Registry) -> PyResult<Self> {
        let mut classifier = registry.classifier();
        let source = |view: &View| {
            let source = view.tensor(py, &mut classifier)?;
            // SAFETY: only the lifetime changes, and the result comes with the views.
            Ok(unsafe { std::mem::transmute::<TensorSource<'_>, TensorSource<'static>>(source) })
        };
        Ok(Self { tensors: views.iter().map(source).collect::<PyResult<_>>()?, views: views.into() })
    }
}

impl Kept<Target<'static>> {
    pub fn bytes(py: Python<'_>, views: Vec<View>, registry: &Registry) -> PyResult<Self> {
        let mut classifier = registry.classifier();
        let target = |view: &View| {
            let target = view.bytes(py, &mut classifier)?;
            // SAFETY: only the lifetime changes, and the result comes with the views.
            Ok(unsafe { std::mem::transmute::<Target<'_>, Target<'static>>(target) })
        };
        Ok(Self { tensors: views.iter().map(target).collect::<PyResult<_>>()?, views: views.into() })
    }
}

/// Hands tensors to background jobs.
pub fn share(py: Python<'_>, cache: KvCache, views: Arc<[View]>) -> PyResult<KvTensors> {
    let registry = Registry::default();
    let target = |view: &View| {
        let target = view.tensor_after(py, &mut registry.classifier(), After::NOTHING)?;
        // SAFETY: only the lifetime changes. The result keeps the views, and lends its tensors to nobody for longer.
        Ok(unsafe {
            std::mem::transmute::<shardwell::TensorTarget<'_>, shardwell::TensorTarget<'static>>(target)
        })
    };
    Ok(KvTensors::new(cache, views.iter().map(target).collect::<PyResult<_>>()?, views))
}

/// Exposes a view's bytes. Transfers follow no stream unless they are given a fence.
pub fn expose(
    py: Python<'_>,
    endpoint: &Endpoint,
    view: View,
    reach: Reach,
    is_writable: bool,
) -> PyResult<Region> {
    let registry = Registry::default();
    let (memory, before, layout) = view.borrow::<ReadOnly>(py, &mut registry.classifier(), After::NOTHING)?;
    if before > 0 || layout.data_len() != memory.len() || layout.may_overlap() {
        return Err(invalid(py, "a region has no gaps; expose the whole buffer, and give the plan strides"));
    }
    let (start, len) = (memory.address(), memory.len());
    let place = view.gpu().map_or(Place::Host, |ordinal| Place::Cuda { ordinal, after: After::NOTHING });
    // SAFETY: the region keeps the view, and so the memory's owner. The package has checked that it `is_writable`.
    let region = py.detach(|| unsafe {
        match is_writable {
            true => endpoint.expose(Memory::from_raw(start, len, place), reach, view),
            false => endpoint.expose_source(Memory::from_raw(start, len, place), reach, view),
        }
    });
    region.map_err(|error| exception(py, &error))
}

pub fn by_address(endpoint: Endpoint, registry: Registry) -> ByAddress {
    // SAFETY: the API's caller vouches for a bare address, until it unregisters it or its transfer has ended.
    ByAddress::new(endpoint, move |start, len| unsafe {
        Memory::from_raw(start, len, registry.classifier().place(start))
    })
}

/// The work that a stream has now.
pub fn fence(py: Python<'_>, gpu: u32, stream: u64) -> PyResult<Fence> {
    /// For another thread's graph capture, if that keeps the default stream from being used.
    const PATIENCE: Duration = Duration::from_secs(30);
    // SAFETY: the package only names streams that torch, or CUDA itself, has given it.
    let fence = py.detach(|| unsafe { Fence::record(gpu, stream, Instant::now() + PATIENCE) });
    fence.map_err(|error| exception(py, &error.into()))
}

pub fn to_layout(py: Python<'_>, dtype: &str, shape: &[u64], strides: &[i64]) -> PyResult<Layout> {
    dtype.parse().and_then(|dtype| Layout::strided(dtype, shape, strides)).map_err(|cause| invalid(py, cause))
}

/// Pairs a list of addresses with a list of sizes. `Err` inside says why this one item is unusable.
pub fn pieces<'a, A>(
    addresses: &Bound<'_, PyAny>,
    sizes: &Bound<'_, PyAny>,
    classifier: &mut Classifier<'_>,
) -> PyResult<Result<Vec<Memory<'a, A>>, shardwell::Error>> {
    let (addresses, sizes) = (integers(addresses)?, integers(sizes)?);
    let refuse = |cause: &str| Ok(Err(shardwell::Error::InvalidArgument(cause.into())));
    if addresses.len() != sizes.len() {
        return refuse("an item has different numbers of addresses and sizes");
    }
    if addresses.iter().zip(&sizes).any(|(address, size)| *address == 0 && *size > 0) {
        return refuse("an address is null");
    }
    // SAFETY: a caller who passes addresses vouches for them until the call returns.
    let borrow = |(address, size)| unsafe { Memory::from_raw(address, size, classifier.place(address)) };
    Ok(Ok(addresses.into_iter().zip(sizes).map(borrow).collect()))
}

/// Like `pieces`, each with its offset in the object: from a list, or back to back from one number.
pub fn placed_pieces<'a, A>(
    addresses: &Bound<'_, PyAny>,
    sizes: &Bound<'_, PyAny>,
    offsets: &Bound<'_, PyAny>,
    classifier: &mut Classifier<'_>,
) -> PyResult<Result<Vec<Placed<'a, A>>, shardwell::Error>> {
    let pieces: Vec<Memory<'a, A>> = match pieces(addresses, sizes, classifier)? {
        Ok(pieces) => pieces,
        Err(refusal) => return Ok(Err(refusal)),
    };
    let offsets = if offsets.is_instance_of::<PyInt>() {
        let step = |next: &mut u64, piece: &Memory<'a, A>| {
            Some(std::mem::replace(next, next.saturating_add(piece.len())))
        };
        pieces.iter().scan(offsets.extract()?, step).collect()
    } else {
        integers(offsets)?
    };
    if offsets.len() != pieces.len() {
        return Ok(Err(shardwell::Error::InvalidArgument(
            "an item has different numbers of offsets and sizes".into(),
        )));
    }
    Ok(Ok(offsets.into_iter().zip(pieces).collect()))
}

type Placed<'a, A> = (u64, Memory<'a, A>);

/// From what `shardwell._endpoints.numbers` returns: a list, or the bytes of 64-bit numbers.
pub fn numbers(sequence: &Bound<'_, PyAny>) -> PyResult<Vec<u64>> {
    let Ok(packed) = sequence.cast::<PyBytes>() else { return integers(sequence) };
    Ok(packed.as_bytes().as_chunks().0.iter().map(|bytes| u64::from_ne_bytes(*bytes)).collect())
}

fn integers(sequence: &Bound<'_, PyAny>) -> PyResult<Vec<u64>> {
    // A batch of KV blocks has tens of thousands of them, and the general conversion is several times slower.
    let Ok(list) = sequence.cast::<PyList>() else { return general(sequence) };
    let mut numbers = Vec::with_capacity(list.len());
    let (mut previous, mut number) = (std::ptr::null_mut(), usize::MAX);
    for index in 0..list.len() {
        // SAFETY: the GIL is held and no Python code runs, so the borrowed items stay in the list. Another
        // type or a negative number gives `usize::MAX` and sets an error.
        unsafe {
            let item = ffi::PyList_GetItem(list.as_ptr(), index as isize);
            // Sizes are usually one object over and over.
            if item != previous {
                (previous, number) = (item, ffi::PyLong_AsSize_t(item));
            }
        }
        if number == usize::MAX {
            PyErr::take(list.py());
            return general(sequence);
        }
        numbers.push(number as u64);
    }
    Ok(numbers)
}

/// The APIs that take addresses raise only `TypeError`, also for a negative number.
fn general(sequence: &Bound<'_, PyAny>) -> PyResult<Vec<u64>> {
    sequence
        .extract()
        .map_err(|error: PyErr| PyTypeError::new_err(format!("expected addresses or sizes: {error}")))
}

pub fn register(
    registry: &Registry,
    client: &shardwell::Client,
    address: u64,
    size: u64,
) -> shardwell::Result<()> {
    // SAFETY: the API's caller vouches for a bare address, until it unregisters it.
    unsafe { registry.register(client.engine(), address, size) }
        .map_err(shardwell::Error::InvalidArgument)?;
    match registry.classifier().place(address) {
        Place::Cuda { ordinal, .. } => client.prepare(Some(ordinal)),
        _ => Ok(()),
    }
}
