//! The few nodes of a large cluster that a client writes to for a while. Placing a key then costs the same at any size of
//! cluster, and a run of puts finds its connections open and its spare extents ready.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use shardwell_store::{
    NodeId,
    placement::{self, SHORTLIST, headroom},
};
use tokio::time::Instant;

use crate::{
    Env,
    cluster::{Peer, Peers},
};

/// By then other nodes may be the better ones.
const LIFETIME: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Shortlist(Mutex<Option<Drawn>>);

struct Drawn {
    /// The map that it was drawn from. A strong reference would keep a departed node's memory mapped.
    from: Weak<std::collections::BTreeMap<NodeId, Arc<Peer>>>,
    nodes: Vec<NodeId>,
    preferred: Vec<String>,
    /// The bytes that may still be written.
    room: u64,
    until: Instant,
}

impl Shortlist {
    /// The nodes for a write of `bytes`, among `all`.
    pub fn take(&self, all: Peers, preferred: &[String], bytes: u64, env: &Env) -> Peers {
        if all.len() <= 2 * SHORTLIST {
            return all;
        }
        let mut drawn = self.0.lock();
        drawn.take_if(|drawn| {
            let is_current = drawn.from.as_ptr() == Arc::as_ptr(&all) && Instant::now() < drawn.until;
            !is_current || drawn.room < bytes || drawn.preferred != preferred
        });
        let drawn = drawn.get_or_insert_with(|| {
            let writable: Vec<_> = all.values().filter(|peer| peer.takes_writes()).collect();
            let candidates: Vec<_> = writable.iter().map(|peer| peer.candidate()).collect();
            let chosen = placement::shortlist(&candidates, preferred, bytes, env.random());
            Drawn {
                from: Arc::downgrade(&all),
                nodes: chosen.iter().map(|position| writable[*position].id).collect(),
                preferred: preferred.into(),
                room: chosen.iter().map(|position| headroom(candidates[*position].capacity)).sum(),
                until: Instant::now() + LIFETIME,
            }
        });
        drawn.room = drawn.room.saturating_sub(bytes);
        Arc::new(drawn.nodes.iter().map(|id| (*id, all[id].clone())).collect())
    }
}
