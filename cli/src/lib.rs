//! The `shardwell` program. It is a library too, so that the Python package can carry it.

mod arguments;
mod bench;
mod doctor;
mod events;
mod http;
mod logging;
mod members;
mod models;
mod mooncake_flags;
mod objects;
mod process;
mod run;
mod serve;
mod settings;
mod show;
mod up;

use std::{ffi::OsString, path::PathBuf};

use clap::FromArgMatches;
pub use logging::start_library_logging;
use shardwell::Client;

use self::{
    arguments::{Arguments, Change, Command, Members, Quota, Space},
    process::{block_on, fail, run_on},
};

/// It serves the Python module too. glibc's returns a large batch's plans to the kernel after every call,
/// and faulting them in again costs as much as making them.
#[global_allocator]
static ALLOCATOR: shardwell_transport::Allocator = shardwell_transport::Allocator;

/// Runs the program and returns its exit status. `shim` is the folder that `shardwell run` puts on
/// `PYTHONPATH`, where the caller knows it.
pub fn main(arguments: impl IntoIterator<Item = OsString>, shim: Option<PathBuf>) -> u8 {
    let (command, needless) = match parse(arguments.into_iter().collect()) {
        Ok(parsed) => parsed,
        Err(error) => {
            let Some(usage) = error.downcast_ref::<clap::Error>() else { return fail(&error, 2) };
            usage.print().ok();
            return usage.exit_code() as u8;
        }
    };
    command.common().into_iter().for_each(|common| logging::start(&common.log, common.log_format));
    if !needless.is_empty() {
        tracing::warn!("these Mooncake settings have no effect here: {}", needless.join(", "));
    }
    let outcome = match command {
        Command::Master(arguments) => run_on(serve::master_runtime(), serve::master(arguments)),
        Command::Node(arguments) => block_on(serve::node(arguments)),
        Command::Up(arguments) => block_on(up::up(arguments)),
        Command::Status(arguments) => block_on(members::status(&arguments)),
        Command::Doctor(arguments) => block_on(doctor::doctor(&arguments)),
        Command::Put(arguments) => objects::open_source(arguments.file.as_deref()).and_then(|source| {
            with_client(&arguments.space, async |client| objects::put(client, &arguments, source).await)
        }),
        Command::Get(arguments) => {
            with_client(&arguments.space, async |client| objects::get(client, &arguments).await)
        }
        Command::Ls(arguments) => {
            with_client(&arguments.space, async |client| objects::ls(client, &arguments).await)
        }
        Command::Rm(arguments) => {
            with_client(&arguments.space, async |client| objects::rm(client, &arguments).await)
        }
        Command::Stat(arguments) => {
            with_client(&arguments.space, async |client| objects::stat(client, &arguments).await)
        }
        Command::Events(arguments) => {
            with_client(&arguments.space, async |client| events::events(client, &arguments).await)
        }
        Command::Import(arguments) => {
            with_client(&arguments.space, async |client| models::import(client, &arguments).await)
        }
        Command::Export(arguments) => {
            with_client(&arguments.space, async |client| models::export(client, &arguments).await)
        }
        Command::Drain(arguments) => block_on(members::drain(&arguments)),
        Command::Bench(arguments) => bench::bench(&arguments),
        Command::Quota(Quota { namespace, size, leader }) => {
            block_on(async { Ok(leader.admin()?.set_quota(&namespace, size.0).await?) })
        }
        Command::Members(Members { change: None, list }) => block_on(members::masters(&list)),
        Command::Members(Members { change: Some(Change::Remove { address, leader }), .. }) => {
            block_on(async { Ok(leader.admin()?.remove_master(&address).await?) })
        }
        Command::Run(arguments) => return run::run(&arguments, shim),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut settings::command(), "shardwell", &mut script);
            show::write(&script).map(drop)
        }
    };
    outcome.map_or_else(|error| fail(&error, 1), |()| 0)
}

/// With the names of Mooncake's settings that were given and have no effect.
fn parse(mut arguments: Vec<OsString>) -> anyhow::Result<(Command, Vec<String>)> {
    let mut needless = Vec::new();
    if arguments.get(1).is_some_and(|command| command == "master") {
        let native;
        (native, needless) = mooncake_flags::translate(arguments.split_off(2))?;
        arguments.extend(native);
    }
    let arguments = settings::complete(arguments, |name| std::env::var_os(name))?;
    Ok((
        Arguments::from_arg_matches(&settings::command().try_get_matches_from(arguments)?)?.command,
        needless,
    ))
}

/// A signal drops the work, and so its temporary files and whatever it holds in the cluster.
fn with_client(space: &Space, work: impl AsyncFnOnce(&Client) -> anyhow::Result<()>) -> anyhow::Result<()> {
    block_on(async {
        // The flag limits the search for the leader, and not the copies.
        space.leader.admin()?.status().await?;
        let client = Client::start(space.config()?).await?;
        let outcome = tokio::select! {
            outcome = work(&client) => outcome,
            () = serve::stop_request()? => Err(anyhow::anyhow!("interrupted")),
        };
        client.close().await;
        outcome
    })
}
