//! Tracks which writes are still going on. Nodes take back whatever a finished write did not commit, so a
//! failed or cancelled one needs no clean-up of its own.

use std::{collections::BTreeSet, sync::Arc};

use parking_lot::Mutex;
use shardwell_store::{Ticket, WriterId, roster::Progress};

#[derive(Debug)]
pub(super) struct Tickets {
    pub writer: WriterId,
    /// The next number, and those that are open.
    numbers: Mutex<(u64, BTreeSet<u64>)>,
}

/// While one exists, the extents allocated under it are kept for this writer.
#[derive(Debug)]
pub(super) struct OpenTicket {
    pub ticket: Ticket,
    tickets: Arc<Tickets>,
}

impl Tickets {
    pub fn new(writer: WriterId) -> Arc<Self> {
        Arc::new(Self { writer, numbers: Mutex::default() })
    }

    pub fn open(self: &Arc<Self>) -> Arc<OpenTicket> {
        let (next, open) = &mut *self.numbers.lock();
        let ticket = Ticket { writer: self.writer, number: *next };
        open.insert(*next);
        *next += 1;
        Arc::new(OpenTicket { ticket, tickets: self.clone() })
    }

    pub fn progress(&self) -> Progress {
        let (next, open) = &*self.numbers.lock();
        Progress { next: *next, open: open.iter().copied().collect() }
    }
}

impl Drop for OpenTicket {
    fn drop(&mut self) {
        self.tickets.numbers.lock().1.remove(&self.ticket.number);
    }
}
