//! The path to a node's disk. Pages move between the disk and staging buffers on threads of their own, and between
//! those and a plan's memory on the caller's task, so a disk that hangs never touches that memory late.
//!
//! Each page has a checksum that covers its place and its extent's id. A page that is damaged, was never written
//! or belongs to an earlier extent therefore fails the same check.

mod files;
mod label;
mod store;
mod transfer;
mod volume;
mod windows;

pub use files::Files;
pub use store::DiskStore;
pub use transfer::{read, write};
pub use volume::{Area, Volume};
