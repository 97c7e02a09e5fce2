//! The status page, and the two routes that it draws from. Those are private to it.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::Query,
    http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
    response::IntoResponse,
    routing::{MethodRouter, get},
};
use serde::Deserialize;
use serde_json::json;
use shardwell::monitor::FACTORS;

use super::{
    context::{Answer, Context},
    viewer::Viewer,
};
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

/// What the viewer may not see is left out, so that the page can offer the namespaces that it may.
async fn overview(viewer: Viewer, Query(asked): Query<Parameters>) -> Answer<impl IntoResponse> {
    let admin = &viewer.context.admin;
    let versions = match viewer.may_see(&asked.namespace) {
        true => viewer.client(&asked.namespace).await?.versions(None).await?,
        false => Vec::new(),
    };
    let (mut status, history, engines) = match viewer.grant.is_limited() {
        true => (admin.status().await?, Vec::new(), Vec::new()),
        false => futures::try_join!(admin.status(), admin.history(), admin.models())?,
    };
    let mut curves = admin.curves().await?;
    curves.retain(|curve| viewer.may_see(&curve.namespace.to_string()));
    status.namespaces.retain(|namespace| viewer.may_see(&namespace.name));
    let release = env!("CARGO_PKG_VERSION");
    Ok(Json(json!({
        "release": release, "status": status, "history": history, "engines": engines, "versions": versions,
        "sizing": {"factors": FACTORS, "curves": curves},
    })))
}

async fn keys(viewer: Viewer, Query(asked): Query<Parameters>) -> Answer<impl IntoResponse> {
    let client = viewer.client(&asked.namespace).await?;
    Ok(Json(search(&client, asked.prefix.into(), KEYS_SHOWN).await?))
}
