//! A session makes a retried change take effect at most once.
//!
//! Each change in flight borrows one of the session's request slots, and has a sequence number. The catalog keeps each
//! slot's last answer, and gives it again to a retry. A session that the leader has ended is renewed only for a change of
//! which no earlier attempt can have been applied.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;
use shardwell_store::{
    SessionId, WriterId,
    catalog::{Outcome, RequestId},
    limits::MAX_REQUEST_SLOTS,
};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, timeout_at},
};

use super::{LeaderClient, Tickets};
use crate::{
    Env, Error, Result,
    protocol::{Applied, ClientBeat, Report, Request, request},
};

pub(super) struct Session {
    id: Mutex<SessionId>,
    renewing: tokio::sync::Mutex<()>,
    pub tickets: Arc<Tickets>,
    /// Lowest last, so that a client uses no more slots than it has calls at once.
    idle_slots: Mutex<Vec<u8>>,
    slot_permits: Semaphore,
    sequence: AtomicU64,
    env: Env,
}

struct RequestSlot<'a> {
    number: u8,
    session: &'a Session,
    _permit: SemaphorePermit<'a>,
}

impl Drop for RequestSlot<'_> {
    fn drop(&mut self) {
        self.session.idle_slots.lock().push(self.number);
    }
}

async fn new_id(leader: &LeaderClient, env: &Env, deadline: Instant) -> Result<SessionId> {
    leader.call(request!(Client::OpenSession { nonce: env.random() as u32 }), deadline).await
}

impl Session {
    pub async fn open(leader: &LeaderClient, env: &Env, deadline: Instant) -> Result<Self> {
        Ok(Self {
            id: Mutex::new(new_id(leader, env, deadline).await?),
            renewing: Default::default(),
            tickets: Tickets::new(WriterId(env.random())),
            idle_slots: Mutex::new((0..=u8::MAX).rev().collect()),
            slot_permits: Semaphore::new(MAX_REQUEST_SLOTS),
            sequence: AtomicU64::new(0),
            env: env.clone(),
        })
    }

    /// Makes a change of `count` keys at most once, however often it has to be sent.
    pub async fn change(
        &self,
        leader: &LeaderClient,
        count: usize,
        request: &(dyn Fn(RequestId) -> Request<Applied> + Sync),
        deadline: Instant,
    ) -> Result<Vec<Outcome>> {
        let slot = self.borrow_slot(deadline).await?;
        loop {
            let id = RequestId {
                session: *self.id.lock(),
                slot: slot.number,
                sequence: self.sequence.fetch_add(1, Relaxed),
            };
            let delivery = leader.deliver(request(id), deadline).await;
            match (delivery.is_in_doubt, delivery.of_change()?) {
                (_, Applied::Outcomes(outcomes)) if outcomes.len() == count => return Ok(outcomes),
                (false, Applied::UnknownSession) => self.renew(leader, id.session, deadline).await?,
                _ => {
                    return Err(Error::Unavailable("the session expired while it was being retried".into())
                        .after_change());
                }
            }
        }
    }

    pub fn beat(&self, report: Report) -> ClientBeat {
        ClientBeat {
            report,
            session: *self.id.lock(),
            writer: self.tickets.writer,
            progress: self.tickets.progress(),
            map: None,
            traffic: Vec::new().into(),
        }
    }

    async fn borrow_slot(&self, deadline: Instant) -> Result<RequestSlot<'_>> {
        let busy = || {
            Error::Unavailable(format!("{MAX_REQUEST_SLOTS} other changes were in flight until the deadline"))
        };
        let permit = timeout_at(deadline, self.slot_permits.acquire())
            .await
            .ok()
            .and_then(Result::ok)
            .ok_or_else(busy)?;
        let number = self.idle_slots.lock().pop().ok_or_else(busy)?;
        Ok(RequestSlot { number, session: self, _permit: permit })
    }

    async fn renew(&self, leader: &LeaderClient, expired: SessionId, deadline: Instant) -> Result<()> {
        let late = |_| Error::Unavailable("the session expired, and no new one was opened in time".into());
        let _alone = timeout_at(deadline, self.renewing.lock()).await.map_err(late)?;
        if *self.id.lock() == expired {
            let renewed = new_id(leader, &self.env, deadline).await?;
            *self.id.lock() = renewed;
        }
        Ok(())
    }
}
