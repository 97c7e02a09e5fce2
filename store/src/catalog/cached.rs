//! Cached replicas: further copies of a hot object, near its readers.
//!
//! Nothing marks them. A replica is cached if those before it are as many as its writer asked for. So it counts against no
//! quota, no pin protects it, and it takes the place of one that is lost.

use super::{Catalog, Outcome};
use crate::{Entry, Extent, Medium, NodeId, Object, limits::MAX_REPLICAS};

/// No cached replica is added to this many, which leaves room for repairs and for copies on disks.
pub const CACHING_STOPS_AT: usize = MAX_REPLICAS as usize * 3 / 4;

impl Catalog {
    /// The object without its replica on a node, if that one is cached.
    pub(crate) fn without_cached(&self, object: &Object, node: NodeId) -> Option<Object> {
        let position = object.extents.iter().position(|extent| extent.node == node)?;
        // A log of version 1 must replay as it did.
        let info = self.info(node).filter(|_| position > 0 && self.cluster_version >= 2)?;
        let is_other_tier =
            |extent: &Extent| extent.node != node && self.process_of(extent) == Some(info.process);
        let is_earlier = |other| object.extents[..position].iter().any(|extent| extent.node == other);
        let is_cached = info.medium != Medium::Disk
            && !object.extents.iter().any(is_other_tier)
            && self.copies(object, |other| is_earlier(other) && self.is_serving(other))
                >= object.policy.replicas;
        object.surviving(|other| other != node).filter(|_| is_cached)
    }

    pub(super) fn without_any_cached(&self, object: &Object) -> Object {
        let drop = |left: Object, extent: &Extent| self.without_cached(&left, extent.node).unwrap_or(left);
        object.extents.iter().rev().fold(object.clone(), drop)
    }

    /// Whether all that an entry has on a node is cached.
    pub(crate) fn is_only_cached_on(&self, entry: &Entry, node: NodeId) -> bool {
        let found = entry.found();
        let mut here =
            found.parts.iter().filter(|part| part.extents.iter().any(|extent| extent.node == node));
        here.all(|part| self.without_cached(part, node).is_some())
    }

    /// A missing replica is left to a repair, which minds failure domains.
    pub(super) fn check_caching(&self, object: &Object, new: &Extent) -> Result<(), Outcome> {
        let is_wanted = self.staying(object) >= object.policy.replicas
            && object.replicas().count() < CACHING_STOPS_AT
            && object.extents.iter().all(|extent| self.process_of(extent) != self.process_of(new));
        if is_wanted { Ok(()) } else { Err(Outcome::Exists) }
    }

    fn process_of(&self, extent: &Extent) -> Option<u64> {
        Some(self.kept(extent.node)?.info.process)
    }
}
