use std::{sync::Arc, time::Duration};

use futures::future::{BoxFuture, OptionFuture};
use parking_lot::Mutex;
use shardwell_store::{DISK_PAGE, Medium, NodeInfo, allocator::ALIGNMENT, repair::Drain};
use shardwell_transport::{
    MemoryFile, Segment,
    disk::{DiskStore, Files, Volume},
    net::{self, Listener, Service},
    rdma::Exposed,
    shm::Guests,
};
use tokio::{sync::watch, task::JoinSet, time::Instant};

use super::{
    DiskConfig, NodeConfig, NodeMonitor, REQUEST_TIMEOUT, Stop,
    auditor::Auditor,
    heartbeat::{self, Heartbeat},
    predecessors,
    promotion::Promotions,
    reclaimer::Reclaimer,
    repairer::Repairer,
    replicator::Replicator,
    service,
    state::NodeState,
    storage::NodeStorage,
};
use crate::{
    Error, Result,
    address::{advertised, host_of, is_wildcard},
    cluster::{LeaderClient, LocalNode},
    deadline::deadline_after,
    error::invalid,
    supervise::{Mailbox, Supervised},
};

/// A new disk tier's size, in multiples of the memory.
const DISK_PER_MEMORY: u64 = 8;

/// A running node. If it is dropped, the cluster notices by its silence.
pub struct Node {
    state: Arc<NodeState>,
    disk: Option<Box<Node>>,
    actors: Vec<Supervised>,
    tasks: JoinSet<()>,
}

impl Node {
    /// Sets the memory aside, starts serving, and then joins the cluster.
    pub async fn start(config: NodeConfig) -> Result<Self> {
        Self::start_boxed(config).await
    }

