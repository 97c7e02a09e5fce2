//! The client. A call runs on its caller's task; only the session's heartbeat has an actor.

mod allocate;
mod blocking;
mod cluster;
mod config;
mod errands;
mod get;
mod grants;
mod keys;
mod kv;
mod lanes;
mod lease;
mod links;
mod promote;
mod put;
mod read;
mod relocate;
mod replicate;
mod session;
mod stage;
mod staged;
mod tensor;
mod tickets;
mod transfer;
mod weights;
mod write;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

pub use blocking::Blocking;
pub use config::{Config, Transport};
use futures::future::BoxFuture;
pub use get::{Get, Got};
pub use keys::{Part, Removal, Stat};
pub use kv::{KvCache, KvOptions, KvPrefix, Prompt};
pub use lease::Lease;
use parking_lot::Mutex;
pub use put::{Put, PutOptions, Shard, Tier};
use shardwell_raft::disk::MemoryDisk;
use shardwell_store::{Key, Namespace, WriterId, limits::MAX_BATCH};
use shardwell_tensor::Selection;
use shardwell_transport::{
    Access, Buffer, Engine, Plan,
    net::{InProcess, Service, rpc::Link},
    rdma::Nics,
};
pub use staged::{Fill, Staged};
pub use tensor::{Tensor, TensorInfo, TensorSource, TensorTarget, TensorView};
use tokio::time::Instant;
pub use weights::{Draft, PublishOptions, Pull, TensorSpec, Version, VersionInfo};

use self::{cluster::Cluster, lanes::Lanes, links::Links, session::Session};
use crate::{
    Env, Error, Result, Statistics, Status, Traffic,
    address::host_of,
    env::deadline_after,
    error::invalid,
    masters::Masters,
    protocol::{NodeRpcClient, Urgency},
    server::{Master, MasterConfig, Node, NodeConfig},
    statistics::Counters,
    supervise::Supervised,
};

/// A connection to a cluster. Clones share it, and any number of tasks may use it at once.
///
/// Every call ends by the configured timeout, and a call's future may be dropped at any point: either way
/// its buffers are not touched afterwards. Copies through shared memory run on the calling thread, so large
/// ones hold up the other tasks there.
#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    namespace: Arc<Namespace>,
    links: Arc<Links>,
    /// Threads that a large TCP transfer may borrow. Only a [`Blocking`] client, which may block, has them.
    helpers: Option<Arc<Lanes>>,
    /// The last clone stops the background work.
    attendants: Arc<Mutex<Option<Attendants>>>,
}

/// What all clones and the session's actor share.
struct Shared {
    env: Env,
    timeout: Duration,
    session: Session,
    cluster: Cluster,
    engine: Engine,
    nics: Nics,
    counters: Counters,
    last_write_repeated: AtomicBool,
    closed: AtomicBool,
}

struct Attendants {
    heartbeat: Supervised,
    node: Option<Node>,
    master: Option<Master>,
}

impl Client {
    /// Connects, and starts the master and node that the configuration embeds.
    pub async fn start(config: Config) -> Result<Self> {
        Self::start_boxed(config).await
    }

