//! Reads a DLPack capsule without consuming it, so that the capsule itself keeps the memory alive.
#![allow(unsafe_code)]

use std::ffi::c_void;

use pyo3::{exceptions::PyTypeError, prelude::*, types::PyCapsule};
use shardwell::{DType, Layout};

use crate::errors::invalid;

/// `DLTensor`, which is also the start of an unversioned `DLManagedTensor`.
#[repr(C)]
struct Tensor {
    data: *const c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    context: *const c_void,
    deleter: *const c_void,
    flags: u64,
    tensor: Tensor,
}

/// A write would be refused, or would go to a copy.
const READ_ONLY_OR_COPIED: u64 = 0b11;

/// `(address, dtype, shape, byte strides, writable)`
type Description = (u64, &'static str, Vec<u64>, Vec<i64>, bool);

#[pyfunction]
pub fn describe_dlpack(capsule: &Bound<'_, PyCapsule>) -> PyResult<Description> {
    let py = capsule.py();
    // SAFETY: the DLPack protocol fixes what a capsule of each name points to, for as long as it lives. Only
    // the version is read before the version is known.
    let (tensor, writable) = unsafe {
        match capsule.pointer_checked(Some(c"dltensor_versioned")) {
            Ok(pointer) if pointer.cast::<u32>().read() != 1 => {
                return Err(PyTypeError::new_err("only DLPack 1 is supported"));
            }
            Ok(pointer) => {
                let versioned = pointer.cast::<Versioned>().as_ref();
                (&versioned.tensor, versioned.flags & READ_ONLY_OR_COPIED == 0)
            }
            Err(_) => (capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref(), true),
        }
    };
    let (code, bits, lanes) = (tensor.type_code, tensor.bits, tensor.lanes);
    let dtype = dtype(code, bits, lanes).ok_or_else(|| {
        invalid(py, format!("DLPack type {code} with {lanes} x {bits} bits is not supported"))
    })?;
    let numbers = |pointer: *const i64| {
        // SAFETY: the shape, and the strides unless they are null, have `ndim` entries.
        (0..tensor.ndim.max(0) as usize).map(move |dim| unsafe { pointer.add(dim).read() })
    };
    let shape: Vec<u64> = numbers(tensor.shape).map(|extent| extent as u64).collect();
    let strides = match tensor.strides.is_null() {
        true => Layout::contiguous(dtype, &shape).map_err(|cause| invalid(py, cause))?.strides().to_vec(),
        false => numbers(tensor.strides).map(|stride| stride.saturating_mul(dtype.size() as i64)).collect(),
    };
    Ok((tensor.data as u64 + tensor.byte_offset, dtype.name(), shape, strides, writable))
}

fn dtype(code: u8, bits: u8, lanes: u16) -> Option<DType> {
    let name = match code {
        17 if (bits, lanes) == (4, 2) => return Some(DType::F4E2M1x2),
        _ if lanes != 1 => return None,
        0 => format!("int{bits}"),
        1 => format!("uint{bits}"),
        2 => format!("float{bits}"),
        4 => format!("bfloat{bits}"),
        5 => format!("complex{bits}"),
        6 => "bool".into(),
        10 => "float8_e4m3fn".into(),
        11 => "float8_e4m3fnuz".into(),
        12 => "float8_e5m2".into(),
        13 => "float8_e5m2fnuz".into(),
        14 => "float8_e8m0fnu".into(),
        _ => return None,
    };
    name.parse().ok().filter(|dtype: &DType| dtype.size() * 8 == u64::from(bits))
}
