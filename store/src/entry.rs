use std::{
    borrow::{Borrow, Cow},
    cmp::Ordering,
    fmt,
    hint::black_box,
    num::NonZero,
    ops::Deref,
    sync::Arc,
};

use shardwell_tensor::TensorMeta;
use smallvec::smallvec;
use triomphe::ThinArc;

use crate::{Extent, Found, GroupId, Key, Object, Pin, Policy, usage::Usage};

/// What the catalog holds under a key. Clones share it, and entries compare by key.
///
/// The key's bytes follow the rest in one allocation, which saves memory and a cache miss in every search.
#[derive(Clone)]
pub struct Entry(ThinArc<Body, u8>);

#[derive(Debug)]
pub struct Body {
    pub(crate) usage: Usage,
    version: u64,
    value: Value,
}

// With the count, the length and a key of 64 bytes, this fills one of the allocator's size classes.
const _: () = assert!(size_of::<Body>() <= 80);

#[derive(Debug)]
enum Value {
    Plain(Plain),
    General(Box<Found>),
}

/// One object in one extent and in no group, as nearly all of a cache's are.
#[derive(Debug)]
struct Plain {
    extent: Extent,
    tensor: Option<Arc<TensorMeta>>,
    soft_pin_ttl: Option<NonZero<u32>>,
    replicas: u8,
    pin: Pin,
    shard: bool,
}

impl Value {
    fn of(mut found: Found) -> Self {
        match &mut found.parts[..] {
            [
                Object {
                    policy: Policy { replicas, pin, shard, soft_pin_ttl, group: None },
                    tensor,
                    extents,
                    size,
                },
            ] if extents.len() == 1 && extents[0].len == *size => {
                let (extent, tensor, soft_pin_ttl) = (extents[0], tensor.take(), *soft_pin_ttl);
                Self::Plain(Plain {
                    extent,
                    tensor,
                    soft_pin_ttl,
                    replicas: *replicas,
                    pin: *pin,
                    shard: *shard,
                })
            }
            _ => Self::General(Box::new(found)),
        }
    }
}

impl Plain {
    fn policy(&self) -> Policy {
        let Self { replicas, pin, shard, soft_pin_ttl, .. } = *self;
        Policy { replicas, pin, shard, soft_pin_ttl, group: None }
    }
}

impl Body {
    /// The methods below say parts of the same, and cost less.
    pub fn found(&self) -> Cow<'_, Found> {
        match &self.value {
            Value::General(found) => Cow::Borrowed(found),
            Value::Plain(plain @ Plain { extent, tensor, .. }) => {
                let (policy, tensor, extents) = (plain.policy(), tensor.clone(), [*extent].into());
                let parts = smallvec![Object { size: extent.len, policy, tensor, extents }];
                Cow::Owned(Found { version: self.version, parts })
            }
        }
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn extents(&self) -> impl Iterator<Item = &Extent> {
        let (plain, parts) = self.forms();
        plain.map(|plain| &plain.extent).into_iter().chain(parts.iter().flat_map(|part| &part.extents))
    }

    /// Each part's size and policy.
    pub fn outline(&self) -> impl Iterator<Item = (u64, Policy)> {
        let (plain, parts) = self.forms();
        let plain = plain.map(|plain| (plain.extent.len, plain.policy()));
        plain.into_iter().chain(parts.iter().map(|part| (part.size, part.policy)))
    }

    pub fn part_count(&self) -> usize {
        self.forms().1.len().max(1)
    }

    pub fn group(&self) -> Option<GroupId> {
        self.forms().1.first()?.policy.group
    }

    pub fn is_complete(&self) -> bool {
        self.forms().0.is_some_and(|plain| !plain.shard) || self.found().is_complete()
    }

    pub(crate) fn charge(&self) -> u64 {
        self.outline().map(|(size, policy)| size * u64::from(policy.replicas)).sum()
    }

    pub(crate) fn is_hard_pinned(&self) -> bool {
        self.outline().any(|(_, policy)| policy.pin == Pin::Hard)
    }

    /// Exactly one of the two is there.
    fn forms(&self) -> (Option<&Plain>, &[Object]) {
        match &self.value {
            Value::Plain(plain) => (Some(plain), &[]),
            Value::General(found) => (None, &found.parts),
        }
    }
}

impl Entry {
    pub(crate) fn new(key: &[u8], found: Found, usage: Usage) -> Self {
        let body = Body { usage, version: found.version, value: Value::of(found) };
        Self(ThinArc::from_header_and_slice(body, key))
    }

    /// The same value, with other replicas.
    pub(crate) fn rearranged(&self, found: Found) -> Self {
        Self::new(self.key(), found, self.usage.inherited())
    }

    /// Reads the entry's cache lines. In a loop that does nothing else, the misses of many entries overlap.
    pub(crate) fn prefetch(&self) {
        let first_extent = self.forms().0.map(|plain| plain.extent.len);
        black_box((first_extent, self.key().last().copied()));
    }

    /// The same, for a caller that needs no key.
    pub(crate) fn prefetch_body(&self) {
        black_box((self.usage.stamp(), self.forms().0.map(|plain| plain.extent.len)));
    }

    pub fn key(&self) -> &[u8] {
        &self.0.slice
    }

    pub fn to_key(&self) -> Key {
        self.key().into()
    }

    pub(crate) fn address(&self) -> usize {
        self.0.ptr().addr()
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        self.address() == other.address()
    }
}

impl Deref for Entry {
    type Target = Body;

    fn deref(&self) -> &Body {
        &self.0.header.header
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_key().fmt(f)
    }
}

impl Borrow<[u8]> for Entry {
    fn borrow(&self) -> &[u8] {
        self.key()
    }
}

impl Ord for Entry {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key().cmp(other.key())
    }
}

impl PartialOrd for Entry {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Entry {}
