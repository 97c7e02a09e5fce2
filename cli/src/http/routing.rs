//! `POST /route`, for routers.

use std::sync::Arc;

use axum::{Json, Router, body::Bytes, extract::DefaultBodyLimit, routing::post};
use serde::Deserialize;
use shardwell::{Error, Prompt, Route};

use super::{
    context::{Answer, Context},
    viewer::Viewer,
};

/// Room for a prompt of two million tokens.
const MAX_BODY_BYTES: usize = 16 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Question {
    #[serde(default)]
    namespace: String,
    keys: Option<Vec<String>>,
    model: Option<String>,
    token_ids: Option<Vec<u32>>,
    cache_salt: Option<String>,
}

pub fn routes() -> Router<Arc<Context>> {
    Router::new().route("/route", post(route)).layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
}

/// The body is JSON whatever its content type, since `curl --data` calls everything a form.
async fn route(viewer: Viewer, body: Bytes) -> Answer<Json<Route>> {
    let question: Question = serde_json::from_slice(&body)
        .map_err(|error| Error::InvalidArgument(format!("the question: {error}")))?;
    let client = viewer.client(&question.namespace).await?;
    Ok(Json(match question {
        Question { keys: Some(keys), model: None, token_ids: None, cache_salt: None, .. } => {
            client.route(keys).await?
        }
        Question { keys: None, model: Some(model), token_ids: Some(tokens), cache_salt, .. } => {
            let mut prompt = Prompt::new(&tokens);
            prompt.salt = cache_salt.as_deref().unwrap_or_default().as_bytes();
            client.route_prompt(&model, prompt).await?
        }
        _ => Err(Error::InvalidArgument("the question needs either keys, or a model and token_ids".into()))?,
    }))
}
