//! Keys that staged writes have announced. A reservation holds no bytes and blocks no commit; it lets others
//! tell "being written" from "missing", and fixes the version that the value will have.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{Key, Ticket};

/// A stored format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reservation {
    pub version: u64,
    pub size: u64,
    pub holders: SmallVec<[Ticket; 1]>,
}

#[derive(Debug, Default)]
pub(super) struct Reservations {
    pub by_key: imbl::OrdMap<Key, Reservation>,
    by_holder: BTreeMap<Ticket, BTreeSet<Key>>,
}

impl Reservations {
    pub fn holders(&self) -> impl Iterator<Item = Ticket> {
        self.by_holder.keys().copied()
    }

    pub fn insert(&mut self, key: Key, reservation: Reservation) {
        for holder in &reservation.holders {
            self.by_holder.entry(*holder).or_default().insert(key.clone());
        }
        self.by_key.insert(key, reservation);
    }

    pub fn take(&mut self, key: &Key) -> Option<Reservation> {
        let reservation = self.by_key.remove(key)?;
        for holder in &reservation.holders {
            if self.by_holder.get_mut(holder).is_some_and(|keys| keys.remove(key) && keys.is_empty()) {
                self.by_holder.remove(holder);
            }
        }
        Some(reservation)
    }

    /// Ends a ticket's part in one reservation, or in all of them.
    pub fn release(&mut self, holder: Ticket, key: Option<Key>) {
        let keys = key.map_or_else(|| self.by_holder.remove(&holder).unwrap_or_default(), |key| [key].into());
        for key in keys {
            let Some(mut reservation) = self.take(&key) else { continue };
            reservation.holders.retain(|other| *other != holder);
            if !reservation.holders.is_empty() {
                self.insert(key, reservation);
            }
        }
    }
}
