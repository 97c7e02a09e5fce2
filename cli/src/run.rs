//! `shardwell run`: becomes the command, with our stand-in modules first on `PYTHONPATH`.

use std::{
    env,
    ffi::OsString,
    io,
    os::unix::{ffi::OsStringExt, process::CommandExt},
    path::PathBuf,
    process::Command,
};

use anyhow::Context;
use shardwell_transport::GpuWait;

use crate::{arguments::Run, process::fail};

/// Returns only if the command could not be started, with the status that a shell would give.
pub fn run(Run { command, gpu_wait, namespace, replace_engine }: &Run, shim: Option<PathBuf>) -> u8 {
    let path = match shim.map_or_else(ask_python, Ok).and_then(python_path) {
        Ok(path) => path,
        Err(error) => return fail(&error, 1),
    };
    let wait = gpu_wait.map(|wait| (GpuWait::VARIABLE, wait.name()));
    let namespace = namespace.as_ref().map(|name| ("SHARDWELL_RUN_NAMESPACE", name));
    let error = Command::new(&command[0])
        .args(&command[1..])
        .env("PYTHONPATH", path)
        .envs(wait)
        .envs(namespace)
        .envs(replace_engine.then_some(("SHARDWELL_REPLACE_ENGINE", "1")))
        .exec();
    let status = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
    fail(&anyhow::Error::new(error).context(format!("cannot run {:?}", command[0])), status)
}

fn python_path(shim: PathBuf) -> anyhow::Result<OsString> {
    // An empty entry would put the working directory on the path.
    let inherited = env::var_os("PYTHONPATH").filter(|path| !path.is_empty());
    let entries = [shim].into_iter().chain(inherited.iter().flat_map(env::split_paths));
    env::join_paths(entries).context("the package's folder cannot be put on PYTHONPATH")
}

/// The program that cargo builds has no modules of its own.
fn ask_python() -> anyhow::Result<PathBuf> {
    let script = "import os, shardwell.__main__ as m; os.write(1, os.fsencode(m.SHIM))";
    let output = Command::new("python3")
        .args(["-P", "-c", script])
        .output()
        .ok()
        .filter(|output| output.status.success());
    Ok(OsString::from_vec(
        output.context("`run` needs the shardwell Python package, and python3 cannot import it")?.stdout,
    )
    .into())
}
