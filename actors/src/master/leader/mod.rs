//! What the leader knows outside the log, and the actor that owns it.
//!
//! None of it is replicated, and no guarantee rests on it. A new leader starts from nothing: it gives every node and client
//! a full time to be heard, and every node compares its extents with the catalog.

mod actor;
mod handle;
mod roster;
mod state;

pub(super) use actor::{LeaderActor, LeaderSetup};
pub(super) use handle::LeaderHandle;
