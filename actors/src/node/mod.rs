//! A node: it owns a segment, serves transfers, and alone decides when a byte of it is reused.

mod auditor;
mod heartbeat;
mod memory;
mod reclaimer;
mod repairer;

use std::{io, sync::Arc, time::Duration};

pub(crate) use memory::Memory;
use shardwell_store::{
    NodeInfo,
    allocator::ALIGNMENT,
    catalog::Outcome,
    repair::{Drain, Job},
};
use shardwell_transport::{
    Segment,
    net::{self, BoxStream, Service, rpc},
    tcp,
};
use tarpc::context::Context;
use tokio::{
    sync::{OnceCell, watch},
    task::JoinSet,
    time::{Instant, timeout_at},
};

use self::{auditor::Auditor, heartbeat::Heartbeat, reclaimer::Reclaimer, repairer::Repairer};
use crate::{
    Client, Env, Error, Result,
    env::deadline_after,
    error::invalid,
    masters::{Masters, ask, host_of, is_wildcard},
    protocol::{Allocate, Allocated, NodeRpc, Setback},
    supervise::{Mailbox, Supervised},
};

/// How long a background request may look for the leader before its actor moves on.
const ERRAND_TIMEOUT: Duration = Duration::from_secs(5);

/// How to run a node.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct NodeConfig {
    /// The masters' addresses, separated by commas. One is enough to learn the others.
    pub masters: String,
    /// Bytes of DRAM to lend.
    pub memory: u64,
    /// `HOST:PORT`, which clients must be able to reach. Port 0 picks a free one.
    pub listen: String,
    /// What writers call it when they prefer it. The default is its address.
    pub name: Option<String>,
    /// Replicas go to different failure domains where there are enough. The default is the listening host.
    pub domain: Option<String>,
    /// Bytes a second that this node copies from others, to restore replicas and to drain them.
    pub repair_rate: u64,
    /// How long to wait for the masters at the start.
    pub join_timeout: Duration,
    #[doc(hidden)]
    pub env: Env,
}

impl NodeConfig {
    /// A node on a free loopback port, which waits for its masters for as long as it takes.
    pub fn new(masters: impl Into<String>, memory: u64) -> Self {
        Self {
            masters: masters.into(),
            memory,
            listen: "127.0.0.1:0".into(),
            name: None,
            domain: None,
            repair_rate: 512 << 20,
            join_timeout: Duration::MAX,
            env: Env::default(),
        }
    }
}

/// A running node. If it is dropped, the cluster notices by its silence.
pub struct Node {
    core: Arc<Core>,
    actors: Vec<Supervised>,
    _tasks: JoinSet<()>,
}

/// What the node's actors share.
struct Core {
    info: NodeInfo,
    memory: Arc<Memory>,
    masters: Masters,
    /// For copying from other nodes. The first copy starts it, since most nodes never make one.
    client: OnceCell<Client>,
    repairer: Mailbox<repairer::Wake>,
    repair_rate: u64,
    /// Present once the node drains. `Done` means that it has left.
    drain: watch::Sender<Option<Drain>>,
    env: Env,
}

impl Node {
    /// Sets the memory aside, starts serving, and then joins the cluster.
    pub async fn start(config: NodeConfig) -> Result<Self> {
        Self::start_with(config, None).await
    }

    /// Starts another node, which lends the memory of a GPU. It is named after this one, as in `name/gpu0`, and
    /// listens on a free port of the same host. The two never hold replicas of one object.
    pub async fn lend_gpu(&self, ordinal: u32, memory: u64) -> Result<Self> {
        let Core { info, masters, repair_rate, env, .. } = &*self.core;
        let host = info.address.rsplit_once(':').map_or("", |(host, _)| host);
        let config = NodeConfig {
            listen: format!("{host}:0"),
            name: Some(format!("{}/gpu{ordinal}", info.name)),
            domain: Some(info.domain.clone()),
            repair_rate: *repair_rate,
            env: env.clone(),
            ..NodeConfig::new(masters.addresses().join(","), memory)
        };
        Self::start_with(config, Some((ordinal, info.name.clone()))).await
    }

