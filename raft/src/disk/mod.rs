//! A master's storage. Raft reaches it only through these traits, so that a simulator can stand in for it.

mod chunks;
mod files;
mod image;
mod memory;
mod records;
mod tail;
#[cfg(test)]
mod tear_tests;

use std::{io, ops::Range};

pub use files::FileDisk;
pub use memory::MemoryDisk;

use crate::stored::{LogId, Payload, Vote};

pub trait Disk: Send + Sync {
    fn open_log(&self) -> io::Result<Box<dyn Log>>;

    /// The snapshot that was published last.
    fn snapshot(&self) -> io::Result<Option<Box<dyn Blob>>>;

    /// An empty snapshot. It vanishes unless it is published.
    fn new_snapshot(&self) -> io::Result<Box<dyn Blob>>;

    /// Whether reading and writing snapshots should be kept off the async threads.
    fn blocks(&self) -> bool;
}

/// The bytes of one snapshot.
pub trait Blob: Send + Sync {
    fn size(&self) -> u64;

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;

    fn append(&mut self, bytes: &[u8]) -> io::Result<()>;

    /// Whether it came from `new_snapshot` and has not been published.
    fn is_draft(&self) -> bool;

    /// Durably and atomically makes a draft its disk's snapshot.
    fn publish(&mut self) -> io::Result<()>;
}

#[derive(Debug, Clone, Copy, Default)]
pub struct LogState {
    /// The Raft id that this disk's votes and entries belong to.
    pub identity: Option<u64>,
    pub vote: Option<Vote>,
    pub purged: Option<LogId>,
    /// The last entry, or else the last that was purged.
    pub last: Option<LogId>,
}

/// A stored format: only append variants.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub enum Change {
    Identity(u64),
    Vote(Vote),
    Append(LogId, Payload),
    /// Removes the entries from this index on.
    Truncate(u64),
    /// Removes the entries up to and including this one.
    Purge(LogId),
}

pub type Flushed = Box<dyn FnOnce(io::Result<()>) + Send>;

pub trait Log: Send {
    fn state(&self) -> LogState;

    /// The change can be read back at once, but is only kept once it is flushed.
    fn write(&mut self, change: Change) -> io::Result<()>;

    fn read(&self, range: Range<u64>) -> Box<dyn Iterator<Item = io::Result<(LogId, Payload)>> + '_>;

    /// Hands all changes so far to the operating system and, with `sync`, to stable storage. A log may also note
    /// which syncs have ended, so as to tell damage from a power cut later.
    fn flush(&mut self, sync: bool, done: Flushed) -> io::Result<()>;
}
