//! A node's side of repair: it reads an object as any client would, but into extents of its own.

use std::{sync::Arc, time::Duration};

use shardwell_store::repair::{Copied, Job};
use shardwell_tensor::StridedCopy;
use shardwell_transport::Plan;

use super::{Client, read::Fetch, session::BeatNow};
use crate::{Result, masters::ask, node::Memory, protocol::Allocate};

/// A copy gets the client's timeout, plus the time that it would take at this many bytes a second.
const SLOWEST_COPY: u64 = 16 << 20;

impl Client {
    pub(crate) fn adopt(&self, memory: Arc<Memory>) {
        self.shared.cluster.adopt(memory);
    }

    /// Makes the replicas that it can in the adopted `memory`, and returns how many bytes it copied.
    pub(crate) async fn replicate(&self, memory: &Memory, jobs: Vec<Job>) -> Result<u64> {
        let Some(node) = memory.incarnation() else { return Ok(0) };
        let (held, job_count, mut placed) = (self.shared.session.tickets.open(), jobs.len(), Vec::new());
        let (urgent, optional): (Vec<_>, Vec<_>) = jobs
            .into_iter()
            .filter(|job| job.source.size > 0 && job.source.is_well_formed())
            .partition(|job| job.evict);
        for (jobs, evict) in [(urgent, true), (optional, false)] {
            let sizes = jobs.iter().map(|job| job.source.size).collect();
            let answer = memory.allocate(Allocate { node, ticket: held.ticket, sizes, evict }).await;
            let rooms = jobs.into_iter().zip(answer.into_iter().flat_map(|answer| answer.extents));
            placed.extend(rooms.filter_map(|(job, extents)| Some((job, extents.ok()?))));
        }

        let bytes: u64 = placed.iter().map(|(job, _)| job.source.size).sum();
        let deadline = self.begin(0)? + Duration::from_secs(bytes / SLOWEST_COPY);
        self.refresh_map(deadline).await?;
        let (peers, segment, mut fetches) =
            (self.shared.cluster.peers(), memory.segment.memory(), Vec::new());
        for (read, (job, extents)) in placed.iter().enumerate() {
            let mut plan = Plan::default();
            extents.iter().try_fold(0, |start, extent| {
                plan.push(&segment, StridedCopy::contiguous(start, extent.offset, extent.len))
                    .map(|()| start + extent.len)
            })?;
            fetches.push(Fetch { read, plan, untried: self.rank_replicas(&job.source, &peers) });
        }
        let mut faults = vec![None; placed.len()];
        self.fetch(fetches, &peers, &mut faults, deadline).await;

        let copied = placed.into_iter().zip(faults).filter(|(_, fault)| fault.is_none());
        let copies: Vec<_> = copied
            .map(|((job, extents), _)| Copied { key: job.key, source: job.source.extents[0], extents })
            .collect();
        let bytes = copies.iter().flat_map(|copy| &copy.extents).map(|extent| extent.len).sum();
        if !copies.is_empty() {
            ask!(self.links.masters, deadline, add_replicas(copies.clone()))?;
        }
        drop(held);
        if copies.len() < job_count {
            self.shared.session.heartbeat.offer(BeatNow);
        }
        Ok(bytes)
    }
}
