//! The actor that keeps a node in the cluster. Nothing else runs on it, so nothing can delay a beat.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::future::OptionFuture;
use shardwell_store::{NodeId, repair::Drain};
use tokio::time::Instant;

use super::{REQUEST_TIMEOUT, disk::resume, messages::RepairNow, state::NodeState};
use crate::{
    Result,
    protocol::{NodeBeat, request},
    supervise::Role,
};

/// Lets frees gather when they come in a stream.
const PAUSE: Duration = Duration::from_millis(5);

pub(super) struct Heartbeat(pub Arc<NodeState>);

/// Begins a new incarnation, or for a disk takes the last one up again.
pub(super) async fn join(state: &NodeState, deadline: Instant) -> Result<()> {
    let nonce = state.config.env.random() as u32;
    let attempt = async |deadline| -> Result<NodeId> {
        let disk_store = state.storage.segment.disk_store();
        if let Some(disk_store) = disk_store
            && let Some(disk) = resume(state, disk_store, deadline).await?
        {
            return Ok(disk);
        }
        state.storage.drop_data();
        let node =
            state.leader.call(request!(Node::Join { nonce, info: state.info.clone() }), deadline).await?;
        OptionFuture::from(disk_store.map(|disk_store| disk_store.relabel(node))).await.transpose()?;
        Ok(node)
    };
    let node = loop {
        match attempt(deadline.min(Instant::now() + REQUEST_TIMEOUT)).await {
            Err(crate::Error::Unavailable(cause)) if Instant::now() < deadline => {
                tracing::warn!(cause, "waiting to join")
            }
            joined => break joined?,
        }
    };
    state.storage.begin_incarnation(node);
    Ok(())
}

impl Heartbeat {
    async fn beat(&self, deadline: Instant) -> Result<()> {
        let state = &*self.0;
        let Some(beat) = state.storage.beat() else { return join(state, deadline).await };
        let beat = NodeBeat {
            is_stopping: state.stop.borrow().is_some(),
            slowdown: state.leader.slowdown(),
            ..beat
        };
        let Some(orders) = state.leader.call(request!(Node::Heartbeat { beat }), deadline).await? else {
            state.storage.end_incarnation();
            if state.drain.borrow().is_some() {
                state.storage.drop_data();
                state.drain.send_replace(Some(Drain::Done));
                state.stop.send_modify(|stop| *stop = stop.and(Some(Drain::Done)));
            } else {
                tracing::warn!(node = state.info.name, "the cluster has given this node up; joining again");
            }
            return Ok(());
        };
        state.storage.apply_frees(&orders.frees);
        state.leader.learn(orders.masters);
        state.leader.set_slowdown(orders.slowdown);
        state.is_urgent.send_if_modified(|was| std::mem::replace(was, orders.is_urgent) != orders.is_urgent);
        if orders.repairs {
            state.repairer.offer(RepairNow);
        }
        if state.stop.borrow().is_some() {
            state.stop.send_replace(orders.drain.or(Some(Drain::Running)));
        } else if let Some(drain) = orders.drain {
            // It is over only when the next beat finds the incarnation ended.
            state.drain.send_replace(Some(if drain == Drain::Done { Drain::Running } else { drain }));
            if drain == Drain::Done {
                state.leader.call(request!(Node::Leave { node: beat.node }), deadline).await?;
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
        self.0.leader.sweeper().sweep_if_due();
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        let Err(error) = self.beat(deadline).await else {
            return (*self.0.drain.borrow() != Some(Drain::Done)).then_some(PAUSE);
        };
        tracing::warn!(%error, "keeping this node's data until the masters are back");
        // An error that came at once would come again at once.
        Some(deadline.saturating_duration_since(Instant::now()).min(Duration::from_secs(1)))
    }
}
