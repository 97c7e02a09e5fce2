//! How a command runs, and how it reports a failure.

use std::io;

use tokio::runtime::Runtime;

pub fn block_on(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    run_on(Runtime::new(), work)
}

pub fn run_on(
    runtime: io::Result<Runtime>,
    work: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<()> {
    let runtime = runtime?;
    let outcome = runtime.block_on(work);
    // A snapshot that is still being written is not worth waiting for.
    runtime.shutdown_background();
    outcome
}

pub fn fail(error: &anyhow::Error, status: u8) -> u8 {
    eprintln!("shardwell: {error:#}");
    status
}
