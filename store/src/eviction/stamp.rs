/// The kinds of key. Below `TAIL` they are unused since they were written, in batches of growing size.
pub(super) const TAIL: usize = 5;
/// From here on they were used once, twice, and so on.
pub(super) const USED: usize = 6;
pub(super) const KINDS: usize = 10;
pub(super) const KIND_MASK: u64 = 0xf;
const ASKED_FOR: u64 = 0x10;
const MOMENT_SHIFT: u32 = 5;
const PLACE_BITS: u32 = 8;

/// When a key was used: its batch's tick, and then its place in the batch. The keys of a batch are of one age, or a
/// range of ages that is worth little would cut the head off every prefix chain that passes through it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(pub(super) u64);

impl Moment {
    /// The tail of a prefix chain is useless without its head, so it counts as earlier. In a long batch, neighbours
    /// share a place.
    pub(super) fn in_batch(tick: u64, len: u64) -> impl Fn(u64) -> Self {
        let shift = len.next_power_of_two().ilog2().saturating_sub(PLACE_BITS);
        move |keys_after| Self(tick << PLACE_BITS | keys_after >> shift)
    }

    pub fn tick(self) -> u64 {
        self.0 >> PLACE_BITS
    }
}

/// A key's last use and its kind.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Stamp(pub u64);

impl Stamp {
    /// For a key of which nothing else is known.
    pub fn at(tick: u64) -> Self {
        Self::new(Moment(tick << PLACE_BITS), 0)
    }

    pub(super) fn new(moment: Moment, kind: usize) -> Self {
        Self(moment.0 << MOMENT_SHIFT | kind as u64)
    }

    pub fn moment(self) -> Moment {
        Moment(self.0 >> MOMENT_SHIFT)
    }

    pub fn tick(self) -> u64 {
        self.moment().tick()
    }

    pub fn kind(self) -> usize {
        (self.0 & KIND_MASK) as usize
    }

    pub fn age(self, now: u64) -> u64 {
        now.saturating_sub(self.tick())
    }

    /// Whether a client has asked for the stored key before reading it. Its reads are then no uses of their own.
    pub fn is_asked_for(self) -> bool {
        self.0 & ASKED_FOR != 0
    }

    pub fn asked_for(self) -> Self {
        Self(self.0 | ASKED_FOR)
    }

    /// The same use, which has gone on until `moment`.
    pub(super) fn renewed(self, moment: Moment) -> Self {
        Self(Self::new(moment, self.kind()).0 | self.0 & ASKED_FOR)
    }

    pub(super) fn used_again(self, moment: Moment) -> Self {
        Self(Self::new(moment, (self.kind() + 1).clamp(USED, KINDS - 1)).0 | self.0 & ASKED_FOR)
    }
}
