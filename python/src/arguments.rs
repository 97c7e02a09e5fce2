//! Plain arguments, as the Python layer passes them.

use std::time::Duration;

use pyo3::{
    exceptions::PyTypeError,
    prelude::*,
    pybacked::PyBackedStr,
    types::{PyBytes, PyString},
};
use shardwell::{Axis, Key, Pin, PutOptions, Selection, Shard, Slice, Tier};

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

/// A `shardwell._options.Options`: `(mode, replicas, min_replicas, preferred nodes, pin, its seconds, groups, tier)`.
pub struct PyOptions(pub PutOptions);

type RawOptions =
    (PyBackedStr, i128, Option<i128>, Vec<String>, Option<PyBackedStr>, Option<f64>, Vec<PyKey>, PyBackedStr);

impl FromPyObject<'_, '_> for PyOptions {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (mode, replicas, fewest, preferred, pin, pin_seconds, groups, tier): RawOptions =
            object.extract()?;
        // Out of range stays out of range, and the client then names the limit.
        let count = |count: i128| count.clamp(0, u8::MAX.into()) as u8;
        let mut options = PutOptions::default();
        options.replace = matches!(&*mode, "replace" | "update");
        (options.defer_to_staged, options.keep_pin) = (&*mode == "defer", &*mode == "update");
        (options.replicas, options.min_replicas) = (count(replicas), fewest.map(count));
        options.soft_pin_ttl =
            pin_seconds.map(|seconds| duration(object.py(), "a pin's time", seconds)).transpose()?;
        options.groups = groups.into_iter().map(Into::into).collect();
        options.preferred_nodes = preferred;
        options.tier = match &*tier {
            "dram" => Tier::Dram,
            "gpu" => Tier::Gpu,
            other => return Err(invalid(object.py(), format!("tier is 'dram' or 'gpu', not {other:?}"))),
        };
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

pub fn duration(py: Python<'_>, what: &str, seconds: f64) -> PyResult<Duration> {
    match Duration::try_from_secs_f64(seconds) {
        Ok(duration) => Ok(duration),
        Err(_) if seconds > 0.0 => Ok(Duration::MAX),
        Err(_) => Err(invalid(py, format!("{what} cannot be {seconds}"))),
    }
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

pub fn to_token(py: Python<'_>, token: Option<&str>) -> PyResult<Option<shardwell::Token>> {
    token.map(shardwell::Token::new).transpose().map_err(|cause| invalid(py, cause))
}

pub fn to_transport(py: Python<'_>, name: Option<&str>) -> PyResult<Option<shardwell::Transport>> {
    name.map(str::parse).transpose().map_err(|cause| invalid(py, cause))
}
