//! What the catalog's answers and a copy's faults mean to a writer.

use shardwell_store::{
    Key,
    catalog::Outcome,
    limits::{MAX_GROUP_KEYS, MAX_KEY_EXTENTS, MAX_SHARDS},
};

use crate::{Error, Result, data::Fault, error::invalid};

pub(super) fn copy_error(key: &Key, fault: Fault) -> Error {
    match fault {
        Fault::Fatal(error) => error,
        Fault::Node(cause) => Error::Unavailable(cause),
        Fault::Stale => taken_back(key),
    }
}

fn taken_back(key: &Key) -> Error {
    Error::Unavailable(format!("the room for key {key:?} was taken back before the write was committed"))
}

pub(in crate::client) fn not_of_a_draft(key: &Key) -> Error {
    invalid!("key {key:?} belongs to a version of a model, which takes no more shards")
}

/// Whether a commit stored its object.
pub(in crate::client) fn commit_result(key: &Key, outcome: Outcome) -> Result<bool> {
    match outcome {
        Outcome::Done => Ok(true),
        Outcome::Exists => Ok(false),
        Outcome::StaleExtent => Err(taken_back(key)),
        Outcome::Conflict => Err(Error::Conflict(format!(
            "key {key:?} holds a value that this shard cannot join: another dtype, shape or layout, or the same \
             elements; remove the key or upsert"
        ))),
        Outcome::TooManyParts => Err(invalid!(
            "key {key:?} would exceed {MAX_SHARDS} shards or {MAX_KEY_EXTENTS} extents, or its group {MAX_GROUP_KEYS} keys"
        )),
        Outcome::Missing => Err(not_of_a_draft(key)),
        Outcome::OverQuota => Err(Error::OverQuota(format!(
            "no room for key {key:?} in its namespace's quota: it is larger, or the rest is pinned or leased, or eviction is off"
        ))),
        Outcome::TooManyKeys => Err(Error::NoSpace(format!(
            "no room for key {key:?}: the masters hold as many keys as they may, and those are pinned or leased, or eviction is off"
        ))),
        Outcome::Malformed | Outcome::Leased => Err(invalid!("the master refused key {key:?}: {outcome:?}")),
    }
}
