//! Writes one rank's shards of a version.

use std::collections::BTreeSet;

use shardwell_store::{
    Key, Ticket, Touch,
    catalog::{Mode, Outcome},
    limits::MAX_RESERVATIONS,
    models,
};
use shardwell_tensor::TensorMeta;

use super::{
    delta::DeltaWriter,
    items::{Body, Item, Label, pack, unpack},
};
use crate::{
    Error, Put, PutOptions, Result,
    batch::cut,
    client::{
        lifetime::ClientCore,
        weights::{
            SCRATCH_WAVE_BYTES, WAVE_BYTES,
            encoding::{Encoding, Header},
            waves,
        },
        write::{not_of_a_draft, write},
    },
    error::invalid,
};

/// Shared parts that one call asks the leader about.
const CLAIMS_AT_ONCE: usize = 1 << 16;

pub(super) struct ShardWriter {
    pub client: ClientCore,
    id: u64,
    rank: u32,
    holder: Ticket,
    options: PutOptions,
    next_number: u32,
    /// The shared parts that this rank has given.
    shared: BTreeSet<Key>,
    pub delta: Option<DeltaWriter>,
    pub written: u64,
}

impl ShardWriter {
    pub fn new(client: ClientCore, id: u64, rank: u32, holder: Ticket, options: PutOptions) -> Self {
        Self {
            client,
            id,
            rank,
            holder,
            options,
            next_number: 0,
            shared: BTreeSet::new(),
            delta: None,
            written: 0,
        }
    }

    /// A part that several ranks hold has one key, and is written by the rank that reserves that key. The rank whose turn it is
    /// reserves it first of all. The others look last of all, and take what nobody has.
    pub async fn add(&mut self, items: &[Item<'_>]) -> Result<()> {
        let (mut own, mut in_turn, mut out_of_turn) =
            (Vec::with_capacity(items.len()), Vec::new(), Vec::new());
        for item in items {
            match item.label.has_turn {
                None => own.push(item.clone()),
                Some(_) if !self.shared.insert(self.shared_key(&item.label)) => {}
                Some(true) => in_turn.push(item),
                Some(false) => out_of_turn.push(item),
            }
        }
        own.extend(self.reserve(in_turn).await?);
        self.write(own).await?;
        let left = self.reserve(self.unclaimed(out_of_turn).await?).await?;
        self.write(left).await
    }

    /// Returns the parts that have fallen to this rank.
    async fn reserve<'a>(&self, parts: Vec<&Item<'a>>) -> Result<Vec<Item<'a>>> {
        let mut won = Vec::new();
        for parts in cut(parts, u64::MAX, CLAIMS_AT_ONCE, |_| 0) {
            let call = self.client.begin(0)?;
            let keys = parts.iter().map(|item| (self.shared_key(&item.label), item.label.meta.data_len()));
            let answers = call.catalog.reserve(self.holder, keys.collect(), Mode::Defer, call.deadline).await;
            for (item, reserved) in parts.into_iter().zip(answers) {
                match reserved?.outcome {
                    Outcome::Done => won.push(item.clone()),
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

    /// The parts that no rank has written or reserved. Unlike a reservation, asking costs no log entry.
    async fn unclaimed<'i, 'a>(&self, parts: Vec<&'i Item<'a>>) -> Result<Vec<&'i Item<'a>>> {
        let mut left = Vec::new();
        for parts in cut(parts, u64::MAX, CLAIMS_AT_ONCE, |_| 0) {
            let (call, keys) = (self.client.begin(0)?, parts.iter().map(|item| self.shared_key(&item.label)));
            let found = call.catalog.lookup(keys.collect(), Touch::Peek, call.deadline).await?;
            left.extend(
                parts.into_iter().zip(found).filter_map(|(item, found)| found.is_none().then_some(item)),
            );
        }
        Ok(left)
    }

    async fn write(&mut self, items: Vec<Item<'_>>) -> Result<()> {
        let (mut converted, plain): (Vec<_>, Vec<_>) = items.into_iter().partition(Item::is_converted);
        self.write_plain(&plain).await?;
        converted.sort_by_key(Item::gpu);
        for on_one_device in converted.chunk_by(|a, b| a.gpu() == b.gpu()) {
            for wave in waves(on_one_device, SCRATCH_WAVE_BYTES, Item::packed_len) {
                let (call, len) = (self.client.begin(0)?, wave.iter().map(Item::packed_len).sum());
                let mut scratch = call.mover.engine().scratch(wave[0].gpu(), len)?;
                let packed = pack(call, wave, &scratch.target())?;
                let memory = scratch.source();
                let mut items = unpack(&packed, &memory)?;
                // The claim was for the item that they were made from.
                items.iter_mut().for_each(|item| item.label.has_turn = None);
                self.write_plain(&items).await?;
            }
        }
        Ok(())
    }

    async fn write_plain(&mut self, items: &[Item<'_>]) -> Result<()> {
        let limit = if self.delta.is_some() { SCRATCH_WAVE_BYTES } else { WAVE_BYTES };
        for wave in waves(items, limit, |item| item.view().map_or(0, |_| item.packed_len())) {
            let call = self.client.begin(0)?;
            let deltas =
                self.delta.as_mut().map(|delta| delta.encode(call, wave)).transpose()?.unwrap_or_default();
            let mut puts = Vec::with_capacity(wave.len());
            for (position, item @ Item { label, body }) in wave.iter().enumerate() {
                puts.extend(match (deltas.get(position), body) {
                    (Some(delta), _) => {
                        Some(Put::pieces(self.key_with(label, &delta.encoding)?, delta.pieces()))
                    }
                    (None, Body::InPlace(encoding)) => {
                        Some(Put::pieces(self.key_with(label, encoding)?, Vec::new()))
                    }
                    (None, _) if label.has_turn.is_some() => item.put(self.shared_key(label)),
                    (None, _) => item.put(self.own_key(label.name.as_bytes())),
                });
            }
            self.commit(&puts).await?;
        }
        Ok(())
    }

    async fn commit(&mut self, puts: &[Put<'_>]) -> Result<()> {
        for (put, result) in puts.iter().zip(write(self.client.begin(puts.len())?, puts, &self.options).await)
        {
            match result {
                // The masters are asked why, and this is what the rank knows if they do not answer.
                Err(error) if error == not_of_a_draft(&put.key) => {
                    return Err(Error::Aborted(
                        "the draft ended before this rank had written its shards".into(),
                    ));
                }
                other => other.map_err(Error::before_publication)?,
            };
        }
        self.written += puts.len() as u64;
        Ok(())
    }

    fn shared_key(&self, Label { name, meta, .. }: &Label) -> Key {
        models::shared_key(self.id, digest(meta), self.client.connection.catalog.namespace(), name.as_bytes())
    }

    fn own_key(&mut self, name: &[u8]) -> Key {
        self.next_number += 1;
        models::shard_key(
            self.id,
            self.rank,
            self.next_number - 1,
            self.client.connection.catalog.namespace(),
            name,
        )
    }

    fn key_with(&mut self, label: &Label, encoding: &Encoding) -> Result<Key> {
        let header = Header { meta: label.meta.clone(), rank: self.rank, encoding: encoding.clone() };
        Ok(self.own_key(&header.with_name(&label.name)?))
    }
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
