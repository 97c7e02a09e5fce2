//! Chooses what to evict: among a sample of keys, those that are least worth keeping.

pub(crate) mod history;
mod protection;
pub(crate) mod ranking;
mod sampling;
mod scope;
pub(crate) mod stamp;
mod survival;

use std::collections::BTreeSet;

pub use protection::Protection;
use sampling::{Candidate, Rank, ascending, prefetching};
pub use scope::Scope;
use serde::{Deserialize, Serialize};

use crate::{
    Entry, Key, Millis, NodeId, Pin,
    catalog::{Catalog, Command, Outcome, Victim},
    limits::{MAX_REQUEST_KEYS, REQUEST_BYTES_TARGET},
    repair::Job,
};

/// With no more keys than this, the choice is exact.
const SAMPLE: usize = 16_384;
/// One choice takes at most one part in this many of its sample, unless that is everything.
const SELECTIVITY: u64 = 8;
/// Bounds the time for which one choice holds the catalog.
const MAX_VISITED: usize = 1 << 17;
/// A put waits for leases that end this soon, and is refused rather than wait for longer ones.
const LEASE_PATIENCE: Millis = 1000;
/// The next victims are written to disk ahead of need and together: an eighth of the memory, up to this.
const WRITE_AHEAD: u64 = 64 << 20;
/// The keys that one command lists. A choice closes at half of this.
const MAX_LISTED_BYTES: usize = 2 * REQUEST_BYTES_TARGET;
const MAX_SAVED_BYTES: u64 = 4 * WRITE_AHEAD;

/// Which keys go first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Eviction {
    /// Those with the fewest hits to expect for the time that they would stay, as learned from the workload.
    #[default]
    Adaptive,
    /// The least recently used.
    Lru,
    /// None. The least recently used still move between a node's memory and its disk.
    Off,
}

/// How much is to be freed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Need {
    /// What a waiting put lacks. Freeing less would not help it.
    pub required: u64,
    /// What would also restore the headroom. Soft pins are not given up for it.
    pub wanted: u64,
    /// The disk that must have a copy of each victim first.
    pub disk: Option<NodeId>,
}

#[derive(Debug)]
pub enum Choice {
    Evict(Victims),
    /// Nothing now, but asking again soon may help.
    Later,
    /// Pins and leases hold all but this much.
    Impossible {
        evictable: u64,
    },
}

/// Keys reserved for eviction. None of them can be leased until this is [released](Self::release) or dropped.
#[derive(Debug, Default)]
pub struct Victims(Vec<(Entry, Option<NodeId>)>);

impl Victims {
    /// In the order of the command.
    pub fn stay_in_another_tier(&self) -> impl Iterator<Item = bool> {
        self.0.iter().map(|(_, only_on)| only_on.is_some())
    }

    /// Victims that are too many to list are one group. At cluster version 1 only its first keys go.
    pub fn command(&self, cluster_version: u16) -> Command {
        let mut encoded = 0;
        let listed = self.0.iter().take_while(|(entry, _)| {
            encoded += entry.key().len();
            encoded <= MAX_LISTED_BYTES
        });
        let victim = |(entry, only_on): &(Entry, _)| Victim {
            key: entry.to_key(),
            version: entry.version(),
            only_on: *only_on,
        };
        let listed: Vec<_> = listed.map(victim).collect();
        match self.0.get(listed.len()).and_then(|(entry, only_on)| Some((entry.group()?, *only_on))) {
            Some((group, only_on)) if cluster_version >= 2 => {
                let newest = self.0.iter().map(|(entry, _)| entry.version()).max().unwrap_or(0);
                Command::EvictGroup { group, newest, only_on }
            }
            _ => Command::Evict(listed),
        }
    }

    /// Forgets those that the command has removed whole, since nothing is left of their reservations.
    pub fn forget_removed(&mut self, outcomes: &[Outcome]) {
        let mut outcomes = outcomes.iter();
        // A group that goes by its id has its outcomes in another order.
        self.0.retain(|(entry, only_on)| {
            outcomes.next() != Some(&Outcome::Done) || only_on.is_some() || entry.group().is_some()
        });
    }

