//! Access statistics and leases. They live beside the catalog's entries but outside the log, and are
//! atomic so that lookups need only a shared lock.

use std::sync::atomic::{
    AtomicU64,
    Ordering::{Relaxed, SeqCst},
};

use crate::{SessionId, Ticket, WriterId, eviction::stamp::Stamp};

/// Milliseconds on the leader's monotonic clock.
pub type Millis = u64;

/// A reader that has looked a leased key up still needs a moment to copy it.
const READ_GRACE: Millis = 100;

const HOLDER_BITS: u32 = 23;
const SEVERAL_HOLDERS: u64 = (1 << HOLDER_BITS) - 1;
/// Set while an eviction of the entry is on its way through the log.
const CONDEMNED: u64 = 1 << 63;

/// What a lookup does to the keys that it finds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Touch {
    /// Nothing.
    Peek,
    /// Makes them recent, and ends this client's lease on them.
    Read(WriterId),
    /// Makes them recent, and keeps them from eviction until this client reads them or the lease ends.
    Lease(WriterId),
    /// Like `Read`, and holds their extents for this long or until the ticket is finished.
    Hold(Ticket, Millis),
    /// Like `Read`, for an engine that looks for a prompt. As after `Lease`, the reads that follow are part of this use.
    Ask(WriterId),
    /// Like `Read`, but it is no new use: a save looks up the keys of a request that has been counted.
    Renew(WriterId),
}

#[derive(Debug, Default)]
pub(crate) struct Usage {
    stamp: AtomicU64,
    /// Until when the key counts as recently looked up, or else when it was written; and its writer's tag.
    watch: AtomicU64,
    /// [`CONDEMNED`], the end of the lease and a tag of its holder, in one word so that they change together.
    lease: AtomicU64,
}

impl Usage {
    pub fn used_at(tick: u64) -> Self {
        Self { stamp: Stamp::at(tick).0.into(), ..Self::default() }
    }

    /// For a new value. It keeps the lease of the one that it replaces; and, if it has that one's size, still
    /// counts as looked up, which is Mooncake's rule.
    pub fn written(
        old: Option<&Self>,
        same_size: bool,
        stamp: Stamp,
        now: Millis,
        author: SessionId,
    ) -> Self {
        let watched_until = old.filter(|_| same_size).map_or(0, Self::watched_until).max(now);
        let watch = (watched_until << HOLDER_BITS | author_tag(author)).into();
        // An eviction in flight names the old version, so it cannot take the new value.
        let lease = old.map_or(0, |old| old.lease.load(SeqCst) & !CONDEMNED).into();
        Self { stamp: stamp.0.into(), watch, lease }
    }

    /// For the same value with other replicas. An eviction in flight still takes it, so it stays reserved.
    pub fn inherited(&self) -> Self {
        Self {
            stamp: self.stamp().0.into(),
            watch: self.watch.load(Relaxed).into(),
            lease: self.lease.load(SeqCst).into(),
        }
    }

    /// Returns false if a lease cannot be promised, because the entry is being evicted.
    pub fn record(
        &self,
        touch: Touch,
        restamp: impl FnOnce(Stamp) -> Stamp,
        now: Millis,
        ttl: Millis,
    ) -> bool {
        let reader = match touch {
            Touch::Peek => return true,
            Touch::Read(reader) | Touch::Lease(reader) | Touch::Ask(reader) | Touch::Renew(reader) => reader,
            Touch::Hold(ticket, _) => ticket.writer,
        };
        self.stamp.store(restamp(self.stamp()).0, Relaxed);
        self.watch.store((now + ttl) << HOLDER_BITS | self.watch.load(Relaxed) & SEVERAL_HOLDERS, Relaxed);
        let tag = reader.0 % SEVERAL_HOLDERS;
        let leasing = matches!(touch, Touch::Lease(_));
        let updated = self.lease.fetch_update(SeqCst, SeqCst, |word| {
            let (until, holder) = (lease_end(word), word & SEVERAL_HOLDERS);
            if word & CONDEMNED != 0 {
                None
            } else if leasing {
                let holder = if until <= now || holder == tag { tag } else { SEVERAL_HOLDERS };
                Some((now + ttl) << HOLDER_BITS | holder)
            } else {
                (holder == tag && until > now + READ_GRACE).then_some((now + READ_GRACE) << HOLDER_BITS | tag)
            }
        });
        !matches!(touch, Touch::Lease(_) | Touch::Hold(..))
            || !updated.is_err_and(|word| word & CONDEMNED != 0)
    }

    pub fn stamp(&self) -> Stamp {
        Stamp(self.stamp.load(Relaxed))
    }

    pub fn watched_until(&self) -> Millis {
        self.watch.load(Relaxed) >> HOLDER_BITS
    }

    /// False for every session once the entry has come through a snapshot.
    pub fn is_by(&self, author: SessionId) -> bool {
        self.watch.load(Relaxed) & SEVERAL_HOLDERS == author_tag(author)
    }

    pub fn lease_end(&self) -> Millis {
        lease_end(self.lease.load(SeqCst))
    }

    pub fn is_condemned(&self) -> bool {
        self.lease.load(SeqCst) & CONDEMNED != 0
    }

    /// Reserves the entry for eviction, unless it is leased or already reserved.
    pub fn condemn(&self, now: Millis) -> bool {
        let reserve = |word| (word & CONDEMNED == 0 && lease_end(word) <= now).then_some(word | CONDEMNED);
        self.lease.fetch_update(SeqCst, SeqCst, reserve).is_ok()
    }

    pub fn pardon(&self) {
        self.lease.fetch_and(!CONDEMNED, SeqCst);
    }
}

/// Never 0. Sessions are numbered in turn, so it repeats only after millions of them.
fn author_tag(author: SessionId) -> u64 {
    (author.0 >> 32) % SEVERAL_HOLDERS + 1
}

fn lease_end(word: u64) -> Millis {
    (word & !CONDEMNED) >> HOLDER_BITS
}
