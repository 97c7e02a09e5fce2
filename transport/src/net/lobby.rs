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
    task::{AbortHandle, JoinSet},
    time::{Instant, sleep, sleep_until, timeout_at},
};

use super::{activity::Activity, descriptors::descriptor_limit};

/// Connections that are still in their handshake, at most. A newcomer then takes the place of the oldest.
const MAX_STRANGERS: usize = 256;
/// How often a listener that is three quarters full looks for idle connections to close.
const SWEEP_EVERY: Duration = Duration::from_secs(1);
/// How long a stranger keeps its place in any case, so that a crowd of real clients gets through.
const FAIR_CHANCE: Duration = Duration::from_millis(250);
/// A flood of refusals must not become a flood of log.
const QUIET: Duration = Duration::from_secs(1);

static REFUSED: AtomicU64 = AtomicU64::new(0);

/// Connections that this process has closed for their credentials, their bytes or their silence.
pub fn refused_connections() -> u64 {
    REFUSED.load(Relaxed)
}

/// How many connections a listener serves at a time. More wait in the kernel's backlog.
#[derive(Debug, Clone, Copy)]
pub enum Capacity {
    /// For the one listener of a process, which keeps some descriptors for its files and its own connections.
    Most,
    /// For one of several, or one inside another program.
    Half,
}

impl Capacity {
    pub fn connections(self) -> usize {
        let limit = descriptor_limit();
        match self {
            Self::Most => limit.saturating_sub((limit / 16).max(192)).max(limit / 2),
            Self::Half => limit / 2,
        }
    }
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
    pub(super) activity: Activity,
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
    async fn enter(self: &Arc<Self>, number: u64, activity: Activity, most: usize) -> Stranger {
        let oldest_of_too_many = || {
            let strangers = self.strangers.lock();
            strangers.values().next().filter(|_| strangers.len() >= most).map(|(since, _)| *since)
        };
        while let Some(since) = oldest_of_too_many() {
            if timeout_at(since + FAIR_CHANCE, self.left.notified()).await.is_err() {
                self.strangers.lock().pop_first();
            }
        }
        let (sender, turned_out) = oneshot::channel();
        self.strangers.lock().insert(number, (Instant::now(), sender));
        Stranger { lobby: self.clone(), number, turned_out, activity }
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
pub async fn admit<D: Door, F>(mut door: D, capacity: Capacity, handle: impl Fn(D::Connection, Stranger) -> F)
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    let (lobby, mut tasks) = (Arc::new(Lobby::default()), JoinSet::new());
    let (most, most_strangers) = (capacity.connections(), (descriptor_limit() / 16).clamp(1, MAX_STRANGERS));
    let (mut connections, mut next_sweep) = (BTreeMap::<u64, (Activity, AbortHandle)>::new(), Instant::now());
    for number in 0.. {
        let accepted = tokio::select! {
            biased;
            Some(ended) = tasks.join_next() => {
                ended.ok().and_then(|number| connections.remove(&number));
                continue;
            }
            () = sleep_until(next_sweep), if tasks.len() >= most / 4 * 3 => {
                close_idle(&mut connections);
                next_sweep = Instant::now() + SWEEP_EVERY;
                continue;
            }
            accepted = door.accept(), if tasks.len() < most => accepted,
        };
        match accepted {
            Ok((connection, peer)) => {
                let activity = Activity::unwatched();
                let stranger = lobby.enter(number, activity.clone(), most_strangers).await;
                let (served, lobby) = (handle(connection, stranger), lobby.clone());
                let task = tasks.spawn(async move {
                    served.await.unwrap_or_else(|error| lobby.report(&peer, &error));
                    number
                });
                connections.insert(number, (activity, task));
            }
            Err(error) => {
                // Usually a lack of descriptors, which passes as connections close.
                tracing::warn!(%error, "cannot accept a connection");
                if next_sweep <= Instant::now() {
                    close_idle(&mut connections);
                    next_sweep = Instant::now() + SWEEP_EVERY;
                }
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

fn close_idle(connections: &mut BTreeMap<u64, (Activity, AbortHandle)>) {
    let idle = connections.extract_if(.., |_, (activity, task)| task.is_finished() || activity.sweep());
    if let count @ 1.. = idle.map(|(_, (_, task))| task.abort()).count() {
        tracing::info!(count, "closed idle connections, since descriptors are running short");
    }
}
