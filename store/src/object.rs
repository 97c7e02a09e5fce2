use std::{collections::BTreeMap, num::NonZero, sync::Arc};

use serde::{Deserialize, Serialize};
use shardwell_tensor::{Selection, TensorMeta, assemble};
use smallvec::SmallVec;

use crate::{
    AllocationId, GroupId, NodeId,
    allocator::ALIGNMENT,
    limits::{MAX_KEY_EXTENTS, MAX_NAME_BYTES, MAX_OBJECT_BYTES, MAX_REPLICAS, MAX_SLOTS},
};

/// What a node tells the cluster about itself.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeInfo {
    /// What writers call it when they prefer it.
    pub name: String,
    pub address: String,
    /// Equal for processes that can share memory: the kernel's boot id, a slash, and the network namespace.
    pub host: String,
    /// Replicas go to different domains where there are enough.
    pub domain: String,
    /// The abstract Unix socket that hands out the node's memory.
    pub socket: Option<String>,
    pub capacity: u64,
    /// How many RDMA ports it serves on.
    pub nics: u8,
    pub medium: Medium,
    /// Equal for the nodes of one process, which die together.
    pub process: u64,
}

/// What a node lends. It is a stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Medium {
    Dram,
    Gpu,
    /// Takes only what its process's memory gives up.
    Disk,
}

/// The unit of a disk's reads, writes and checksums. It is part of the stored format.
pub const DISK_PAGE: u64 = 4096;

impl Medium {
    pub fn name(self) -> &'static str {
        match self {
            Self::Dram => "dram",
            Self::Gpu => "gpu",
            Self::Disk => "disk",
        }
    }

    /// Extents start at multiples of this.
    pub fn grain(self) -> u64 {
        if self == Self::Disk { DISK_PAGE } else { ALIGNMENT }
    }
}

impl NodeInfo {
    /// Equal for nodes under one kernel, in whatever containers, if they can tell.
    pub fn machine(&self) -> Option<&str> {
        self.host.split('/').next().filter(|boot| !boot.is_empty())
    }

    pub fn check(&self) -> Result<(), String> {
        let mut texts = [&self.name, &self.address, &self.host, &self.domain].into_iter().chain(&self.socket);
        if texts.any(|text| text.len() > MAX_NAME_BYTES) {
            return Err(format!("a node's name, address and domain are limited to {MAX_NAME_BYTES} bytes"));
        }
        if !(1..=MAX_OBJECT_BYTES).contains(&self.capacity) {
            return Err(format!("a node's memory or disk must have between 1 and {MAX_OBJECT_BYTES} bytes"));
        }
        Ok(())
    }
}

/// A contiguous piece of a node's memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub node: NodeId,
    pub id: AllocationId,
    pub offset: u64,
    pub len: u64,
}

pub type Extents = SmallVec<[Extent; 1]>;

/// How firmly an object resists eviction.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Pin {
    /// Evicted when it is among the least worth keeping.
    #[default]
    None,
    /// Evicted only when a put would otherwise fail, until it has long been unused.
    Soft,
    /// Never evicted.
    Hard,
}

/// What the writer asked for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub replicas: u8,
    pub pin: Pin,
    /// Whether the object joins other shards under its key.
    pub shard: bool,
    /// In milliseconds. `None` leaves it to the master.
    pub soft_pin_ttl: Option<NonZero<u32>>,
    /// The keys of a group share their leases and pins, and are evicted together.
    pub group: Option<GroupId>,
}

impl Policy {
    pub(crate) fn keep_firmer_pin(&mut self, kept: Self) {
        if kept.pin > self.pin {
            (self.pin, self.soft_pin_ttl) = (kept.pin, kept.soft_pin_ttl);
        }
    }
}

/// Immutable bytes and where their copies lie.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Object {
    pub size: u64,
    pub policy: Policy,
    pub tensor: Option<Arc<TensorMeta>>,
    /// One replica after another; the lengths within each add up to `size`. An empty object has none.
    pub extents: Extents,
}

impl Object {
    /// The first version of the protocol and of the log that can describe it.
    pub fn first_version(&self) -> u16 {
        self.tensor.as_ref().map_or(1, |tensor| tensor.dtype.first_version())
    }

    pub fn replicas(&self) -> impl Iterator<Item = &[Extent]> {
        let mut filled = 0;
        self.extents.split_inclusive(move |extent| {
            filled = (filled + extent.len) % self.size;
            filled == 0
        })
    }

    /// The object without replicas on departed nodes, or `None` if no copy is left.
    pub(crate) fn surviving(&self, is_member: impl Fn(NodeId) -> bool) -> Option<Object> {
        let whole = self.replicas().filter(|replica| replica.iter().all(|extent| is_member(extent.node)));
        let extents: Extents = whole.flatten().copied().collect();
        (self.size == 0 || !extents.is_empty()).then(|| Object {
            extents,
            tensor: self.tensor.clone(),
            ..*self
        })
    }

