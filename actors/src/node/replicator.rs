//! Makes replicas on this node: for repairs, for clients that ask, and for moves between its memory and its disk.
//!
//! The replicator writes as any client would, under a session of its own. A replica counts only if its key still has the
//! extent that was copied, so a job that races with an upsert or a removal changes nothing.

use std::{sync::Arc, time::Duration};

use shardwell_store::{
    Extent, Found, Key, Namespace, Touch,
    catalog::{Copied, Outcome, Purpose},
    repair::Job,
};
use shardwell_transport::Owner;
use tokio::{sync::OnceCell, time::Instant};

use super::{NodeConfig, REQUEST_TIMEOUT, cached::CachedReplicas, spanning, storage::NodeStorage};
use crate::{
    Env, Result, Transport,
    batch::requests,
    cluster::{LeaderClient, LocalNode, Patience},
    data::{Connection, Fault, Heartbeat, PendingWrite, Room, SLOWEST_COPY},
    deadline::deadline_after,
    protocol::CopyError,
};

/// How one job ended.
pub(super) type JobEnd = Result<Outcome, CopyError>;

pub(super) struct Replicator {
    memory: Arc<NodeStorage>,
    disk: Option<Arc<NodeStorage>>,
    leader: LeaderClient,
    transport: Option<Transport>,
    rdma_devices: Option<String>,
    env: Env,
    cached: CachedReplicas,
    /// The first job opens it, since most nodes never get one.
    connection: OnceCell<(Connection, Heartbeat)>,
}

/// Jobs and their room on one node.
struct Batch<'a> {
    connection: &'a Connection,
    jobs: &'a [Job],
    write: PendingWrite,
    deadline: Instant,
}

impl Replicator {
    pub fn new(
        config: &NodeConfig,
        leader: LeaderClient,
        memory: Arc<NodeStorage>,
        disk: Option<Arc<NodeStorage>>,
    ) -> Self {
        let NodeConfig { transport, rdma_devices, env, .. } = config.clone();
        Self {
            memory,
            disk,
            leader,
            transport,
            rdma_devices,
            env,
            cached: CachedReplicas::default(),
            connection: OnceCell::new(),
        }
    }

    /// Copies each job's object into this node's memory, from any of its replicas.
    pub async fn replicate(&self, jobs: &[Job]) -> Result<Vec<JobEnd>> {
        let batch = self.allocate(&self.memory, jobs).await?;
        let sources: Vec<_> = batch.placed().map(|(_, room, job)| (room, &job.source)).collect();
        let faults =
            batch.write.copy_stored(batch.connection, &*self.memory, &sources, batch.deadline).await?;
        batch
            .commit(faults.into_iter().map(|fault| fault.map(|_| Err(CopyError::Unreachable))).collect())
            .await
    }

    /// Like `replicate`, but an object that this node has no room for may go to several.
    pub async fn repair(&self, jobs: &[Job]) -> Result<Vec<JobEnd>> {
        let mut ends = self.replicate(jobs).await?;
        for (job, end) in jobs.iter().zip(&mut ends) {
            if matches!(end, Err(CopyError::NoRoom))
                && spanning::may_span(job, self.memory.segment.capacity())
                && let Some((connection, _)) = self.connection.get()
            {
                *end = Box::pin(spanning::replicate(connection, job)).await?;
                connection.beat_now();
            }
        }
        Ok(ends)
    }

    /// Like [`replicate`](Self::replicate), for readers. A job may have been planned well before, so those are left out
    /// whose object has gone or is in this memory by now.
    pub async fn promote(&self, jobs: &[Job]) -> Result<()> {
        let (keys, memory) = (jobs.iter().map(|job| job.key.clone()).collect(), self.memory.incarnation());
        let catalog = &self.connection().await?.catalog;
        let found = catalog.lookup(keys, Touch::Peek, deadline_after(REQUEST_TIMEOUT)).await?;
        let is_due = |(job, found): &(&Job, Option<Found>)| {
            found.iter().flat_map(|found| &found.parts).any(|part| {
                job.source.extents.iter().all(|extent| part.extents.contains(extent))
                    && part.extents.iter().all(|extent| Some(extent.node) != memory)
            })
        };
        let mut due: Vec<_> = jobs.iter().zip(found).filter(is_due).map(|(job, _)| job.clone()).collect();
        if due.first().is_some_and(|job| job.purpose == Purpose::Cache) {
            self.drop_cached(self.cached.admit(&mut due, self.memory.segment.capacity())).await?;
        }
        if due.is_empty() { Ok(()) } else { self.replicate(&due).await.map(drop) }
    }

