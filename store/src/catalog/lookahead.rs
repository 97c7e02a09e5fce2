//! Walks through a batch while the keys just ahead are brought into the CPU's caches.

use std::vec;

use super::{
    Catalog,
    table::{LOOKAHEAD, Place},
};
use crate::Key;

/// It borrows the catalog only for each step, so the catalog may change in between.
pub(super) struct Lookahead<T> {
    items: vec::IntoIter<T>,
    places: vec::IntoIter<Place>,
    key: fn(&T) -> &Key,
}

impl<T> Lookahead<T> {
    pub fn new(items: Vec<T>, key: fn(&T) -> &Key) -> Self {
        Self { items: items.into_iter(), places: Vec::new().into_iter(), key }
    }

    pub fn next(&mut self, catalog: &Catalog) -> Option<(T, Place)> {
        if self.places.len() == 0 {
            let keys = self.items.as_slice().iter().take(LOOKAHEAD).map(|item| (self.key)(item).as_bytes());
            let places = catalog.index.table.locate_all(keys);
            catalog.history.prefetch(places.iter().map(|place| place.hash));
            self.places = places.into_iter();
        }
        self.items.next().zip(self.places.next())
    }
}
