//! Spare extents on one node, so that a run of small puts of one size needs no trip to allocate.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use shardwell_store::Extents;
use tokio::time::Instant;

use super::tickets::OpenTicket;

const LARGEST_SIZE: u64 = 128 << 10;
const MAX_SIZES: usize = 8;
const MAX_EXTENTS: u64 = 256;
const MAX_BYTES: u64 = 1 << 20;
/// A grant takes at most one part in this many of its node, which fits in the headroom several times.
const NODE_SHARE: u64 = 512;
/// An unused grant then goes back to the node.
const LIFETIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Grants(Mutex<Vec<Grant>>);

struct Grant {
    size: u64,
    /// How many extents were asked for last time.
    count: u64,
    spare: Vec<Extents>,
    /// Present while there are spares.
    ticket: Option<Arc<OpenTicket>>,
    since: Instant,
}

impl Grants {
    pub fn take(&self, size: u64) -> Option<(Extents, Arc<OpenTicket>)> {
        let mut grants = self.0.lock();
        let grant = grants.iter_mut().find(|grant| grant.size == size)?;
        let extents = grant.spare.pop()?;
        Some((extents, if grant.spare.is_empty() { grant.ticket.take() } else { grant.ticket.clone() }?))
    }

    /// How many extents to ask for when one is needed. It grows while the size keeps coming.
    pub fn appetite(&self, size: u64, capacity: u64) -> usize {
        if size > LARGEST_SIZE {
            return 1;
        }
        let last = self.0.lock().iter().find(|grant| grant.size == size).map_or(0, |grant| grant.count);
        (last * 4).min(MAX_EXTENTS).min(MAX_BYTES.min(capacity / NODE_SHARE) / size).max(1) as usize
    }

    pub fn keep(&self, size: u64, mut spare: Vec<Extents>, ticket: &Arc<OpenTicket>) {
        if size > LARGEST_SIZE {
            return;
        }
        let mut grants = self.0.lock();
        grants.retain(|grant| grant.size != size);
        if grants.len() == MAX_SIZES {
            grants.remove(0);
        }
        spare.reverse();
        let ticket = (!spare.is_empty()).then(|| ticket.clone());
        grants.push(Grant { size, count: spare.len() as u64 + 1, spare, ticket, since: Instant::now() });
    }

    pub fn expire(&self) {
        self.0.lock().retain(|grant| grant.since.elapsed() < LIFETIME);
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
