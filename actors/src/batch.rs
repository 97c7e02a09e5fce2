//! Lists of bounded size.

use std::{fmt, marker::PhantomData, ops::Deref, sync::Arc};

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{Error, SeqAccess, Visitor},
};
use shardwell_store::{
    limits::{MAX_REQUEST_KEYS, REQUEST_BYTES_TARGET},
    v1::Convert,
};

/// Cuts items into runs, each of which ends once it has `bytes` or `count` items.
pub(crate) fn cut<T>(
    items: impl IntoIterator<Item = T>,
    bytes: u64,
    count: usize,
    size: impl Fn(&T) -> u64,
) -> Vec<Vec<T>> {
    let (mut items, mut runs, mut room) = (items.into_iter(), Vec::<Vec<T>>::new(), 0);
    while let Some(item) = items.next() {
        if room == 0 || runs.last().is_some_and(|run| run.len() == count) {
            runs.push(Vec::with_capacity((items.size_hint().0 + 1).min(count).min(MAX_REQUEST_KEYS)));
            room = bytes;
        }
        room = room.saturating_sub(size(&item));
        let last = runs.len() - 1;
        runs[last].push(item);
    }
    runs
}

/// The list of each request that the items need.
pub(crate) fn requests<T>(items: impl IntoIterator<Item = T>, size: impl Fn(&T) -> usize) -> Vec<Batch<T>> {
    let runs = cut(items, REQUEST_BYTES_TARGET as u64, MAX_REQUEST_KEYS, |item| size(item) as u64);
    runs.into_iter().map(Batch::from).collect()
}

/// A list in a request. Tiny items take far more memory than bytes, so their number is limited as they decode.
/// Clones share the items, since each attempt at a request takes one.
#[derive(Debug, Clone, Serialize)]
pub(crate) struct Batch<T>(Arc<Vec<T>>);

impl<T: Clone> Batch<T> {
    pub fn into_vec(self) -> Vec<T> {
        Arc::unwrap_or_clone(self.0)
    }
}

impl<A: Convert<B> + Clone, B> Convert<Batch<B>> for Batch<A> {
    fn convert(self) -> Batch<B> {
        self.into_vec().into_iter().map(A::convert).collect()
    }
}

impl<T> Deref for Batch<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> From<Vec<T>> for Batch<T> {
    fn from(items: Vec<T>) -> Self {
        Self(Arc::new(items))
    }
}

impl<T> FromIterator<T> for Batch<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Vec::from_iter(items).into()
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Batch<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Items(PhantomData))
    }
}

struct Items<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for Items<T> {
    type Value = Batch<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "at most {MAX_REQUEST_KEYS} items")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<Batch<T>, A::Error> {
        let count = sequence.size_hint().unwrap_or(usize::MAX);
        if count > MAX_REQUEST_KEYS {
            return Err(Error::invalid_length(count, &self));
        }
        let mut items = Vec::with_capacity(count);
        while let Some(item) = sequence.next_element()? {
            items.push(item);
        }
        Ok(items.into())
    }
}
