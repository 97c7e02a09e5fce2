use std::{
    collections::BTreeSet,
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::future::BoxFuture;
use openraft::{
    Instant as _, ReadPolicy, ServerState, async_runtime::WatchReceiver, type_config::alias::WatchReceiverOf,
};
use parking_lot::RwLockReadGuard;
use shardwell_store::catalog::{Catalog, Command, Freed, Reply};
use shardwell_transport::{codec, net::Network};
use tokio::task::JoinSet;

use crate::{
    Raft, Types,
    disk::Disk,
    log_store::LogStore,
    machine::{Machine, Shared},
    network::Dialer,
    quorum::{Confirmer, Followers, Leadership, Receipt, Rounds},
    stored::Proposal,
    timing::raft_config,
};

const SNAPSHOT_CHECK: Duration = Duration::from_millis(250);
const FAILURE_CHECK: Duration = Duration::from_millis(500);
/// A leader that was cut off never hears whether its entries were committed.
const PROPOSAL_TIMEOUT: Duration = Duration::from_secs(10);
/// A leader that no quorum has answered for this long no longer reports that it leads.
const QUORUM_SILENCE: Duration = Duration::from_secs(3);

/// When a master syncs its log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum SyncMode {
    /// Before answering if there are several masters; within 10 ms of answering if there is one.
    #[default]
    Auto,
    /// Always before answering.
    Always,
}

pub struct ReplicaConfig {
    /// Where other masters reach this one.
    pub address: String,
    /// The masters that found the cluster, or that a newcomer asks to admit it. Only a blank disk needs them.
    pub peers: Vec<String>,
    pub sync: SyncMode,
    /// The least weight of log that is worth a snapshot.
    pub snapshot_after: u64,
    pub disk: Arc<dyn Disk>,
    pub network: Arc<dyn Network>,
    /// Random. It becomes the Raft id of a blank disk.
    pub seed: u64,
    /// Hears of orphaned extents before their command is answered. It must not block.
    pub on_freed: Box<dyn Fn(Freed) + Send + Sync>,
}

/// This master does not lead, or has no quorum.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct NotLeader;

/// Why a change has no result.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ProposeError {
    /// Nothing was logged.
    NotLeader,
    /// The change was logged, and a later leader may still commit it.
    OutcomeUnknown,
    /// Nothing was logged, and repeating the change cannot help.
    Refused(String),
}

impl From<NotLeader> for ProposeError {
    fn from(NotLeader: NotLeader) -> Self {
        Self::NotLeader
    }
}

#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct MasterInfo {
    pub id: u64,
    pub address: String,
    pub voter: bool,
}

/// Indices are of log entries.
#[derive(Debug, Clone, Copy)]
pub struct RaftState {
    pub term: u64,
    pub is_leader: bool,
    pub knows_leader: bool,
    pub voters: u64,
    pub last: u64,
    pub applied: u64,
    pub snapshot: u64,
}

/// One master's copy of the catalog, and its seat in the Raft group.
#[derive(Clone)]
pub struct Replica(Arc<Inner>);

struct Inner {
    id: u64,
    raft: Raft,
    server: WatchReceiverOf<Types, openraft::metrics::RaftServerMetrics<Types>>,
    shared: Arc<Shared>,
    log: LogStore,
    network: Arc<dyn Network>,
    /// The latest term in which this master, as leader, has caught up with its log.
    caught_up_in: AtomicU64,
    rounds: Rounds,
    changing_members: tokio::sync::Mutex<()>,
}

