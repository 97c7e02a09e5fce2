use std::{fmt, io, time::Duration};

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
