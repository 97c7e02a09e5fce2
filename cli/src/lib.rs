//! The `shardwell` program. It is a library too, so that the Python package can carry it.

mod arguments;
mod bench;
mod http;
mod models;
mod mooncake_flags;
mod run;
mod serve;
mod show;
mod up;

use std::{ffi::OsString, io::IsTerminal, path::PathBuf};

use clap::Parser;
use shardwell::{Client, Config};
use tracing_subscriber::EnvFilter;

use self::arguments::{Arguments, Command, Members, Quota, Space};

/// It serves the Python module too. glibc's returns a large batch's plans to the kernel after every call,
/// and faulting them in again costs as much as making them.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs the program and returns its exit status. `shim` is the folder that `shardwell run` puts on
/// `PYTHONPATH`, where the caller knows it.
pub fn main(arguments: impl IntoIterator<Item = OsString>, shim: Option<PathBuf>) -> u8 {
    start_logging("info");
    let mut arguments: Vec<_> = arguments.into_iter().collect();
    if arguments.get(1).is_some_and(|command| command == "master") {
        match mooncake_flags::translate(arguments.split_off(2)) {
            Ok((native, needless)) => {
                arguments.extend(native);
                if !needless.is_empty() {
                    tracing::warn!("these Mooncake settings have no effect here: {}", needless.join(", "));
                }
            }
            Err(error) => return fail(&error, 2),
        }
    }
    let command = match Arguments::try_parse_from(arguments) {
        Ok(arguments) => arguments.command,
        Err(error) => {
            error.print().ok();
            return error.exit_code() as u8;
        }
    };
    let outcome = match command {
        Command::Master(arguments) => block_on(serve::master(arguments)),
        Command::Node(arguments) => block_on(serve::node(arguments)),
        Command::Up(arguments) => block_on(up::up(arguments)),
        Command::Status(arguments) => block_on(show::status(arguments)),
        Command::Ls(arguments) => {
            with_client(&arguments.space, async |client| show::ls(client, &arguments).await)
        }
        Command::Import(arguments) => {
            with_client(&arguments.space, async |client| models::import(client, &arguments).await)
        }
        Command::Export(arguments) => {
            with_client(&arguments.space, async |client| models::export(client, &arguments).await)
        }
        Command::Drain(arguments) => {
            block_on(async { Ok(arguments.leader.admin()?.drain(&arguments.node).await?) })
        }
        Command::Bench(arguments) => bench::bench(&arguments),
        Command::Quota(Quota { namespace, size, leader }) => {
            block_on(async { Ok(leader.admin()?.set_quota(&namespace, size.0).await?) })
        }
        Command::Members(Members::Remove { address, leader }) => {
            block_on(async { Ok(leader.admin()?.remove_master(&address).await?) })
        }
        Command::Run(arguments) => return run::run(&arguments.command, shim),
    };
    outcome.map_or_else(|error| fail(&error, 1), |()| 0)
}

/// Logs Shardwell's own events at `level` to standard error, unless `SHARDWELL_LOG` has another filter.
pub fn start_logging(level: &str) {
    // The libraries' errors reach us as values, and are logged once, where they are handled.
    let chosen = std::env::var("SHARDWELL_LOG").unwrap_or_else(|_| level.into());
    let directives = if chosen.contains('=') { chosen } else { format!("shardwell={}", chosen.trim()) };
    let format =
        tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(std::io::stderr().is_terminal());
    // Reporting that the log cannot be written would panic, since that goes to the same place.
    format.log_internal_errors(false).with_env_filter(EnvFilter::new(directives)).try_init().ok();
}

fn block_on(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(work);
    // A snapshot that is still being written is not worth waiting for.
    runtime.shutdown_background();
    outcome
}

/// A signal drops the work, and so its temporary files and whatever it holds in the cluster.
fn with_client(
    Space { leader, namespace }: &Space,
    work: impl AsyncFnOnce(&Client) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    block_on(async {
        // The flag limits the search for the leader, and not the copies.
        leader.admin()?.status().await?;
        let mut config = Config::cluster(&leader.cluster.masters);
        config.namespace = namespace.clone();
        let client = Client::start(config).await?;
        let outcome = tokio::select! {
            outcome = work(&client) => outcome,
            () = serve::stop_request()? => Err(anyhow::anyhow!("interrupted")),
        };
        client.close().await;
        outcome
    })
}

fn fail(error: &anyhow::Error, status: u8) -> u8 {
    eprintln!("shardwell: {error:#}");
    status
}
