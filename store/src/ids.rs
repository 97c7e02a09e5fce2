use std::{borrow::Borrow, fmt, num::NonZero};

use serde::{Deserialize, Serialize};

use crate::{key_format, limits::MAX_KEY_BYTES};

/// The name of a stored value: any bytes.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key(#[serde(with = "serde_bytes")] Box<[u8]>);

impl Key {
    /// The key's bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Says why nothing can be stored under this key, if so.
    pub fn check(&self) -> Result<(), String> {
        Self::check_bytes(&self.0)
    }

    /// Like `check`, for what the catalog calls a key.
    pub(crate) fn check_with_namespace(&self) -> Result<(), String> {
        Self::check_bytes(key_format::split(&self.0).1)
    }

    fn check_bytes(key: &[u8]) -> Result<(), String> {
        match key.len() {
            0 => Err("a key cannot be empty".into()),
            _ if key.starts_with(key_format::PREFIX) => {
                Err("keys that start with \\xffspace are reserved".into())
            }
            1..=MAX_KEY_BYTES => Ok(()),
            len => Err(format!("a key has {len} bytes; the limit is {MAX_KEY_BYTES}")),
        }
    }
}

impl<T: AsRef<[u8]>> From<T> for Key {
    fn from(bytes: T) -> Self {
        Self(bytes.as_ref().into())
    }
}

impl Borrow<[u8]> for Key {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

/// Quoted, escaped and shortened, so that a key is safe in any message.
impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 200;
        let shown = String::from_utf8_lossy(&self.0[..self.0.len().min(SHOWN)]);
        write!(f, "{shown:?}{}", if self.0.len() > SHOWN { "..." } else { "" })
    }
}

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub struct $name(pub u64);

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:x}", self.0)
            }
        }
    )*};
}

ids! {
    /// One incarnation of a node. The catalog issues it, and never issues it again.
    NodeId
    /// A client's entry in the catalog's table of answered requests.
    SessionId
    /// A client, for as long as it lives, even if its session expires. It owns uncommitted extents.
    WriterId
    /// One use of one slot in a node's table of extents.
    AllocationId
}

impl AllocationId {
    /// Generations start at 1, so that no id is 0.
    pub const fn new(slot: u32, generation: u32) -> Self {
        Self((generation as u64) << 32 | slot as u64)
    }

    pub const fn slot(self) -> u32 {
        self.0 as u32
    }

    pub const fn generation(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// Names the call that uncommitted extents, reservations or leases belong to. A writer numbers its tickets upwards.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ticket {
    pub writer: WriterId,
    pub number: u64,
}

/// A hash of a group's name. It is stored, so the function can never change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GroupId(NonZero<u64>);

impl GroupId {
    /// `None` for the empty name.
    pub fn named(name: &[u8]) -> Option<Self> {
        let hash = NonZero::new(twox_hash::XxHash3_64::oneshot(name)).unwrap_or(NonZero::<u64>::MIN);
        (!name.is_empty()).then_some(Self(hash))
    }

    pub fn to_le_bytes(self) -> [u8; 8] {
        self.0.get().to_le_bytes()
    }
}
