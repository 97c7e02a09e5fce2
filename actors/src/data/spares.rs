//! Spare extents on each node, so that a run of small puts of one size needs no trip to allocate.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use shardwell_store::Extents;
use tokio::time::Instant;

use crate::cluster::{OpenTicket, Peer};

const LARGEST_SIZE: u64 = 128 << 10;
const MAX_SIZES: usize = 8;
const MAX_EXTENTS: u64 = 256;
const MAX_BYTES: u64 = 1 << 20;
/// The spares of one size take at most one part in this many of their node, which fits in the headroom several times.
const NODE_SHARE: u64 = 512;
/// Unused spares then go back to their node.
const LIFETIME: Duration = Duration::from_secs(1);

/// By the peer's serial, since an extent may be written only over the route that it was allocated over.
#[derive(Default)]
pub(super) struct SpareExtents(Mutex<BTreeMap<u64, Vec<Spares>>>);

struct Spares {
    size: u64,
    /// How many extents were asked for last time.
    count: u64,
    extents: Vec<Extents>,
    /// Present while there are extents.
    ticket: Option<Arc<OpenTicket>>,
    since: Instant,
}

impl SpareExtents {
    pub fn take(&self, peer: &Peer, size: u64) -> Option<(Extents, Arc<OpenTicket>)> {
        let mut by_peer = self.0.lock();
        let spares = by_peer.get_mut(&peer.serial)?.iter_mut().find(|spares| spares.size == size)?;
        let extents = spares.extents.pop()?;
        Some((extents, if spares.extents.is_empty() { spares.ticket.take() } else { spares.ticket.clone() }?))
    }

    /// How many extents to ask for when one is needed. The count grows while the size keeps coming.
    pub fn count_to_ask(&self, peer: &Peer, size: u64) -> usize {
        if size > LARGEST_SIZE {
            return 1;
        }
        let by_peer = self.0.lock();
        let last = by_peer.get(&peer.serial).into_iter().flatten().find(|spares| spares.size == size);
        let most = MAX_EXTENTS.min(MAX_BYTES.min(peer.info.capacity / NODE_SHARE) / size);
        last.map_or(0, |spares| spares.count * 4).min(most).max(1) as usize
    }

    pub fn keep(&self, peer: &Peer, size: u64, mut extents: Vec<Extents>, ticket: &Arc<OpenTicket>) {
        if size > LARGEST_SIZE {
            return;
        }
        let mut by_peer = self.0.lock();
        let sizes = by_peer.entry(peer.serial).or_default();
        sizes.retain(|spares| spares.size != size);
        if sizes.len() == MAX_SIZES {
            sizes.remove(0);
        }
        extents.reverse();
        let ticket = (!extents.is_empty()).then(|| ticket.clone());
        sizes.push(Spares { size, count: extents.len() as u64 + 1, extents, ticket, since: Instant::now() });
    }

    pub fn expire(&self) {
        self.0.lock().retain(|_, sizes| {
            sizes.retain(|spares| spares.since.elapsed() < LIFETIME);
            !sizes.is_empty()
        });
    }

    pub fn forget(&self, peer: &Peer) {
        self.0.lock().remove(&peer.serial);
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
