//! The connections to one other endpoint.

use std::{
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use shardwell_store::NodeId;
use tokio::sync::Semaphore;

use super::{
    State,
    channel::{Channel, socket_name},
    clock::PeerClock,
    messages::{Answer, Ask, Reply},
    unexpected,
};
use crate::{
    TransferError,
    net::{self, Allowance, Service, unix},
    rdma::{self, Rails},
};

/// Requests with payload that one peer gets at a time.
const MAX_REQUESTS: usize = 16;
/// Sweeps for which it is remembered how an unused peer is reached.
const REMEMBERED_FOR: u32 = 60;

pub(super) struct Peer {
    pub address: Arc<str>,
    id: Option<u64>,
    pub clock: PeerClock,
    pub permits: Semaphore,
    pub rails: Rails,
    /// Set by its first welcome, if both sides have NICs or this one is bound to RDMA.
    pub rdma: OnceLock<rdma::Connections>,
    /// Over the network, and within the host.
    idle: [Mutex<Vec<Connection>>; 2],
    is_local: OnceLock<bool>,
    unused_sweeps: AtomicU32,
}

pub(super) struct Connection {
    pub channel: Channel,
    allowance: Allowance,
    /// Since the last sweep.
    is_used: bool,
}

/// Whether a connection broke. The peer also closes one when it must give a request up, and says why on the next.
pub(super) fn is_broken(error: &TransferError) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error, TransferError::Io(error) if [BrokenPipe, ConnectionReset, UnexpectedEof].contains(&error.kind()))
}

impl Peer {
    pub fn new(address: Arc<str>, id: Option<u64>) -> Self {
        Self {
            address,
            id,
            clock: PeerClock::default(),
            permits: Semaphore::new(MAX_REQUESTS),
            rails: Rails::default(),
            rdma: OnceLock::new(),
            idle: Default::default(),
            is_local: OnceLock::new(),
            unused_sweeps: AtomicU32::new(0),
        }
    }

    /// Finds out whether it is on this host, and reads its clock if that is due.
    pub async fn greet(&self, state: &State) -> Result<bool, TransferError> {
        self.unused_sweeps.store(0, Relaxed);
        if self.is_local.get().is_none() && state.settings.is_sharing {
            match self.dial(state, true).await {
                Ok(connection) => {
                    self.give_back(connection);
                    self.is_local.set(true).ok();
                }
                Err(error) => {
                    tracing::debug!(peer = &*self.address, %error, "a peer is not reached within the host")
                }
            }
        }
        let is_local = self.is_local.get() == Some(&true);
        if !self.clock.is_fresh() {
            self.call(state, is_local, &Ask::Ping).await?;
        }
        Ok(*self.is_local.get_or_init(|| false))
    }

    /// For a request without payload, which does no harm twice.
    pub async fn call(&self, state: &State, locally: bool, ask: &Ask<'_>) -> Result<Answer, TransferError> {
        let attempt = async || {
            let mut connection = self.connect(state, locally).await?;
            connection.channel.send(ask).await?;
            let answer = self.take(connection.channel.receive().await?);
            self.give_back(connection);
            Ok(answer)
        };
        match attempt().await {
            Err(error) if is_broken(&error) => self.drop_connections(),
            outcome => return outcome,
        }
        attempt().await
    }

    pub fn take(&self, Reply { clock, answer }: Reply) -> Answer {
        self.clock.note(clock);
        answer
    }

    pub async fn connect(&self, state: &State, locally: bool) -> Result<Connection, TransferError> {
        let idle = self.idle[usize::from(locally)].lock().pop();
        match idle {
            Some(connection) => Ok(connection),
            None => Box::pin(self.dial(state, locally)).await,
        }
    }

    pub fn give_back(&self, connection: Connection) {
        let mut idle = self.idle[usize::from(matches!(connection.channel, Channel::Local { .. }))].lock();
        if connection.allowance.may_stay() && idle.len() < MAX_REQUESTS {
            idle.push(Connection { is_used: true, ..connection });
        }
    }

    pub fn drop_connections(&self) {
        self.idle.iter().for_each(|idle| idle.lock().clear());
    }

    /// Closes idle connections, and returns whether the peer is worth keeping.
    pub fn sweep(&self) -> bool {
        self.rdma.get().into_iter().for_each(rdma::Connections::close_idle);
        let has_any = |idle: &Mutex<Vec<Connection>>| {
            let mut idle = idle.lock();
            idle.retain_mut(|connection| std::mem::take(&mut connection.is_used));
            !idle.is_empty()
        };
        self.idle.each_ref().map(has_any).contains(&true)
            || self.unused_sweeps.fetch_add(1, Relaxed) < REMEMBERED_FOR
    }

    async fn dial(&self, state: &State, locally: bool) -> Result<Connection, TransferError> {
        let network = &state.settings.network;
        let allowance = Allowance::wait_for(&**network, if locally { 4 } else { 1 }).await;
        let channel = match self.id.filter(|_| locally) {
            Some(id) => {
                let connected = unix::connect(&socket_name(id)).await;
                if connected.is_err() && self.is_local.get().is_some() {
                    // Its address shows whether it has a successor.
                    self.dial_network(state).await?;
                }
                let mut socket = connected?;
                unix::check_user(&socket)?;
                net::dial_locally(&mut socket, Service::Direct, network.credentials().token().as_ref())
                    .await?;
                self.hear_welcome(state, Channel::local(socket).await?).await?
            }
            None => self.dial_network(state).await?,
        };
        Ok(Connection { channel, allowance, is_used: true })
    }

    async fn dial_network(&self, state: &State) -> Result<Channel, TransferError> {
        let (stream, _) = net::dial(&*state.settings.network, &self.address, Service::Direct).await?;
        self.hear_welcome(state, Channel::Network(stream)).await
    }

    async fn hear_welcome(&self, state: &State, mut channel: Channel) -> Result<Channel, TransferError> {
        let network = &state.settings.network;
        let Reply { clock, answer: Answer::Welcome { endpoint, nics } } = channel.receive().await? else {
            return Err(unexpected());
        };
        if self.id.is_some_and(|id| id != endpoint) {
            return Err(TransferError::Stale(format!("another endpoint now listens at {:?}", self.address)));
        }
        self.clock.note(clock);
        if state.settings.is_bound_to_rdma || (nics > 0 && !state.settings.nics.usable.is_empty()) {
            let open =
                || rdma::Connections::new(network.clone(), NodeId(endpoint), self.address.to_string(), nics);
            self.rdma.get_or_init(open);
        }
        Ok(channel)
    }
}
