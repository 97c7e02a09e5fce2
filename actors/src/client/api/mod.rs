//! The client's public methods. They admit a call and hand it on, and hold no logic of their own.

mod kv;
mod objects;
mod routers;
mod weights;

use std::time::Duration;

use shardwell_transport::{Access, Buffer, Engine, Fence, Plan};

use super::{Call, Config, lifetime::ClientCore};
use crate::{Error, Result, Statistics, Status, Traffic, data::Connection, idle::Sweeper};

/// A connection to a cluster. Clones share it, and any number of tasks may use it at once.
///
/// Every call ends by the configured timeout, and a call's future may be dropped at any point: either way
/// its buffers are not touched afterwards. Copies through shared memory run on the calling thread, so large
/// ones hold up the other tasks there.
#[derive(Clone)]
pub struct Client {
    core: ClientCore,
}

impl Client {
    /// Connects, and starts the master and node that the configuration embeds.
    pub async fn start(config: Config) -> Result<Self> {
        Ok(Self { core: ClientCore::start(config).await? })
    }

    /// Ends the session and takes back the lent memory, after saving its pinned and replicated objects to
    /// other nodes or its disk for at most the timeout. Later calls on any clone fail with [`Error::Closed`].
    pub async fn close(&self) {
        self.close_within(self.timeout()).await;
    }

    pub(super) async fn close_within(&self, timeout: Duration) {
        self.core.close(timeout).await;
    }

    /// The cluster as its leader sees it.
    pub async fn status(&self) -> Result<Status> {
        let call = self.core.begin(0)?;
        Status::of(call.refresh_map(call.deadline).await?, call.catalog.leader(), call.deadline).await
    }

    /// The payload that this client has moved so far.
    pub fn traffic(&self) -> Traffic {
        self.core.connection.counters.read().traffic()
    }

    /// What this client has done so far. The leader adds up those of all clients, for its metrics.
    pub fn statistics(&self) -> Statistics {
        self.core.connection.counters.read().statistics()
    }

    /// A clone that uses another namespace.
    pub fn in_namespace(&self, namespace: &str) -> Result<Self> {
        let mut connection = Connection::clone(&self.core.connection);
        connection.catalog =
            connection.catalog.in_namespace(namespace.parse().map_err(Error::InvalidArgument)?);
        Ok(Self { core: self.core.over(connection) })
    }

    /// A clone whose calls have another timeout.
    #[doc(hidden)]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        let mut core = self.core.clone();
        core.timeout = timeout;
        Self { core }
    }

    /// Sets up in advance what the first copy would. The memory of nodes on this host, and of those that join later, is
    /// mapped in the background, and pinned if the caller's buffers are on a GPU.
    #[doc(hidden)]
    pub fn prepare(&self, gpu: Option<u32>) -> Result<()> {
        gpu.map(shardwell_transport::prepare_gpu).transpose()?;
        self.core.connection.view.prepare_for(gpu);
        self.core.connection.beat_now();
        Ok(())
    }

    /// The name of the node that this client lends its memory as, if it does.
    pub fn node_name(&self) -> Option<String> {
        self.core.connection.view.own_name()
    }

    /// Memory of arbitrary contents that every path can use without a further copy.
    pub fn buffer(&self, len: u64) -> Result<Buffer> {
        Ok(self.engine().buffer(len)?)
    }

    /// Whether any node may be out of this client's reach.
    #[doc(hidden)]
    pub fn has_doubts(&self) -> bool {
        self.core.connection.view.has_doubts()
    }

    #[doc(hidden)]
    pub fn engine(&self) -> &Engine {
        self.core.connection.mover.engine()
    }

    /// Copies a few bytes to or from memory that may be on a GPU, for formats that keep a header there.
    #[doc(hidden)]
    pub fn run_on_bytes<A: Access>(&self, bytes: &mut [u8], plan: &Plan<'_, A>) -> Result<()> {
        Ok(self.engine().run_on_bytes(bytes, plan, self.core.begin(0)?.deadline)?)
    }

    #[doc(hidden)]
    pub fn wait_for_fence(&self, fence: &Fence) -> Result<()> {
        Ok(fence.wait(self.core.begin(0)?.deadline.into_std())?)
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.core.timeout
    }

    /// Admits a call that has a limit of its own.
    pub(crate) fn begin_within(&self, timeout: Duration) -> Result<Call<'_>> {
        self.core.begin_within(0, timeout)
    }

    /// The same client over sockets of its own, for use on another runtime.
    pub(super) fn reconnected(&self) -> Self {
        Self { core: self.core.over(self.core.connection.reconnected()) }
    }

    /// The same client for callers that may block, whose large transfers borrow other threads.
    pub(super) fn with_helpers(&self) -> Self {
        let mut connection = Connection::clone(&self.core.connection);
        connection.mover = connection.mover.with_helpers(self.sweeper());
        Self { core: self.core.over(connection) }
    }

    pub(super) fn sweeper(&self) -> &Sweeper {
        self.core.connection.catalog.leader().sweeper()
    }

    pub(super) fn close_helpers(&self) {
        self.core.connection.mover.close_helpers();
    }
}
