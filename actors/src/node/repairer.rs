//! The actor that makes the replicas which the leader assigns to this node.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until, timeout_at};

use super::{REQUEST_TIMEOUT, messages::RepairNow, state::NodeState};
use crate::{Result, cluster::LocalNode, deadline::deadline_after, protocol::request, supervise::Role};

/// After a batch in which nothing could be copied. The leader will assign it again.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);

pub(super) struct Repairer(pub Arc<NodeState>);

impl Repairer {
    async fn work(&self) -> Result<()> {
        let state = &*self.0;
        while let Some(node) = state.storage.incarnation() {
            let jobs = state
                .leader
                .call(request!(Node::TakeRepairs { node }), deadline_after(REQUEST_TIMEOUT))
                .await?;
            if jobs.is_empty() {
                break;
            }
            let began = Instant::now();
            let ends = state.replicator.repair(&jobs).await?;
            let copied = jobs.iter().zip(ends).filter(|(_, end)| end.is_ok());
            let pause = |bytes| Duration::from_secs_f64(bytes as f64 / state.config.repair_rate as f64);
            match copied.map(|(job, _)| job.source.size).sum::<u64>() {
                0 => sleep_until(began + PAUSE_AFTER_FAILURE).await,
                bytes => self.pause_until(began + pause(bytes)).await,
            }
        }
        Ok(())
    }

    /// There is no pause while any node is stopping.
    async fn pause_until(&self, end: Instant) {
        timeout_at(end, self.0.is_urgent.subscribe().wait_for(|is_urgent| *is_urgent)).await.ok();
    }
}

impl Role for Repairer {
    type Message = RepairNow;
    const NAME: &'static str = "node's repairer";

    async fn handle(&mut self, _: RepairNow) {
        if let Err(error) = self.work().await {
            tracing::warn!(%error, "repair is held up");
            sleep_until(Instant::now() + PAUSE_AFTER_FAILURE).await;
        }
    }
}
