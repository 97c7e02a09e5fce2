//! Puts commands into the log, and gives each its own type of reply.
//!
//! With several masters, a committed entry is on a majority's disks. A lone master may answer before it syncs, so a power
//! cut can take its last entries back. That is safe for puts and removals, which merely did not happen. It is not safe for
//! an answer that makes a node or a client do something that cannot be undone, so those answers wait for the sync.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use shardwell_raft::Replica;
use shardwell_store::{
    Key, Namespace, NodeId, NodeInfo, SessionId, Ticket,
    catalog::{Command, Copied, Mode, Outcome, Put, Removal, Reply, RequestId, Reserved},
    eviction::Victims,
    models::{self, Change},
};
use tokio::sync::watch;

use crate::protocol::{Answer, Applied, MasterError};

/// What an answer carries that must outlast a power cut.
#[derive(Debug, Clone, Copy)]
pub(super) enum SyncReason {
    /// The id of a session or a node, or a disk's new floor. None may be issued twice.
    Identity,
    /// The id of a version, which the keys of its shards contain.
    VersionId,
    /// Extents that a node may reuse as soon as it hears.
    Frees,
    /// The same, as an audit's verdicts.
    Verdicts,
    /// The end of a node's incarnation, on which the node drops its data.
    Expiry,
    /// A disk's floor. If there is none, the node drops the disk's data.
    Floor,
    /// Events. After a power cut, other changes would get their numbers.
    Events,
}

const SYNC_REASONS: [&str; 7] = ["identity", "version id", "frees", "verdicts", "expiry", "floor", "events"];

/// Shorter than a client's first attempt.
const RAISE_PATIENCE: Duration = Duration::from_millis(300);

pub(super) struct Proposer {
    replica: Replica,
    /// Wakes those who wait for a version of a model.
    model_revision: watch::Sender<u64>,
    sync_waits: [AtomicU64; SYNC_REASONS.len()],
}

fn unexpected<T>(reply: Reply) -> Answer<T> {
    Err(MasterError::internal(format!("the catalog's reply does not fit its command: {reply:?}")))
}

impl Proposer {
    pub fn new(replica: Replica) -> Self {
        Self { replica, model_revision: watch::Sender::new(0), sync_waits: Default::default() }
    }

    pub async fn open_session(&self, nonce: u32) -> Answer<SessionId> {
        match self.propose_and_sync(Command::OpenSession { nonce }, SyncReason::Identity).await? {
            Reply::Session(session) => Ok(session),
            other => unexpected(other),
        }
    }

    pub async fn join(&self, nonce: u32, info: NodeInfo) -> Answer<NodeId> {
        match self.propose_and_sync(Command::Join { nonce, info }, SyncReason::Identity).await? {
            Reply::Node(node) => Ok(node),
            other => unexpected(other),
        }
    }

    /// For a `Resume` or a `Rejoin`.
    pub async fn take_back(&self, command: Command) -> Answer<Outcome> {
        match self.propose_and_sync(command, SyncReason::Identity).await? {
            Reply::Outcome(outcome) => Ok(outcome),
            other => unexpected(other),
        }
    }

    pub async fn put(&self, request: RequestId, puts: Vec<Put>, max_keys: u64) -> Answer<Applied> {
        self.propose_once(Command::Put { request, puts, max_keys }).await
    }

    pub async fn remove(&self, request: RequestId, removals: Vec<Removal>) -> Answer<Applied> {
        self.propose_once(Command::Remove { request, removals }).await
    }

    pub async fn reserve(&self, holder: Ticket, keys: Vec<(Key, u64)>, mode: Mode) -> Answer<Vec<Reserved>> {
        match self.propose(Command::Reserve { holder, keys, mode }).await? {
            Reply::Reserved(answers) => Ok(answers),
            other => unexpected(other),
        }
    }

    pub async fn add_replicas(&self, copies: Vec<Copied>) -> Answer<Vec<Outcome>> {
        self.propose_for_keys(Command::AddReplicas(copies)).await
    }

    pub async fn evict(&self, victims: &Victims) -> Answer<Vec<Outcome>> {
        let command = victims.command(self.replica.catalog().cluster_version());
        self.propose_for_keys(command).await
    }

    pub async fn set_quota(&self, namespace: Namespace, quota: Option<u64>) -> Answer<Outcome> {
        match self.propose(Command::SetQuota(namespace, quota)).await? {
            Reply::Outcome(outcome) => Ok(outcome),
            other => unexpected(other),
        }
    }

    pub async fn change_model(&self, change: Change) -> Answer<models::Answer> {
        let begins_draft = matches!(change, Change::Enlist { .. } | Change::Enter { .. });
        if matches!(change, Change::Enter { .. }) && self.is_at_version_1() {
            // A new cluster is at version 1 until its leader has asked the other masters.
            let replica = self.replica.clone();
            let raising = tokio::spawn(async move { replica.require_version(2).await });
            tokio::time::timeout(RAISE_PATIENCE, raising).await.ok();
        }
        let command = Command::Model(if self.is_at_version_1() { change.for_version_1() } else { change });
        let reply = match begins_draft {
            true => self.propose_and_sync(command, SyncReason::VersionId).await,
            false => self.propose(command).await,
        };
        match reply? {
            Reply::Model(answer) => Ok(answer),
            other => unexpected(other),
        }
    }

    /// For a command whose reply says nothing.
    pub async fn commit(&self, command: Command) -> Answer<()> {
        self.propose(command).await.map(drop)
    }

    /// Returns once all that has been applied would survive a power cut.
    pub async fn wait_for_sync(&self, reason: SyncReason) -> Answer<()> {
        self.sync_waits[reason as usize].fetch_add(1, Relaxed);
        self.replica.durable().await.map_err(|_| MasterError::OutcomeUnknown)
    }

    pub fn sync_waits(&self) -> Vec<(&'static str, u64)> {
        SYNC_REASONS.into_iter().zip(self.sync_waits.iter().map(|count| count.load(Relaxed))).collect()
    }

    pub fn watch_models(&self) -> watch::Receiver<u64> {
        self.model_revision.subscribe()
    }

    fn is_at_version_1(&self) -> bool {
        self.replica.catalog().cluster_version() < 2
    }

    async fn propose_once(&self, command: Command) -> Answer<Applied> {
        match self.propose(command).await? {
            Reply::Outcomes(outcomes) => Ok(Applied::Outcomes(outcomes)),
            Reply::UnknownSession => Ok(Applied::UnknownSession),
            Reply::Superseded => Ok(Applied::Superseded),
            other => unexpected(other),
        }
    }

    async fn propose_for_keys(&self, command: Command) -> Answer<Vec<Outcome>> {
        match self.propose(command).await? {
            Reply::Outcomes(outcomes) => Ok(outcomes),
            other => unexpected(other),
        }
    }

    async fn propose_and_sync(&self, command: Command, reason: SyncReason) -> Answer<Reply> {
        let reply = self.propose(command).await?;
        self.wait_for_sync(reason).await.map(|()| reply)
    }

    async fn propose(&self, command: Command) -> Answer<Reply> {
        let reply = self.replica.propose(&command).await;
        if matches!(command, Command::Model(_) | Command::Release(_)) {
            let revision = self.replica.catalog().models().revision();
            self.model_revision.send_if_modified(|known| std::mem::replace(known, revision) != revision);
        }
        Ok(reply?)
    }
}
