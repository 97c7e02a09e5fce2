//! A planned stop: saves what it can in the time that it has, the most valuable first, and says what it could not.

use std::time::Duration;

use shardwell_store::{
    NodeId,
    catalog::Unsaved,
    limits::{MAX_REQUEST_KEYS, REQUEST_BYTES_TARGET},
    repair::{Drain, Job, Worth},
    size::format_size,
};
use tokio::time::{Instant, timeout_at};

use super::{REQUEST_TIMEOUT, state::NodeState};
use crate::{Error, Result, batch::cut, cluster::LocalNode, deadline::deadline_after, protocol::request};

/// What one write to the disk takes on.
const BATCH_BYTES: u64 = 64 << 20;
const VERSIONS_NAMED: usize = 10;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Stop {
    /// Whether what may be evicted is saved too.
    pub cache: bool,
    /// The time for saving.
    pub grace: Duration,
    /// The time after that, for telling the masters.
    pub farewell: Duration,
}

impl Stop {
    /// Fails if vital objects are lost.
    pub(super) async fn run(self, state: &NodeState) -> Result<()> {
        let Some(node) = state.storage.incarnation() else {
            return mark_disk_offline(state, deadline_after(self.farewell)).await.or(Ok(()));
        };
        let (halfway, deadline) = (deadline_after(self.grace / 2), deadline_after(self.grace));
        let end = deadline + self.farewell;
        if state.storage.segment.journal().is_some() && state.drain.borrow().is_none() {
            return Self { cache: false, ..self }.hand_over(state, node, deadline).await;
        }
        // From here on the end of the incarnation is no reason to join again.
        state.drain.send_modify(|drain| *drain = drain.or(Some(Drain::Running)));
        state.stop.send_replace(Some(Drain::Running));
        let drain = request!(Node::Drain { node, cache: self.cache });
        if let Err(error) = state.leader.call(drain, end.min(deadline_after(REQUEST_TIMEOUT))).await {
            let held = format_size(state.storage.ledger().used_bytes());
            tracing::warn!(
                "left without telling the masters, so nothing was saved of the {held} here: {error}"
            );
            return Ok(());
        }

        // Other nodes come first, since what they have can be read while this one is down.
        wait_for_other_nodes(state, halfway).await;
        if let Ok(Err(error)) = timeout_at(deadline, self.save_to_disk(state, node, deadline)).await {
            tracing::warn!("could not save to the disk: {error}");
        }
        wait_for_other_nodes(state, deadline).await;

        let end = end.min(deadline_after(self.farewell));
        let unsaved = count_unsaved(state, node, end - self.farewell / 4).await;
        let told = state
            .leader
            .call(request!(Node::Leave { node }), end)
            .await
            .and(mark_disk_offline(state, end).await);
        if let Err(error) = told {
            tracing::warn!("left the masters to notice that this node is gone: {error}");
        }
        state.storage.segment.give_up_file();
        self.report(state, unsaved)
    }

    /// Leaves the objects in the memory file for the next process. The disk gets those that a reboot must not take.
    async fn hand_over(self, state: &NodeState, node: NodeId, deadline: Instant) -> Result<()> {
        if let Ok(Err(error)) = timeout_at(deadline, self.save_to_disk(state, node, deadline)).await {
            tracing::warn!("could not save to the disk: {error}");
        }
        let held = format_size(state.storage.ledger().used_bytes());
        tracing::info!(node = state.info.name, held, "leaving the objects in the memory's directory");
        Ok(())
    }

    async fn save_to_disk(self, state: &NodeState, node: NodeId, deadline: Instant) -> Result<()> {
        let worths = [Some(Worth::Vital), Some(Worth::Kept), self.cache.then_some(Worth::Cache)];
        for wanted in worths.into_iter().filter(|worth| worth.is_some() && state.disk.is_some()) {
            let mut next = Some(0);
            while let Some(from) = next {
                let page =
                    state.leader.call(request!(Node::Unsaved { node, from, wanted }), deadline).await?;
                let jobs = page.objects.iter().flat_map(|(key, objects)| {
                    objects.iter().filter_map(|object| {
                        let mut replicas = object.replicas();
                        let here =
                            replicas.find(|replica| replica.iter().all(|extent| extent.node == node))?;
                        Some(Job::change_tier(key.clone(), object, here))
                    })
                });
                // A key's length weighs so much that a batch's keys fit in one request.
                let per_key_byte = BATCH_BYTES / REQUEST_BYTES_TARGET as u64;
                let weight = |job: &Job| job.source.size + job.key.as_bytes().len() as u64 * per_key_byte;
                for jobs in cut(jobs, BATCH_BYTES, MAX_REQUEST_KEYS, weight) {
                    state.replicator.demote(&jobs).await?;
                }
                next = page.next.filter(|next| *next > from);
            }
        }
        Ok(())
    }

    fn report(self, state: &NodeState, unsaved: Result<Unsaved>) -> Result<()> {
        let name = &state.info.name;
        let Unsaved { totals, versions, .. } = match unsaved {
            Ok(unsaved) => unsaved,
            Err(error) => {
                if *state.stop.borrow() != Some(Drain::Done) {
                    tracing::error!(
                        node = name,
                        "left with objects that were not saved, and cannot tell which: {error}"
                    );
                }
                return Ok(());
            }
        };
        let amount =
            |worth| totals.get(&worth).map(|(count, size)| format!("{count} ({})", format_size(*size)));
        if let Some(amount) = amount(Worth::Cache).filter(|_| self.cache) {
            tracing::warn!(node = name, "cached objects that were dropped: {amount}");
        }
        if let Some(amount) = amount(Worth::Kept) {
            tracing::warn!(node = name, "soft-pinned or replicated objects that were lost: {amount}");
        }
        let Some(amount) = amount(Worth::Vital) else { return Ok(()) };
        let named = versions
            .iter()
            .take(VERSIONS_NAMED)
            .map(|(model, step)| format!("; step {step} of model {model:?} is lost"));
        Err(Error::NoSpace(format!(
            "node {name:?} found no room or no time for objects that are never evicted, and has lost {amount}{}",
            named.collect::<String>()
        )))
    }
}

/// Returns early once they have taken all that they can.
async fn wait_for_other_nodes(state: &NodeState, deadline: Instant) {
    timeout_at(deadline, state.stop.subscribe().wait_for(|drain| *drain != Some(Drain::Running))).await.ok();
}

async fn count_unsaved(state: &NodeState, node: NodeId, deadline: Instant) -> Result<Unsaved> {
    let mut all = Unsaved { next: Some(0), ..Unsaved::default() };
    while let Some(from) = all.next {
        let page = state.leader.call(request!(Node::Unsaved { node, from, wanted: None }), deadline).await?;
        for (worth, (count, size)) in page.totals {
            let total = all.totals.entry(worth).or_default();
            *total = (total.0.saturating_add(count), total.1.saturating_add(size));
        }
        all.versions.extend(page.versions);
        all.next = page.next.filter(|next| *next > from);
    }
    Ok(all)
}

async fn mark_disk_offline(state: &NodeState, deadline: Instant) -> Result<()> {
    let Some(disk_state) = &state.disk else { return Ok(()) };
    // The disk must not resume when it hears that it is away.
    disk_state.drain.send_modify(|drain| *drain = drain.or(Some(Drain::Running)));
    let Some(disk) = disk_state.storage.incarnation() else { return Ok(()) };
    state.leader.call(request!(Node::MarkDiskOffline { disk }), deadline).await
}
