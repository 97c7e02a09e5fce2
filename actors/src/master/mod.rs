//! A master: a Raft replica of the catalog, the service in front of it, and the leader's two actors.

mod admission;
mod evictor;
mod service;
mod warden;

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use shardwell_raft::{
    NotLeader, Replica, ReplicaConfig, SyncMode,
    disk::{Disk, FileDisk},
};
use shardwell_store::{
    Millis,
    catalog::{Command, Reply},
    eviction::Eviction,
    holds::Holds,
    limits::MAX_TTL,
    roster::Patience,
};
use shardwell_transport::net::{self, Service};
use tokio::{sync::watch, task::JoinSet, time::Instant};

use self::{admission::Admission, evictor::Evictor, warden::Warden};
use crate::{
    Env, Error, Result,
    error::invalid,
    parse_addresses,
    supervise::{Mailbox, Supervised},
};

const MAILBOX: usize = 4096;
const SUSPECT_AFTER: Millis = 1500;
const CLIENT_TTL: Millis = 10_000;
/// Leaves room for several heartbeats and an election.
const SHORTEST_NODE_TTL: Duration = Duration::from_secs(2);

/// How to run a master.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct MasterConfig {
    /// `HOST:PORT`. Port 0 picks a free one.
    pub listen: String,
    /// Every master's address, this one's included, separated by commas. `None` for a lone master.
    pub peers: Option<String>,
    /// Instead of `peers`: masters of a running cluster, which this one asks to admit it.
    pub join: Option<String>,
    /// How long `exists` keeps a key from being evicted.
    pub lease_ttl: Duration,
    /// How long a node may be silent before its data counts as lost.
    pub node_ttl: Duration,
    /// How long the objects on a node's disk are kept for it while it is down.
    pub disk_ttl: Duration,
    /// Which keys are evicted first.
    pub eviction: Eviction,
    /// The most keys to hold. Beyond that some are evicted, as when memory is full.
    pub max_keys: u64,
    /// How long a soft pin outlasts its key's last use, unless its writer says.
    pub soft_pin_ttl: Duration,
    /// Whether a soft pin gives way to a put that would otherwise fail.
    pub soft_pins_yield: bool,
    /// When the log is synced.
    pub sync: SyncMode,
    /// The least amount of log, in bytes, that is worth a snapshot.
    pub snapshot_after: u64,
    #[doc(hidden)]
    pub env: Env,
}

impl MasterConfig {
    /// A lone master with the default settings.
    pub fn new(listen: impl Into<String>) -> Self {
        Self {
            listen: listen.into(),
            peers: None,
            join: None,
            lease_ttl: Duration::from_secs(10),
            node_ttl: Duration::from_secs(8),
            disk_ttl: Duration::from_secs(24 * 3600),
            eviction: Eviction::default(),
            max_keys: 100_000_000,
            soft_pin_ttl: Duration::from_secs(30 * 60),
            soft_pins_yield: true,
            sync: SyncMode::Auto,
            snapshot_after: 32 << 20,
            env: Env::default(),
        }
    }

    /// The masters to found a cluster with or to join, or none for a lone one.
    fn check(&self) -> Result<Vec<String>> {
        if self.lease_ttl.max(self.soft_pin_ttl) > MAX_TTL
            || !(SHORTEST_NODE_TTL..=MAX_TTL).contains(&self.node_ttl)
        {
            return Err(invalid!(
                "the lease and soft pin times are limited to 24h, and the node time to between 2s and 24h"
            ));
        }
        if self.max_keys == 0 {
            return Err(invalid!("the most keys to hold must be above zero"));
        }
        let list = match (&self.peers, &self.join) {
            (None, None) => return Ok(Vec::new()),
            (Some(list), None) => list,
            (Some(_), Some(_)) => {
                return Err(invalid!("a master has either peers or a cluster to join, not both"));
            }
            (None, Some(list)) => {
                let others: Vec<_> =
                    parse_addresses(list)?.into_iter().filter(|other| *other != self.listen).collect();
                return if others.is_empty() {
                    Err(invalid!("a master cannot join itself"))
                } else {
                    Ok(others)
                };
            }
        };
        let peers = parse_addresses(list)?;
        if !peers.contains(&self.listen) {
            return Err(invalid!(
                "the peers ({list}) must include this master's own address, {}",
                self.listen
            ));
        }
        if ![1, 3, 5].contains(&peers.len()) {
            return Err(invalid!("a cluster has 1, 3 or 5 masters, but the peers are {}", peers.len()));
        }
        Ok(peers)
    }
}

/// A running master. Dropping it stops it abruptly, which loses nothing that was acknowledged.
pub struct Master {
    core: Arc<Core>,
    _actors: [Supervised; 2],
    _tasks: JoinSet<()>,
}