    /// So that a node is compiled here, and not again in each crate that starts one.
    #[inline(never)]
    fn start_boxed(config: NodeConfig) -> BoxFuture<'static, Result<Self>> {
        Box::pin(Self::start_with_disk(config))
    }

    async fn start_with_disk(mut config: NodeConfig) -> Result<Self> {
        (config.env, config.listen) = (config.env.secured(&config.access)?, config.listen.trim().into());
        let public = advertised(&config.listen, config.advertise.as_deref())?;
        let host = host_of(&public)?;
        if is_wildcard(host) {
            return Err(invalid!("clients cannot reach a node at {host}; give it an address to advertise"));
        }
        if config.any_user && config.env.network.credentials().tokens.is_none() {
            return Err(invalid!("sharing memory with other users needs a token"));
        }
        if config.repair_rate == 0 {
            return Err(invalid!("the repair rate must be above zero"));
        }
        crate::parse_addresses(&config.masters)?;
        // This waits for a predecessor that is still exiting, and so comes before its port is taken.
        let capacity = usable(config.memory)?;
        let file = config.memory_dir.as_deref().map(|directory| MemoryFile::open(directory, capacity));
        let file = file.transpose()?.or(config.memory_file.take());
        let (listener, address) = config.env.listen(&config.listen, config.advertise.as_deref()).await?;
        let name = config.name.clone().unwrap_or_else(|| address.clone());
        let info = NodeInfo {
            name,
            address,
            host: config.env.sharing.as_ref().map(|sharing| sharing.host().into()).unwrap_or_default(),
            domain: config.env.domain(config.domain.as_deref()).unwrap_or_else(|| host.into()),
            socket: None,
            nics: 0,
            capacity,
            medium: Medium::Dram,
            process: config.env.random(),
        };
        info.check().map_err(Error::InvalidArgument)?;
        let open = |disk: &DiskConfig| {
            let default_size = config.memory.saturating_mul(DISK_PER_MEMORY).next_multiple_of(DISK_PAGE);
            Files::open(&disk.directory, disk.size, default_size)
                .map(|files| Arc::new(files) as Arc<dyn Volume>)
        };
        let volume = config.disk.as_ref().map(open).transpose()?.or(config.volume.clone());
        let segment =
            file.map_or_else(|| Segment::create(capacity, None), |file| Segment::in_file(&file, capacity))?;
        let mut disk = None;
        if let Some(volume) = volume {
            let segment = Segment::on_disk(DiskStore::new(volume))?;
            disk = Some(Box::new(Self::start_beside(&config, &info, "disk", Medium::Disk, segment).await?));
        }
        let mut node = Self::launch(&config, info, listener, segment, disk)?;
        // A disk's return ends all else that its last process lent, so memory that has outlasted that process comes first.
        // Otherwise the disk does, so that its objects are back once the node is listed.
        let is_warm = node.state.storage.latest_incarnation().is_some();
        if is_warm {
            node.join().await?;
        }
        OptionFuture::from(node.disk.as_mut().map(|disk| disk.join())).await.transpose()?;
        if !is_warm {
            node.join().await?;
        }
        Ok(node)
    }

    /// Starts another node, which lends the memory of a GPU. It is named after this one, as in `name/gpu0`, and
    /// listens on a free port of the same host. The two never hold replicas of one object.
    pub async fn lend_gpu(&self, ordinal: u32, memory: u64) -> Result<Self> {
        let NodeState { info, leader, config, .. } = &*self.state;
        let config = NodeConfig { masters: leader.addresses().join(","), ..config.clone() };
        let segment = Segment::create(usable(memory)?, Some(ordinal))?;
        let mut node =
            Self::start_beside(&config, info, &format!("gpu{ordinal}"), Medium::Gpu, segment).await?;
        node.join().await.map(|()| node)
    }

    async fn start_beside(
        config: &NodeConfig,
        dram: &NodeInfo,
        suffix: &str,
        medium: Medium,
        segment: Segment,
    ) -> Result<Self> {
        let (bound, public) = (host_of(&config.listen)?, host_of(&dram.address)?);
        if advertised(&config.listen, config.advertise.as_deref())?[public.len()..]
            != config.listen[bound.len()..]
        {
            return Err(invalid!(
                "a disk or GPU is served on a free port, so its node cannot advertise another port"
            ));
        }
        let (listener, address) = config.env.listen(&format!("{bound}:0"), Some(public)).await?;
        let name = format!("{}/{suffix}", dram.name);
        let info = NodeInfo { name, address, capacity: segment.capacity(), medium, ..dram.clone() };
        Self::launch(config, info, listener, segment, None)
    }

    /// Serves, but is no member yet.
    fn launch(
        config: &NodeConfig,
        mut info: NodeInfo,
        listener: Box<dyn Listener>,
        segment: Segment,
        disk: Option<Box<Node>>,
    ) -> Result<Self> {
        let (env, leader) =
            (config.env.clone(), LeaderClient::new(config.env.network.clone(), &config.masters)?);
        let mappable = env.sharing.is_some() && info.medium != Medium::Disk;
        info.socket = mappable.then(|| format!("shardwell-{:016x}", env.random()));
        let storage = Arc::new(NodeStorage::new(segment, info.medium));
        let exposed =
            Exposed::new(env.paths(config.transport, config.rdma_devices.as_deref())?.1, &storage.segment);
        if let names @ [_, ..] = &exposed.names()[..] {
            tracing::info!(node = info.name, ports = names.join(","), "serving RDMA");
            info.nics = names.len() as u8;
        }

        let (mut tasks, credentials) = (JoinSet::new(), env.network.credentials().clone());
        if storage.segment.journal().is_some() {
            tasks.spawn(predecessors::take_over(storage.clone(), env.sharing.clone())?);
        }
        if let (Some(sharing), Some(socket)) = (&env.sharing, &info.socket) {
            let guests = match config.any_user {
                true => Guests::AnyUser(credentials.clone()),
                false => Guests::SameUser(credentials.clone()),
            };
            tasks.spawn(sharing.offer(socket, storage.segment.clone(), storage.clone(), guests)?);
        }
        let state = Arc::new(NodeState {
            info,
            storage: storage.clone(),
            disk: disk.as_ref().map(|disk| disk.state.clone()),
            promotions: Promotions::default(),
            allotments: Default::default(),
            replicator: Replicator::new(
                config,
                leader.reconnected(),
                storage.clone(),
                disk.as_ref().map(|disk| disk.state.storage.clone()),
            ),
            leader,
            repairer: Mailbox::new(1),
            exposed,
            drain: watch::Sender::new(None),
            stop: watch::Sender::new(None),
            is_urgent: watch::Sender::new(false),
            announcement_due: Mutex::default(),
            last_beat: Mutex::new(Instant::now()),
            config: NodeConfig { volume: None, ..config.clone() },
        });
        let served = state.clone();
        tasks.spawn(net::serve(
            listener,
            credentials,
            &[Service::Node, Service::Data, Service::Rdma],
            move |agreement, stream| service::serve(served.clone(), agreement, stream),
        ));
        Ok(Self { state, disk, actors: Vec::new(), tasks })
    }

    async fn join(&mut self) -> Result<()> {
        let (state, storage) = (&self.state, &self.state.storage);
        heartbeat::join(state, deadline_after(state.config.join_timeout)).await?;
        let [for_beat, for_audit, for_reclaim, for_repair] = [(); 4].map(|()| state.clone());
        self.actors = vec![
            Mailbox::new(0).supervise(move || Heartbeat(for_beat.clone())).await?,
            storage.auditor.supervise(move || Auditor::new(for_audit.clone())).await?,
            storage.reclaimer.supervise(move || Reclaimer::new(for_reclaim.clone())).await?,
            state.repairer.supervise(move || Repairer(for_repair.clone())).await?,
        ];
        Ok(())
    }

    /// Where clients reach it, with the port that was really bound unless another is advertised.
    pub fn address(&self) -> &str {
        &self.state.info.address
    }

    /// Returns when an operator has drained this node and it has left the cluster.
    pub async fn drained(&self) {
        let is_over = |drain: &Option<Drain>| *drain == Some(Drain::Done);
        self.state.drain.subscribe().wait_for(is_over).await.ok();
        if let Some(disk) = self.state.disk.as_ref().filter(|disk| disk.drain.borrow().is_some()) {
            disk.drain.subscribe().wait_for(is_over).await.ok();
        }
    }

    /// Like [`stop`](Self::stop), but a loss is only logged.
    pub async fn leave(self, grace: Duration) {
        self.stop(grace).await.unwrap_or_else(|loss| tracing::error!("{loss}"));
    }

    /// Saves this node's objects to other nodes or to its disk for at most `grace`, and leaves. It does not wait for those
    /// that have nowhere to go, and fails if any of them must never be evicted. Memory in a directory keeps its objects, and the
    /// node keeps its place in the cluster.
    pub async fn stop(self, grace: Duration) -> Result<()> {
        self.withdraw(Stop { cache: true, grace, farewell: REQUEST_TIMEOUT }).await
    }

    pub(crate) async fn withdraw(mut self, stop: Stop) -> Result<()> {
        let stopped = Box::pin(stop.run(&self.state)).await;
        // The process may exit next, and a task removes the socket's file only as it ends.
        self.tasks.shutdown().await;
        stopped
    }

    /// Bytes in extents, committed or not.
    pub fn used_bytes(&self) -> u64 {
        self.state.storage.ledger().used_bytes()
    }

    #[doc(hidden)]
    pub fn incarnation(&self) -> Option<shardwell_store::NodeId> {
        self.state.storage.incarnation()
    }

    #[doc(hidden)]
    pub fn disk(&self) -> Option<&Node> {
        self.disk.as_deref()
    }

    #[doc(hidden)]
    pub fn monitor(&self) -> NodeMonitor {
        NodeMonitor(Arc::downgrade(&self.state))
    }

    /// Whether the extent is allocated.
    #[doc(hidden)]
    pub fn holds(&self, id: shardwell_store::AllocationId) -> bool {
        self.state.storage.ledger().range(id).is_some()
    }

    pub(crate) fn as_local(&self) -> Arc<dyn LocalNode> {
        self.state.storage.clone()
    }
}

fn usable(memory: u64) -> Result<u64> {
    match memory / ALIGNMENT * ALIGNMENT {
        0 => Err(invalid!("a node needs at least {ALIGNMENT} bytes of memory")),
        capacity => Ok(capacity),
    }
}