    /// Ends the reservations. A key whose replicas changed meanwhile has a new entry, which took its reservation over.
    pub fn release(&mut self, catalog: &Catalog) {
        for (victim, _) in self.0.drain(..) {
            let current = catalog.entry(victim.key()).filter(|entry| entry.version() == victim.version());
            current.into_iter().for_each(|entry| entry.usage.pardon());
        }
    }
}

impl Drop for Victims {
    fn drop(&mut self) {
        self.0.iter().for_each(|(entry, _)| entry.usage.pardon());
    }
}

/// Where the sampling of one scope goes on.
#[derive(Debug, Default)]
pub struct Hand {
    slot: u32,
    after: Option<Key>,
    /// Places visited in a row without finding anything to evict.
    fruitless: usize,
}

/// Of a namespace with a quota: 0 beyond it, and within it the higher, the more of it is free.
pub(crate) fn shelter(used: u64, quota: u64) -> u8 {
    const STEPS: u128 = 32;
    quota.checked_sub(used).map_or(0, |free| 1 + (u128::from(free) * STEPS / u128::from(quota.max(1))) as u8)
}

/// A key or a group, which is as well protected and as valuable as the best of its members.
#[derive(Default)]
struct Unit {
    rank: Rank,
    lease_end: Millis,
    condemned: bool,
    weight: u64,
}

/// One request for room.
#[derive(Clone, Copy)]
pub struct Chooser<'a> {
    pub catalog: &'a Catalog,
    pub policy: Eviction,
    pub protection: Protection<'a>,
    pub scope: &'a Scope,
    pub need: Need,
}

impl<'a> Chooser<'a> {
    /// The choice, and what the need's disk should copy so that it can be evicted next.
    pub fn choose(self, hand: &mut Hand) -> (Choice, Vec<Job>) {
        let mut candidates = match self.sample(hand) {
            Ok(candidates) => candidates,
            Err(choice) => return (choice, Vec::new()),
        };
        let Need { required, wanted, .. } = self.need;
        let goal = |rank: Rank, wanted: u64| match rank {
            Rank { pin: Pin::None, shelter: 0, .. } => wanted.max(required),
            Rank { pin: Pin::None, .. } if required > 0 => self.need.wanted.max(required),
            _ => required,
        };
        let (mut victims, mut saves, reach) = (Victims::default(), Vec::new(), self.reach());
        let (mut passed, mut freed, mut unsaved, mut encoded) = (0, 0, 0, 0);
        for Candidate { rank, weight, entry } in ascending(&mut candidates) {
            if passed >= goal(rank, reach) || encoded >= REQUEST_BYTES_TARGET {
                break;
            }
            passed += weight;
            let jobs: Vec<_> =
                self.catalog.with_its_group(entry).flat_map(|member| self.saves(member)).collect();
            if jobs.is_empty() && freed < goal(rank, wanted) && victims.0.len() < MAX_REQUEST_KEYS {
                freed += self.condemn(entry, &mut victims, &mut encoded);
            }
            if victims.0.len() >= MAX_REQUEST_KEYS && self.need.disk.is_none() {
                break;
            }
            for job in jobs {
                if unsaved < MAX_SAVED_BYTES
                    && saves.len() < MAX_REQUEST_KEYS
                    && encoded < REQUEST_BYTES_TARGET
                {
                    unsaved += job.source.size;
                    encoded += job.key.as_bytes().len() + job.source.encoded_len();
                    saves.push(job);
                }
            }
        }
        // While there are victims enough, waiting makes for larger writes.
        if freed >= wanted.max(required)
            && unsaved < reach.min(MAX_SAVED_BYTES) / 2
            && saves.len() < MAX_REQUEST_KEYS
        {
            saves.clear();
        }
        (if victims.0.is_empty() { Choice::Later } else { Choice::Evict(victims) }, saves)
    }

    /// How far down the order this choice looks.
    fn reach(self) -> u64 {
        let ahead = self.need.disk.and(self.node()).and_then(|node| self.catalog.info(node));
        self.need.wanted.max(ahead.map_or(0, |info| WRITE_AHEAD.min(info.capacity / SELECTIVITY)))
    }

