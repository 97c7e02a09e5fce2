//! Allocate, copy, commit: the one way in which bytes enter the store. Puts, staged writes and replicas all take it.
//!
//! A [`PendingWrite`] holds the tickets under which its extents were allocated, and the mappings that existed then. While
//! it lives, the nodes keep the extents for it. Once it is dropped, the next heartbeat tells the leader, and the nodes take
//! back whatever was not committed. So a write that fails or is cancelled needs no clean-up.
//!
//! If the writer is silent for too long, the leader abandons its extents, and their commit gives `StaleExtent`.

use std::sync::Arc;

use shardwell_store::{
    Key, Object, Policy,
    catalog::{Copied, Mode, Outcome, Put},
    repair::Job,
};
use shardwell_tensor::TensorMeta;
use shardwell_transport::{Plan, ReadOnly};
use smallvec::smallvec;
use tokio::time::Instant;

use super::{
    Connection,
    fetch::{Fetch, fetch, rank_replicas},
    search::{AllocateError, Placement, Replicas},
    transfers::{Fault, Transfers},
};
use crate::{
    Error, Result,
    cluster::{LocalNode, OpenTicket, Patience, Peers},
    protocol::{Allocate, Urgency},
    statistics::Counter,
};

/// The room for a batch of objects, which no key refers to yet.
pub(crate) struct PendingWrite {
    rooms: Vec<Result<Replicas, AllocateError>>,
    peers: Peers,
    _tickets: Vec<Arc<OpenTicket>>,
}

/// One object's share of a [`PendingWrite`].
#[derive(Clone, Copy)]
pub(crate) struct Room<'w> {
    replicas: &'w Replicas,
    peers: &'w Peers,
}

/// What a commit says of an object, besides where it lies.
pub(crate) struct NewObject {
    pub key: Key,
    pub size: u64,
    pub policy: Policy,
    pub tensor: Option<Arc<TensorMeta>>,
    pub mode: Mode,
}

impl PendingWrite {
    /// Finds room on some of the nodes.
    pub async fn allocate(
        connection: &Connection,
        peers: Peers,
        sizes: Vec<u64>,
        placement: Placement<'_>,
        urgency: Urgency,
        deadline: Instant,
    ) -> Self {
        let (rooms, tickets) =
            connection.allocator.allocate(&peers, sizes, placement, urgency, deadline).await;
        Self { rooms, peers, _tickets: tickets }
    }

    /// Finds room for one replica of each job's object, on a node in this process.
    pub async fn allocate_on(
        connection: &Connection,
        node: &dyn LocalNode,
        jobs: &[Job],
        peers: Peers,
    ) -> Self {
        let no_room = AllocateError::ForNow(Error::NoSpace("the node has no room for the replica".into()));
        let (mut rooms, ticket) = (vec![Err(no_room); jobs.len()], connection.catalog.tickets().open());
        for (evict, urgency) in [(true, Urgency::Evict), (false, Urgency::FreeRoomOnly)] {
            let Some(id) = node.incarnation() else { break };
            let is_due = |job: &Job| job.evict == evict && job.source.size > 0 && job.source.is_well_formed();
            let positions: Vec<_> = (0..jobs.len()).filter(|position| is_due(&jobs[*position])).collect();
            let sizes = positions.iter().map(|position| jobs[*position].source.size).collect();
            let answer = node.allocate(Allocate { node: id, ticket: ticket.ticket, sizes, urgency }).await;
            for (position, extents) in
                positions.into_iter().zip(answer.into_iter().flat_map(|answer| answer.extents))
            {
                if let Ok(extents) = extents {
                    rooms[position] = Ok(smallvec![extents]);
                }
            }
        }
        Self { rooms, peers, _tickets: vec![ticket] }
    }

    /// For a copy that could go to other nodes instead.
    pub fn patience(&self, placement: Placement<'_>) -> Patience {
        placement.patience(self.peers.values().map(Arc::as_ref))
    }

    /// The room of the object at a position in the batch, or why it has none.
    pub fn room(&self, position: usize) -> Result<Room<'_>, &AllocateError> {
        self.rooms[position].as_ref().map(|replicas| Room { replicas, peers: &self.peers })
    }

    /// Copies each plan's memory to all the replicas of its room, and returns each one's fault, if any. The rooms may
    /// belong to several writes.
    pub async fn copy(
        connection: &Connection,
        items: &[(Room<'_>, &Plan<'_, ReadOnly>)],
        patience: Patience,
        deadline: Instant,
    ) -> Vec<Option<Fault>> {
        let mut transfers = Transfers::new();
        for (room, plan) in items {
            room.replicas.iter().for_each(|replica| transfers.add(plan, replica, room.peers, patience));
        }
        let mut faults = connection.mover.transfer(transfers, deadline).await.into_iter();
        items.iter().map(|(room, _)| faults.by_ref().take(room.replicas.len()).flatten().last()).collect()
    }

    /// Like [`copy`](Self::copy), from stored objects into rooms on `node`.
    pub async fn copy_stored(
        &self,
        connection: &Connection,
        node: &dyn LocalNode,
        items: &[(Room<'_>, &Object)],
        deadline: Instant,
    ) -> Result<Vec<Option<Fault>>> {
        let mut fetches = Vec::with_capacity(items.len());
        for (read, (room, source)) in items.iter().enumerate() {
            let untried = rank_replicas(source, &self.peers, &connection.env);
            fetches.push(Fetch { read, plan: node.segment().plan(&room.replicas[0])?, untried });
        }
        let mut faults = vec![None; items.len()];
        fetch(&connection.mover, fetches, &self.peers, &mut faults, deadline).await;
        Ok(faults)
    }

    /// Stores objects whose bytes are in their rooms.
    pub async fn commit(
        connection: &Connection,
        items: Vec<(Room<'_>, NewObject)>,
        deadline: Instant,
    ) -> Vec<Result<Outcome>> {
        let put = |(room, NewObject { key, size, policy, tensor, mode }): (Room<'_>, _)| {
            let extents = room.replicas.iter().flatten().copied().collect();
            Put { key, object: Object { size, policy, tensor, extents }, mode }
        };
        let outcomes = connection.catalog.put(items.into_iter().map(put).collect(), deadline).await;
        let stored = outcomes.iter().filter(|outcome| **outcome == Ok(Outcome::Done)).count();
        connection.counters.add(Counter::Stored, stored as u64);
        outcomes
    }

    /// Adds each room as a replica to its job's object, if the key still has that object.
    pub async fn commit_replicas(
        connection: &Connection,
        items: &[(Room<'_>, &Job)],
        deadline: Instant,
    ) -> Result<Vec<Outcome>> {
        let copied = |(room, job): &(Room<'_>, &Job)| Copied {
            key: job.key.clone(),
            source: job.source.extents[0],
            extents: room.replicas[0].clone(),
            purpose: job.purpose,
        };
        let copies: Vec<_> = items.iter().map(copied).collect();
        if copies.is_empty() {
            Ok(Vec::new())
        } else {
            connection.catalog.add_replicas(copies, deadline).await
        }
    }
}
