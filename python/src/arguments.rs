//! Plain arguments, as the Python layer passes them.

use pyo3::{
    exceptions::PyTypeError,
    prelude::*,
    types::{PyBytes, PyString},
};
use shardwell::{Axis, Key, Pin, PutOptions, Selection, Shard, Slice};

use crate::errors::invalid;

/// A `str` or `bytes`. Bytes that are not UTF-8 appear in a `str` as they do in file names.
pub struct PyKey(pub Key);

impl From<PyKey> for Key {
    fn from(key: PyKey) -> Self {
        key.0
    }
}

impl FromPyObject<'_, '_> for PyKey {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(text) = object.cast::<PyString>() {
            return match text.to_str() {
                Ok(text) => Ok(Self(text.into())),
                Err(_) => text.call_method1("encode", ("utf-8", "surrogateescape"))?.extract(),
            };
        }
        match object.cast::<PyBytes>() {
            Ok(bytes) => Ok(Self(bytes.as_bytes().into())),
            Err(_) => Err(PyTypeError::new_err(format!(
                "a key is a str or bytes, not {}",
                object.get_type().name()?
            ))),
        }
    }
}

pub fn key_text<'py>(py: Python<'py>, key: &Key) -> PyResult<Bound<'py, PyAny>> {
    match std::str::from_utf8(key.as_bytes()) {
        Ok(text) => Ok(PyString::new(py, text).into_any()),
        Err(_) => PyBytes::new(py, key.as_bytes()).call_method1("decode", ("utf-8", "surrogateescape")),
    }
}

/// `(replace, replicas, min_replicas, preferred nodes, pin)`
pub struct PyOptions(pub PutOptions);

impl FromPyObject<'_, '_> for PyOptions {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (replace, replicas, fewest, preferred, pin): (
            bool,
            i64,
            Option<i64>,
            Vec<String>,
            Option<String>,
        ) = object.extract()?;
        // Out of range stays out of range, and the client then names the limit.
        let count = |count: i64| count.clamp(0, u8::MAX.into()) as u8;
        let mut options = PutOptions::default();
        (options.replace, options.replicas, options.min_replicas) =
            (replace, count(replicas), fewest.map(count));
        options.preferred_nodes = preferred;
        options.pin = match pin.as_deref() {
            None => Pin::None,
            Some("soft") => Pin::Soft,
            Some("hard") => Pin::Hard,
            Some(other) => {
                return Err(invalid(object.py(), format!("pin is 'soft', 'hard' or None, not {other:?}")));
            }
        };
        Ok(Self(options))
    }
}

/// A number that must fit `T`. Python's own complaint would not say which one.
pub fn bounded<T: TryFrom<i128>>(py: Python<'_>, what: &str, number: i128) -> PyResult<T> {
    T::try_from(number).map_err(|_| invalid(py, format!("{what} cannot be {number}")))
}

/// A `shardwell.Axis`.
pub struct PyAxis(Axis);

impl FromPyObject<'_, '_> for PyAxis {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let py = object.py();
        let dim: Option<i128> = object.getattr("dim")?.extract()?;
        Ok(Self(Axis {
            kind: object.getattr("kind")?.extract::<String>()?.parse().map_err(|cause| invalid(py, cause))?,
            rank: bounded(py, "an axis's rank", object.getattr("rank")?.extract()?)?,
            size: bounded(py, "an axis's size", object.getattr("size")?.extract()?)?,
            dim: dim.map(|dim| bounded(py, "an axis's dim", dim)).transpose()?,
        }))
    }
}

/// `(axes, full shape, offset)`
pub type PyShard = (Vec<PyAxis>, Option<Vec<i128>>, Option<Vec<i128>>);

pub fn to_shard(py: Python<'_>, (axes, full_shape, offset): PyShard) -> PyResult<Shard> {
    let numbers = |what, list: Option<Vec<i128>>| {
        list.map(|list| list.into_iter().map(|number| bounded(py, what, number)).collect::<PyResult<_>>())
            .transpose()
    };
    let mut shard = Shard::default();
    shard.axes = axes.into_iter().map(|axis| axis.0).collect();
    (shard.full_shape, shard.offset) = (numbers("an extent", full_shape)?, numbers("an offset", offset)?);
    Ok(shard)
}

/// `(axes, [(start, stop), ...])`
pub type PySelection = (Vec<PyAxis>, Vec<(Option<i64>, Option<i64>)>);

pub fn to_selection((axes, slices): PySelection) -> Selection {
    let slices = slices.into_iter().map(|(start, stop)| Slice { start, stop }).collect();
    Selection { axes: axes.into_iter().map(|axis| axis.0).collect(), slices }
}
