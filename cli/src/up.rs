//! `shardwell up`: a whole cluster in one process.

use std::{io::Write, net::TcpListener, sync::Arc};

use anyhow::{Context, ensure};
use futures::future::{select_all, try_join_all};
use shardwell::{
    format_size,
    server::{Master, MasterConfig, Node, NodeConfig},
};
use tokio::task::JoinSet;

use crate::{
    arguments::Up,
    http,
    serve::{prepare, stop_request},
};

pub async fn up(arguments: Up) -> anyhow::Result<()> {
    ensure!(
        [1, 3, 5].contains(&arguments.masters),
        "a cluster has 1, 3 or 5 masters, not {}",
        arguments.masters
    );
    let access = prepare(&arguments.common)?;
    let (stop, data) = (stop_request()?, tempfile::Builder::new().prefix("shardwell-").tempdir()?);

    // Masters must know each other's ports before they start, so each port is held until its master takes it.
    let reserve = |index| {
        let port = if index == 0 { arguments.port } else { 0 };
        TcpListener::bind(("127.0.0.1", port))
            .with_context(|| format!("cannot listen on port {port}; try --port"))
    };
    let reserved = (0..arguments.masters).map(reserve).collect::<Result<Vec<_>, _>>()?;
    let addresses = reserved
        .iter()
        .map(|socket| Ok(socket.local_addr()?.to_string()))
        .collect::<std::io::Result<Vec<_>>>()?;
    let (peers, mut masters) = (addresses.join(","), Vec::new());
    for (index, (address, socket)) in addresses.into_iter().zip(reserved).enumerate() {
        let mut config = MasterConfig::new(address);
        (config.peers, config.access) = (Some(peers.clone()), access.clone());
        drop(socket);
        masters.push(Arc::new(Master::start(config, &data.path().join(index.to_string())).await?));
    }

    let serve = async {
        let (mut node, mut sites) = (NodeConfig::new(&peers, arguments.memory), JoinSet::new());
        node.access = access.clone();
        let _nodes = try_join_all((0..arguments.nodes).map(|_| Node::start(node.clone()))).await?;
        shardwell::Admin::with_access(&peers, std::time::Duration::from_secs(30), &access)?.status().await?;
        let context = http::Context::new(&masters, masters[0].address(), access)?;
        http::serve_master(arguments.http.as_deref(), None, context, &mut sites).await?;
        let (nodes, each) = (arguments.nodes, format_size(arguments.memory));
        eprintln!("Ready. Masters: {}. Nodes: {nodes} of {each}. Ctrl-C stops it.", masters.len());
        writeln!(std::io::stdout(), "export SHARDWELL_MASTERS={peers}")?;
        Err(select_all(masters.iter().map(|master| Box::pin(master.failure()))).await.0.into())
    };
    let outcome = tokio::select! {
        failed = serve => failed,
        () = stop => Ok(()),
    };
    for master in masters {
        master.stop().await;
    }
    outcome
}
