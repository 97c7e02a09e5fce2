//! The actor that keeps a node in the cluster. Nothing else runs on it, so nothing can delay a beat.

use std::{convert::Infallible, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{Core, ERRAND_TIMEOUT};
use crate::{Result, masters::ask, supervise::Role};

/// Lets frees gather when they come in a stream.
const PAUSE: Duration = Duration::from_millis(5);

pub(super) struct Heartbeat(pub Arc<Core>);

/// Begins a new incarnation.
pub(super) async fn join(core: &Core, deadline: Instant) -> Result<()> {
    let nonce = core.env.random() as u32;
    let node = loop {
        let attempt_deadline = deadline.min(Instant::now() + ERRAND_TIMEOUT);
        match ask!(core.masters, attempt_deadline, join(nonce, core.info.clone())) {
            Err(crate::Error::Unavailable(cause)) if Instant::now() < deadline => {
                tracing::warn!("waiting to join: {cause}")
            }
            joined => break joined?,
        }
    };
    core.memory.begin_incarnation(node);
    // With only the address it was given, the node would be lost when that master is.
    if let Ok(map) = ask!(core.masters, deadline.min(Instant::now() + ERRAND_TIMEOUT), cluster_map()) {
        core.masters.learn(map.masters.into_iter().map(|(address, _)| address).collect());
    }
    Ok(())
}

impl Role for Heartbeat {
    type Message = Infallible;
    const NAME: &'static str = "node's heartbeat";

    async fn handle(&mut self, _: Infallible) {}

    async fn tick(&mut self) -> Option<Duration> {
        let (core, deadline) = (&*self.0, Instant::now() + ERRAND_TIMEOUT);
        let outcome = match core.memory.beat() {
            None => join(core, deadline).await,
            Some(beat) => ask!(core.masters, deadline, node_beat(beat)).map(|frees| match frees {
                Some(frees) => core.memory.apply_frees(&frees),
                None => {
                    tracing::warn!("the cluster has given this node up; dropping its data and joining again");
                    core.memory.end_incarnation();
                }
            }),
        };
        let Err(error) = outcome else { return Some(PAUSE) };
        tracing::warn!("keeping this node's data until the masters are back: {error}");
        // An error that came at once would come again at once.
        Some(deadline.saturating_duration_since(Instant::now()).min(Duration::from_secs(1)))
    }
}
