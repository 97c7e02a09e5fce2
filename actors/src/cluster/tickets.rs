//! Tracks which writes are still going on. Nodes take back whatever a finished write did not commit, so a
//! failed or cancelled one needs no clean-up of its own.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use shardwell_store::{Ticket, WriterId, liveness::Progress};
use tokio::time::Instant;

#[derive(Debug)]
pub(crate) struct Tickets {
    pub writer: WriterId,
    /// The next number, and those that are open, each with the time at which it ends by itself.
    numbers: Mutex<(u64, BTreeMap<u64, Option<Instant>>)>,
}

/// While one exists, the extents allocated under it are kept for this writer.
#[derive(Debug)]
pub(crate) struct OpenTicket {
    pub ticket: Ticket,
    tickets: Arc<Tickets>,
}

impl Tickets {
    pub fn new(writer: WriterId) -> Arc<Self> {
        Arc::new(Self { writer, numbers: Mutex::default() })
    }

    pub fn open(self: &Arc<Self>) -> Arc<OpenTicket> {
        self.open_until(None)
    }

    /// Only a lease may have an end: extents must stay a writer's for as long as it can reach them.
    pub fn open_until(self: &Arc<Self>, end: Option<Instant>) -> Arc<OpenTicket> {
        let (next, open) = &mut *self.numbers.lock();
        let ticket = Ticket { writer: self.writer, number: *next };
        open.insert(*next, end);
        *next += 1;
        Arc::new(OpenTicket { ticket, tickets: self.clone() })
    }

    pub fn progress(&self) -> Progress {
        let (next, open) = &mut *self.numbers.lock();
        open.retain(|_, end| end.is_none_or(|end| Instant::now() < end));
        Progress { next: *next, open: open.keys().copied().collect() }
    }
}

impl Drop for OpenTicket {
    fn drop(&mut self) {
        self.tickets.numbers.lock().1.remove(&self.ticket.number);
    }
}