    async fn start_with(config: NodeConfig, gpu: Option<(u32, String)>) -> Result<Self> {
        let (ordinal, gpu_of) = gpu.unzip();
        let (env, capacity) = (config.env, config.memory / ALIGNMENT * ALIGNMENT);
        let masters = Masters::new(env.network.clone(), &config.masters)?;
        let host = host_of(&config.listen)?;
        if is_wildcard(host) {
            return Err(invalid!(
                "a node tells clients where it listens, so {host} will not do; name an interface"
            ));
        }
        if capacity == 0 {
            return Err(invalid!("a node needs at least {ALIGNMENT} bytes of memory"));
        }
        if config.repair_rate == 0 {
            return Err(invalid!("the repair rate must be above zero"));
        }
        let (listener, address) = env.listen(&config.listen).await?;
        let info = NodeInfo {
            name: config.name.unwrap_or_else(|| address.clone()),
            address,
            host: env.sharing.as_ref().map(|sharing| sharing.host().into()).unwrap_or_default(),
            domain: config.domain.unwrap_or_else(|| host.into()),
            socket: env.sharing.is_some().then(|| format!("shardwell-{:016x}", env.random())),
            capacity,
            gpu_of,
        };
        info.check().map_err(Error::InvalidArgument)?;
        let memory = Arc::new(Memory::new(Segment::create(capacity, ordinal)?));

        let mut tasks = JoinSet::new();
        if let (Some(sharing), Some(socket)) = (&env.sharing, &info.socket) {
            tasks.spawn(sharing.offer(socket, memory.segment.clone(), memory.clone())?);
        }
        let core = Arc::new(Core {
            info,
            memory: memory.clone(),
            masters,
            client: OnceCell::new(),
            repairer: Mailbox::new(1),
            repair_rate: config.repair_rate,
            drain: watch::Sender::new(None),
            env,
        });
        let served = core.clone();
        tasks.spawn(net::serve(listener, &[Service::Node, Service::Data], move |kind, stream| {
            serve(served.clone(), kind, stream)
        }));
        heartbeat::join(&core, deadline_after(config.join_timeout)).await?;
        let [for_beat, for_audit, for_reclaim, for_repair] = [(); 4].map(|()| core.clone());
        let actors = vec![
            Mailbox::new(0).supervise(move || Heartbeat(for_beat.clone())).await?,
            memory.auditor.supervise(move || Auditor::new(for_audit.clone())).await?,
            memory.reclaimer.supervise(move || Reclaimer::new(for_reclaim.clone())).await?,
            core.repairer.supervise(move || Repairer(for_repair.clone())).await?,
        ];
        Ok(Self { core, actors, _tasks: tasks })
    }

    /// Where it listens, with the port that was really bound.
    pub fn address(&self) -> &str {
        &self.core.info.address
    }

    /// Returns when an operator has drained this node and it has left the cluster.
    pub async fn drained(&self) {
        self.core.drain.subscribe().wait_for(|drain| *drain == Some(Drain::Done)).await.ok();
    }

    /// Moves this node's objects to other nodes for at most `grace`, and leaves. It does not wait for those
    /// that have nowhere to go.
    pub async fn leave(self, grace: Duration) {
        self.withdraw(true, grace).await;
    }

    /// Without `cache`, only pinned and replicated objects are moved.
    pub(crate) async fn withdraw(mut self, cache: bool, grace: Duration) {
        let (core, deadline) = (self.core.clone(), deadline_after(grace));
        let Some(node) = core.memory.incarnation() else { return };
        // From here on the end of the incarnation is no reason to join again.
        core.drain.send_modify(|drain| *drain = drain.or(Some(Drain::Running)));
        let mut progress = core.drain.subscribe();
        let asked = ask!(core.masters, Instant::now() + ERRAND_TIMEOUT, drain(node, cache));
        if asked.is_ok() {
            timeout_at(deadline, progress.wait_for(|drain| *drain != Some(Drain::Running))).await.ok();
        }
        self.actors.clear();
        if *progress.borrow() == Some(Drain::Done) {
            return;
        }
        let told = match asked {
            Ok(()) => ask!(core.masters, Instant::now() + ERRAND_TIMEOUT, leave(node)),
            failed => failed,
        };
        match told {
            Ok(()) => tracing::warn!("left with objects that could not be moved to another node"),
            Err(error) => tracing::warn!("left without telling the masters: {error}"),
        }
    }

    /// Bytes in extents, committed or not.
    pub fn used_bytes(&self) -> u64 {
        self.core.memory.ledger().used_bytes()
    }

    #[doc(hidden)]
    pub fn incarnation(&self) -> Option<shardwell_store::NodeId> {
        self.core.memory.incarnation()
    }

    pub(crate) fn memory(&self) -> &Arc<Memory> {
        &self.core.memory
    }
}

async fn serve(core: Arc<Core>, kind: Service, stream: BoxStream) -> io::Result<()> {
    match kind {
        Service::Data => tcp::serve(stream, &*core.memory).await,
        _ => rpc::serve(stream, move |request| request.execute(Server(core.clone()).serve())).await,
    }
}

#[derive(Clone)]
struct Server(Arc<Core>);

impl NodeRpc for Server {
    async fn allocate(self, _: Context, request: Allocate) -> Option<Allocated> {
        self.0.memory.allocate(request).await
    }

    async fn copy(self, _: Context, job: Job) -> Result<Outcome, Setback> {
        self.0.copy(job).await
    }

    async fn masters(self, _: Context) -> Vec<String> {
        self.0.masters.addresses()
    }
}
