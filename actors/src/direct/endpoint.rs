use std::{any::Any, num::NonZero, sync::Arc, time::Duration};

use parking_lot::Mutex;
use shardwell_transport::{
    Access, Fence, Memory,
    direct::{Core, Direction, Job, Leg, Path, Settings},
};
use tokio::{
    runtime::{Builder, Handle, Runtime},
    task::AbortHandle,
    time::Instant,
};

use super::{EndpointConfig, Plan, Reach, Region, Transfer};
use crate::{
    Error, Result, Source, Target, Transport,
    address::{advertised, host_of, is_wildcard},
    deadline::deadline_after,
    error::invalid,
};

const MAX_THREADS: usize = 8;
/// How long closing waits for the tasks to be dropped. One may be stuck in a name lookup.
const TASK_PATIENCE: Duration = Duration::from_secs(2);

/// One process's end of direct transfers. It has threads of its own, so it serves blocking and async code alike. Clones
/// are the same endpoint, and the last one closes it.
#[derive(Clone)]
pub struct Endpoint {
    /// Only a forked child takes it, to leak it: its threads and locks belong to the parent.
    inner: Option<Arc<Inner>>,
    process: u32,
    timeout: Duration,
}

pub(super) struct Inner {
    pub core: Arc<Core>,
    pub tasks: Handle,
    /// `None` once it is closed.
    running: Mutex<Option<(AbortHandle, Option<Runtime>)>>,
}

/// The bytes that an endpoint's own transfers have moved, by path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Moved {
    /// From GPU to GPU within a host.
    pub gpu: u64,
    /// Otherwise within a host.
    pub shm: u64,
    /// By RDMA.
    pub rdma: u64,
    /// By TCP.
    pub tcp: u64,
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get).clamp(2, MAX_THREADS)
}

impl Endpoint {
    /// Starts listening.
    pub fn start(config: EndpointConfig) -> Result<Self> {
        let runtime = Builder::new_multi_thread()
            .worker_threads(cores())
            .thread_name("shardwell-direct")
            .enable_all()
            .build()?;
        let started = futures::executor::block_on(runtime.spawn(Self::start_here(config)));
        let started = started.unwrap_or_else(|panic| Err(Error::System(panic.to_string())));
        match started.as_ref().ok().and_then(|endpoint| endpoint.inner.as_ref()) {
            Some(inner) => {
                inner.running.lock().iter_mut().zip([runtime]).for_each(|((_, own), new)| *own = Some(new))
            }
            None => runtime.shutdown_background(),
        }
        started
    }

    /// On the caller's runtime, as in a simulation.
    #[doc(hidden)]
    pub async fn start_here(config: EndpointConfig) -> Result<Self> {
        let EndpointConfig { listen, advertise, timeout, .. } = &config;
        let (env, mut listen) = (config.env.clone().secured(&config.access)?, listen.trim().to_owned());
        let host = host_of(&listen)?;
        if timeout.is_zero() {
            return Err(invalid!("the timeout must be longer than zero"));
        }
        let mut advertise = advertise.as_deref();
        let is_loopback = |host: &str| host == "localhost" || host == "[::1]" || host.starts_with("127.");
        if config.may_stay_local && !env.may_expose() && !is_loopback(host) {
            tracing::warn!(
                "without SHARDWELL_TOKEN, direct transfers listen on 127.0.0.1 and not on {host:?}, so only peers on \
                 this host are served"
            );
            (listen, advertise) = (format!("127.0.0.1{}", &listen[host.len()..]), None);
        }
        if is_wildcard(host_of(&advertised(&listen, advertise)?)?) {
            return Err(invalid!(
                "peers cannot reach an endpoint at {listen}; give it an address to advertise"
            ));
        }
        let (transport, nics) = env.paths(config.transport, config.rdma_devices.as_deref())?;
        let (listener, address) = env.listen(&listen, advertise).await?;
        let core = Core::new(Settings {
            id: env.random(),
            address,
            network: env.network.clone(),
            nics,
            is_sharing: env.is_real() && transport == Transport::Auto,
            is_bound_to_rdma: transport == Transport::Rdma,
            is_listed: config.is_listed,
            lanes: if env.is_real() { cores() } else { 2 },
        });
        let running = Mutex::new(Some((tokio::spawn(core.serve(listener)?).abort_handle(), None)));
        let inner = Some(Arc::new(Inner { core, tasks: Handle::current(), running }));
        Ok(Self { inner, process: std::process::id(), timeout: *timeout })
    }

    /// Where peers reach it.
    pub fn address(&self) -> &str {
        self.inner.as_ref().map_or("", |inner| inner.core.address())
    }

