//! Writes one rank's shards of a version.

use std::collections::BTreeSet;

use shardwell_store::{
    Key, Ticket, Touch,
    catalog::{Mode, Outcome},
    limits::MAX_RESERVATIONS,
    models,
};
use shardwell_tensor::TensorMeta;

use super::{WAVE_BYTES, waves};
use crate::{
    Error, Put, PutOptions, Result,
    batch::cut,
    client::{
        call::ClientCore,
        write::{not_of_a_draft, write},
    },
    error::invalid,
};

/// Shared parts that one call asks the leader about.
const CLAIMS_AT_ONCE: usize = 1 << 16;

pub(super) struct ShardWriter {
    id: u64,
    rank: u32,
    holder: Ticket,
    options: PutOptions,
    next_number: u32,
    /// The shared parts that this rank has given.
    shared: BTreeSet<Key>,
    pub written: u64,
}

impl ShardWriter {
    pub fn new(id: u64, rank: u32, holder: Ticket, options: PutOptions) -> Self {
        Self { id, rank, holder, options, next_number: 0, shared: BTreeSet::new(), written: 0 }
    }

    /// A part that several ranks hold has one key, and is written by the rank that reserves that key. The rank whose turn it is
    /// reserves it first of all. The others look last of all, and take what nobody has.
    pub async fn add(&mut self, client: &ClientCore, tensors: &[Put<'_>]) -> Result<()> {
        let (mut own, mut in_turn, mut out_of_turn) =
            (Vec::with_capacity(tensors.len()), Vec::new(), Vec::new());
        let namespace = client.connection.catalog.namespace();
        for put in tensors {
            let name = put.key.as_bytes();
            let content = put.content().map_err(|error| invalid!("tensor {:?}: {error}", put.key))?;
            let Some(shard) = content.tensor.filter(|_| str::from_utf8(name).is_ok()) else {
                return Err(invalid!("{:?} must be a tensor, with a name in UTF-8", put.key));
            };
            let Some(has_turn) = put.has_turn else {
                own.push(put.standalone_as(models::shard_key(
                    self.id,
                    self.rank,
                    self.next_number,
                    namespace,
                    name,
                )));
                self.next_number += 1;
                continue;
            };
            let key = models::shared_key(self.id, digest(&shard), namespace, name);
            if self.shared.insert(key.clone()) {
                if has_turn { &mut in_turn } else { &mut out_of_turn }.push(put.standalone_as(key));
            }
        }
        own.extend(self.reserve(client, in_turn).await?);
        self.write(client, &own).await?;
        let left = self.reserve(client, unclaimed(client, out_of_turn).await?).await?;
        self.write(client, &left).await
    }

    /// Returns the parts that have fallen to this rank.
    async fn reserve<'a>(&self, client: &ClientCore, parts: Vec<Put<'a>>) -> Result<Vec<Put<'a>>> {
        let mut won = Vec::new();
        for parts in cut(parts, u64::MAX, CLAIMS_AT_ONCE, |_| 0) {
            let (call, items) =
                (client.begin(0)?, parts.iter().map(|put| (put.key.clone(), put.element_bytes())));
            let answers =
                call.catalog.reserve(self.holder, items.collect(), Mode::Defer, call.deadline).await;
            for (put, reserved) in parts.into_iter().zip(answers) {
                match reserved?.outcome {
                    Outcome::Done => won.push(put),
                    Outcome::Exists => {}
                    Outcome::TooManyParts => {
                        return Err(Error::NoSpace(format!(
                            "{MAX_RESERVATIONS} keys are being written, which is the limit"
                        )));
                    }
                    other => return Err(invalid!("the master refused a shard: {other:?}")),
                }
            }
        }
        Ok(won)
    }

    async fn write(&mut self, client: &ClientCore, puts: &[Put<'_>]) -> Result<()> {
        let mut rest = puts;
        for count in waves(puts, WAVE_BYTES, Put::element_bytes).iter().map(Vec::len) {
            let wave = rest.split_off(..count).unwrap_or_default();
            for (put, result) in wave.iter().zip(write(client.begin(count)?, wave, &self.options).await) {
                match result {
                    // A version that lacks it is never published, so nothing is left unknown.
                    Err(Error::OutcomeUnknown(cause)) => return Err(Error::Unavailable(cause)),
                    // The masters are asked why, and this is what the rank knows if they do not answer.
                    Err(error) if error == not_of_a_draft(&put.key) => {
                        return Err(Error::Aborted(
                            "the draft ended before this rank had written its shards".into(),
                        ));
                    }
                    other => other?,
                };
            }
            self.written += count as u64;
        }
        Ok(())
    }
}

/// The parts that no rank has written or reserved. Unlike a reservation, asking costs no log entry.
async fn unclaimed<'a>(client: &ClientCore, parts: Vec<Put<'a>>) -> Result<Vec<Put<'a>>> {
    let mut left = Vec::new();
    for parts in cut(parts, u64::MAX, CLAIMS_AT_ONCE, |_| 0) {
        let (call, keys) = (client.begin(0)?, parts.iter().map(|put| put.key.clone()).collect());
        let found = call.catalog.lookup(keys, Touch::Peek, call.deadline).await?;
        left.extend(parts.into_iter().zip(found).filter_map(|(put, found)| found.is_none().then_some(put)));
    }
    Ok(left)
}

/// It covers the dtype and the whole shape, so that ranks which disagree on those are still found out.
fn digest(shard: &TensorMeta) -> u64 {
    let mut hasher = blake3::Hasher::new();
    hasher.update(shard.dtype.name().as_bytes());
    for number in shard.shape.iter().chain(&shard.region.offset).chain(&shard.region.shape) {
        hasher.update(&number.to_le_bytes());
    }
    let mut digest = [0; 8];
    hasher.finalize_xof().fill(&mut digest);
    u64::from_le_bytes(digest)
}
