//! `shardwell._native`: translates between Python objects and the Rust client. It is private to the package.

mod addresses;
mod arguments;
mod buffer;
mod classes;
mod client;
mod direct;
mod dlpack;
mod errors;
mod handles;
mod handover;
mod interrupt;
mod kv;
mod kv_layout;
mod lease;
mod memory;
mod offload;
mod offload_objects;
mod publish;
mod reports;
mod routers;
mod slices;
mod started;
mod views;
mod weights;
mod windows;

use std::{ffi::OsString, path::PathBuf};

use pyo3::prelude::*;

use self::classes::add_class;

#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>, shim: PathBuf) -> u8 {
    py.detach(|| shardwell_cli::main(arguments, Some(shim)))
}

#[pyfunction]
fn parse_size(py: Python<'_>, text: &str) -> PyResult<u64> {
    shardwell::parse_size(text).map_err(|cause| errors::invalid(py, cause))
}

#[pyfunction]
fn parse_switch(py: Python<'_>, text: &str) -> PyResult<bool> {
    shardwell::parse_switch(text).map_err(|cause| errors::invalid(py, cause))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("DEFAULT_MASTER", shardwell::DEFAULT_MASTER)?;
    add_class::<buffer::Buffer>(module)?;
    add_class::<client::Client>(module)?;
    add_class::<addresses::ByAddress>(module)?;
    direct::add_to(module)?;
    handles::add_to(module)?;
    handover::add_to(module)?;
    kv::add_to(module)?;
    kv_layout::add_to(module)?;
    offload::add_to(module)?;
    add_class::<offload_objects::ObjectCalls>(module)?;
    routers::add_to(module)?;
    windows::add_to(module)?;
    views::add_to(module)?;
    publish::add_to(module)?;
    weights::add_to(module)?;
    add_class::<started::StartedPut>(module)?;
    add_class::<interrupt::Cancellation>(module)?;
    module.add_function(wrap_pyfunction!(dlpack::describe_dlpack, module)?)?;
    module.add_function(wrap_pyfunction!(main, module)?)?;
    module.add_function(wrap_pyfunction!(parse_switch, module)?)?;
    module.add_function(wrap_pyfunction!(parse_size, module)?)
}