    /// The catalog leaves a replica alone that has come to be needed.
    async fn drop_cached(&self, keys: Vec<Key>) -> Result<()> {
        let (catalog, deadline) = (&self.connection().await?.catalog, deadline_after(REQUEST_TIMEOUT));
        let (found, memory) =
            (catalog.lookup(keys.clone(), Touch::Peek, deadline).await?, self.memory.incarnation());
        let drops = keys.iter().zip(&found).flat_map(|(key, found)| {
            let here =
                found.iter().flat_map(Found::extents).filter(move |extent| Some(extent.node) == memory);
            here.map(|extent| Copied::dropping(key.clone(), *extent, Purpose::Cache))
        });
        for drops in requests(drops, |drop| drop.key.as_bytes().len()) {
            catalog.add_replicas(drops.into_vec(), deadline).await?;
        }
        Ok(())
    }

    /// Copies replicas from this node's memory to its disk. `Unreachable` means that the disk failed.
    pub async fn demote(&self, jobs: &[Job]) -> Result<Vec<JobEnd>> {
        let Some(disk) = &self.disk else { return Ok(vec![Err(CopyError::NoRoom); jobs.len()]) };
        let batch = self.allocate(disk, jobs).await?;
        let plans = batch.placed().map(|(.., job)| self.memory.segment.plan(&job.source.extents));
        let plans = plans.collect::<Result<Vec<_>, _>>()?;
        let copies: Vec<_> = batch.placed().map(|(_, room, _)| room).zip(&plans).collect();
        let faults = PendingWrite::copy(batch.connection, &copies, Patience::Full, batch.deadline).await;
        let is_held = |extent: &Extent| {
            self.memory.segment.holds(extent.id) && self.memory.incarnation() == Some(extent.node)
        };
        let failures = faults.into_iter().zip(batch.placed()).map(|(fault, (.., job))| match fault {
            Some(Fault::Stale) => Some(Ok(Outcome::StaleExtent)),
            Some(Fault::Node(_) | Fault::Fatal(_)) => Some(Err(CopyError::Unreachable)),
            // The source may have been freed during the copy.
            None => (!job.source.extents.iter().all(is_held)).then_some(Ok(Outcome::Missing)),
        });
        let failures = failures.collect();
        batch.commit(failures).await
    }

    async fn allocate<'a>(&'a self, node: &NodeStorage, jobs: &'a [Job]) -> Result<Batch<'a>> {
        node.await_join().await;
        let connection = self.connection().await?;
        let sources = jobs.iter().flat_map(|job| &job.source.extents).map(|extent| extent.node);
        let peers = match connection.view.peers_with(sources.chain(node.incarnation())) {
            Some(peers) => peers,
            None => connection.fresh_peers(deadline_after(REQUEST_TIMEOUT)).await?,
        };
        let write = PendingWrite::allocate_on(connection, node, jobs, peers).await;
        let mut batch = Batch { connection, jobs, write, deadline: deadline_after(REQUEST_TIMEOUT) };
        let bytes: u64 = batch.placed().map(|(.., job)| job.source.size).sum();
        batch.deadline += Duration::from_secs(bytes / SLOWEST_COPY);
        Ok(batch)
    }

    async fn connection(&self) -> Result<&Connection> {
        Ok(&self.connection.get_or_try_init(|| Box::pin(self.connect())).await?.0)
    }

    async fn connect(&self) -> Result<(Connection, Heartbeat)> {
        let paths = self.env.paths(self.transport, self.rdma_devices.as_deref())?;
        let (leader, deadline) = (self.leader.reconnected(), deadline_after(REQUEST_TIMEOUT));
        let (connection, heartbeat) =
            Connection::open(leader, Namespace::default(), paths, self.env.clone(), deadline).await?;
        for node in [&self.memory].into_iter().chain(&self.disk) {
            connection.mover.engine().adopt(&node.segment);
            connection.view.adopt(node.clone());
        }
        Ok((connection, heartbeat))
    }
}

impl Batch<'_> {
    /// The jobs that have room, each with its position.
    fn placed(&self) -> impl Iterator<Item = (usize, Room<'_>, &Job)> {
        self.jobs
            .iter()
            .enumerate()
            .filter_map(|(position, job)| Some((position, self.write.room(position).ok()?, job)))
    }

    /// Offers the catalog the copies that succeeded. `failures` has an entry for each job that has room.
    async fn commit(self, failures: Vec<Option<JobEnd>>) -> Result<Vec<JobEnd>> {
        let (mut ends, mut copied, mut positions) =
            (vec![Err(CopyError::NoRoom); self.jobs.len()], Vec::new(), Vec::new());
        for ((position, room, job), failure) in self.placed().zip(failures) {
            match failure {
                Some(end) => ends[position] = end,
                None => {
                    copied.push((room, job));
                    positions.push(position);
                }
            }
        }
        let outcomes = PendingWrite::commit_replicas(self.connection, &copied, self.deadline).await?;
        positions.iter().zip(outcomes).for_each(|(position, outcome)| ends[*position] = Ok(outcome));
        drop(self.write);
        if positions.len() < self.jobs.len() {
            self.connection.beat_now();
        }
        Ok(ends)
    }
}
