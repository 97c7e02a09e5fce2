//! The HTTP side of masters and nodes.

mod context;
mod digest;
mod engine_metadata;
mod health;
mod metrics;
mod mooncake;
mod page;
mod routing;
mod server;
mod viewer;

use std::{
    io,
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use anyhow::ensure;
use axum::{Router, middleware};
pub use context::Context;
pub use server::Site;
use shardwell::{Access, monitor::NodeMonitor};
use shardwell_transport::net::{Certificate, Followed};
use tokio::task::JoinSet;

use self::digest::Guard;

/// `None` for `off`.
pub fn chosen(address: &str) -> Option<&str> {
    Some(address.trim()).filter(|address| !address.eq_ignore_ascii_case("off"))
}

/// From the files of a certificate and its key.
pub fn certificate((chain, key): (PathBuf, PathBuf)) -> io::Result<Followed<Certificate>> {
    Followed::files(vec![chain, key], |paths| Certificate::load(&paths[0], &paths[1]))
}

/// Without an address, a master on the default port gets Mooncake's port for HTTP, if that is free.
pub async fn serve_master(
    address: Option<&str>,
    certificate: Option<Followed<Certificate>>,
    context: Context,
    tasks: &mut JoinSet<()>,
) -> anyhow::Result<()> {
    let mut site = match (address.map(chosen), context.listen.strip_suffix(":50051")) {
        (Some(None), _) | (None, None) => return Ok(()),
        (Some(Some(address)), _) => Site::bind(address, "the status page").await?,
        (None, Some(host)) => match Site::bind(&format!("{host}:9003"), "the status page").await {
            Ok(site) => site,
            Err(error) => {
                tracing::warn!("{error:#}; choose another place with --http");
                return Ok(());
            }
        },
    };
    let guard = match (&context.access.token, context.access.insecure == Some(true)) {
        (Some(_), _) => {
            Guard::Tokens { accepted: context.access.credentials()?, is_https: certificate.is_some() }
        }
        (None, true) => Guard::Nothing,
        (None, false) => Guard::Loopback,
    };
    ensure!(
        !site.is_exposed() || !matches!(guard, Guard::Loopback),
        "HTTP beyond loopback would show every key to anyone; set SHARDWELL_TOKEN, or accept that with --insecure"
    );
    site.certificate = certificate;
    let guarded = Router::new().merge(page::routes()).merge(mooncake::key_routes()).merge(routing::routes());
    let routes = guarded
        .route_layer(middleware::from_fn_with_state(guard, digest::check))
        .merge(mooncake::open_routes())
        .merge(health::master_routes())
        .merge(metrics::master_routes());
    site.serve(routes.with_state(Arc::new(context)), tasks);
    Ok(())
}

/// It shows no keys. `node` is empty until the node has joined.
pub async fn serve_node(
    address: &str,
    node: Arc<OnceLock<NodeMonitor>>,
    tasks: &mut JoinSet<()>,
) -> anyhow::Result<()> {
    let routes = health::node_routes().merge(metrics::node_routes()).with_state(node);
    Site::bind(address, "health routes").await.map(|site| site.serve(routes, tasks))
}

pub async fn serve_engine_metadata(
    address: &str,
    access: &Access,
    tasks: &mut JoinSet<()>,
) -> anyhow::Result<()> {
    let site = Site::bind(address, "engine metadata").await?;
    ensure!(
        !site.is_exposed() || access.insecure == Some(true),
        "engines cannot send a token for their metadata, so serving it beyond loopback needs --insecure"
    );
    site.serve(engine_metadata::routes(), tasks);
    Ok(())
}
