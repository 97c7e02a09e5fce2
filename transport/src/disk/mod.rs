//! The path to a node's disk. Pages move between the disk and staging buffers on threads of their own, and between
//! those and a plan's memory on the caller's task, so a disk that hangs never touches that memory late.
//!
//! Each page has a checksum that covers its place and its extent's id. A page that is damaged, was never written
//! or belongs to an earlier extent therefore fails the same check.

mod files;
mod label;
mod shelf;
mod windows;

use std::{fmt, io, time::Duration};

pub use files::Files;
pub use shelf::{Shelf, read, write};

/// The three parts of what a disk tier stores.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Area {
    Label,
    Pages,
    /// Eight bytes for each page.
    Checksums,
}

/// Where a disk tier's bytes lie. Its calls block. Those on pages use whole, aligned ones.
pub trait Volume: fmt::Debug + Send + Sync + 'static {
    /// Bytes of pages.
    fn capacity(&self) -> u64;

    fn read(&self, area: Area, offset: u64, bytes: &mut [u8]) -> io::Result<()>;

    fn write(&self, area: Area, offset: u64, bytes: &[u8]) -> io::Result<()>;

    fn sync(&self) -> io::Result<()>;

    /// A volume whose calls do not really block says how long the next is to take.
    fn pretended_latency(&self) -> Option<Duration> {
        None
    }
}