    fn node(self) -> Option<NodeId> {
        if let Scope::Node(node) = self.scope { Some(*node) } else { None }
    }

    fn weight(self, entry: &Entry) -> u64 {
        match self.scope {
            Scope::Node(node) => {
                let grain = self.catalog.info(*node).map_or(1, |info| info.medium.grain());
                let here = entry.extents().filter(|extent| extent.node == *node);
                here.map(|extent| extent.len.next_multiple_of(grain)).sum()
            }
            Scope::Namespace(_) => entry.charge(),
            Scope::Keys => 1,
        }
    }

    fn sample(self, hand: &mut Hand) -> Result<Vec<Candidate<'a>>, Choice> {
        let (catalog, now, reach) = (self.catalog, self.protection.now, self.reach());
        let ranking =
            (self.policy == Eviction::Adaptive).then(|| catalog.history.ranking(catalog.key_count()));
        let (tick, shelters) = (catalog.history.now(), !matches!(self.scope, Scope::Namespace(_)));
        let add = |unit: Unit, member: &Entry| {
            let stamp = member.usage.stamp();
            let rank = Rank {
                pin: unit.rank.pin.max(self.protection.pin(member)),
                shelter: if shelters { catalog.shelter(member.key()) } else { 0 },
                worth: unit.rank.worth.max(ranking.as_ref().map_or(0, |ranking| ranking.worth(stamp, tick))),
                last_use: unit.rank.last_use.max(stamp.moment()),
            };
            Unit {
                rank,
                lease_end: unit.lease_end.max(member.usage.lease_end()),
                condemned: unit.condemned || member.usage.is_condemned(),
                weight: unit.weight + self.weight(member),
            }
        };

        let after = hand.after.take();
        let (place_count, places): (_, Box<dyn Iterator<Item = _>>) = match self.scope {
            Scope::Node(node) => (catalog.slot_count(*node), Box::new(catalog.entries_on(*node, hand.slot))),
            Scope::Namespace(namespace) => (
                catalog.account(namespace).keys as usize,
                Box::new(catalog.entries_in(Some(namespace), after.as_ref()).map(|entry| (0, Some(entry)))),
            ),
            Scope::Keys => (
                catalog.key_count() as usize,
                Box::new(catalog.entries_in(None, after.as_ref()).map(|entry| (0, Some(entry)))),
            ),
        };
        let mut places = prefetching(places);
        let (mut candidates, mut counted_keys, mut counted_groups) =
            (Vec::new(), BTreeSet::new(), BTreeSet::new());
        let (mut exposed, mut evictable, mut evictable_soon, mut last) = ((0, 0), 0, 0, None);
        for (slot, entry) in places.by_ref().take(MAX_VISITED) {
            (hand.slot, hand.fruitless, last) = (slot + 1, hand.fruitless + 1, entry);
            let Some(entry) = entry else { continue };
            let counted = match entry.group() {
                Some(group) => !counted_groups.insert(group),
                None => entry.extents().nth(1).is_some() && !counted_keys.insert(entry.version()),
            };
            if counted {
                continue;
            }
            let Unit { mut rank, lease_end, condemned, weight } = match entry.group() {
                None => add(Unit::default(), entry),
                Some(_) => catalog.with_its_group(entry).fold(Unit::default(), add),
            };
            if rank.pin > Pin::None && self.is_only_cached(entry) {
                rank.pin = Pin::None;
            }
            if rank.pin == Pin::Hard || lease_end > now + LEASE_PATIENCE || weight == 0 {
                continue;
            }
            if self.policy == Eviction::Off
                && !catalog.with_its_group(entry).all(|member| self.would_live_on(member))
            {
                continue;
            }
            if lease_end > now || condemned {
                evictable_soon += weight;
                continue;
            }
            evictable += weight;
            candidates.push(Candidate { rank, weight, entry });
            if (rank.pin, rank.shelter) == (Pin::None, 0) {
                exposed = (exposed.0 + 1, exposed.1 + weight);
            }
            let plenty =
                exposed.0 / SELECTIVITY >= MAX_REQUEST_KEYS as u64 || exposed.1 / SELECTIVITY >= reach;
            if candidates.len() >= SAMPLE && plenty {
                break;
            }
        }
        hand.after = last.map(Entry::to_key);

