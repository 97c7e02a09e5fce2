/// The kinds of key. Below `TAIL` they are unused since they were written, in batches of growing size.
pub(super) const TAIL: u64 = 5;
/// From here on they were used once, twice, and so on.
const USED: u64 = 6;
pub(super) const KINDS: usize = 10;
const KIND_BITS: u32 = 4;
pub(super) const KIND_MASK: u64 = (1 << KIND_BITS) - 1;

/// A key's last use and its kind.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Stamp(pub u64);

impl Stamp {
    /// For a key of which nothing else is known.
    pub fn at(tick: u64) -> Self {
        Self::new(tick, 0)
    }

    pub(super) fn new(tick: u64, kind: u64) -> Self {
        Self(tick << KIND_BITS | kind)
    }

    pub fn tick(self) -> u64 {
        self.0 >> KIND_BITS
    }

    pub fn kind(self) -> usize {
        (self.0 & KIND_MASK) as usize
    }

    pub fn age(self, now: u64) -> u64 {
        now.saturating_sub(self.tick())
    }

    pub(super) fn used_again(self, tick: u64) -> Self {
        Self::new(tick, (self.kind() as u64 + 1).clamp(USED, KINDS as u64 - 1))
    }
}