    /// So that this is compiled here, and not again in each crate that starts a client.
    #[inline(never)]
    fn start_boxed(config: Config) -> BoxFuture<'static, Result<Self>> {
        Box::pin(Self::connect(config))
    }

    async fn connect(config: Config) -> Result<Self> {
        let chosen = config.transport.or(config.masters.is_none().then_some(Transport::Auto));
        let devices = if config.masters.is_some() { config.rdma_devices.as_deref() } else { Some("none") };
        let (transport, nics) = config.env.paths(chosen, devices)?;
        if config.timeout.is_zero() {
            return Err(invalid!("the timeout must be longer than zero"));
        }
        if config.disk.is_some() && config.memory == 0 {
            return Err(invalid!("a disk takes what memory has no room for, so it needs some memory"));
        }
        let namespace =
            Arc::new(config.namespace.unwrap_or_default().parse().map_err(Error::InvalidArgument)?);
        let (env, masters, master) = match config.masters {
            Some(masters) => (config.env.secured(&config.access)?, masters, None),
            None if config.memory == 0 => return Err(invalid!("an embedded store needs some memory")),
            None => {
                let env = Env::new(Arc::new(InProcess::default()), None, config.env.random());
                let master = MasterConfig { env: env.clone(), ..MasterConfig::new("embedded:1") };
                let master = Master::start_on(master, Arc::new(MemoryDisk::default())).await?;
                (env, master.address().into(), Some(master))
            }
        };
        let masters = if config.through_node {
            masters_of_node(&env, &masters, config.timeout).await?
        } else {
            masters
        };
        let links = Links::new(env.network.clone(), Masters::new(env.network.clone(), &masters)?);
        let writer = WriterId(env.random());
        // The session comes first: it fails fast on a wrong address, before any memory is set aside.
        let session = Session::open(&links.masters, &env, writer, deadline_after(config.timeout)).await?;
        let shared = Arc::new(Shared {
            cluster: Cluster::new(&env, transport, writer),
            env: env.clone(),
            timeout: config.timeout,
            session,
            engine: Engine::default(),
            nics,
            counters: Counters::default(),
            last_write_repeated: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        });
        // The leader takes an unknown writer for a dead one, so it must hear of this one before any write.
        session::beat(&shared, &links.masters, deadline_after(config.timeout)).await?;
        let heartbeat = session::keep_alive(shared.clone(), links.masters.reconnected()).await?;

        let mut node = None;
        if config.memory > 0 {
            let lent = NodeConfig::new(masters, config.memory);
            let lent = NodeConfig {
                listen: config.listen,
                advertise: config.advertise,
                name: config.name,
                disk: config.disk,
                transport: Some(transport),
                rdma_devices: config.rdma_devices,
                join_timeout: config.timeout,
                env,
                ..lent
            };
            shared.cluster.adopt(node.insert(Node::start(lent).await?).memory().clone());
        }
        let attendants = Arc::new(Mutex::new(Some(Attendants { heartbeat, node, master })));
        let client = Self { shared, namespace, links: Arc::new(links), helpers: None, attendants };
        client.refresh_map(client.begin(0)?).await?;
        Ok(client)
    }

    /// Ends the session and takes back the lent memory, after moving its pinned and replicated objects to
    /// other nodes for at most the timeout. Later calls on any clone fail with [`Error::Closed`].
    pub async fn close(&self) {
        self.shared.closed.store(true, Relaxed);
        let attendants = self.attendants.lock().take();
        let Some(Attendants { heartbeat, node, master }) = attendants else { return };
        drop(heartbeat);
        self.shared.cluster.clear();
        self.shared.engine.trim();
        let leave = async {
            if let (Some(node), None) = (node, &master) {
                node.withdraw(false, self.shared.timeout).await;
            }
        };
        futures::join!(leave, session::close(&self.shared, &self.links.masters));
        if let Some(master) = master {
            master.stop().await;
        }
    }

    /// Stores bytes unless the key exists, and says whether it stored them.
    pub async fn put(&self, key: impl Into<Key>, bytes: &[u8]) -> Result<bool> {
        only(self.write(&[Put::bytes(key, bytes)], &PutOptions::default()).await)
    }

    /// Stores bytes in place of whatever the key holds.
    pub async fn upsert(&self, key: impl Into<Key>, bytes: &[u8]) -> Result<()> {
        only(self.write(&[Put::bytes(key, bytes)], &PutOptions::upsert()).await).map(drop)
    }

    /// Stores a whole tensor unless the key exists, and says whether it stored it.
    pub async fn put_tensor(&self, key: impl Into<Key>, tensor: TensorSource<'_>) -> Result<bool> {
        only(self.write(&[Put::tensor(key, tensor)], &PutOptions::default()).await)
    }

    /// Adds one rank's shard to the tensor under a key, and says whether that shard was new.
    pub async fn put_shard(
        &self,
        key: impl Into<Key>,
        tensor: TensorSource<'_>,
        shard: Shard,
    ) -> Result<bool> {
        only(self.write(&[Put::shard(key, tensor, shard)], &PutOptions::default()).await)
    }

    /// Reads a key's bytes.
    pub async fn get(&self, key: impl Into<Key>) -> Result<Buffer> {
        let got = only(self.read(&mut [Get::bytes(key)]).await)?;
        got.buffer.ok_or_else(|| invalid!("the read had a target of its own"))
    }

    /// Reads part or all of a tensor, from whichever shards hold it.
    pub async fn get_tensor(&self, key: impl Into<Key>, selection: Selection) -> Result<Tensor> {
        let got = only(self.read(&mut [Get::tensor(key, selection)]).await)?;
        got.into_tensor().ok_or_else(|| invalid!("the read had a target of its own"))
    }

    /// The cluster as its leader sees it.
    pub async fn status(&self) -> Result<Status> {
        let deadline = self.begin(0)?;
        Status::of(self.refresh_map(deadline).await?, &self.links.masters, deadline).await
    }

    /// The payload that this client has moved so far.
    pub fn traffic(&self) -> Traffic {
        self.shared.counters.read().traffic()
    }

    /// What this client has done so far. The leader adds up those of all clients, for its metrics.
    pub fn statistics(&self) -> Statistics {
        self.shared.counters.read().statistics()
    }

    /// A clone that uses another namespace.
    pub fn in_namespace(&self, namespace: &str) -> Result<Self> {
        Ok(Self { namespace: Arc::new(namespace.parse().map_err(Error::InvalidArgument)?), ..self.clone() })
    }

    /// The name of the node that this client lends its memory as, if it does.
    pub fn node_name(&self) -> Option<String> {
        self.shared.cluster.own_name()
    }

    /// Memory of arbitrary contents that every path can use without a further copy.
    pub fn buffer(&self, len: u64) -> Result<Buffer> {
        Ok(self.shared.engine.buffer(len)?)
    }

    #[doc(hidden)]
    pub fn engine(&self) -> &Engine {
        &self.shared.engine
    }

    /// Copies a few bytes to or from memory that may be on a GPU, for formats that keep a header there.
    #[doc(hidden)]
    pub fn run_on_bytes<A: Access>(&self, bytes: &mut [u8], plan: &Plan<'_, A>) -> Result<()> {
        Ok(self.shared.engine.run_on_bytes(bytes, plan, self.begin(0)?)?)
    }

    /// Admits a call of `items` items, and returns its deadline.
    fn begin(&self, items: usize) -> Result<Instant> {
        if self.shared.closed.load(Relaxed) {
            return Err(Error::Closed);
        }
        if items > MAX_BATCH {
            return Err(invalid!("a batch has {items} items; the limit is {MAX_BATCH}"));
        }
        Ok(deadline_after(self.shared.timeout))
    }

    /// The same client over connections of its own, for use on another runtime.
    fn reconnected(&self) -> Self {
        Self { links: Arc::new(self.links.reconnected()), ..self.clone() }
    }
}

