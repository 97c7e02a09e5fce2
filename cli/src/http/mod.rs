//! A master's HTTP side.

pub mod engine_metadata;
pub mod mooncake;

use anyhow::Context;
use axum::Router;
use tokio::{net::TcpListener, task::JoinSet};

/// Serves the routes until `tasks` is dropped.
pub async fn serve(address: &str, what: &str, routes: Router, tasks: &mut JoinSet<()>) -> anyhow::Result<()> {
    let listener = TcpListener::bind(address.trim())
        .await
        .with_context(|| format!("cannot serve {what} on {address}"))?;
    tracing::info!("serving {what} on http://{}", listener.local_addr()?);
    tasks.spawn(async move { drop(axum::serve(listener, routes).await) });
    Ok(())
}
