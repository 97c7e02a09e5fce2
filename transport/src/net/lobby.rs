//! The accept loop of every listener. Connections that have proved nothing yet cannot crowd out the others.

use std::{
    collections::BTreeMap,
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    task::JoinSet,
    time::{Instant, sleep, timeout_at},
};

/// Connections that one listener serves at a time. More wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 16_384;
/// Of those, the ones still in their handshake. A newcomer then takes the place of the oldest.
const MAX_STRANGERS: usize = 256;
/// How long a stranger keeps its place in any case, so that a crowd of real clients gets through.
const FAIR_CHANCE: Duration = Duration::from_millis(250);
/// A flood of refusals must not become a flood of log.
const QUIET: Duration = Duration::from_secs(1);

static REFUSED: AtomicU64 = AtomicU64::new(0);

/// Connections that this process has closed for their credentials, their bytes or their silence.
pub fn refused_connections() -> u64 {
    REFUSED.load(Relaxed)
}

pub trait Door: Send {
    type Connection;

    /// With the peer's address, for the log.
    fn accept(&mut self) -> BoxFuture<'_, io::Result<(Self::Connection, String)>>;
}

#[derive(Default)]
struct Lobby {
    /// By arrival. Dropping a sender ends its connection.
    strangers: Mutex<BTreeMap<u64, (Instant, oneshot::Sender<()>)>>,
    left: Notify,
    warned: Mutex<Option<Instant>>,
}

/// A connection's place among those that may be turned out.
pub struct Stranger {
    lobby: Arc<Lobby>,
    number: u64,
    turned_out: oneshot::Receiver<()>,
}

impl Stranger {
    /// Runs a handshake, unless the place is needed first.
    pub async fn prove<T>(mut self, handshake: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        tokio::select! {
            biased;
            proved = handshake => proved,
            _ = &mut self.turned_out => Err(super::denied("it proved nothing before its place was needed")),
        }
    }
}

impl Drop for Stranger {
    fn drop(&mut self) {
        self.lobby.strangers.lock().remove(&self.number);
        self.lobby.left.notify_one();
    }
}

impl Lobby {
    async fn enter(self: &Arc<Self>, number: u64) -> Stranger {
        let oldest_of_too_many = || {
            let strangers = self.strangers.lock();
            strangers.values().next().filter(|_| strangers.len() >= MAX_STRANGERS).map(|(since, _)| *since)
        };
        while let Some(since) = oldest_of_too_many() {
            if timeout_at(since + FAIR_CHANCE, self.left.notified()).await.is_err() {
                self.strangers.lock().pop_first();
            }
        }
        let (sender, turned_out) = oneshot::channel();
        self.strangers.lock().insert(number, (Instant::now(), sender));
        Stranger { lobby: self.clone(), number, turned_out }
    }

    fn report(&self, peer: &str, error: &io::Error) {
        let is_refusal = error.kind() == io::ErrorKind::InvalidData
            || super::is_incompatible(error)
            || super::is_denied(error);
        REFUSED.fetch_add(is_refusal.into(), Relaxed);
        let mut warned = self.warned.lock();
        if is_refusal && warned.is_none_or(|warned| warned.elapsed() > QUIET) {
            *warned = Some(Instant::now());
            tracing::warn!(peer, %error, "refused a connection");
        } else {
            tracing::debug!(peer, %error, "a connection ended");
        }
    }
}

/// Runs `handle` for each connection. One that fails ends alone, and all end when this future is dropped.
pub async fn admit<D: Door, F>(mut door: D, handle: impl Fn(D::Connection, Stranger) -> F)
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    let (lobby, mut connections) = (Arc::new(Lobby::default()), JoinSet::new());
    for number in 0.. {
        let accepted = tokio::select! {
            biased;
            Some(_) = connections.join_next() => continue,
            accepted = door.accept(), if connections.len() < MAX_CONNECTIONS => accepted,
        };
        match accepted {
            Ok((connection, peer)) => {
                let (served, lobby) = (handle(connection, lobby.enter(number).await), lobby.clone());
                connections
                    .spawn(async move { served.await.unwrap_or_else(|error| lobby.report(&peer, &error)) });
            }
            Err(error) => {
                // Usually a lack of descriptors, which passes as connections close.
                tracing::warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}
