use std::{path::Path, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use shardwell_raft::{
    Replica, ReplicaConfig,
    disk::{Disk, FileDisk},
    serve_peer,
};
use shardwell_store::{Millis, eviction::Eviction, liveness::Patience};
use shardwell_transport::net::{self, Agreement, Service};
use tokio::{task::JoinSet, time::Instant};

use super::{
    MasterConfig,
    admission::Admission,
    clock::Clock,
    evictor::{EvictorHandle, EvictorSetup},
    leader::{LeaderActor, LeaderHandle, LeaderSetup},
    proposer::Proposer,
    rpc::{self, Backend},
    sizing::Sizing,
};
use crate::{
    Env, Error, Result, cluster::LeaderClient, deadline::deadline_after, monitor::MasterFigures,
    protocol::request, supervise::Supervised,
};

const SUSPECT_AFTER: Millis = 1500;
const CLIENT_TTL: Millis = 10_000;

/// A running master. Dropping it stops it abruptly, which loses nothing that was acknowledged.
pub struct Master {
    pub(super) backend: Arc<Backend>,
    env: Env,
    _actors: [Supervised; 2],
    _tasks: JoinSet<()>,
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
        let peers = config.check()?;
        let env = config.env.clone().secured(&config.access)?;
        let (listener, address) = env.listen(&config.listen, config.advertise.as_deref()).await?;
        let (leader, mut tasks) = (LeaderHandle::new(), JoinSet::new());
        let hears_of_frees = leader.clone();
        let replica = ReplicaConfig {
            address: address.clone(),
            peers: if peers.is_empty() { vec![address.clone()] } else { peers },
            sync: config.sync,
            snapshot_after: config.snapshot_after,
            disk,
            network: env.network.clone(),
            seed: env.random(),
            on_freed: Box::new(move |freed| hears_of_frees.free(freed)),
        };
        let replica = Replica::start(replica, &mut tasks).await?;
        let (backend, actors) = start_actors(&config, &env, address, replica, leader).await?;

        if backend.evicts {
            tasks.spawn(backend.sizing.clone().run(backend.replica.clone(), backend.clock));
        }

        let served = backend.clone();
        let serve = move |Agreement { service, version, caller }, stream| match service {
            Service::Raft => serve_peer(served.replica.clone(), stream, version),
            _ => Box::pin(rpc::serve(served.clone(), stream, version, caller)),
        };
        let credentials = env.network.credentials().clone();
        tasks.spawn(net::serve(listener, credentials, &[Service::Master, Service::Raft], serve));
        Ok(Self { backend, env, _actors: actors, _tasks: tasks })
    }

    /// Where others reach it, with the port that was really bound unless another is advertised.
    pub fn address(&self) -> &str {
        &self.backend.address
    }

    /// Whether it believes that it leads.
    pub fn is_leader(&self) -> bool {
        self.backend.replica.leading_term().is_some()
    }

    /// Returns if the master can no longer work, usually because its disk has failed.
    pub async fn failure(&self) -> Error {
        self.backend.replica.failure().await.into()
    }

    /// Stops answering, and syncs the log.
    pub async fn stop(&self) {
        self.backend.replica.shut_down().await;
    }

    #[doc(hidden)]
    pub fn figures(&self) -> MasterFigures {
        let Backend { replica, proposer, activity, .. } = &*self.backend;
        let (statistics, evictions, versions_lost) = {
            let activity = activity.lock();
            (activity.totals.statistics(), activity.evictions(), activity.versions_lost)
        };
        let curves = self.backend.sizing.curves();
        let (raft, catalog) = (replica.state(), replica.catalog());
        let (keys_lacking_replicas, sessions) =
            (catalog.count_lacking_replicas(), catalog.sessions().count() as u64);
        MasterFigures {
            raft,
            statistics,
            evictions,
            versions_lost,
            keys_lacking_replicas,
            sessions,
            cluster_version: catalog.cluster_version(),
            curves,
            sync_waits: proposer.sync_waits(),
        }
    }

    /// Returns once Raft has had a turn.
    #[doc(hidden)]
    pub async fn check_live(&self) -> Result<()> {
        Ok(self.backend.replica.check_running().await?)
    }

    /// Returns once it has a vote and has caught up with a leader that has a quorum, so that another may be stopped.
    #[doc(hidden)]
    pub async fn check_ready(&self, patience: Duration) -> Result<()> {
        let (replica, deadline) = (&self.backend.replica, deadline_after(patience));
        let not = |cause: &str| Error::Unavailable(cause.into());
        let (_, leader) = replica.leader().ok_or_else(|| not("it knows no leader"))?;
        if !replica.masters().iter().any(|master| master.id == replica.id() && master.voter) {
            return Err(not("it has no vote"));
        }
        if self.is_leader() {
            let confirmed = tokio::time::timeout_at(deadline, replica.barrier()).await;
            return confirmed.ok().and_then(Result::ok).ok_or_else(|| not("it has no quorum"));
        }
        let leader = LeaderClient::new(self.env.network.clone(), &leader)?;
        let goal = leader.call(request!(Admin::Applied {}), deadline).await?;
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
        &self.backend.replica
    }
}

async fn start_actors(
    config: &MasterConfig,
    env: &Env,
    address: String,
    replica: Replica,
    leader: LeaderHandle,
) -> Result<(Arc<Backend>, [Supervised; 2])> {
    let millis = |time: Duration| time.as_millis().try_into().unwrap_or(Millis::MAX);
    let setup = LeaderSetup {
        handle: leader.clone(),
        replica: replica.clone(),
        proposer: Arc::new(Proposer::new(replica.clone())),
        leases: Arc::default(),
        activity: Arc::default(),
        clock: Clock::start(),
        patience: Patience {
            suspect: SUSPECT_AFTER,
            node: millis(config.node_ttl),
            rejoin: millis(config.rejoin_ttl),
            disk: millis(config.disk_ttl),
            client: CLIENT_TTL,
        },
        env: env.clone(),
    };
    let leader_actor = LeaderActor::start(setup.clone()).await?;
    let LeaderSetup { proposer, leases, activity, clock, .. } = setup;
    let (evictor, evictor_actor) = EvictorHandle::start(EvictorSetup {
        replica: replica.clone(),
        proposer: proposer.clone(),
        leader: leader.clone(),
        leases: leases.clone(),
        activity: activity.clone(),
        clock,
        policy: config.eviction,
        soft_pin_ttl: millis(config.soft_pin_ttl),
        soft_pins_yield: config.soft_pins_yield,
    })
    .await?;
    let backend = Backend {
        admission: Admission::new(replica.clone(), evictor.clone(), config.max_keys),
        engines: Default::default(),
        sizing: Arc::new(Sizing::new(config.eviction, config.max_keys)),
        seats: rpc::Seats::new(),
        session_owners: Default::default(),
        vouchers: rpc::Vouchers::new(env.network.clone()),
        lease_ttl: millis(config.lease_ttl),
        evicts: config.eviction != Eviction::Off,
        event_history: config.event_history,
        address,
        replica,
        proposer,
        leader,
        evictor,
        leases,
        activity,
        clock,
    };
    Ok((Arc::new(backend), [leader_actor, evictor_actor]))
}
