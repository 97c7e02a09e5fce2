//! Chooses what to evict from a node: the least recently used keys among a sample of its slots.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{
    Entry, Millis, NodeId, Pin,
    allocator::ALIGNMENT,
    catalog::{Catalog, Command},
    holds::Holds,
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

/// What protects keys at the moment of one choice.
#[derive(Debug, Clone, Copy)]
pub struct Protection<'a> {
    pub now: Millis,
    /// When this master began to lead. It has seen no use from before.
    pub since: Millis,
    /// How long a soft pin outlasts its key's last use, unless its writer said.
    pub soft_pin_ttl: Millis,
    /// Whether a soft pin gives way to a put that would otherwise fail.
    pub soft_pins_yield: bool,
    pub holds: &'a Holds,
}

impl Protection<'_> {
    fn pin(&self, entry: &Entry) -> Pin {
        if !self.holds.is_empty()
            && entry.found.extents().any(|extent| self.holds.covers(extent.node, extent.id))
        {
            return Pin::Hard;
        }
        let idle = self.now.saturating_sub(entry.usage.watched_until().max(self.since));
        let in_force = entry.found.parts.iter().map(|part| match part.policy.pin {
            Pin::Soft
                if idle >= part.policy.soft_pin_ttl.map_or(self.soft_pin_ttl, |ttl| ttl.get().into()) =>
            {
                Pin::None
            }
            Pin::Soft if !self.soft_pins_yield => Pin::Hard,
            pin => pin,
        });
        in_force.max().unwrap_or_default()
    }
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
pub struct Victims(Vec<Entry>);

impl Victims {
    pub fn command(&self) -> Command {
        Command::Evict(self.0.iter().map(|entry| (entry.to_key(), entry.found.version)).collect())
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

/// A key or a group, which is as well protected and as recent as the best of its members.
#[derive(Default)]
struct Unit {
    pin: Pin,
    last_use: u64,
    lease_end: Millis,
    condemned: bool,
    bytes: u64,
}

fn bytes_on(entry: &Entry, node: NodeId) -> u64 {
    let here = entry.found.extents().filter(|extent| extent.node == node);
    here.map(|extent| extent.len.next_multiple_of(ALIGNMENT)).sum()
}

pub fn choose(
    catalog: &Catalog,
    node: NodeId,
    need: Need,
    protection: Protection<'_>,
    hand: &mut Hand,
) -> Choice {
    let (mut candidates, now) = (Vec::new(), protection.now);
    let (mut counted_keys, mut counted_groups) = (BTreeSet::new(), BTreeSet::new());
    let (mut unpinned, mut evictable, mut evictable_soon) = (0, 0, 0);
    let mut slots = catalog.entries_on(node, hand.slot);
    let slot_count = catalog.slot_count(node);
    for (slot, entry) in slots.by_ref().take(MAX_SLOTS_VISITED) {
        hand.slot = slot + 1;
        hand.fruitless += 1;
        let Some(entry) = entry else { continue };
        let counted = match entry.found.group() {
            Some(group) => !counted_groups.insert(group),
            None => entry.found.extents().nth(1).is_some() && !counted_keys.insert(entry.found.version),
        };
        if counted {
            continue;
        }
        let unit = catalog.with_its_group(entry).fold(Unit::default(), |unit, member| Unit {
            pin: unit.pin.max(protection.pin(member)),
            last_use: unit.last_use.max(member.usage.last_use()),
            lease_end: unit.lease_end.max(member.usage.lease_end()),
            condemned: unit.condemned || member.usage.is_condemned(),
            bytes: unit.bytes + bytes_on(member, node),
        });
        if unit.pin == Pin::Hard || unit.lease_end > now + LEASE_PATIENCE {
            continue;
        }
        if unit.lease_end > now || unit.condemned {
            evictable_soon += unit.bytes;
            continue;
        }
        evictable += unit.bytes;
        unpinned += if unit.pin == Pin::None { unit.bytes } else { 0 };
        candidates.push((unit.pin, unit.last_use, entry));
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
    candidates.sort_unstable_by_key(|(pin, last_use, _)| (*pin, *last_use));
    let (mut victims, mut freed, mut key_bytes) = (Vec::new(), 0, 0);
    for (pin, _, entry) in candidates {
        let goal = if pin == Pin::None { need.wanted.max(need.required) } else { need.required };
        if freed >= goal || victims.len() >= MAX_REQUEST_KEYS {
            break;
        }
        for member in catalog.with_its_group(entry) {
            if key_bytes < REQUEST_BYTES_TARGET && member.usage.condemn(now) {
                victims.push(member.clone());
                freed += bytes_on(member, node);
                key_bytes += member.key().len();
            }
        }
    }
    if victims.is_empty() { Choice::Later } else { Choice::Evict(Victims(victims)) }
}
