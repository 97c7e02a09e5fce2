//! `shardwell events`, and the same events for ZeroMQ subscribers.

mod mooncake;
mod stream;
mod zmtp;

use std::{os::unix::ffi::OsStrExt, time::Duration};

use serde_json::json;
use shardwell::{Client, Error, Event, EventKind, EventOptions};
pub use stream::{bind, serve};

use crate::{
    arguments,
    show::{key_text, write},
};

pub async fn events(client: &Client, arguments: &arguments::Events) -> anyhow::Result<()> {
    let mut options = EventOptions::default();
    options.prefix = arguments.prefix.as_ref().map(|prefix| prefix.as_bytes().into()).unwrap_or_default();
    (options.after, options.all_namespaces) = (arguments.after, arguments.all_namespaces);
    let mut events = client.events(options.clone())?;
    if let Some(address) = &arguments.zmq {
        let (site, client) = (bind(address, &arguments.space.config()?.access).await?, client.clone());
        serve(site, options, arguments.backend_id.clone(), move || std::future::ready(Ok(client.clone())))
            .await;
        return Ok(());
    }
    loop {
        match events.poll(Duration::MAX).await {
            Ok(events) if !write(events.iter().map(line).collect::<String>().as_bytes())? => return Ok(()),
            Ok(_) => {}
            Err(error @ Error::Unavailable(_)) => tracing::warn!(%error, "cannot read events; trying again"),
            Err(error) => return Err(error.into()),
        }
    }
}

fn line(event: &Event) -> String {
    let Event { number, kind, namespace, key, version, size, locations, previous, .. } = event;
    let fields = match kind {
        EventKind::Reset => json!({"number": number, "kind": kind.name()}),
        _ => json!({
            "number": number, "kind": kind.name(), "namespace": namespace, "key": key_text(key), "version": version,
            "size": size, "locations": locations, "previous": previous,
        }),
    };
    format!("{fields}\n")
}
