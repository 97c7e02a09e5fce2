//! The status page, and the two routes that it draws from. Those are private to it.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Query, State},
    http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
    response::IntoResponse,
    routing::{MethodRouter, get},
};
use serde::Deserialize;
use serde_json::json;
use shardwell::monitor::FACTORS;

use super::context::{Answer, Context, Shared};
use crate::objects::search;

const KEYS_SHOWN: usize = 100;
const POLICY: &str = "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Parameters {
    namespace: String,
    prefix: String,
}

pub fn routes() -> Router<Arc<Context>> {
    Router::new()
        .route("/", asset("text/html; charset=utf-8", include_str!("index.html")))
        .route("/page.css", asset("text/css; charset=utf-8", include_str!("page.css")))
        .route("/page.js", asset("text/javascript; charset=utf-8", include_str!("page.js")))
        .route("/page/overview", get(overview))
        .route("/page/keys", get(keys))
}

fn asset(kind: &'static str, text: &'static str) -> MethodRouter<Arc<Context>> {
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-cache"),
    ];
    get(move || std::future::ready((headers.clone(), text)))
}

async fn overview(State(context): Shared, Query(asked): Query<Parameters>) -> Answer<impl IntoResponse> {
    let client = context.client().await?.in_namespace(&asked.namespace)?;
    let admin = &context.admin;
    let (status, history, engines, curves, versions) = futures::try_join!(
        admin.status(),
        admin.history(),
        admin.models(),
        admin.curves(),
        client.versions(None)
    )?;
    let release = env!("CARGO_PKG_VERSION");
    Ok(Json(json!({
        "release": release, "status": status, "history": history, "engines": engines, "versions": versions,
        "sizing": {"factors": FACTORS, "curves": curves},
    })))
}

async fn keys(State(context): Shared, Query(asked): Query<Parameters>) -> Answer<impl IntoResponse> {
    let client = context.client().await?.in_namespace(&asked.namespace)?;
    Ok(Json(search(&client, asked.prefix.into(), KEYS_SHOWN).await?))
}
