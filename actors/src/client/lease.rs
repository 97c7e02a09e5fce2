//! Explicit leases: one lookup that any number of reads then share.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use shardwell_store::{Found, Key, Millis, Touch, limits::MAX_TTL};
use tokio::time::Instant;

use super::{Call, keys::readable};
use crate::{Error, Result, cluster::OpenTicket, error::invalid};

/// One value of a key. While the lease lasts, the value is not evicted, and reads [under](crate::Get::under)
/// it give this value without a trip to a master, even if the key is removed or replaced.
///
/// It ends with its time, with [`Client::release`](crate::Client::release), or soon after it and the others from its call are dropped.
#[derive(Debug)]
pub struct Lease {
    key: Key,
    found: Option<Found>,
    version: u64,
    expires: Instant,
    released: AtomicBool,
    batch: Arc<Batch>,
}

#[derive(Debug)]
struct Batch {
    ticket: Arc<OpenTicket>,
    /// The leader counts a value once for each call, however often its key was named.
    leases_by_version: Mutex<BTreeMap<u64, u32>>,
}

impl Lease {
    /// The key that it was taken on.
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// Bytes in the value, over all its shards.
    pub fn size(&self) -> u64 {
        self.found.iter().flat_map(|found| &found.parts).map(|part| part.size).sum()
    }

    /// Whether it has neither run out nor been released.
    pub fn is_valid(&self) -> bool {
        Instant::now() < self.expires && !self.released.load(Relaxed)
    }

    /// The value's cluster-wide address.
    #[doc(hidden)]
    pub fn address(&self) -> u64 {
        Found::address(self.version)
    }

    pub(super) fn found(&self) -> Option<&Found> {
        self.found.as_ref()
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.is_valid() { Ok(()) } else { Err(Error::LeaseExpired(self.key.clone())) }
    }

    /// The answer of the lookup that took it.
    pub(super) fn located(&self) -> &[Option<Found>] {
        std::slice::from_ref(&self.found)
    }

    /// Whether the leader should now be told.
    fn end(&self) -> bool {
        !self.released.swap(true, Relaxed)
            && self.batch.leases_by_version.lock().get_mut(&self.version).is_some_and(|leases| {
                *leases -= 1;
                *leases == 0
            })
    }
}

pub(super) async fn take(call: Call<'_>, keys: Vec<Key>, ttl: Duration) -> Result<Vec<Result<Lease>>> {
    if ttl > MAX_TTL {
        return Err(invalid!("a lease can last at most 24 hours"));
    }
    let expires = Instant::now() + ttl;
    let ticket = call.catalog.tickets().open_until(Some(expires));
    let touch = Touch::Hold(ticket.ticket, ttl.as_millis() as Millis);
    let batch = Arc::new(Batch { ticket, leases_by_version: Mutex::default() });
    let (found, _) = call.locate(keys.clone(), touch, call.deadline).await?;
    let lease = |(key, found): (Key, Option<Found>)| {
        let version = readable(&key, found.as_ref())?.version;
        *batch.leases_by_version.lock().entry(version).or_default() += 1;
        Ok(Lease { key, found, version, expires, released: AtomicBool::new(false), batch: batch.clone() })
    };
    Ok(keys.into_iter().zip(found).map(lease).collect())
}

pub(super) async fn release(call: Call<'_>, leases: &[&Lease]) -> Result<()> {
    let ended = leases.iter().filter(|lease| lease.end());
    let ended: Vec<_> = ended.map(|lease| (lease.batch.ticket.ticket, lease.version)).collect();
    call.catalog.release_leases(&ended, call.deadline).await
}
