//! The routes of Mooncake's master, in its formats. Any master answers them, by asking the leader.

use std::sync::Arc;

use axum::{
    Json, Router,
    body::Body,
    extract::{Query, State},
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use shardwell::{Key, NodeStatus, Stat, format_size};

use super::{
    context::{Answer, Context, Shared},
    viewer::Viewer,
};

const NOT_FOUND: &str = "OBJECT_NOT_FOUND";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Parameters {
    key: String,
    keys: String,
    segment: String,
}

/// Engines poll these without a token.
pub fn open_routes() -> Router<Arc<Context>> {
    Router::new()
        .route("/health", get(health))
        .route("/role", get(async |State(context): Shared| role(&context)))
        .route("/get_all_segments", get(segments))
        .route("/query_segment", get(segment))
        .route("/metrics/summary", get(summary))
}

pub fn key_routes() -> Router<Arc<Context>> {
    Router::new()
        .route("/get_all_keys", get(keys))
        .route("/query_key", get(key))
        .route("/batch_query_keys", get(several_keys))
}

fn role(context: &Context) -> &'static str {
    if context.master().is_ok_and(|master| master.is_leader()) { "leader" } else { "standby" }
}

/// A name on a line of its own, whatever it contains.
fn line(name: &[u8]) -> String {
    let mut line = String::new();
    for character in String::from_utf8_lossy(name).chars() {
        if character.is_control() { line.extend(character.escape_debug()) } else { line.push(character) }
    }
    line + "\n"
}

pub fn fill<'a>(nodes: impl Iterator<Item = &'a NodeStatus>) -> (u64, u64) {
    nodes.fold((0, 0), |(used, capacity), node| (used + node.used, capacity + node.capacity))
}

async fn health(State(context): Shared) -> Json<Value> {
    let leader = context.admin.status().await.ok().map(|status| status.leader);
    Json(
        json!({"status": "ok", "role": role(&context), "service_ready": leader.is_some(), "leader_address": leader}),
    )
}

/// SGLang takes any body for "ready", so a failure has none.
async fn segments(State(context): Shared) -> Result<String, StatusCode> {
    let status = context.admin.status().await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    Ok(status.nodes.iter().map(|node| line(node.name.as_bytes())).collect())
}

async fn segment(
    State(context): Shared,
    Query(Parameters { segment, .. }): Query<Parameters>,
) -> Answer<Response> {
    Ok(match fill(context.admin.status().await?.nodes.iter().filter(|node| node.name == segment)) {
        (_, 0) => (StatusCode::NOT_FOUND, "no such segment").into_response(),
        (used, capacity) => {
            format!("{}Used(bytes): {used}\nCapacity(bytes) : {capacity}\n", line(segment.as_bytes()))
                .into_response()
        }
    })
}

async fn keys(viewer: Viewer) -> Answer<Response> {
    let pages = viewer.client("default").await?.pages(Key::default());
    let mut pages =
        pages.map_ok(|page| page.iter().map(|key| line(key.as_bytes())).collect::<String>()).boxed();
    // Only a failure on the first page can still become a status.
    let first = pages.try_next().await?;
    let body = Body::from_stream(stream::iter(first.map(Ok)).chain(pages));
    Ok(([(CONTENT_TYPE, "text/plain; charset=utf-8")], body).into_response())
}

fn replicas(stat: Option<Stat>) -> Option<Vec<Value>> {
    let stat = stat.filter(|stat| stat.complete)?;
    let replicas =
        stat.parts.iter().flat_map(|part| part.replicas.iter().map(|nodes| (part.size, nodes.first())));
    let describe = |(size, node)| json!({"size_": size, "buffer_address_": stat.address(), "protocol_": "tcp", "transport_endpoint_": node});
    Some(replicas.map(describe).collect())
}

async fn key(viewer: Viewer, Query(Parameters { key, .. }): Query<Parameters>) -> Answer<Response> {
    let stat =
        viewer.client("default").await?.stat(Some(key).filter(|key| !key.is_empty())).await?.pop().flatten();
    Ok(match replicas(stat) {
        Some(replicas) => Json(json!({"success": true, "data": replicas})).into_response(),
        None => {
            let body = json!({"success": false, "error_code": -704, "error_message": NOT_FOUND});
            (StatusCode::NOT_FOUND, Json(body)).into_response()
        }
    })
}

async fn several_keys(viewer: Viewer, Query(Parameters { keys, .. }): Query<Parameters>) -> Answer<Response> {
    let keys: Vec<_> = keys.split(',').filter(|key| !key.is_empty()).collect();
    if keys.is_empty() {
        let body = json!({"success": false, "error": "name the keys, as in ?keys=a,b"});
        return Ok((StatusCode::BAD_REQUEST, Json(body)).into_response());
    }
    let describe = |(key, stat): (&&str, _)| {
        let values = replicas(stat);
        let error = values.is_none().then_some(NOT_FOUND);
        (key.to_string(), json!({"ok": values.is_some(), "error": error, "values": values}))
    };
    let data: Map<_, _> =
        keys.iter().zip(viewer.client("default").await?.stat(&keys).await?).map(describe).collect();
    Ok(Json(json!({"success": true, "data": data})).into_response())
}

async fn summary(State(context): Shared) -> Answer<String> {
    let status = context.admin.status().await?;
    let ((used, capacity), role) = (fill(status.nodes.iter()), role(&context));
    Ok(format!(
        "role={role}, Mem Storage: {} / {} | Keys: {}\n",
        format_size(used),
        format_size(capacity),
        status.objects
    ))
}
