//! A client's session: it makes retried changes harmless, and its heartbeat keeps the cluster map fresh.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use shardwell_store::{
    SessionId, WriterId,
    catalog::{Outcome, Reply, RequestId},
    limits::MAX_LANES,
};
use tarpc::{client::RpcError, context::Context};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, timeout_at},
};

use super::{Shared, tickets::Tickets};
use crate::{
    Env, Error, Result,
    masters::{Masters, ask},
    protocol::{Answer, ClientBeat, MasterRpcClient, Report},
    statistics::Tally,
    supervise::{Mailbox, Role, Supervised},
};

const BEAT_INTERVAL: Duration = Duration::from_millis(500);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
const BEAT_TIMEOUT: Duration = Duration::from_secs(3);

/// Asks for a heartbeat now, so that the extents of a failed write come back sooner.
pub(super) struct BeatNow;

pub(super) struct Session {
    id: Mutex<SessionId>,
    renewing: tokio::sync::Mutex<()>,
    pub tickets: Arc<Tickets>,
    pub heartbeat: Mailbox<BeatNow>,
    /// Lowest last, so that a client uses no more lanes than it has calls at once.
    idle_lanes: Mutex<Vec<u8>>,
    lane_permits: Semaphore,
    sequence: AtomicU64,
    /// How many reports the leader has acknowledged, and the counts as of the last.
    reported: Mutex<(u64, Tally)>,
}

struct Lane<'a> {
    number: u8,
    session: &'a Session,
    _permit: SemaphorePermit<'a>,
}

impl Drop for Lane<'_> {
    fn drop(&mut self) {
        self.session.idle_lanes.lock().push(self.number);
    }
}

impl Session {
    pub async fn open(masters: &Masters, env: &Env, writer: WriterId, deadline: Instant) -> Result<Self> {
        let nonce = env.random() as u32;
        Ok(Self {
            id: Mutex::new(ask!(masters, deadline, open_session(nonce))?),
            renewing: Default::default(),
            tickets: Tickets::new(writer),
            heartbeat: Mailbox::new(1),
            idle_lanes: Mutex::new((0..=u8::MAX).rev().collect()),
            lane_permits: Semaphore::new(MAX_LANES),
            sequence: AtomicU64::new(0),
            reported: Mutex::default(),
        })
    }

    /// Makes a change of `count` keys at most once, however often it has to be sent.
    pub async fn change<F>(
        &self,
        masters: &Masters,
        env: &Env,
        deadline: Instant,
        count: usize,
        send: impl Fn(MasterRpcClient, Context, RequestId) -> F,
    ) -> Result<Vec<Outcome>>
    where
        F: Future<Output = Result<Answer<Reply>, RpcError>>,
    {
        let lane = self.lane(deadline).await?;
        loop {
            let request = RequestId {
                session: *self.id.lock(),
                lane: lane.number,
                sequence: self.sequence.fetch_add(1, Relaxed),
            };
            let sent = AtomicU32::new(0);
            let attempt = |master, context| {
                sent.fetch_add(1, Relaxed);
                send(master, context, request)
            };
            let unknown = |cause: &str| {
                Error::OutcomeUnknown(format!("the change may or may not have been made: {cause}"))
            };
            match (masters.call(deadline, attempt).await, sent.into_inner()) {
                (Ok(Reply::Outcomes(outcomes)), _) if outcomes.len() == count => return Ok(outcomes),
                (Ok(Reply::UnknownSession), 1) => self.renew(masters, env, request.session, deadline).await?,
                (Ok(_), _) => return Err(unknown("the session expired while it was being retried")),
                (
                    Err(Error::Unavailable(cause) | Error::Incompatible(cause) | Error::AccessDenied(cause)),
                    1..,
                ) => {
                    return Err(unknown(&cause));
                }
                (Err(error), _) => return Err(error),
            }
        }
    }

    async fn lane(&self, deadline: Instant) -> Result<Lane<'_>> {
        let busy =
            || Error::Unavailable(format!("{MAX_LANES} other changes were in flight until the deadline"));
        let permit = timeout_at(deadline, self.lane_permits.acquire())
            .await
            .ok()
            .and_then(Result::ok)
            .ok_or_else(busy)?;
        let number = self.idle_lanes.lock().pop().ok_or_else(busy)?;
        Ok(Lane { number, session: self, _permit: permit })
    }

    async fn renew(&self, masters: &Masters, env: &Env, expired: SessionId, deadline: Instant) -> Result<()> {
        let late = |_| Error::Unavailable("the session expired, and no new one was opened in time".into());
        let _alone = timeout_at(deadline, self.renewing.lock()).await.map_err(late)?;
        if *self.id.lock() == expired {
            let nonce = env.random() as u32;
            let renewed = ask!(masters, deadline, open_session(nonce))?;
            *self.id.lock() = renewed;
        }
        Ok(())
    }

    fn beat(&self, counts: &Tally) -> ClientBeat {
        let (round, reported) = &*self.reported.lock();
        ClientBeat {
            report: Report { round: *round, growth: counts.since(reported).collect() },
            session: *self.id.lock(),
            writer: self.tickets.writer,
            progress: self.tickets.progress(),
        }
    }
}

pub(super) async fn beat(shared: &Shared, masters: &Masters, deadline: Instant) -> Result<()> {
    let (counts, wants_map) = (shared.counters.read(), shared.cluster.is_due());
    if let Some(map) = ask!(masters, deadline, client_beat(shared.session.beat(&counts), wants_map))? {
        shared.cluster.update(&map, masters);
    }
    let reported = &mut *shared.session.reported.lock();
    *reported = (reported.0 + 1, counts);
    Ok(())
}

pub(super) async fn close(shared: &Shared, masters: &Masters) {
    let (counts, deadline) = (shared.counters.read(), Instant::now() + CLOSE_TIMEOUT);
    if let Err(error) = ask!(masters, deadline, close_session(shared.session.beat(&counts))) {
        tracing::debug!("left the session to expire: {error}");
    }
}

pub(super) async fn keep_alive(shared: Arc<Shared>, masters: Masters) -> Result<Supervised> {
    let (mailbox, masters) = (shared.session.heartbeat.clone(), Arc::new(masters));
    mailbox.supervise(move || Heartbeat { shared: shared.clone(), masters: masters.clone() }).await
}

struct Heartbeat {
    shared: Arc<Shared>,
    masters: Arc<Masters>,
}

impl Role for Heartbeat {
    type Message = BeatNow;
    const NAME: &'static str = "client's heartbeat";

    async fn handle(&mut self, _: BeatNow) {
        if let Err(error) = beat(&self.shared, &self.masters, Instant::now() + BEAT_TIMEOUT).await {
            tracing::debug!("missed a heartbeat: {error}");
        }
    }

    async fn tick(&mut self) -> Option<Duration> {
        self.shared.cluster.peers().values().for_each(|peer| peer.grants.expire());
        self.handle(BeatNow).await;
        Some(BEAT_INTERVAL)
    }
}
