//! `shardwell master` and `shardwell node`.

use std::{
    collections::BTreeSet,
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use shardwell::{
    Access, DiskConfig, EventOptions, format_size,
    server::{Eviction, Master, MasterConfig, Node, NodeConfig, SyncMode},
};
use tokio::{
    runtime::{Builder, Runtime},
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};

use crate::{arguments, events, http};

const SHORTEST_SAFE_TOKEN: usize = 16;

/// Finishes on SIGINT or SIGTERM. Signals count from this call on, not from the first poll.
pub fn stop_request() -> std::io::Result<impl Future<Output = ()> + Unpin> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(Box::pin(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }))
}

/// What every server does first.
pub fn prepare(common: &arguments::Common) -> anyhow::Result<Access> {
    // The usual soft limit of 1,024 descriptors would be the limit on clients.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).ok();
    let access = common.access()?;
    let shortest = access.credentials()?.identify(|token| token.secret().len() < SHORTEST_SAFE_TOKEN);
    if shortest.is_some_and(|holder| holder.token.is_some()) {
        tracing::warn!("a token is short enough to guess; `openssl rand -hex 32` makes a good one");
    }
    Ok(access)
}

/// Half the cores are left to syncs, snapshots and the kernel's side of the sockets.
pub fn master_runtime() -> std::io::Result<Runtime> {
    let workers = std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).max(1));
    let start = move || _ = shardwell_transport::net::allow_polling(workers == 1);
    Builder::new_multi_thread().worker_threads(workers).on_thread_start(start).enable_all().build()
}

pub async fn master(arguments: arguments::Master) -> anyhow::Result<()> {
    let (stop, access) = (stop_request()?, prepare(&arguments.common)?);
    let mut config = MasterConfig::new(&arguments.listen);
    (config.advertise, config.access) = (arguments.advertise, access.clone());
    (config.peers, config.join) = (arguments.peers, arguments.join);
    config.lease_ttl = arguments.lease_ttl.unwrap_or(config.lease_ttl);
    config.node_ttl = arguments.node_ttl.unwrap_or(config.node_ttl);
    config.rejoin_ttl = arguments.rejoin_ttl.unwrap_or(config.rejoin_ttl);
    config.soft_pin_ttl = arguments.soft_pin_ttl.unwrap_or(config.soft_pin_ttl);
    config.disk_ttl = arguments.disk_ttl.unwrap_or(config.disk_ttl);
    config.max_keys = arguments.max_keys.unwrap_or(config.max_keys);
    config.event_history = arguments.event_history.unwrap_or(config.event_history);
    config.eviction = match arguments.eviction {
        arguments::Eviction::Adaptive => Eviction::Adaptive,
        arguments::Eviction::Lru => Eviction::Lru,
        arguments::Eviction::Off => Eviction::Off,
    };
    config.soft_pins_yield = !arguments.keep_soft_pins;
    config.sync = match arguments.sync {
        arguments::Sync::Auto => SyncMode::Auto,
        arguments::Sync::Always => SyncMode::Always,
    };
    let certificate = arguments.http_cert.zip(arguments.http_key).map(http::certificate).transpose()?;
    let data_dir = arguments.data_dir.map_or_else(|| default_data_dir(&config.listen), Ok)?;
    let (master, mut sites) = (Arc::new(Master::start(config, &data_dir).await?), JoinSet::new());
    tracing::info!(address = master.address(), ?data_dir, "master started");

    let context = || http::Context::new(std::slice::from_ref(&master), &arguments.listen, access.clone());
    if let Some(address) = arguments.engine_metadata {
        http::serve_engine_metadata(&address, &access, &mut sites).await?;
    }
    if let Some(address) = arguments.events.as_deref().and_then(http::chosen) {
        // Its own connections keep a listing from delaying the probes of the HTTP side.
        let context = Arc::new(context()?);
        let connect = move || {
            let context = context.clone();
            async move { context.client().await.cloned() }
        };
        let mut options = EventOptions::default();
        options.all_namespaces = true;
        let site = events::bind(address, &access).await?;
        sites.spawn(events::serve(site, options, arguments.events_backend_id, connect));
    }
    http::serve_master(arguments.http.as_deref(), certificate, context()?, &mut sites).await?;
    tokio::select! {
        error = master.failure() => return Err(error.into()),
        () = stop => {}
    }
    master.stop().await;
    Ok(())
}

fn default_data_dir(listen: &str) -> anyhow::Result<PathBuf> {
    let chosen = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let state = chosen.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    let port = listen.trim().rsplit(':').next().unwrap_or_default();
    Ok(state
        .context("this user has no home directory; give --data-dir")?
        .join(format!("shardwell/master-{port}")))
}

pub async fn node(arguments: arguments::Node) -> anyhow::Result<()> {
    let mut stop = stop_request()?;
    let mut config = NodeConfig::new(arguments.cluster.masters, arguments.memory);
    (config.access, config.advertise) = (prepare(&arguments.cluster.common)?, arguments.advertise);
    (config.any_user, config.memory_dir) = (arguments.any_user, arguments.memory_dir);
    (config.listen, config.name, config.domain) = (arguments.listen, arguments.name, arguments.domain);
    config.repair_rate = arguments.repair_rate.unwrap_or(config.repair_rate);
    (config.transport, config.rdma_devices) = (arguments.paths.transport, arguments.paths.rdma_devices);
    config.disk = arguments.disk.map(DiskConfig::new);
    config.disk.iter_mut().for_each(|disk| disk.size = arguments.disk_size);
    let (monitor, mut sites) = (Arc::new(OnceLock::new()), JoinSet::new());
    if let Some(address) = arguments.http.as_deref().and_then(http::chosen) {
        http::serve_node(address, monitor.clone(), &mut sites).await?;
    }
    let node = tokio::select! {
        node = Node::start(config) => node?,
        () = &mut stop => return Ok(()),
    };
    monitor.set(node.monitor()).ok();
    tracing::info!(address = node.address(), memory = format_size(arguments.memory), "node started");
    let mut nodes = vec![node];
    for (ordinal, memory) in
        BTreeSet::from_iter(arguments.gpus).into_iter().zip(arguments.gpu_memory.into_iter().cycle())
    {
        let lent = tokio::select! {
            lent = nodes[0].lend_gpu(ordinal, memory) => lent,
            () = &mut stop => return leave(nodes, arguments.grace).await,
        };
        match lent {
            Ok(node) => nodes.push(node),
            Err(error) => return leave(nodes, arguments.grace).await.and(Err(error.into())),
        }
        tracing::info!(gpu = ordinal, memory = format_size(memory), "lending GPU memory");
    }
    tokio::select! {
        () = nodes[0].drained() => {
            tracing::info!("drained");
            nodes.remove(0);
        }
        () = stop => tracing::info!("stopping; a second signal stops the node at once"),
    }
    leave(nodes, arguments.grace).await
}

async fn leave(nodes: Vec<Node>, grace: Duration) -> anyhow::Result<()> {
    let stopped = tokio::select! {
        stopped = JoinSet::from_iter(nodes.into_iter().map(|node| node.stop(grace))).join_all() => stopped,
        () = stop_request()? => {
            tracing::warn!("stopping at once; what was not saved yet is lost");
            return Ok(());
        }
    };
    let losses: Vec<_> = stopped.into_iter().filter_map(|stopped| Some(stopped.err()?.to_string())).collect();
    anyhow::ensure!(losses.is_empty(), "{}", losses.join("\n"));
    Ok(())
}
