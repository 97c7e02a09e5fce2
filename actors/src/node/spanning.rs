//! Repairs an object that this node has no room for, by passing it through a buffer to several nodes.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use shardwell_store::{
    catalog::Outcome,
    repair::{Job, Purpose},
};
use shardwell_tensor::StridedCopy;
use shardwell_transport::{Plan, Source, Target};

use super::REQUEST_TIMEOUT;
use crate::{
    Result,
    cluster::Patience,
    data::{Connection, Fetch, PendingWrite, Placement, SLOWEST_COPY, fetch, rank_replicas},
    deadline::deadline_after,
    protocol::{CopyError, Urgency},
};

const PART_BYTES: u64 = 32 << 20;

/// Whether a job that found no room on its node may take room on several. Other objects wait for a node that fits them.
pub(super) fn may_span(job: &Job, capacity: u64) -> bool {
    let spans =
        job.source.replicas().any(|replica| replica.iter().any(|extent| extent.node != replica[0].node));
    job.purpose == Purpose::Restore
        && job.evict
        && job.source.is_well_formed()
        && (spans || job.source.size > capacity)
}

pub(super) async fn replicate(connection: &Connection, job: &Job) -> Result<Result<Outcome, CopyError>> {
    let (source, peers) = (&job.source, connection.fresh_peers(deadline_after(REQUEST_TIMEOUT)).await?);
    let holders = source.extents.iter().filter_map(|extent| peers.get(&extent.node));
    let holders = BTreeSet::from_iter(holders.map(|peer| peer.info.process));
    let others = peers.iter().filter(|(_, peer)| !holders.contains(&peer.info.process));
    let others = Arc::new(others.map(|(id, peer)| (*id, peer.clone())).collect());
    let placement = Placement {
        replicas: 1,
        fewest: 1,
        preferred: &[],
        only_preferred: false,
        on_gpu: false,
        spread: true,
    };
    let (sizes, deadline) = (vec![source.size], deadline_after(REQUEST_TIMEOUT));
    let write = PendingWrite::allocate(connection, others, sizes, placement, Urgency::Evict, deadline).await;
    let Ok(room) = write.room(0) else { return Ok(Err(CopyError::NoRoom)) };

    let mut buffer = connection.mover.engine().buffer(source.size.min(PART_BYTES))?;
    for start in (0..source.size).step_by(PART_BYTES as usize) {
        let part = || StridedCopy::contiguous(start, 0, PART_BYTES.min(source.size - start));
        let deadline = deadline_after(REQUEST_TIMEOUT + Duration::from_secs(2 * PART_BYTES / SLOWEST_COPY));
        let (mut plan, mut faults, target) = (Plan::default(), [None], Target::from(&mut buffer[..]));
        plan.push(&target, part())?;
        let read = Fetch { read: 0, plan, untried: rank_replicas(source, &peers, &connection.env) };
        fetch(&connection.mover, vec![read], &peers, &mut faults, deadline).await;

        let mut plan = Plan::default();
        plan.push(&Source::from(&buffer[..]), part())?;
        if faults[0].is_some()
            || PendingWrite::copy(connection, &[(room, &plan)], Patience::Full, deadline).await[0].is_some()
        {
            return Ok(Err(CopyError::Unreachable));
        }
    }
    Ok(Ok(
        PendingWrite::commit_replicas(connection, &[(room, job)], deadline_after(REQUEST_TIMEOUT)).await?[0]
    ))
}
