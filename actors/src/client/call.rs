//! One call of a client, and what it shares with the others.

use std::{ops::Deref, sync::atomic::AtomicBool, time::Duration};

use shardwell_store::{Found, Key};
use tokio::time::Instant;

use super::read::Prefetcher;
use crate::data::Connection;

/// What all calls of a client share.
pub(super) struct CallState {
    /// Whether the last write found one of its keys stored already.
    pub last_write_repeated: AtomicBool,
    pub prefetcher: Prefetcher,
}

/// One public call. Everything that is done for it ends by its one deadline.
#[derive(Clone, Copy)]
pub(crate) struct Call<'c> {
    connection: &'c Connection,
    pub deadline: Instant,
    /// What the deadline was made from.
    pub timeout: Duration,
    pub last_write_repeated: &'c AtomicBool,
    pub(super) prefetcher: &'c Prefetcher,
}

impl<'c> Call<'c> {
    pub(super) fn new(
        connection: &'c Connection,
        call_state: &'c CallState,
        deadline: Instant,
        timeout: Duration,
    ) -> Self {
        let CallState { last_write_repeated, prefetcher } = call_state;
        Self { connection, deadline, timeout, last_write_repeated, prefetcher }
    }

    /// Starts to bring those of these values that are on disks into memory, in this order, and does not wait.
    pub fn prefetch<'f>(&self, values: impl Iterator<Item = (&'f Key, &'f Found)>) {
        self.prefetcher.offer(self.connection, values);
    }
}

impl Deref for Call<'_> {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.connection
    }
}
