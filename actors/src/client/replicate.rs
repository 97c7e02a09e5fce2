//! A node's side of repair and of moves between tiers. It copies as any client would, with its own segment for memory.

use std::{sync::Arc, time::Duration};

use shardwell_store::{
    Extent, Extents,
    catalog::Outcome,
    repair::{Copied, Job},
};
use shardwell_tensor::StridedCopy;
use shardwell_transport::{Plan, ReadOnly, Segment};
use tokio::time::Instant;

use super::{
    Client,
    cluster::Peers,
    read::Fetch,
    session::BeatNow,
    tickets::OpenTicket,
    transfer::{Fault, Transfers},
};
use crate::{
    Result,
    masters::ask,
    node::Memory,
    protocol::{Allocate, Setback, Urgency},
};

/// A copy gets the client's timeout, plus the time that it would take at this many bytes a second.
pub(super) const SLOWEST_COPY: u64 = 16 << 20;

type Ends = Vec<Result<Outcome, Setback>>;

/// The room for a batch of jobs.
struct Placed {
    ticket: Arc<OpenTicket>,
    /// Each with its job's position.
    rooms: Vec<(usize, Extents)>,
    peers: Peers,
    deadline: Instant,
}

/// The copy between an object and its replica in `segment`.
fn plan<'a, A>(segment: &'a Segment, replica: &[Extent]) -> Result<Plan<'a, A>> {
    let (mut plan, mut start) = (Plan::default(), 0);
    for extent in replica {
        plan.push(&segment.memory(), StridedCopy::contiguous(start, extent.offset, extent.len))?;
        start += extent.len;
    }
    Ok(plan)
}

impl Client {
    pub(crate) fn adopt(&self, memory: Arc<Memory>) {
        self.shared.engine.adopt(&memory.segment);
        self.shared.cluster.adopt(memory);
    }

    /// Makes replicas in the adopted `memory`, and says how each job ended.
    pub(crate) async fn replicate(&self, memory: &Memory, jobs: &[Job]) -> Result<Ends> {
        let (placed, mut fetches) = (self.place(memory, jobs).await?, Vec::new());
        for (read, extents) in &placed.rooms {
            let untried = self.rank_replicas(&jobs[*read].source, &placed.peers);
            fetches.push(Fetch { read: *read, plan: plan(&memory.segment, extents)?, untried });
        }
        let mut faults = vec![None; jobs.len()];
        self.fetch(fetches, &placed.peers, &mut faults, placed.deadline).await;
        let setbacks = faults.iter().map(|fault| fault.as_ref().map(|_| Err(Setback::Unreachable))).collect();
        self.conclude(jobs, placed, setbacks).await
    }

    /// Copies replicas from the adopted `memory` to the adopted `disk`. `Unreachable` means that the disk failed.
    pub(crate) async fn demote(&self, memory: &Memory, disk: &Memory, jobs: &[Job]) -> Result<Ends> {
        let placed = self.place(disk, jobs).await?;
        let sources = placed.rooms.iter().map(|(position, _)| &jobs[*position].source.extents);
        let plans =
            sources.map(|extents| plan::<ReadOnly>(&memory.segment, extents)).collect::<Result<Vec<_>>>()?;
        let mut transfers = Transfers::new();
        plans.iter().zip(&placed.rooms).for_each(|(plan, (_, extents))| transfers.add(plan, extents));
        let (faults, mut setbacks) =
            (self.transfer(&placed.peers, transfers, placed.deadline).await, vec![None; jobs.len()]);
        for ((position, _), fault) in placed.rooms.iter().zip(faults) {
            let held = |extent: &Extent| {
                memory.segment.holds(extent.id) && memory.incarnation() == Some(extent.node)
            };
            setbacks[*position] = match fault {
                Some(Fault::Stale) => Some(Ok(Outcome::StaleExtent)),
                Some(Fault::Node(_) | Fault::Fatal(_)) => Some(Err(Setback::Unreachable)),
                None => (!jobs[*position].source.extents.iter().all(held)).then_some(Ok(Outcome::Missing)),
            };
        }
        self.conclude(jobs, placed, setbacks).await
    }

    async fn place(&self, memory: &Memory, jobs: &[Job]) -> Result<Placed> {
        let (ticket, mut rooms) = (self.shared.session.tickets.open(), Vec::<(usize, Extents)>::new());
        for (urgency, node) in
            [Urgency::Evict, Urgency::FreeRoomOnly].into_iter().zip([memory.incarnation(); 2])
        {
            let Some(node) = node else { break };
            let due = |job: &Job| {
                job.evict == (urgency == Urgency::Evict) && job.source.size > 0 && job.source.is_well_formed()
            };
            let positions = (0..jobs.len()).filter(|position| due(&jobs[*position]));
            let sizes = positions.clone().map(|position| jobs[position].source.size).collect();
            let answer = memory.allocate(Allocate { node, ticket: ticket.ticket, sizes, urgency }).await;
            let answers = positions.zip(answer.into_iter().flat_map(|answer| answer.extents));
            rooms.extend(answers.filter_map(|(position, extents)| Some((position, extents.ok()?))));
        }

        let bytes: u64 = rooms.iter().map(|(position, _)| jobs[*position].source.size).sum();
        let deadline = self.begin(0)? + Duration::from_secs(bytes / SLOWEST_COPY);
        let known = self.shared.cluster.peers();
        let are_known = |extents: &[Extent]| extents.iter().all(|extent| known.contains_key(&extent.node));
        if !rooms.iter().all(|(position, room)| are_known(room) && are_known(&jobs[*position].source.extents))
        {
            self.refresh_map(deadline).await?;
        }
        Ok(Placed { ticket, rooms, peers: self.shared.cluster.peers(), deadline })
    }

    /// Offers the catalog the copies that met no setback.
    async fn conclude(
        &self,
        jobs: &[Job],
        Placed { ticket, mut rooms, deadline, .. }: Placed,
        setbacks: Vec<Option<Result<Outcome, Setback>>>,
    ) -> Result<Ends> {
        rooms.retain(|(position, _)| setbacks[*position].is_none());
        let mut ends: Ends = setbacks.into_iter().map(|end| end.unwrap_or(Err(Setback::NoRoom))).collect();
        let copied = |(position, extents): &(usize, Extents)| {
            let Job { key, source, purpose, .. } = &jobs[*position];
            Copied {
                key: key.clone(),
                source: source.extents[0],
                extents: extents.clone(),
                purpose: *purpose,
            }
        };
        if !rooms.is_empty() {
            let outcomes =
                ask!(self.links.masters, deadline, add_replicas(rooms.iter().map(copied).collect()))?;
            rooms.iter().zip(outcomes).for_each(|((position, _), outcome)| ends[*position] = Ok(outcome));
        }
        drop(ticket);
        if rooms.len() < jobs.len() {
            self.shared.session.heartbeat.offer(BeatNow);
        }
        Ok(ends)
    }
}
