use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The payload that a client has moved, in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Read from memory mapped into this process.
    pub shm_read: u64,
    /// Written to memory mapped into this process.
    pub shm_written: u64,
    /// Read over TCP.
    pub tcp_read: u64,
    /// Written over TCP.
    pub tcp_written: u64,
    /// Read by RDMA.
    pub rdma_read: u64,
    /// Written by RDMA.
    pub rdma_written: u64,
    /// Not bytes: requests that went over TCP because RDMA had failed.
    pub rdma_fallbacks: u64,
}

/// For each path: bytes written, then bytes read.
#[derive(Debug, Default)]
pub(super) struct Counters {
    pub shm: [AtomicU64; 2],
    pub tcp: [AtomicU64; 2],
    pub rdma: [AtomicU64; 2],
    pub rdma_fallbacks: AtomicU64,
}

impl Counters {
    pub fn read(&self) -> Traffic {
        let [[shm_written, shm_read], [tcp_written, tcp_read], [rdma_written, rdma_read]] =
            [&self.shm, &self.tcp, &self.rdma].map(|path| path.each_ref().map(|count| count.load(Relaxed)));
        let rdma_fallbacks = self.rdma_fallbacks.load(Relaxed);
        Traffic { shm_read, shm_written, tcp_read, tcp_written, rdma_read, rdma_written, rdma_fallbacks }
    }
}