/// What the service and the actors share.
struct Core {
    address: String,
    replica: Replica,
    warden: Mailbox<warden::Message>,
    evictor: Mailbox<evictor::MakeRoom>,
    /// Set when the warden's mailbox had no room for orphaned extents.
    frees_lost: Arc<AtomicBool>,
    /// Locked after the catalog, where both are needed.
    holds: Mutex<Holds>,
    /// Wakes those who wait for a version.
    model_revision: watch::Sender<u64>,
    started: Instant,
    leading_since: AtomicU64,
    lease_ttl: Millis,
    soft_pin_ttl: Millis,
    soft_pins_yield: bool,
    eviction: Eviction,
    max_keys: u64,
    admission: Admission,
    patience: Patience,
    env: Env,
}

impl Core {
    fn master_addresses(&self) -> Vec<String> {
        self.replica.masters().into_iter().map(|master| master.address).collect()
    }

    /// Proposes a command that may change a version.
    async fn propose_for_models(&self, command: &Command) -> Result<Reply, NotLeader> {
        let reply = self.replica.propose(command).await;
        let revision = self.replica.catalog().models().revision();
        self.model_revision.send_if_modified(|known| std::mem::replace(known, revision) != revision);
        reply
    }

    fn now(&self) -> Millis {
        self.started.elapsed().as_millis() as Millis
    }
}

impl Master {
    /// Opens the data directory, creating it if need be, and starts serving.
    pub async fn start(mut config: MasterConfig, data_dir: &Path) -> Result<Self> {
        config.listen = config.listen.trim().to_ascii_lowercase();
        config.check()?;
        Self::start_on(config, Arc::new(FileDisk::open(data_dir)?)).await
    }

    #[doc(hidden)]
    pub async fn start_on(config: MasterConfig, disk: Arc<dyn Disk>) -> Result<Self> {
        let (peers, env) = (config.check()?, config.env);
        let (listener, address) = env.listen(&config.listen).await?;
        let (warden, frees_lost) = (Mailbox::new(MAILBOX), Arc::new(AtomicBool::new(false)));
        let on_freed = {
            let (warden, lost) = (warden.clone(), frees_lost.clone());
            Box::new(move |freed| {
                if !warden.offer(warden::Message::Freed(freed)) {
                    lost.store(true, Relaxed);
                }
            })
        };
        let replica = ReplicaConfig {
            address: address.clone(),
            peers: if peers.is_empty() || peers == [config.listen] { vec![address.clone()] } else { peers },
            sync: config.sync,
            snapshot_after: config.snapshot_after,
            disk,
            network: env.network.clone(),
            seed: env.random(),
            on_freed,
        };
        let mut tasks = JoinSet::new();
        let core = Arc::new(Core {
            address,
            replica: Replica::start(replica, &mut tasks).await?,
            warden,
            evictor: Mailbox::new(MAILBOX),
            frees_lost,
            holds: Mutex::default(),
            model_revision: watch::Sender::new(0),
            started: Instant::now(),
            leading_since: AtomicU64::new(0),
            soft_pin_ttl: config.soft_pin_ttl.as_millis() as Millis,
            soft_pins_yield: config.soft_pins_yield,
            eviction: config.eviction,
            max_keys: config.max_keys,
            admission: Admission::default(),
            lease_ttl: config.lease_ttl.as_millis() as Millis,
            patience: Patience {
                suspect: SUSPECT_AFTER,
                node: config.node_ttl.as_millis() as Millis,
                disk: config.disk_ttl.as_millis().try_into().unwrap_or(Millis::MAX),
                client: CLIENT_TTL,
            },
            env,
        });

        let (for_warden, for_evictor, for_service) = (core.clone(), core.clone(), core.clone());
        let actors = [
            core.warden.supervise(move || Warden::new(for_warden.clone())).await?,
            core.evictor.supervise(move || Evictor::new(for_evictor.clone())).await?,
        ];
        tasks.spawn(net::serve(listener, &[Service::Master, Service::Raft], move |kind, stream| {
            let core = for_service.clone();
            async move {
                match kind {
                    Service::Raft => core.replica.clone().serve_peer(stream).await,
                    _ => service::serve(core, stream).await,
                }
            }
        }));
        Ok(Self { core, _actors: actors, _tasks: tasks })
    }

    /// Where it listens, with the port that was really bound.
    pub fn address(&self) -> &str {
        &self.core.address
    }

    /// Whether it believes that it leads.
    pub fn is_leader(&self) -> bool {
        self.core.replica.leading_term().is_some()
    }

    /// Returns if the master can no longer work, usually because its disk has failed.
    pub async fn failure(&self) -> Error {
        self.core.replica.failure().await.into()
    }

    /// Stops answering, and syncs the log.
    pub async fn stop(&self) {
        self.core.replica.shut_down().await;
    }

    #[doc(hidden)]
    pub fn replica(&self) -> &Replica {
        &self.core.replica
    }
}
