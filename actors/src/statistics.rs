//! What clients count. Most bytes never pass a server's CPU, so a cluster's figures are the sum of its clients'.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use serde::Serialize;
use shardwell_store::Medium;

use crate::Error;

/// The payload that has been moved, in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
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

/// What a client has done since it started. Each item of a batch counts.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Statistics {
    /// Reads that succeeded, by the slowest tier that they found their bytes in: `dram`, `gpu` or `disk`.
    pub hits: BTreeMap<&'static str, u64>,
    /// Reads of what was missing or incomplete.
    pub misses: u64,
    /// Keys that `exists` found.
    pub found: u64,
    /// Keys that `exists` did not find.
    pub absent: u64,
    /// Objects and shards that were stored.
    pub stored: u64,
    /// Writes that failed, by cause: `no_space`, `over_quota`, `conflict`, `invalid`, `unavailable` or `other`.
    pub refusals: BTreeMap<&'static str, u64>,
    /// Bytes by path.
    pub traffic: Traffic,
    /// Whole calls, by kind: `read`, `write`, `exists` or `remove`.
    pub latency: BTreeMap<&'static str, Latency>,
}

/// How long the calls of one kind took.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Latency {
    /// How many there were.
    pub calls: u64,
    /// Their times, added up.
    pub seconds: f64,
    /// Ascending times in seconds, each with the number of calls that took at most that.
    pub buckets: Vec<(f64, u64)>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Path {
    Shm,
    Tcp,
    Rdma,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum CallKind {
    Read,
    Write,
    Exists,
    Remove,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Counter {
    Hits(Medium),
    Misses,
    Found,
    Absent,
    Stored,
    Bytes { path: Path, read: bool },
    RdmaFallbacks,
}

const CAUSES: [&str; 6] = ["no_space", "over_quota", "conflict", "invalid", "unavailable", "other"];
const CALLS: [&str; 4] = ["read", "write", "exists", "remove"];
const BOUNDS_IN_MICROS: [u64; 16] = [
    50, 100, 250, 500, 1000, 2500, 5000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000,
    2_500_000, 10_000_000,
];

// Slots are named by number in heartbeats, so new ones go at the end.
const REFUSALS: usize = 14;
const LATENCIES: usize = REFUSALS + CAUSES.len();
/// The buckets, one for the rest, and the sum in microseconds.
const SLOTS_PER_CALL: usize = BOUNDS_IN_MICROS.len() + 2;
const SLOTS: usize = LATENCIES + CALLS.len() * SLOTS_PER_CALL;

impl Counter {
    fn slot(self) -> usize {
        match self {
            Self::Hits(medium) => medium as usize,
            Self::Misses => 3,
            Self::Found => 4,
            Self::Absent => 5,
            Self::Stored => 6,
            Self::Bytes { path, read } => 7 + 2 * path as usize + usize::from(read),
            Self::RdmaFallbacks => 13,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Counters([AtomicU64; SLOTS]);

impl Default for Counters {
    fn default() -> Self {
        Self([const { AtomicU64::new(0) }; SLOTS])
    }
}

impl Counters {
    pub fn add(&self, counter: Counter, amount: u64) {
        self.0[counter.slot()].fetch_add(amount, Relaxed);
    }

    pub fn add_refusals<T>(&self, results: &[Result<T, Error>]) {
        for error in results.iter().filter_map(|result| result.as_ref().err()) {
            let cause = match error {
                Error::NoSpace(_) => 0,
                Error::OverQuota(_) => 1,
                Error::Conflict(_) => 2,
                Error::InvalidArgument(_) => 3,
                Error::Unavailable(_) | Error::OutcomeUnknown(_) => 4,
                _ => 5,
            };
            self.0[REFUSALS + cause].fetch_add(1, Relaxed);
        }
    }

    /// Counts a call when the result is dropped.
    pub fn time(&self, call: CallKind) -> Stopwatch<'_> {
        Stopwatch { counters: self, call, began: tokio::time::Instant::now() }
    }

    pub fn read(&self) -> Tally {
        Tally(self.0.each_ref().map(|count| count.load(Relaxed)))
    }
}

pub(crate) struct Stopwatch<'a> {
    counters: &'a Counters,
    call: CallKind,
    began: tokio::time::Instant,
}

impl Drop for Stopwatch<'_> {
    fn drop(&mut self) {
        let slots = &self.counters.0[LATENCIES + self.call as usize * SLOTS_PER_CALL..];
        let micros = self.began.elapsed().as_micros() as u64;
        slots[BOUNDS_IN_MICROS.partition_point(|bound| *bound < micros)].fetch_add(1, Relaxed);
        slots[SLOTS_PER_CALL - 1].fetch_add(micros, Relaxed);
    }
}

/// All the counts at one moment.
#[derive(Debug, Clone)]
pub(crate) struct Tally([u64; SLOTS]);

impl Default for Tally {
    fn default() -> Self {
        Self([0; SLOTS])
    }
}

impl Tally {
    /// The slots that have grown, each with by how much.
    pub fn since<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = (u8, u64)> {
        let growth = self.0.iter().zip(&earlier.0).map(|(now, then)| now.saturating_sub(*then));
        (0..).zip(growth).filter(|(_, growth)| *growth > 0)
    }

    /// Slots of a later release are left out.
    pub fn add(&mut self, growth: impl Iterator<Item = (u8, u64)>) {
        for (slot, amount) in growth {
            if let Some(count) = self.0.get_mut(usize::from(slot)) {
                *count = count.saturating_add(amount);
            }
        }
    }

    fn get(&self, counter: Counter) -> u64 {
        self.0[counter.slot()]
    }

    pub fn traffic(&self) -> Traffic {
        let [[shm_written, shm_read], [tcp_written, tcp_read], [rdma_written, rdma_read]] =
            [Path::Shm, Path::Tcp, Path::Rdma]
                .map(|path| [false, true].map(|read| self.get(Counter::Bytes { path, read })));
        let rdma_fallbacks = self.get(Counter::RdmaFallbacks);
        Traffic { shm_read, shm_written, tcp_read, tcp_written, rdma_read, rdma_written, rdma_fallbacks }
    }

    pub fn statistics(&self) -> Statistics {
        let seconds = |micros| Duration::from_micros(micros).as_secs_f64();
        let latency = |slots: &[u64]| {
            let mut calls = 0u64;
            let mut count = |more: u64| {
                calls = calls.saturating_add(more);
                calls
            };
            let buckets = BOUNDS_IN_MICROS
                .iter()
                .zip(slots)
                .map(|(bound, more)| (seconds(*bound), count(*more)))
                .collect();
            Latency {
                calls: count(slots[SLOTS_PER_CALL - 2]),
                seconds: seconds(slots[SLOTS_PER_CALL - 1]),
                buckets,
            }
        };
        Statistics {
            hits: [Medium::Dram, Medium::Gpu, Medium::Disk]
                .map(|tier| (tier.name(), self.get(Counter::Hits(tier))))
                .into(),
            misses: self.get(Counter::Misses),
            found: self.get(Counter::Found),
            absent: self.get(Counter::Absent),
            stored: self.get(Counter::Stored),
            refusals: CAUSES.into_iter().zip(self.0[REFUSALS..].iter().copied()).collect(),
            traffic: self.traffic(),
            latency: CALLS.into_iter().zip(self.0[LATENCIES..].chunks(SLOTS_PER_CALL).map(latency)).collect(),
        }
    }
}
