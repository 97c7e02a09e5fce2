//! A prefill worker's offers, by their requests' names.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use super::messages::{Event, HOLD, MAX_NAME_BYTES, News};
use crate::{Result, error::invalid};

const MAX_OFFERS: usize = 1 << 16;

/// The blocks that one step completes.
pub struct NewPart {
    pub name: String,
    /// Covers the weights and the tokens. Only the first part has it.
    pub digest: Option<Vec<u8>>,
    /// With -1 for the blocks that are not of this part.
    pub tables: Vec<Vec<i64>>,
    pub is_last: bool,
}

/// The engine holds a part's blocks until it [is over](Self::is_over).
#[derive(Clone)]
pub struct Part {
    offer: Offer,
    number: usize,
}

#[derive(Clone)]
struct Offer(watch::Sender<State>);

struct State {
    serial: u64,
    /// `None` while only readers have named it.
    digest: Option<Vec<u8>>,
    events: Vec<Event>,
    /// For each part, the layers that are not ready.
    pending: Vec<BTreeSet<usize>>,
    has_last_part: bool,
    finished: BTreeSet<u32>,
    /// Every part and every reader's question puts it off.
    expires: Instant,
    has_ended: bool,
}

pub(super) struct Offers {
    patience: Duration,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// An offer that has ended stays until it expires, so that a late reader does not wait for it.
    by_name: BTreeMap<String, Offer>,
    serials: u64,
    /// The number of entries at which the expired ones are next cleared out.
    tidy_at: usize,
}

impl Offer {
    fn end(&self) {
        self.0.send_modify(|state| state.has_ended = true);
    }

    fn has_expired(&self) -> bool {
        Instant::now() >= self.0.borrow().expires
    }

    /// An offer that has once been found over stays so.
    fn is_over(&self) -> bool {
        if self.has_expired() {
            self.end();
        }
        self.0.borrow().has_ended
    }

    /// Changes it, unless it is over.
    fn update(&self, patience: Duration, change: impl FnOnce(&mut State)) {
        self.is_over();
        self.0.send_if_modified(|state| {
            if !state.has_ended {
                state.expires = Instant::now() + patience;
                change(state);
            }
            !state.has_ended
        });
    }
}

impl Part {
    /// Whether no reader will be told that its bytes were good any more.
    pub fn is_over(&self) -> bool {
        self.offer.is_over()
    }

    /// Ends the whole offer.
    pub fn withdraw(&self) {
        self.offer.end();
    }

    /// `None` stands for all layers.
    pub(super) fn mark_ready(&self, layer: Option<usize>) {
        self.offer.0.send_if_modified(|state| {
            let Some(pending) = state.pending.get_mut(self.number) else { return false };
            let layers = match layer {
                Some(layer) => Vec::from_iter(pending.take(&layer)),
                None => Vec::from_iter(std::mem::take(pending)),
            };
            if layers.is_empty() {
                return false;
            }
            state.events.push(Event::Ready { part: self.number, layers });
            if state.has_last_part && state.pending.iter().all(BTreeSet::is_empty) {
                state.events.push(Event::Complete);
            }
            true
        });
    }
}

impl Offers {
    pub fn new(patience: Duration) -> Arc<Self> {
        Arc::new(Self { patience, table: Mutex::default() })
    }

    pub fn add(&self, NewPart { name, digest, tables, is_last }: NewPart, layers: usize) -> Result<Part> {
        let (offer, mut number) = (self.find(&name, digest.is_some())?, usize::MAX);
        let trim = |table: Vec<i64>| {
            let first = table.iter().position(|block| *block >= 0).unwrap_or(table.len());
            (first, table[first..].to_vec())
        };
        offer.update(self.patience, |state| {
            state.digest = state.digest.take().or(digest);
            // Its first part has expired, or another request of the name has taken its place.
            state.has_ended = state.digest.is_none() || state.has_last_part;
            if !state.has_ended {
                (number, state.has_last_part) = (state.pending.len(), is_last);
                state.pending.push((0..layers).collect());
                state.events.push(Event::Part { tables: tables.into_iter().map(trim).collect() });
            }
        });
        Ok(Part { offer, number })
    }

    pub async fn follow(&self, name: &str, seen: usize) -> Result<News> {
        let offer = self.find(name, false)?;
        offer.update(self.patience, |_| {});
        let mut changes = offer.0.subscribe();
        drop(timeout(HOLD, changes.wait_for(|state| state.has_ended || state.events.len() > seen)).await);
        Ok(match &*offer.0.borrow() {
            State { has_ended: true, .. } => News::Ended,
            State { digest: None, .. } => News::NotYet,
            State { serial, digest: Some(digest), events, .. } => News::Events {
                serial: *serial,
                digest: digest.clone(),
                events: events.iter().skip(seen).cloned().collect(),
            },
        })
    }

    /// Returns whether the offer with this serial stood until now.
    pub fn finish(&self, name: &str, serial: u64, reader: u32, readers: u32) -> Result<bool> {
        let (offer, mut stood) = (self.find(name, false)?, false);
        offer.update(self.patience, |state| {
            stood = state.serial == serial;
            state.finished.insert(reader);
            state.has_ended = state.finished.len() >= readers as usize;
        });
        Ok(stood)
    }

    pub fn withdraw(&self, name: &str) -> Result<()> {
        self.find(name, false).map(|offer| offer.end())
    }

    pub fn withdraw_all(&self) {
        self.table
            .lock()
            .by_name
            .values()
            .filter(|offer| offer.0.borrow().digest.is_some())
            .for_each(Offer::end);
    }

    /// A reader may come before the request. A request that `is_new` ends an earlier one of its name.
    fn find(&self, name: &str, is_new: bool) -> Result<Offer> {
        let table = &mut *self.table.lock();
        match table.by_name.get(name) {
            Some(known) if known.has_expired() || (is_new && known.0.borrow().digest.is_some()) => {
                known.end()
            }
            Some(known) => return Ok(known.clone()),
            None => {}
        }
        if table.by_name.len() >= table.tidy_at.min(MAX_OFFERS) {
            table.by_name.retain(|_, offer| !(offer.is_over() && offer.has_expired()));
            table.tidy_at = 2 * table.by_name.len();
        }
        if name.len() > MAX_NAME_BYTES || table.by_name.len() >= MAX_OFFERS {
            return Err(invalid!(
                "there are at most {MAX_OFFERS} hand-overs, with names of {MAX_NAME_BYTES} bytes"
            ));
        }
        table.serials += 1;
        let offer = Offer(watch::Sender::new(State {
            serial: table.serials,
            digest: None,
            events: Vec::new(),
            pending: Vec::new(),
            has_last_part: false,
            finished: BTreeSet::new(),
            expires: Instant::now() + self.patience,
            has_ended: false,
        }));
        table.by_name.insert(name.into(), offer.clone());
        Ok(offer)
    }
}
