//! `shardwell master` and `shardwell node`.

use shardwell::{
    format_size,
    server::{Master, MasterConfig, Node, NodeConfig, SyncMode},
};
use tokio::signal::unix::{SignalKind, signal};

use crate::arguments;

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

pub async fn master(arguments: arguments::Master) -> anyhow::Result<()> {
    let stop = stop_request()?;
    let mut config = MasterConfig::new(arguments.listen);
    (config.peers, config.join) = (arguments.peers, arguments.join);
    config.lease_ttl = arguments.lease_ttl.unwrap_or(config.lease_ttl);
    config.node_ttl = arguments.node_ttl.unwrap_or(config.node_ttl);
    config.sync = match arguments.sync {
        arguments::Sync::Auto => SyncMode::Auto,
        arguments::Sync::Always => SyncMode::Always,
    };
    let master = Master::start(config, &arguments.data_dir).await?;
    tracing::info!("master listening on {}", master.address());
    tokio::select! {
        error = master.failure() => return Err(error.into()),
        () = stop => {}
    }
    master.stop().await;
    Ok(())
}

pub async fn node(arguments: arguments::Node) -> anyhow::Result<()> {
    let mut stop = stop_request()?;
    let mut config = NodeConfig::new(arguments.cluster.masters, arguments.memory);
    (config.listen, config.name, config.domain) = (arguments.listen, arguments.name, arguments.domain);
    config.repair_rate = arguments.repair_rate.unwrap_or(config.repair_rate);
    let node = tokio::select! {
        node = Node::start(config) => node?,
        () = &mut stop => return Ok(()),
    };
    tracing::info!("node lending {} on {}", format_size(arguments.memory), node.address());
    tokio::select! {
        () = node.drained() => tracing::info!("drained"),
        () = stop => {
            tracing::info!("draining; a second signal stops the node at once");
            tokio::select! {
                () = node.leave(arguments.grace) => {}
                () = stop_request()? => {}
            }
        }
    }
    Ok(())
}
