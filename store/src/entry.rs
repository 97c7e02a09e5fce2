use std::{borrow::Borrow, cmp::Ordering, fmt, ops::Deref};

use triomphe::ThinArc;

use crate::{Found, Key, usage::Usage};

/// What the catalog holds under a key. Clones share it, and entries compare by key.
///
/// The key's bytes follow the rest in one allocation, which saves memory and a cache miss in every search.
#[derive(Clone)]
pub struct Entry(ThinArc<Body, u8>);

#[derive(Debug)]
pub struct Body {
    pub found: Found,
    pub(crate) usage: Usage,
}

// With the count, the length and a key of 64 bytes, this fills one of the allocator's size classes.
const _: () = assert!(size_of::<Body>() <= 112);

impl Entry {
    pub(crate) fn new(key: &[u8], found: Found, usage: Usage) -> Self {
        Self(ThinArc::from_header_and_slice(Body { found, usage }, key))
    }

    /// The same value, with other replicas.
    pub(crate) fn rearranged(&self, found: Found) -> Self {
        Self::new(self.key(), found, self.usage.inherited())
    }

    pub fn key(&self) -> &[u8] {
        &self.0.slice
    }

    pub fn to_key(&self) -> Key {
        self.key().into()
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        self.0.ptr() == other.0.ptr()
    }
}

impl Deref for Entry {
    type Target = Body;

    fn deref(&self) -> &Body {
        &self.0.header.header
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_key().fmt(f)
    }
}

impl Borrow<[u8]> for Entry {
    fn borrow(&self) -> &[u8] {
        self.key()
    }
}

impl Ord for Entry {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key().cmp(other.key())
    }
}

impl PartialOrd for Entry {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Entry {}
