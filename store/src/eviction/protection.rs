use crate::{Entry, Millis, Pin, leases::LeaseTable};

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
    pub leases: &'a LeaseTable,
}

impl Protection<'_> {
    /// Whether an explicit lease covers it.
    pub(super) fn is_held(&self, entry: &Entry) -> bool {
        !self.leases.is_empty() && entry.extents().any(|extent| self.leases.covers(extent.node, extent.id))
    }

    pub(super) fn pin(&self, entry: &Entry) -> Pin {
        if self.is_held(entry) {
            return Pin::Hard;
        }
        let idle = self.now.saturating_sub(entry.usage.watched_until().max(self.since));
        let in_force = entry.outline().map(|(_, policy)| match policy.pin {
            Pin::Soft if idle >= policy.soft_pin_ttl.map_or(self.soft_pin_ttl, |ttl| ttl.get().into()) => {
                Pin::None
            }
            Pin::Soft if !self.soft_pins_yield => Pin::Hard,
            pin => pin,
        });
        in_force.max().unwrap_or_default()
    }
}
