//! A node's side of repair: it reads an object as any client would, but into extents of its own.

use std::{sync::Arc, time::Duration};

use shardwell_store::{
    Extents,
    catalog::Outcome,
    repair::{Copied, Job},
};
use shardwell_tensor::StridedCopy;
use shardwell_transport::Plan;

use super::{Client, read::Fetch, session::BeatNow};
use crate::{
    Result,
    masters::ask,
    node::Memory,
    protocol::{Allocate, Setback},
};

/// A copy gets the client's timeout, plus the time that it would take at this many bytes a second.
const SLOWEST_COPY: u64 = 16 << 20;

impl Client {
    pub(crate) fn adopt(&self, memory: Arc<Memory>) {
        self.shared.cluster.adopt(memory);
    }

    /// Makes replicas in the adopted `memory`, and says how each job ended.
    pub(crate) async fn replicate(
        &self,
        memory: &Memory,
        jobs: &[Job],
    ) -> Result<Vec<Result<Outcome, Setback>>> {
        let (held, mut ends) = (self.shared.session.tickets.open(), vec![Err(Setback::NoRoom); jobs.len()]);
        let Some(node) = memory.incarnation() else { return Ok(ends) };
        let mut placed: Vec<(usize, Extents)> = Vec::new();
        for evict in [true, false] {
            let due = |job: &Job| job.evict == evict && job.source.size > 0 && job.source.is_well_formed();
            let positions = (0..jobs.len()).filter(|position| due(&jobs[*position]));
            let sizes = positions.clone().map(|position| jobs[position].source.size).collect();
            let answer = memory.allocate(Allocate { node, ticket: held.ticket, sizes, evict }).await;
            let rooms = positions.zip(answer.into_iter().flat_map(|answer| answer.extents));
            placed.extend(rooms.filter_map(|(position, extents)| Some((position, extents.ok()?))));
        }

        let bytes: u64 = placed.iter().map(|(position, _)| jobs[*position].source.size).sum();
        let deadline = self.begin(0)? + Duration::from_secs(bytes / SLOWEST_COPY);
        self.refresh_map(deadline).await?;
        let (peers, segment, mut fetches) =
            (self.shared.cluster.peers(), memory.segment.memory(), Vec::new());
        for (read, extents) in &placed {
            let mut plan = Plan::default();
            extents.iter().try_fold(0, |start, extent| {
                plan.push(&segment, StridedCopy::contiguous(start, extent.offset, extent.len))
                    .map(|()| start + extent.len)
            })?;
            fetches.push(Fetch {
                read: *read,
                plan,
                untried: self.rank_replicas(&jobs[*read].source, &peers),
            });
            ends[*read] = Err(Setback::Unreachable);
        }
        let mut faults = vec![None; jobs.len()];
        self.fetch(fetches, &peers, &mut faults, deadline).await;

        placed.retain(|(position, _)| faults[*position].is_none());
        let copied = |(position, extents): &(usize, Extents)| {
            let Job { key, source, purpose, .. } = &jobs[*position];
            Copied {
                key: key.clone(),
                source: source.extents[0],
                extents: extents.clone(),
                purpose: *purpose,
            }
        };
        if !placed.is_empty() {
            let outcomes =
                ask!(self.links.masters, deadline, add_replicas(placed.iter().map(copied).collect()))?;
            placed.iter().zip(outcomes).for_each(|((position, _), outcome)| ends[*position] = Ok(outcome));
        }
        drop(held);
        if placed.len() < jobs.len() {
            self.shared.session.heartbeat.offer(BeatNow);
        }
        Ok(ends)
    }
}
