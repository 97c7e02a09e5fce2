//! The table in which Mooncake's Transfer Engine instances find each other. Shardwell does not use it, but
//! engines that move KV between prefill and decode may expect the master to host it. It is not replicated.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    Router,
    body::Bytes,
    extract::{Query, State},
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
use parking_lot::Mutex;
use serde::Deserialize;

const MAX_BYTES: usize = 256 << 20;
/// What an entry counts for besides its key and value.
const OVERHEAD: usize = 128;

#[derive(Default)]
struct Table {
    values: BTreeMap<String, Vec<u8>>,
    bytes: usize,
}

type Shared = State<Arc<Mutex<Table>>>;

#[derive(Deserialize)]
struct Named {
    key: String,
}

impl Table {
    fn remove(&mut self, key: &str) -> Option<Vec<u8>> {
        self.values.remove(key).inspect(|value| self.bytes -= OVERHEAD + key.len() + value.len())
    }
}

pub fn routes() -> Router {
    Router::new()
        .route("/metadata", get(read).put(write).delete(remove))
        .route("/health", get(async || "OK"))
        .with_state(Arc::default())
}

async fn read(State(table): Shared, Query(Named { key }): Query<Named>) -> Response {
    match table.lock().values.get(&key) {
        Some(value) => ([(CONTENT_TYPE, "application/json")], value.clone()).into_response(),
        None => StatusCode::NOT_FOUND.into_response(),
    }
}

async fn write(State(table): Shared, Query(Named { key }): Query<Named>, value: Bytes) -> Response {
    let (mut table, weight) = (table.lock(), OVERHEAD + key.len() + value.len());
    if table.bytes + weight > MAX_BYTES {
        return (StatusCode::INSUFFICIENT_STORAGE, format!("the table is limited to {MAX_BYTES} bytes"))
            .into_response();
    }
    table.remove(&key);
    table.bytes += weight;
    table.values.insert(key, value.to_vec());
    StatusCode::OK.into_response()
}

async fn remove(State(table): Shared, Query(Named { key }): Query<Named>) -> StatusCode {
    table.lock().remove(&key).map_or(StatusCode::NOT_FOUND, |_| StatusCode::OK)
}
