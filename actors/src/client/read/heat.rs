//! Finds the objects that this client keeps fetching over the network, and a node for a cached replica of each.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use shardwell_store::{
    AllocationId, Extent, Key, Medium, NodeId, Object, Policy,
    catalog::{CACHING_STOPS_AT, Purpose},
    placement::headroom,
    repair::{CACHE_SHARE, Job},
};
use tokio::time::Instant;

use super::promote::Promotion;
use crate::{
    cluster::{Peer, Peers},
    data::Connection,
};

/// An object is hot once it has been fetched this many times over within the window. It is offered again at each power of this.
const HOT_READS: u64 = 4;
const WINDOW: Duration = Duration::from_secs(30);
const MAX_COUNTED: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Heat(Mutex<Option<Window>>);

struct Window {
    /// By each object's first extent.
    fetched: BTreeMap<(AllocationId, NodeId), u64>,
    until: Instant,
}

impl Heat {
    /// Counts a read of `bytes` from `replica`, and says whether that has made the object hot.
    pub fn count(
        &self,
        connection: &Connection,
        peers: &Peers,
        object: &Object,
        replica: &[Extent],
        bytes: u64,
    ) -> bool {
        let holder = |extent: &Extent| peers.get(&extent.node);
        let is_far = replica
            .first()
            .and_then(holder)
            .is_some_and(|peer| !peer.is_near() && peer.info.medium != Medium::Disk);
        // Without memory on this host, a further replica helps only if the others cannot keep up.
        let is_crowded = || {
            object
                .extents
                .iter()
                .filter_map(holder)
                .all(|peer| peer.is_busy() || peer.info.medium == Medium::Disk)
        };
        if !is_far || !(connection.view.has_near_memory() || is_crowded()) {
            return false;
        }
        let (mut window, now) = (self.0.lock(), Instant::now());
        window.take_if(|window| now >= window.until || window.fetched.len() >= MAX_COUNTED);
        let window = window.get_or_insert_with(|| Window { fetched: BTreeMap::new(), until: now + WINDOW });
        let fetched = window.fetched.entry((object.extents[0].id, object.extents[0].node)).or_default();
        let level = |fetched: u64| (fetched / object.size).max(1).ilog(HOT_READS);
        let before = std::mem::replace(fetched, fetched.saturating_add(bytes));
        level(*fetched) > level(before)
    }
}

/// Prefers a node on this host. The replica is worth an eviction only where a new object would cause one too.
pub(super) fn plan_caching(
    connection: &Connection,
    key: &Key,
    object: &Object,
    peers: &Peers,
) -> Option<Promotion> {
    let memory = || peers.values().filter(|peer| peer.info.medium == Medium::Dram && peer.takes_writes());
    let evict = !memory().any(|peer| peer.candidate().has_room_for(object.size));
    let will_do = |peer: &Peer| {
        !peer.is_suspect()
            && (if connection.view.has_near_memory() { peer.is_near() } else { !peer.is_busy() })
            && object.size <= peer.info.capacity / CACHE_SHARE
            && (evict || peer.candidate().free >= object.size + headroom(peer.info.capacity))
            && object.extents.iter().all(|extent| extent.node != peer.id)
    };
    // All readers that have the same choice make the same one, so that they share a replica.
    let lot = |peer: &Peer| (peer.id.0 ^ object.extents[0].id.0).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let node = memory().filter(|peer| will_do(peer)).max_by_key(|peer| lot(peer))?.id;
    let source = Object { tensor: None, policy: Policy { shard: false, ..object.policy }, ..object.clone() };
    let key = connection.catalog.namespace().add_namespace(key.clone());
    (object.replicas().count() < CACHING_STOPS_AT)
        .then_some((node, Job { key, source, evict, purpose: Purpose::Cache }))
}
