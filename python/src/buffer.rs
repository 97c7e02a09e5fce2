//! Hands a read's result to Python.
#![allow(unsafe_code)]

use std::ffi::c_int;

use pyo3::{ffi, prelude::*, types::PyBytes};

/// Copying more than this is slow enough to release the GIL for.
const QUICK_COPY: usize = 256 << 10;

/// Writable bytes for `memoryview`, `numpy.frombuffer` and `torch.frombuffer`. They go back to the pool when
/// the last view of them is gone.
#[pyclass(frozen, module = "shardwell._native")]
pub struct Buffer {
    address: usize,
    len: usize,
    _owner: shardwell::Buffer,
}

impl From<shardwell::Buffer> for Buffer {
    fn from(mut buffer: shardwell::Buffer) -> Self {
        Self { address: buffer.as_mut_ptr() as usize, len: buffer.len(), _owner: buffer }
    }
}

#[pymethods]
impl Buffer {
    fn __len__(&self) -> usize {
        self.len
    }

    fn ptr(&self) -> usize {
        self.address
    }

    fn size(&self) -> usize {
        self.len
    }

    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let Self { address, len, .. } = *this.get();
        // SAFETY: Python passes a valid `view`, which then holds a reference to this object. The bytes never
        // move, and Rust does not touch them again.
        let status =
            unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), address as _, len as isize, 0, flags) };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(this.py())) }
    }
}

pub fn to_bytes<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    if bytes.len() <= QUICK_COPY {
        return Ok(PyBytes::new(py, bytes).into_any());
    }
    // SAFETY: a null source makes a new `bytes` of that length, which may be filled until it is shared.
    unsafe {
        let object = Bound::from_owned_ptr_or_err(
            py,
            ffi::PyBytes_FromStringAndSize(std::ptr::null(), bytes.len() as isize),
        )?;
        let address = ffi::PyBytes_AsString(object.as_ptr()) as usize;
        py.detach(|| (address as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()));
        Ok(object)
    }
}
