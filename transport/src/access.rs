use crate::{Plan, ReadOnly, Writable};

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::ReadOnly {}
    impl Sealed for super::Writable {}
}

/// The direction of a copy, as a type.
pub trait Access: sealed::Sealed + Sized + Send + Sync + 'static {
    const FILLS_MEMORY: bool;

    /// The plan in the position for its direction, and an empty one in the other.
    fn by_direction<'p, 'a>(plan: &'p Plan<'a, Self>) -> (&'p Plan<'a, ReadOnly>, &'p Plan<'a, Writable>);
}

impl Access for ReadOnly {
    const FILLS_MEMORY: bool = false;

    fn by_direction<'p, 'a>(plan: &'p Plan<'a, Self>) -> (&'p Plan<'a, ReadOnly>, &'p Plan<'a, Writable>) {
        (plan, const { &Plan::EMPTY })
    }
}

impl Access for Writable {
    const FILLS_MEMORY: bool = true;

    fn by_direction<'p, 'a>(plan: &'p Plan<'a, Self>) -> (&'p Plan<'a, ReadOnly>, &'p Plan<'a, Writable>) {
        (const { &Plan::EMPTY }, plan)
    }
}
