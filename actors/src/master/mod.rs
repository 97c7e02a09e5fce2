//! A master: a Raft replica of the catalog, the service in front of it, and the leader's two actors.

mod activity;
mod admission;
mod config;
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

use futures::future::BoxFuture;
use parking_lot::Mutex;
use shardwell_raft::{
    NotLeader, Replica, ReplicaConfig,
    disk::{Disk, FileDisk},
};
use shardwell_store::{
    Millis,
    catalog::{Command, Reply},
    eviction::Eviction,
    holds::Holds,
    roster::Patience,
};
use shardwell_transport::net::{self, Service};
use tokio::{sync::watch, task::JoinSet, time::Instant};

pub use self::config::MasterConfig;
use self::{activity::Activity, admission::Admission, evictor::Evictor, warden::Warden};
use crate::{
    Env, Error, Result,
    env::deadline_after,
    masters::{Masters, ask},
    monitor::MasterFigures,
    supervise::{Mailbox, Supervised},
};

const MAILBOX: usize = 4096;
const SUSPECT_AFTER: Millis = 1500;
const CLIENT_TTL: Millis = 10_000;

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
    activity: Mutex<Activity>,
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
        config.env = config.env.secured(&config.access)?;
        Self::start_on(config, Arc::new(FileDisk::open(data_dir)?)).await
    }

    /// Boxed, so that a master is compiled here, and not again in each crate that starts one.
    #[doc(hidden)]
    #[inline(never)]
    pub fn start_on(config: MasterConfig, disk: Arc<dyn Disk>) -> BoxFuture<'static, Result<Self>> {
        Box::pin(Self::launch(config, disk))
    }

    async fn launch(config: MasterConfig, disk: Arc<dyn Disk>) -> Result<Self> {
        let (peers, env) = (config.check()?, config.env.secured(&config.access)?);
        let (listener, address) = env.listen(&config.listen, config.advertise.as_deref()).await?;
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
            peers: if peers.is_empty() { vec![address.clone()] } else { peers },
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
            activity: Mutex::default(),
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
        let credentials = core.env.network.credentials().clone();
        tasks.spawn(net::serve(
            listener,
            credentials,
            &[Service::Master, Service::Raft],
            move |kind, stream| {
                let core = for_service.clone();
                async move {
                    match kind {
                        Service::Raft => core.replica.clone().serve_peer(stream).await,
                        _ => service::serve(core, stream).await,
                    }
                }
            },
        ));
        Ok(Self { core, _actors: actors, _tasks: tasks })
    }

    /// Where others reach it, with the port that was really bound unless another is advertised.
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
    pub fn figures(&self) -> MasterFigures {
        let Core { replica, activity, .. } = &*self.core;
        let (statistics, evictions) = {
            let activity = activity.lock();
            (activity.totals.statistics(), activity.evictions())
        };
        let (raft, catalog) = (replica.state(), replica.catalog());
        let (keys_lacking_replicas, sessions) =
            (catalog.count_lacking_replicas(), catalog.sessions().count() as u64);
        MasterFigures { raft, statistics, evictions, keys_lacking_replicas, sessions }
    }

    /// Returns once Raft has had a turn.
    #[doc(hidden)]
    pub async fn check_live(&self) -> Result<()> {
        Ok(self.core.replica.check_running().await?)
    }

    /// Returns once it has a vote and has caught up with a leader that has a quorum, so that another may be stopped.
    #[doc(hidden)]
    pub async fn check_ready(&self, patience: Duration) -> Result<()> {
        let (replica, deadline) = (&self.core.replica, deadline_after(patience));
        let not = |cause: &str| Error::Unavailable(cause.into());
        let (_, leader) = replica.leader().ok_or_else(|| not("it knows no leader"))?;
        if !replica.masters().iter().any(|master| master.id == replica.id() && master.voter) {
            return Err(not("it has no vote"));
        }
        if self.is_leader() {
            let confirmed = tokio::time::timeout_at(deadline, replica.barrier()).await;
            return confirmed.ok().and_then(Result::ok).ok_or_else(|| not("it has no quorum"));
        }
        let masters = Masters::new(self.core.env.network.clone(), &leader)?;
        let goal = ask!(masters, deadline, applied())?;
        while replica.state().applied < goal {
            if Instant::now() > deadline {
                return Err(not("it is catching up"));
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }

    #[doc(hidden)]
    pub fn replica(&self) -> &Replica {
        &self.core.replica
    }
}
