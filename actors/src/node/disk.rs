//! A node whose segment is on a disk. The catalog is its index, so it takes its old place there if it can.

use shardwell_store::{AllocationId, NodeId, catalog::Outcome, limits::MAX_REQUEST_KEYS};
use shardwell_transport::disk::DiskStore;
use tokio::time::Instant;

use super::{REQUEST_TIMEOUT, state::NodeState};
use crate::{Result, cluster::LocalNode, deadline::deadline_after, protocol::request};

/// Becomes the node that the disk's label names, unless the cluster has forgotten that.
pub(super) async fn resume(
    state: &NodeState,
    disk_store: &DiskStore,
    deadline: Instant,
) -> Result<Option<NodeId>> {
    let Some(disk) = disk_store.label().await? else { return Ok(None) };
    loop {
        let Some(floor) = state.leader.call(request!(Node::Floor { disk }), deadline).await? else {
            return Ok(None);
        };
        if state
            .leader
            .call(request!(Node::Resume { disk, floor, info: state.info.clone() }), deadline)
            .await?
            == Outcome::Done
        {
            break;
        }
    }
    let Some(floor) = state.leader.call(request!(Node::Floor { disk }), deadline).await? else {
        return Ok(None);
    };
    let (mut extents, mut next) = (Vec::new(), state.storage.is_blank().then_some(0));
    while let Some(from) = next {
        let (page, after) = state
            .leader
            .call(request!(Node::Extents { disk, from }), deadline_after(REQUEST_TIMEOUT))
            .await?;
        extents.extend(page);
        next = after.filter(|after| *after > from);
    }
    state.storage.restore(floor, &extents);
    Ok(Some(disk))
}

/// Tells the leader of extents that cannot be read, so that their keys stop being found.
pub(super) async fn report_damage(state: &NodeState) -> Option<()> {
    let node = state.storage.incarnation()?;
    loop {
        let ids: Vec<AllocationId> =
            state.storage.damage.lock().iter().copied().take(MAX_REQUEST_KEYS).collect();
        ids.first()?;
        let report = request!(Node::ReportDamage { disk: node, ids: ids.clone().into() });
        state.leader.call(report, deadline_after(REQUEST_TIMEOUT)).await.ok()?;
        let mut damage = state.storage.damage.lock();
        if let count @ 1.. = ids.iter().filter(|id| damage.remove(id)).count() {
            tracing::warn!("dropped {count} extents that could not be read back from the disk");
        }
    }
}