    /// Takes the replicas of an object with the same bytes as further ones, while there is room for them.
    pub fn add_replicas_of(&mut self, same: &Object) {
        if same.size == self.size && self.replicas().count() < MAX_REPLICAS.into() {
            self.extents.extend_from_slice(&same.extents);
        }
    }

    /// What it counts for against a quota.
    pub(crate) fn charge(&self) -> u64 {
        self.size * u64::from(self.policy.replicas)
    }

    pub(crate) fn want_one_replica_fewer(&mut self) {
        self.policy.replicas = (self.policy.replicas - 1).max(1);
    }

    /// Whether an object that came from elsewhere keeps the rules that the rest of the code relies on.
    pub fn is_well_formed(&self) -> bool {
        let (mut filled, mut replicas) = (0, 0);
        let bounded = self.size <= MAX_OBJECT_BYTES && self.extents.len() <= MAX_KEY_EXTENTS;
        let tiles = |extent: &Extent| {
            let fits = (1..=self.size - filled).contains(&extent.len) && extent.offset <= MAX_OBJECT_BYTES;
            if fits {
                filled = (filled + extent.len) % self.size;
                replicas += usize::from(filled == 0);
            }
            fits && extent.id.slot() < MAX_SLOTS
        };
        bounded
            && self.extents.iter().all(tiles)
            && filled == 0
            && (self.size == 0 || (1..=MAX_REPLICAS.into()).contains(&replicas))
            && (1..=MAX_REPLICAS).contains(&self.policy.replicas)
            && self.tensor.as_ref().map_or(!self.policy.shard, |meta| meta.validate(self.size).is_ok())
    }

    /// An upper estimate of its encoded size.
    pub fn encoded_len(&self) -> usize {
        let tensor = self.tensor.as_ref().map_or(0, |meta| 100 + 27 * meta.shape.len());
        48 + 36 * self.extents.len() + tensor
    }
}

/// Versions count pages of this size, so that they can serve as addresses.
pub(crate) const ADDRESS_PAGE: u64 = 4096;

/// What a lookup says about a key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Found {
    /// Changes whenever the bytes do, and is never used again.
    pub version: u64,
    /// One object, or the shards of one tensor.
    pub parts: SmallVec<[Object; 1]>,
}

impl Found {
    /// A key that a staged write has reserved: it has a size, and no replica yet.
    pub(crate) fn staged(version: u64, size: u64) -> Self {
        Self {
            version,
            parts: [Object { size, policy: Policy::default(), tensor: None, extents: Extents::new() }].into(),
        }
    }

    /// A key whose only copies are on nodes that are away. Like a staged one it has no replica to offer.
    pub(crate) fn away() -> Self {
        Self::staged(0, 0)
    }

    pub fn is_away(&self) -> bool {
        self.is_staged() && self.version == 0
    }

    pub(crate) fn charge(&self) -> u64 {
        self.parts.iter().map(Object::charge).sum()
    }

    pub(crate) fn is_hard_pinned(&self) -> bool {
        self.parts.iter().any(|part| part.policy.pin == Pin::Hard)
    }

    /// The same version with other parts, unless there are none.
    pub(crate) fn with_parts(&self, parts: impl Iterator<Item = Object>) -> Option<Self> {
        Some(Self { version: self.version, parts: parts.collect() }).filter(|found| !found.parts.is_empty())
    }

    pub fn is_staged(&self) -> bool {
        matches!(&self.parts[..], [only] if only.policy.replicas == 0)
    }

    /// Whether `parts` are shards that were written one by one.
    pub fn is_sharded(&self) -> bool {
        self.parts[0].policy.shard
    }

    pub fn is_well_formed(&self) -> bool {
        !self.parts.is_empty() && self.parts.iter().all(Object::is_well_formed)
    }

    pub fn group(&self) -> Option<GroupId> {
        self.parts[0].policy.group
    }

    /// Where a version's bytes begin in a space that all clients agree on. It is above 0, and the bytes end
    /// below 2^63. An address comes round again only after 4 EiB have been written.
    pub fn address(version: u64) -> u64 {
        (version % ((1 << 62) / ADDRESS_PAGE) + 1) * ADDRESS_PAGE
    }

    pub fn extents(&self) -> impl Iterator<Item = &Extent> {
        self.parts.iter().flat_map(|part| &part.extents)
    }

    /// Whether a whole value can be read: always for one object, and for shards once they cover a tensor.
    pub fn is_complete(&self) -> bool {
        if !self.is_sharded() {
            return !self.is_staged();
        }
        let mut scopes = BTreeMap::<_, Vec<&TensorMeta>>::new();
        for shard in self.parts.iter().filter_map(|part| part.tensor.as_deref()) {
            scopes.entry(shard.sorted_scope()).or_default().push(shard);
        }
        scopes.iter().any(|(scope, shards)| assemble(shards, &Selection::shard(scope)).is_ok())
    }
}