    /// The same endpoint with another limit for its transfers.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { inner: self.inner.clone(), process: self.process, timeout }
    }

    /// Exposes new host memory, which is zeroed.
    pub fn allocate(&self, size: u64, reach: Reach) -> Result<Region> {
        let core = &self.open()?.core;
        Ok(Region::new(core.clone(), core.allocate(size, reach)?.map_err(Error::InvalidArgument)?))
    }

    /// Exposes host or GPU memory. `owner` is dropped once the region is released and nothing touches it, so it may be what
    /// frees the memory. This endpoint's transfers follow the GPU work that the memory names, and those of peers none.
    pub fn expose(
        &self,
        memory: Target<'static>,
        reach: Reach,
        owner: impl Any + Send + Sync,
    ) -> Result<Region> {
        self.expose_any(memory, reach, Box::new(owner))
    }

    /// Like [`expose`](Self::expose), for memory that nobody may write to.
    pub fn expose_source(
        &self,
        memory: Source<'static>,
        reach: Reach,
        owner: impl Any + Send + Sync,
    ) -> Result<Region> {
        self.expose_any(memory, reach, Box::new(owner))
    }

    /// Starts to copy from the peers' regions into the local ones. After a failure the targets' contents are undefined.
    pub fn read(&self, plan: &Plan) -> Transfer {
        self.submit(plan, Direction::Read, Vec::new())
    }

    /// Starts to copy from the local regions into the peers'. When it ends well, every byte has landed. After a failure the
    /// targets' contents are undefined, and no more lands.
    pub fn write(&self, plan: &Plan) -> Transfer {
        self.submit(plan, Direction::Write, Vec::new())
    }

    /// With more GPU work to follow.
    #[doc(hidden)]
    pub fn submit(&self, plan: &Plan, direction: Direction, fences: Vec<Arc<Fence>>) -> Transfer {
        let start = |inner: &Inner| {
            let job = job(&inner.core, plan.legs.clone(), direction, fences, self.deadline())?;
            Ok(Transfer::spawn(&inner.tasks, async move |stop| stop.run(job).await))
        };
        self.open().and_then(start).unwrap_or_else(Transfer::failed)
    }

    /// What its own transfers have moved so far.
    pub fn moved(&self) -> Moved {
        let by = |path| self.inner.as_ref().map_or(0, |inner| inner.core.moved(path));
        Moved { gpu: by(Path::Gpu), shm: by(Path::Host), rdma: by(Path::Rdma), tcp: by(Path::Tcp) }
    }

    /// Releases every region and stops serving. It blocks until nothing touches their memory.
    pub fn close(&self) {
        let Ok(inner) = self.open() else { return };
        let running = inner.running.lock().take();
        futures::executor::block_on(inner.core.close());
        let Some((server, runtime)) = running else { return };
        server.abort();
        match runtime {
            Some(runtime) if Handle::try_current().is_err() => runtime.shutdown_timeout(TASK_PATIENCE),
            other => other.into_iter().for_each(Runtime::shutdown_background),
        }
    }

    /// Like [`close`](Self::close), for async code.
    pub(crate) async fn closed(&self) {
        let Ok(inner) = self.open() else { return };
        inner.core.close().await;
        let running = inner.running.lock().take();
        if let Some((server, runtime)) = running {
            server.abort();
            runtime.into_iter().for_each(Runtime::shutdown_background);
        }
        inner.core.trim();
    }

    pub(super) fn deadline(&self) -> Instant {
        deadline_after(self.timeout)
    }

    pub(super) fn timeout(&self) -> Duration {
        self.timeout
    }

    pub(super) fn open(&self) -> Result<&Inner> {
        let inner =
            self.inner.as_deref().filter(|_| self.process == std::process::id()).ok_or(Error::Forked)?;
        Some(inner).filter(|inner| inner.running.lock().is_some()).ok_or(Error::Closed)
    }

    fn expose_any<A: Access>(
        &self,
        memory: Memory<'static, A>,
        reach: Reach,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Result<Region> {
        let core = &self.open()?.core;
        let exposure = core.expose(memory, reach, owner).map_err(Error::InvalidArgument)?;
        let region = Region::new(core.clone(), exposure.clone());
        // Otherwise the first transfer would, on a thread that others wait for.
        exposure.gpu().map(shardwell_transport::prepare_gpu).transpose()?;
        Ok(region)
    }
}

/// Checks that the regions allow the direction.
pub(super) fn job(
    core: &Arc<Core>,
    legs: Arc<Vec<Leg>>,
    direction: Direction,
    fences: Vec<Arc<Fence>>,
    deadline: Instant,
) -> Result<Arc<Job>> {
    for Leg { local, remote, .. } in legs.iter() {
        let (needed, verb) = match direction {
            Direction::Read => (Reach::Read, "reading"),
            Direction::Write => (Reach::Write, "writing"),
        };
        if !core.owns(local) {
            return Err(invalid!("the plan has a local region of another endpoint"));
        }
        if remote.reach < needed {
            return Err(invalid!("a region at {:?} is not exposed for {verb}", remote.address));
        }
        if direction == Direction::Read && !local.is_writable {
            return Err(invalid!("a read cannot fill a region of read-only memory"));
        }
    }
    Ok(Job::new(core.clone(), legs, direction, fences, deadline)?)
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Some((server, runtime)) = self.running.get_mut().take() {
            // Each region's owner lives on until its last use has ended.
            drop(self.core.close());
            server.abort();
            runtime.into_iter().for_each(Runtime::shutdown_background);
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            std::mem::forget(self.inner.take());
        }
    }
}

impl std::fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Endpoint").field(&self.address()).finish()
    }
}
