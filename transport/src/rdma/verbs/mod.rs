//! Owned handles for the classic verbs.

mod device;
mod library;
mod queue_pair;

pub(super) use device::{Device, Region};
pub(super) use queue_pair::QueuePair;
