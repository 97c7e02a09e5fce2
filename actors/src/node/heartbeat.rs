//! The actor that keeps a node in the cluster. Nothing else runs on it, so nothing can delay a beat.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::future::OptionFuture;
use shardwell_store::{NodeId, catalog::Outcome, repair::Drain, size::format_size};
use tokio::time::Instant;

use super::{REQUEST_TIMEOUT, disk::resume, messages::RepairNow, state::NodeState};
use crate::{
    Error, Result,
    protocol::{NodeBeat, request},
    supervise::Role,
};

/// Lets frees gather when they come in a stream.
const PAUSE: Duration = Duration::from_millis(5);
const ANNOUNCE_EVERY: Duration = Duration::from_secs(2);

pub(super) struct Heartbeat(pub Arc<NodeState>);

/// Takes the last incarnation up again if the cluster has kept it, and else begins a new one.
pub(super) async fn join(state: &NodeState, deadline: Instant) -> Result<()> {
    let _joining = state.storage.joining.write().await;
    let nonce = state.config.env.random() as u32;
    let attempt = async |deadline| -> Result<NodeId> {
        let disk_store = state.storage.segment.disk_store();
        if let Some(disk_store) = disk_store
            && let Some(disk) = resume(state, disk_store, deadline).await?
        {
            return Ok(disk);
        }
        if let Some(node) = state.storage.latest_incarnation().filter(|_| disk_store.is_none()) {
            let held = format_size(state.storage.ledger().used_bytes());
            if rejoin(state, node, deadline).await? {
                tracing::info!(node = state.info.name, held, "back in the cluster");
                return Ok(node);
            }
            tracing::warn!(
                node = state.info.name,
                held,
                "the cluster has given this node's objects up; joining empty"
            );
        }
        state.storage.drop_data();
        let node =
            state.leader.call(request!(Node::Join { nonce, info: state.info.clone() }), deadline).await?;
        OptionFuture::from(disk_store.map(|disk_store| disk_store.relabel(node))).await.transpose()?;
        if state.storage.segment.journal().is_some() {
            announce_file(state, node, deadline).await?;
        }
        Ok(node)
    };
    let node = loop {
        match attempt(deadline.min(Instant::now() + REQUEST_TIMEOUT)).await {
            Err(Error::Unavailable(cause)) if Instant::now() < deadline => {
                tracing::warn!(cause, "waiting to join")
            }
            joined => break joined?,
        }
    };
    state.storage.begin_incarnation(node);
    Ok(())
}

/// Tells the masters that the memory outlasts this process. During their upgrade that has to wait.
async fn announce_file(state: &NodeState, node: NodeId, deadline: Instant) -> Result<()> {
    let due = (!rejoin(state, node, deadline).await?).then(|| Instant::now() + ANNOUNCE_EVERY);
    if std::mem::replace(&mut *state.announcement_due.lock(), due).is_none() && due.is_some() {
        tracing::warn!("the memory's objects will outlast this process only once every master is upgraded");
    }
    Ok(())
}

/// Says whether the cluster has kept the incarnation.
async fn rejoin(state: &NodeState, node: NodeId, deadline: Instant) -> Result<bool> {
    let (epoch, info) =
        (state.storage.segment.journal().map_or(0, |journal| journal.epoch()), state.info.clone());
    match state.leader.call(request!(Node::Rejoin { node, epoch, info }), deadline).await {
        // Before cluster version 2 the masters keep no memory for its node.
        Err(Error::Incompatible(_) | Error::InvalidArgument(_)) => Ok(false),
        outcome => Ok(outcome? == Outcome::Done),
    }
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
                state.storage.segment.give_up_file();
                state.drain.send_replace(Some(Drain::Done));
                state.stop.send_modify(|stop| *stop = stop.and(Some(Drain::Done)));
            }
            return Ok(());
        };
        state.storage.apply_frees(&orders.frees);
        if state.announcement_due.lock().is_some_and(|due| due <= Instant::now()) {
            announce_file(state, beat.node, deadline).await?;
        }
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