impl Replica {
    /// Opens the disk and starts Raft. Its background work goes into `tasks`, which must outlive its use.
    ///
    /// Boxed, so that openraft is compiled in this crate alone.
    #[inline(never)]
    pub fn start(config: ReplicaConfig, tasks: &mut JoinSet<()>) -> BoxFuture<'_, io::Result<Self>> {
        Box::pin(Self::launch(config, tasks))
    }

    async fn launch(config: ReplicaConfig, tasks: &mut JoinSet<()>) -> io::Result<Self> {
        let (log, syncer) = LogStore::new(config.disk.open_log()?);
        tasks.spawn(syncer);
        let id = log.identity(config.seed).await?;
        let machine = Machine::open(config.disk, config.seed, config.on_freed).await?;
        let shared = machine.shared.clone();
        let dialer = Dialer { network: config.network.clone(), log: log.clone() };
        let raft =
            Raft::new(id, raft_config()?, dialer, log.clone(), machine).await.map_err(io::Error::other)?;
        let stored = raft.with_raft_state(|state| state.membership_state.effective().membership().clone());
        let members = stored.await.map_err(io::Error::other)?;
        let alone = members.nodes().map(|(id, _)| *id).eq([id]);
        if let Some(known) = members.get_node(&id).filter(|known| known.addr != config.address && !alone) {
            raft.shutdown().await.ok();
            let cause =
                format!("its data directory belongs to the master at {}, not {}", known.addr, config.address);
            return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
        }
        if config.sync == SyncMode::Auto {
            log.relax_when_alone(id, alone);
        }

        let (server, caught_up_in, changing_members) =
            (raft.server_metrics(), u64::MAX.into(), Default::default());
        let (network, rounds) = (config.network.clone(), Rounds::default());
        let replica = Self(Arc::new(Inner {
            id,
            raft,
            server,
            shared,
            log,
            network,
            caught_up_in,
            rounds,
            changing_members,
        }));
        tasks.spawn(Confirmer::new(replica.clone()).run());
        if alone {
            replica.lead_alone(&config.address).await?;
        }
        tasks.spawn(replica.clone().raise_version_when_possible(config.network.clone()));
        tasks.spawn(replica.clone().look_up_members_forever());
        tasks.spawn(replica.clone().take_seat(config.network, config.address, config.peers));
        tasks.spawn(replica.clone().finish_changes_forever());
        tasks.spawn(replica.clone().snapshot_forever(config.snapshot_after));
        Ok(replica)
    }

    /// A lone master need not wait for an election timeout, and may have moved to another address.
    async fn lead_alone(&self, address: &str) -> io::Result<()> {
        self.raft().trigger().elect(false).await.map_err(io::Error::other)?;
        let led = |metrics: &openraft::RaftMetrics<Types>| {
            metrics
                .last_applied
                .is_some_and(|id| metrics.state.is_leader() && id.leader_id.term == metrics.current_term)
        };
        self.raft().wait(None).metrics(led, "lead alone").await.map_err(io::Error::other)?;
        if self.masters().iter().any(|master| master.address != address) {
            let moved =
                openraft::ChangeMembers::SetNodes([(self.id(), openraft::BasicNode::new(address))].into());
            self.raft().change_membership(moved, false).await.map_err(io::Error::other)?;
        }
        Ok(())
    }

    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Whatever has been applied here. After [`barrier`](Self::barrier) it is up to date.
    pub fn catalog(&self) -> RwLockReadGuard<'_, Catalog> {
        self.0.shared.catalog.read()
    }

    /// Commits and applies a command, if every master can apply it.
    pub async fn propose(&self, command: &Command) -> Result<Reply, ProposeError> {
        self.leading_term().ok_or(NotLeader)?;
        if let needed @ 2.. = command.first_version() {
            self.require_version(needed).await?;
        }
        self.commit(command).await
    }

    pub(crate) async fn commit(&self, command: &Command) -> Result<Reply, ProposeError> {
        let bytes = codec::encode(command).map_err(|error| ProposeError::Refused(error.to_string()))?;
        let written =
            tokio::time::timeout(PROPOSAL_TIMEOUT, self.raft().client_write(Proposal(bytes.into()))).await;
        // openraft also says "forward to the leader" of an entry that it had appended, so no error proves anything.
        written.ok().and_then(Result::ok).map(|response| response.data).ok_or(ProposeError::OutcomeUnknown)
    }

    /// Returns once the catalog holds every write that was acknowledged before the call.
    pub async fn barrier(&self) -> Result<(), NotLeader> {
        let term = self.leading_term().ok_or(NotLeader)?;
        let alone = self.0.server.borrow_watched().membership_config.nodes().count() == 1;
        if self.0.caught_up_in.load(Relaxed) != term {
            self.read_index().await?;
            self.0.caught_up_in.store(term, Relaxed);
        } else if !alone {
            self.confirm(self.rounds().request(self.id(), term)).await?;
        }
        Ok(())
    }

    /// Begins a [`barrier`](Self::barrier) if that would take long. What is read from the catalog from now on counts once
    /// the receipt is [confirmed](Self::confirm).
    pub fn begin_slow_barrier(&self) -> Option<Receipt> {
        let term = self.rounds().are_slow().then(|| self.leading_term())??;
        (self.0.caught_up_in.load(Relaxed) == term).then(|| self.rounds().request(self.id(), term))
    }

    pub async fn confirm(&self, receipt: Receipt) -> Result<(), NotLeader> {
        self.rounds().wait(self.id(), receipt).await.then_some(()).ok_or(NotLeader)
    }

    pub(crate) async fn read_index(&self) -> Result<(), NotLeader> {
        self.raft().ensure_linearizable(ReadPolicy::ReadIndex).await.map(drop).map_err(|_| NotLeader)
    }

    /// `None` while the voters change, or while one of them may be too old to say whom it follows.
    pub(crate) fn followers(&self) -> Option<Followers> {
        Some(self.catalog().cluster_version()).filter(|version| *version >= 2)?;
        let server = self.0.server.borrow_watched();
        let members = server.membership_config.membership();
        let [voters] = &members.get_joint_config()[..] else { return None };
        let is_settled = server.membership_config.log_id() == server.committed_membership_config.log_id();
        let others = members.nodes().filter(|(id, _)| **id != self.id() && voters.contains(id));
        let addresses = others.map(|(id, node)| (*id, node.addr.clone())).collect();
        (is_settled && voters.contains(&self.id()))
            .then_some(Followers { addresses, needed: voters.len() / 2 })
    }

    /// Checks that a quorum followed this master a moment ago. It rests on clocks, so no read may rely on it.
    pub async fn check_lease(&self) -> Result<(), NotLeader> {
        self.raft().ensure_linearizable(ReadPolicy::LeaseRead).await.map(drop).map_err(|_| NotLeader)
    }

    /// Returns once what has been applied would survive a power cut. Only a lone master ever waits here.
    pub async fn durable(&self) -> Result<(), NotLeader> {
        let alone = self.0.server.borrow_watched().committed_membership_config.nodes().count() == 1;
        if alone { self.0.log.sync().await.map_err(|_| NotLeader) } else { Ok(()) }
    }

    /// The term, if this master believes that it leads.
    pub fn leading_term(&self) -> Option<u64> {
        let server = self.0.server.borrow_watched();
        (server.state == ServerState::Leader).then_some(server.vote.leader_id.term)
    }

    /// The term and address of the master that this one believes to lead.
    pub fn leader(&self) -> Option<(u64, String)> {
        let server = self.0.server.borrow_watched();
        let leader = server.membership_config.membership().get_node(&server.current_leader?)?;
        Some((server.vote.leader_id.term, leader.addr.clone()))
    }

    pub fn state(&self) -> RaftState {
        let metrics = self.raft().metrics();
        let metrics = metrics.borrow_watched();
        let voters = metrics.membership_config.voter_ids().count() as u64;
        // In openraft a leader that has lost its quorum stays a leader.
        let is_followed =
            voters == 1 || metrics.last_quorum_acked.is_some_and(|at| at.elapsed() < QUORUM_SILENCE);
        let is_cut_off = metrics.state.is_leader() && !is_followed;
        RaftState {
            term: metrics.current_term,
            is_leader: metrics.state.is_leader() && is_followed,
            knows_leader: metrics.current_leader.is_some() && !is_cut_off,
            voters,
            last: metrics.last_log_index.unwrap_or(0),
            applied: metrics.last_applied.map_or(0, |id| id.index),
            snapshot: metrics.snapshot.map_or(0, |id| id.index),
        }
    }

    /// Returns once Raft's own task has had a turn, with the cause if it has stopped.
    pub async fn check_running(&self) -> io::Result<()> {
        let answer = self.raft().with_raft_state(|_| ()).await;
        answer.map_err(|fatal| io::Error::other(format!("Raft has stopped: {fatal}")))
    }

    /// Ordered by address.
    pub fn masters(&self) -> Vec<MasterInfo> {
        let members = self.0.server.borrow_watched().membership_config.clone();
        let describe = |(id, node): (&u64, &openraft::BasicNode)| MasterInfo {
            id: *id,
            address: node.addr.clone(),
            voter: members.voter_ids().any(|voter| voter == *id),
        };
        let mut masters: Vec<_> = members.nodes().map(describe).collect();
        masters.sort_by(|a, b| a.address.cmp(&b.address));
        masters
    }

    pub fn master_addresses(&self) -> Vec<String> {
        self.masters().into_iter().map(|master| master.address).collect()
    }

    /// Returns when Raft has stopped, with the cause: usually the disk.
    pub async fn failure(&self) -> io::Error {
        // Polled, because the metrics change with every entry.
        loop {
            tokio::time::sleep(FAILURE_CHECK).await;
            if let Err(error) = self.check_running().await {
                return error;
            }
        }
    }

    pub async fn shut_down(&self) {
        self.raft().shutdown().await.ok();
        self.0.log.sync().await.ok();
        self.0.log.note_syncs();
    }

    pub(crate) fn raft(&self) -> &Raft {
        &self.0.raft
    }

    pub(crate) fn network(&self) -> &Arc<dyn Network> {
        &self.0.network
    }

    pub(crate) fn rounds(&self) -> &Rounds {
        &self.0.rounds
    }

    pub(crate) fn log(&self) -> &LogStore {
        &self.0.log
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.0.shared
    }

    /// On the leader: the new voters, while they and the old ones are both in force.
    pub(crate) fn half_made_change(&self) -> Option<BTreeSet<u64>> {
        let server = self.0.server.borrow_watched();
        let [_, new] = &server.membership_config.membership().get_joint_config()[..] else { return None };
        server.state.is_leader().then(|| new.clone())
    }

    pub(crate) fn changing_members(&self) -> &tokio::sync::Mutex<()> {
        &self.0.changing_members
    }

    /// Entries differ a thousandfold in size, so snapshots go by weight. Scaling the threshold with the
    /// snapshot keeps their cost in proportion to the writes; an eighth takes about as long to replay as the
    /// snapshot takes to load.
    async fn snapshot_forever(self, least_weight: u64) {
        loop {
            tokio::time::sleep(SNAPSHOT_CHECK).await;
            let shared = self.shared();
            if shared.log_weight.load(Relaxed) > least_weight.max(shared.snapshot_size.load(Relaxed) / 8) {
                self.raft().trigger().snapshot().await.ok();
            }
        }
    }
}

impl Leadership for Replica {
    fn id(&self) -> u64 {
        self.id()
    }

    fn leading_term(&self) -> Option<u64> {
        self.leading_term()
    }

    fn followers(&self) -> Option<Followers> {
        self.followers()
    }

    async fn read_index(&self) -> Option<()> {
        self.read_index().await.ok()
    }

    fn log(&self) -> &LogStore {
        self.log()
    }

    fn network(&self) -> &Arc<dyn Network> {
        self.network()
    }

    fn rounds(&self) -> &Rounds {
        self.rounds()
    }
}