async fn masters_of_node(env: &Env, address: &str, timeout: Duration) -> Result<String> {
    host_of(address)?;
    let (link, mut backoff) =
        (Link::new(env.network.clone(), address, Service::Node), Backoff::until(deadline_after(timeout)));
    loop {
        let limit = backoff.deadline.saturating_duration_since(Instant::now());
        match link.call(limit, async |node: NodeRpcClient, context| node.masters(context).await).await {
            Ok(masters) => return Ok(masters.join(",")),
            Err(error) if shardwell_transport::net::is_incompatible(&error) => {
                return Err(Error::Incompatible(format!("node {address}: {error}")));
            }
            Err(error) if shardwell_transport::net::is_denied(&error) => {
                return Err(Error::AccessDenied(format!("node {address}: {error}")));
            }
            Err(error) if !backoff.pause().await => {
                return Err(Error::Unavailable(format!("node {address}: {error}")));
            }
            Err(_) => {}
        }
    }
}

/// The result of a batch of one.
fn only<T>(mut results: Vec<Result<T>>) -> Result<T> {
    results.swap_remove(0)
}

/// Pauses between retries: briefly at first, since most obstacles pass at once.
struct Backoff {
    next: Duration,
    deadline: Instant,
    halfway: Instant,
}

impl Backoff {
    const LONGEST: Duration = Duration::from_millis(100);

    fn until(deadline: Instant) -> Self {
        let halfway = deadline - deadline.saturating_duration_since(Instant::now()) / 2;
        Self { next: Duration::ZERO, deadline, halfway }
    }

    /// After progress, the pauses are brief again.
    fn reset(&mut self) {
        self.next = Duration::ZERO;
    }

    /// What a node may do for this call: a slow disk must cost hits, and not the write.
    fn urgency(&self) -> Urgency {
        if Instant::now() < self.halfway { Urgency::Evict } else { Urgency::EvictAtOnce }
    }

    /// Returns false instead if little time would be left. A last attempt that the deadline cut short would
    /// only hide why the others failed.
    async fn pause(&mut self) -> bool {
        let in_time = Instant::now() + 2 * self.next < self.deadline;
        if in_time && !self.next.is_zero() {
            tokio::time::sleep(self.next).await;
        }
        self.next = (self.next * 2).clamp(Duration::from_millis(1), Self::LONGEST);
        in_time
    }
}
