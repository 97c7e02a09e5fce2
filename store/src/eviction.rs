//! Chooses what to evict from a node: the least recently used keys among a sample of its slots.

use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    Entry, Millis, NodeId, Pin,
    allocator::ALIGNMENT,
    catalog::{Catalog, Command},
    limits::{MAX_REQUEST_KEYS, REQUEST_BYTES_TARGET},
};

/// On a node with no more keys than this, the choice is exact.
const SAMPLE: usize = 16_384;
/// Bounds the time for which one choice holds the catalog.
const MAX_SLOTS_VISITED: usize = 1 << 17;
/// A put waits for leases that end this soon, and is refused rather than wait for longer ones.
const LEASE_PATIENCE: Millis = 1000;

/// The bytes that a node wants freed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Need {
    /// What a waiting put lacks. Freeing less would not help it.
    pub required: u64,
    /// What would also restore the node's headroom. Soft pins are not given up for it.
    pub wanted: u64,
}

/// The free bytes that a node tries to keep, so that most puts need not wait.
pub fn headroom(capacity: u64) -> u64 {
    capacity / 50
}

#[derive(Debug)]
pub enum Choice {
    Evict(Victims),
    /// Nothing now, but asking again soon may help.
    Later,
    /// Pins and leases hold all but this many bytes.
    Impossible {
        evictable: u64,
    },
}

/// Keys reserved for eviction. None of them can be leased until this is dropped.
#[derive(Debug)]
pub struct Victims(Vec<Arc<Entry>>);

impl Victims {
    pub fn command(&self) -> Command {
        Command::Evict(self.0.iter().map(|entry| (entry.key.clone(), entry.found.version)).collect())
    }
}

impl Drop for Victims {
    fn drop(&mut self) {
        self.0.iter().for_each(|entry| entry.usage.pardon());
    }
}

/// Where the sampling of one node goes on.
#[derive(Debug, Default)]
pub struct Hand {
    slot: u32,
    /// Slots visited in a row without finding anything to evict.
    fruitless: usize,
}

pub fn choose(catalog: &Catalog, node: NodeId, need: Need, now: Millis, hand: &mut Hand) -> Choice {
    let mut candidates = Vec::new();
    let mut counted_once = BTreeSet::new();
    let (mut unpinned, mut evictable, mut evictable_soon) = (0, 0, 0);
    let mut slots = catalog.entries_on(node, hand.slot);
    let slot_count = catalog.slot_count(node);
    for (slot, entry) in slots.by_ref().take(MAX_SLOTS_VISITED) {
        hand.slot = slot + 1;
        hand.fruitless += 1;
        let Some(entry) = entry else { continue };
        let several_extents = entry.found.extents().nth(1).is_some();
        if several_extents && !counted_once.insert(entry.found.version) {
            continue;
        }
        let pin = entry.found.pin();
        let here = entry.found.extents().filter(|extent| extent.node == node);
        let bytes: u64 = here.map(|extent| extent.len.next_multiple_of(ALIGNMENT)).sum();
        if pin == Pin::Hard || entry.usage.lease_end() > now + LEASE_PATIENCE {
            continue;
        }
        if entry.usage.lease_end() > now || entry.usage.is_condemned() {
            evictable_soon += bytes;
            continue;
        }
        evictable += bytes;
        unpinned += if pin == Pin::None { bytes } else { 0 };
        candidates.push((pin, entry.usage.last_use(), bytes, entry));
        if candidates.len() >= SAMPLE && unpinned / 8 >= need.wanted {
            break;
        }
    }
    let saw_all = slots.next().is_none();
    if candidates.is_empty() || (saw_all && evictable < need.required) {
        let hopeful = evictable + evictable_soon >= need.required.max(1) || hand.fruitless < slot_count;
        if !hopeful {
            hand.fruitless = 0;
        }
        return if hopeful {
            Choice::Later
        } else {
            Choice::Impossible { evictable: evictable + evictable_soon }
        };
    }

    hand.fruitless = 0;
    candidates.sort_unstable_by_key(|(pin, last_use, ..)| (*pin, *last_use));
    let (mut victims, mut freed, mut key_bytes) = (Vec::new(), 0, 0);
    for (pin, _, bytes, entry) in candidates {
        let goal = if pin == Pin::None { need.wanted.max(need.required) } else { need.required };
        if freed >= goal || victims.len() == MAX_REQUEST_KEYS || key_bytes >= REQUEST_BYTES_TARGET {
            break;
        }
        if entry.usage.condemn(now) {
            victims.push(entry.clone());
            freed += bytes;
            key_bytes += entry.key.as_bytes().len();
        }
    }
    if victims.is_empty() { Choice::Later } else { Choice::Evict(Victims(victims)) }
}
