//! The one read path: look up, plan, copy from the nearest replica, validate, and start over if that fails.
//!
//! A success is exactly one committed value of its key. A read takes no lock and no lease: it checks after the copy that each
//! extent still has the id that the lookup named. A read that fails or is dropped leaves its target's contents undefined.

mod batch;
mod heat;
mod prefetch;
mod promote;
mod request;

pub(super) use batch::read;
pub(super) use prefetch::Prefetcher;
pub(super) use request::Locations;
pub use request::{Get, Got};
