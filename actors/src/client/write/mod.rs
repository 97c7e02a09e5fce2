//! Puts and staged writes. Both find room in [`rounds`], and then copy and commit through a `PendingWrite`.
//!
//! Each item succeeds or fails alone, and becomes visible only when all its replicas are in place. An item that meets a fault
//! starts over with new room until the deadline. A commit that gets no answer ends its item with `OutcomeUnknown`; after any
//! other error the key is unchanged.

mod batch;
mod fp8;
mod outcome;
mod pipeline;
mod request;
mod rounds;
pub(super) mod staged;

pub(super) use batch::write;
pub(super) use outcome::{commit_result, not_of_a_draft};
pub(super) use pipeline::Pipeline;
pub use pipeline::StartedPut;
pub(super) use request::Form;
pub use request::{Put, PutOptions, Shard, Tier};
pub use staged::{Fill, Staged};
