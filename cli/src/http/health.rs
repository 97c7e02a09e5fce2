//! `/livez` fails only where a restart would help. `/readyz` says whether the process is pulling its weight.

use std::sync::{Arc, OnceLock};

use axum::{Router, extract::State, http::StatusCode, routing::get};
use shardwell::{Error, monitor::NodeMonitor};

use super::context::{Answer, Context, Shared, TIMEOUT};

pub type Node = Arc<OnceLock<NodeMonitor>>;

const OK: &str = "ok\n";

pub fn master_routes() -> Router<Arc<Context>> {
    Router::new().route("/livez", get(master_is_live)).route("/readyz", get(master_is_ready))
}

async fn master_is_live(State(context): Shared) -> Answer<&'static str> {
    let checked = tokio::time::timeout(TIMEOUT, context.master()?.check_live()).await;
    checked.map_err(|_| Error::Unavailable("Raft is not making progress".into()))??;
    Ok(OK)
}

async fn master_is_ready(State(context): Shared) -> Answer<&'static str> {
    context.master()?.check_ready(TIMEOUT).await?;
    Ok(OK)
}

pub fn node_routes() -> Router<Node> {
    let verdict =
        |good: bool, otherwise| good.then_some(OK).ok_or((StatusCode::SERVICE_UNAVAILABLE, otherwise));
    let is_live = move |node: Node| node.get().and_then(NodeMonitor::figures).is_none_or(|node| node.is_live);
    Router::new()
        .route("/livez", get(async move |State(node)| verdict(is_live(node), "its heartbeat is stuck")))
        .route("/readyz", get(async move |State(node)| verdict(is_ready(&node), "it is joining or draining")))
}

pub fn is_ready(node: &Node) -> bool {
    node.get().and_then(NodeMonitor::figures).is_some_and(|node| node.is_ready)
}
