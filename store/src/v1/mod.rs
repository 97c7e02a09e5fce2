//! The layouts that objects and nodes have in version 1 of the log, of snapshots and of the protocol.
//!
//! bincode writes no field names, so a type whose bytes are released can never change. These copies stay as they are,
//! which leaves the types in memory free to grow. A stored field selects them with `#[serde(with = "v1")]`.

mod convert;

use std::{borrow::Cow, num::NonZero, sync::Arc};

pub use convert::Convert;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};
use shardwell_tensor::TensorMeta;
use smallvec::SmallVec;

use crate::{Extents, GroupId, frozen};

frozen! {
    enum Medium = crate::Medium { Dram, Gpu, Disk }
    struct NodeInfo = crate::NodeInfo {
        name: String, address: String, host: String, domain: String, socket: Option<String>, capacity: u64, nics: u8,
        medium: Medium, process: u64,
    }
    enum Pin = crate::Pin { None, Soft, Hard }
    struct Policy = crate::Policy {
        replicas: u8, pin: Pin, shard: bool, soft_pin_ttl: Option<NonZero<u32>>, group: Option<GroupId>,
    }
    struct Object = crate::Object { size: u64, policy: Policy, tensor: Option<Arc<TensorMeta>>, extents: Extents }
    struct Found = crate::Found { version: u64, parts: Parts<Object> }
}

type Parts<T> = SmallVec<[T; 1]>;

impl Convert<Parts<Object>> for Parts<crate::Object> {
    fn convert(self) -> Parts<Object> {
        self.into_iter().map(Convert::convert).collect()
    }
}

impl Convert<Parts<crate::Object>> for Parts<Object> {
    fn convert(self) -> Parts<crate::Object> {
        self.into_iter().map(Convert::convert).collect()
    }
}

/// A type in memory that is stored in a frozen layout.
pub trait Stored {
    type Layout: Serialize + DeserializeOwned;

    fn freeze(&self) -> Self::Layout;

    fn thaw(layout: Self::Layout) -> Self;
}

macro_rules! stored {
    ($($name:ident),*) => {$(
        impl Stored for crate::$name {
            type Layout = $name;

            fn freeze(&self) -> $name {
                self.clone().convert()
            }

            fn thaw(layout: $name) -> Self {
                layout.convert()
            }
        }
    )*};
}
stored!(Found, NodeInfo, Object);

impl<T: Stored + Clone> Stored for Cow<'_, T> {
    type Layout = T::Layout;

    fn freeze(&self) -> T::Layout {
        T::freeze(self)
    }

    fn thaw(layout: T::Layout) -> Self {
        Cow::Owned(T::thaw(layout))
    }
}

pub fn serialize<T: Stored, S: Serializer>(value: &T, serializer: S) -> Result<S::Ok, S::Error> {
    value.freeze().serialize(serializer)
}

pub fn deserialize<'de, T: Stored, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
    T::Layout::deserialize(deserializer).map(T::thaw)
}