        let (saw_all, within_reach) = (places.next().is_none(), evictable + evictable_soon);
        let lacking = candidates.is_empty() || (saw_all && evictable < self.need.required);
        if lacking && (within_reach >= self.need.required.max(1) || hand.fruitless < place_count) {
            return Err(Choice::Later);
        }
        hand.fruitless = 0;
        if lacking { Err(Choice::Impossible { evictable: within_reach }) } else { Ok(candidates) }
    }

    /// The copies that a key lacks on the need's disk.
    fn saves(self, entry: &'a Entry) -> impl Iterator<Item = Job> {
        let disk = self.need.disk.filter(|disk| self.catalog.is_serving(*disk));
        let route = disk.and_then(|disk| Some((self.node()?, disk, self.catalog.info(disk)?.capacity)));
        let parts = route.into_iter().flat_map(|_| entry.found().into_owned().parts);
        parts.filter_map(move |part| {
            let (node, disk, capacity) =
                route.filter(|(node, ..)| self.catalog.without_cached(&part, *node).is_none())?;
            let replica = part.replicas().find(|replica| replica.iter().all(|extent| extent.node == node))?;
            (part.size <= capacity && part.extents.iter().all(|extent| extent.node != disk))
                .then(|| Job::change_tier(entry.to_key(), &part, replica))
        })
    }

    /// Whether all that a unit has on the scope's node is cached replicas, which no pin protects.
    fn is_only_cached(self, entry: &Entry) -> bool {
        let is_cached = |member: &Entry, node| {
            self.catalog.is_only_cached_on(member, node) && !self.protection.is_held(member)
        };
        self.node()
            .is_some_and(|node| self.catalog.with_its_group(entry).all(|member| is_cached(member, node)))
    }

    /// Whether a key has a copy in another tier than the scope's, or can be given one.
    fn would_live_on(self, entry: &'a Entry) -> bool {
        self.node().is_some_and(|node| self.catalog.shed(entry, node).is_some())
            || self.saves(entry).next().is_some()
    }

    /// Reserves a unit, and returns its weight. If all of it lives on in another tier, only its copies here go.
    fn condemn(self, entry: &Entry, victims: &mut Victims, encoded: &mut usize) -> u64 {
        if entry.group().is_none() && entry.extents().nth(1).is_none() && self.policy != Eviction::Off {
            // Nearly all victims are like this, and no key alone exceeds what a command lists.
            let is_reserved = entry.usage.condemn(self.protection.now);
            victims.0.extend(is_reserved.then(|| (entry.clone(), None)));
            *encoded += if is_reserved { entry.key().len() } else { 0 };
            return if is_reserved { self.weight(entry) } else { 0 };
        }
        let members = || self.catalog.with_its_group(entry);
        let here = || members().filter(|member| self.weight(member) > 0);
        let lives_on = |member: &Entry, node| {
            member.extents().nth(1).is_some() && self.catalog.shed(member, node).is_some()
        };
        let only_on = self.node().filter(|node| here().all(|member| lives_on(member, *node)));
        if self.policy == Eviction::Off && only_on.is_none() {
            return 0;
        }
        let going = || members().filter(|member| only_on.is_none() || self.weight(member) > 0);
        let key_bytes: usize = going().map(|member| member.key().len()).sum();
        if !victims.0.is_empty() && *encoded + key_bytes > MAX_LISTED_BYTES {
            // It goes first, and alone, in the next choice.
            *encoded = MAX_LISTED_BYTES;
            return 0;
        }
        let reserved = going().take_while(|member| member.usage.condemn(self.protection.now));
        let mut unit = Victims(reserved.map(|member| (member.clone(), only_on)).collect());
        if unit.0.len() < going().count() {
            // A member has just been leased, so all stay.
            return 0;
        }
        *encoded += key_bytes;
        victims.0.append(&mut unit.0);
        going().map(|member| self.weight(member)).sum()
    }
}
