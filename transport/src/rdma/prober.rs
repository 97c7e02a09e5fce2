//! Probes rails on a thread of its own. A caller's runtime would not do, since it only runs during a call.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    runtime::{Builder, Runtime},
    sync::Semaphore,
    time::timeout,
};

use super::{Nic, PROBE_BYTES, Remote, Run, connection::Connection, fabric, pairing::Rail, pins::Side};
use crate::{TransferError, mapping::Mapping};

/// Probes at a time, to all nodes together. Each takes three descriptors.
const MAX_PROBES: usize = 64;
/// A queue pair sends a lost packet three more times within this.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

/// What the rails to all nodes have in common.
#[derive(Debug, Default)]
pub(super) struct Prober {
    /// How often a rail has stalled a request. A dead NIC or switch takes many rails with it, so each time all are in doubt.
    pub stalls: AtomicU64,
    /// Set once a request has waited in vain for a probe. Later ones that may use TCP do not wait.
    pub has_kept_waiting: AtomicBool,
    started: Mutex<Option<Started>>,
}

#[derive(Debug)]
struct Started {
    runtime: Runtime,
    probes: Arc<Probes>,
    process: u32,
}

impl Prober {
    /// Runs a task in the background. The first one starts the thread.
    pub fn spawn<F>(&self, nics: &[Nic], task: impl FnOnce(Arc<Probes>) -> F) -> io::Result<()>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let started = match &mut *self.started.lock() {
            Some(started) => (started.runtime.handle().clone(), started.probes.clone()),
            empty => {
                let probes = Arc::new(Probes::new(nics)?);
                let runtime = Builder::new_multi_thread()
                    .worker_threads(1)
                    .thread_name("shardwell-rdma")
                    .enable_all()
                    .build()?;
                let started = empty.insert(Started { runtime, probes, process: std::process::id() });
                (started.runtime.handle().clone(), started.probes.clone())
            }
        };
        started.0.spawn(task(started.1));
        Ok(())
    }
}

impl Drop for Prober {
    fn drop(&mut self) {
        match self.started.get_mut().take() {
            // An ordinary drop would wait for the thread, and panics inside async code.
            Some(started) if started.process == std::process::id() => started.runtime.shutdown_background(),
            // A forked child does not have the thread.
            inherited => std::mem::forget(inherited),
        }
    }
}

/// What probes need.
#[derive(Debug)]
pub(super) struct Probes {
    pub nics: Vec<Nic>,
    pub permits: Semaphore,
    /// Zeros for nodes to read, and then room for what is read from them. Nobody looks at that, so all probes share it.
    buffer: Mapping,
}

impl Probes {
    fn new(nics: &[Nic]) -> io::Result<Self> {
        Ok(Self {
            nics: nics.into(),
            permits: Semaphore::new(MAX_PROBES),
            buffer: Mapping::for_staging(2 * PROBE_BYTES)?,
        })
    }

    pub async fn probe(&self, remote: &Remote, rail: Rail) -> Result<(), TransferError> {
        let nic = &self.nics[rail.ours];
        let half = |start, side| {
            let region = self.buffer.pinned.region(nic, start, side).map_err(fabric)?;
            Ok::<_, TransferError>(Run { address: start, len: PROBE_BYTES, ..region })
        };
        let offered = half(self.buffer.start(), Side::Remote)?;
        let landing = half(self.buffer.start() + PROBE_BYTES, Side::Local)?;
        let connection = Connection::open(remote, nic, rail).await?;
        // SAFETY: the buffer is registered for as long as `self` lives, and holds nothing that Rust reads.
        let probed = timeout(PROBE_TIMEOUT, unsafe { connection.probe(offered, landing) }).await;
        probed.map_err(|_| fabric(format_args!("no answer over the fabric within {PROBE_TIMEOUT:?}")))?
    }
}
