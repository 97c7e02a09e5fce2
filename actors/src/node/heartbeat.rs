//! The actor that keeps a node in the cluster. Nothing else runs on it, so nothing can delay a beat.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::future::OptionFuture;
use shardwell_store::{NodeId, repair::Drain};
use tokio::time::Instant;

use super::{Core, ERRAND_TIMEOUT, repairer::Wake};
use crate::{Result, masters::ask, supervise::Role};

/// Lets frees gather when they come in a stream.
const PAUSE: Duration = Duration::from_millis(5);

pub(super) struct Heartbeat(pub Arc<Core>);

/// Begins a new incarnation, or for a disk takes the last one up again.
pub(super) async fn join(core: &Core, deadline: Instant) -> Result<()> {
    let nonce = core.config.env.random() as u32;
    let attempt = async |deadline| -> Result<NodeId> {
        let shelf = core.memory.segment.shelf();
        if let Some(shelf) = shelf
            && let Some(disk) = core.resume(shelf, deadline).await?
        {
            return Ok(disk);
        }
        core.memory.drop_data();
        let node = ask!(core.masters, deadline, join(nonce, core.info.clone()))?;
        OptionFuture::from(shelf.map(|shelf| shelf.relabel(node))).await.transpose()?;
        Ok(node)
    };
    let node = loop {
        match attempt(deadline.min(Instant::now() + ERRAND_TIMEOUT)).await {
            Err(crate::Error::Unavailable(cause)) if Instant::now() < deadline => {
                tracing::warn!(cause, "waiting to join")
            }
            joined => break joined?,
        }
    };
    core.memory.begin_incarnation(node);
    Ok(())
}

impl Heartbeat {
    async fn beat(&self, deadline: Instant) -> Result<()> {
        let core = &*self.0;
        let Some(beat) = core.memory.beat() else { return join(core, deadline).await };
        let Some(orders) = ask!(core.masters, deadline, node_beat(beat))? else {
            core.memory.end_incarnation();
            if core.drain.borrow().is_some() {
                core.memory.drop_data();
                core.drain.send_replace(Some(Drain::Done));
            } else {
                tracing::warn!(node = core.info.name, "the cluster has given this node up; joining again");
            }
            return Ok(());
        };
        core.memory.apply_frees(&orders.frees);
        core.masters.learn(orders.masters);
        if orders.repairs {
            core.repairer.offer(Wake);
        }
        if let Some(drain) = orders.drain {
            // It is over only when the next beat finds the incarnation ended.
            core.drain.send_replace(Some(if drain == Drain::Done { Drain::Running } else { drain }));
            if drain == Drain::Done {
                ask!(core.masters, deadline, leave(beat.node))?;
            }
        }
        Ok(())
    }
}

impl Role for Heartbeat {
    type Message = Infallible;
    const NAME: &'static str = "node's heartbeat";

    async fn handle(&mut self, _: Infallible) {}

    async fn tick(&mut self) -> Option<Duration> {
        *self.0.last_beat.lock() = Instant::now();
        let deadline = Instant::now() + ERRAND_TIMEOUT;
        let Err(error) = self.beat(deadline).await else {
            return (*self.0.drain.borrow() != Some(Drain::Done)).then_some(PAUSE);
        };
        tracing::warn!(%error, "keeping this node's data until the masters are back");
        // An error that came at once would come again at once.
        Some(deadline.saturating_duration_since(Instant::now()).min(Duration::from_secs(1)))
    }
}
