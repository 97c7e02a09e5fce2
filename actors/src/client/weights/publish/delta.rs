//! Turns a rank's shards into their changes since its last step.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use shardwell_store::models::{Needs, State, Summary};
use shardwell_tensor::changes::Tiles;
use shardwell_transport::{Plan, Scratch, Source, Task};

use super::items::Item;
use crate::{
    Result,
    client::{
        Call,
        weights::{
            baseline::{Baseline, Kept, Stripes},
            encoding::{Edition, Encoding, INDEX_ENTRY},
            padded,
        },
    },
};

/// The least part of a shard in a stripe. A version needs about as many earlier ones as the inverse.
const THINNEST_STRIPE: f64 = 1.0 / 32.0;
/// A stripe's size beside that of the changes. The cluster then holds at most 1 + 1 / 1.4 times the model for one version.
const STRIPE_PER_CHANGE: f64 = 1.4;

pub(super) struct DeltaWriter {
    old: Option<Baseline>,
    pub new: Baseline,
    /// It is the same on all ranks, since a version keeps all of each base for as long as any shard needs that.
    stripe_share: f64,
    pub needs: Needs,
}

/// One shard, as it is stored.
pub(super) struct Delta {
    pub encoding: Encoding,
    memory: Arc<Scratch>,
    stripe: Range<usize>,
    /// The index and the tiles.
    changes: Vec<u8>,
}

/// A shard on its way.
struct Comparison<'a> {
    tiles: Tiles<'a>,
    new: &'a [u8],
    offset: usize,
    old: Option<Kept>,
    stripe: Range<u64>,
    /// Bytes of the index, and of the changes so far.
    size: AtomicU64,
}

impl Delta {
    pub fn pieces(&self) -> Vec<Source<'_>> {
        vec![self.memory.bytes()[self.stripe.clone()].into(), self.changes[..].into()]
    }
}

impl Comparison<'_> {
    fn digest(&self) -> Result<Task<'_>> {
        let mut plan = Plan::default();
        plan.push_pieces(&[self.new.into()], 0..u64::MAX)?;
        Ok(Task::digest(plan))
    }

    /// The old bytes, while the changes are smaller than the whole shard.
    fn old(&self) -> Option<&[u8]> {
        self.old.as_ref().filter(|_| self.size.load(Relaxed) < self.new.len() as u64).map(Kept::bytes)
    }
}

impl DeltaWriter {
    /// `old` comes with the summary of its version, which the caller keeps open.
    pub fn new(new: Baseline, old: Option<(Baseline, Summary)>) -> Self {
        let churn = match &old {
            Some((_, Summary { state: State::Published { bytes, .. }, changed, .. })) => {
                *changed as f64 / *bytes as f64
            }
            _ => 0.0,
        };
        let stripe_share = (STRIPE_PER_CHANGE * churn).max(THINNEST_STRIPE);
        Self { old: old.map(|(old, _)| old), new, stripe_share, needs: Needs::default() }
    }

    /// The items are not converted.
    pub fn encode(&mut self, call: Call<'_>, items: &[Item<'_>]) -> Result<Vec<Delta>> {
        let (engine, mut plan, mut offsets, mut end) = (call.mover.engine(), Plan::default(), Vec::new(), 0);
        for view in items.iter().filter_map(Item::view) {
            view.add_to(&mut plan, end)?;
            offsets.push(end as usize);
            end += padded(view.bytes());
        }
        let mut memory = engine.scratch(None, end)?;
        engine.fill(&mut memory, &plan, call.deadline)?;
        let memory = Arc::new(memory);
        let shards =
            Vec::from_iter(items.iter().zip(offsets).map(|(item, offset)| self.begin(item, &memory, offset)));

        let tasks = shards.iter().map(Comparison::digest).collect::<Result<Vec<_>>>()?;
        let digests = engine.compute(&tasks, call.deadline)?;
        let tiles = shards.iter().flat_map(|shard| (0..shard.tiles.count()).map(move |tile| (shard, tile)));
        let mut tiles = &engine.map(&Vec::from_iter(tiles), end, |(shard, tile)| {
            let changes =
                shard.old().map(|old| shard.tiles.encode(*tile, old, shard.new)).unwrap_or_default();
            shard.size.fetch_add(changes.len() as u64, Relaxed);
            changes
        })[..];
        let finish = |((item, shard), digest): ((&Item<'_>, Comparison<'_>), u64)| {
            let tiles = tiles.split_off(..shard.tiles.count() as usize).unwrap_or_default();
            self.finish(item, shard, &memory, digest, tiles)
        };
        Ok(items.iter().zip(shards).zip(digests).map(finish).collect())
    }

    fn begin<'a>(&mut self, item: &'a Item<'_>, memory: &'a Scratch, offset: usize) -> Comparison<'a> {
        let (meta, tiles) = (&item.label.meta, Tiles::of(&item.label.meta));
        let kept = self.old.as_mut().and_then(|old| old.shards.remove(&place(item)));
        let old = kept.filter(|old| old.meta == *meta);
        let len = (meta.region.volume() as f64 * self.stripe_share).ceil() as u64 * meta.dtype.size();
        let stripe = old.as_ref().map_or(0..0, |old| old.stripes.next(len, meta.data_len()));
        let new = &memory.bytes()[offset..][..meta.data_len() as usize];
        Comparison { tiles, new, offset, old, stripe, size: AtomicU64::new(INDEX_ENTRY * tiles.count()) }
    }

    fn finish(
        &mut self,
        item: &Item<'_>,
        shard: Comparison<'_>,
        memory: &Arc<Scratch>,
        digest: u64,
        tiles: &[Vec<u8>],
    ) -> Delta {
        let (total, offset) = (shard.new.len() as u64, shard.offset);
        let changed = shard.old.as_ref().map_or(total, |_| shard.size.load(Relaxed).min(total));
        let is_smaller = changed + (shard.stripe.end - shard.stripe.start) < total;
        let base = self.old.as_ref().zip(shard.old.as_ref()).filter(|_| is_smaller);
        let base = base.map(|(old, kept)| Edition { version: old.id, digest: kept.digest });
        let (stripe, mut stripes, mut changes) =
            (base.map_or(0..total, |_| shard.stripe), Stripes::default(), Vec::new());
        if let Some(old) = shard.old.filter(|_| base.is_some()) {
            stripes = old.stripes;
            changes.extend(tiles.iter().flat_map(|tile| (tile.len() as u32).to_le_bytes()));
            tiles.iter().for_each(|tile| changes.extend_from_slice(tile));
        }
        stripes.add(self.new.id, &stripe, total);
        self.needs.bases.extend(stripes.bases());
        self.needs.changed += self.old.as_ref().map_or(0, |_| changed);
        let kept = Kept { meta: item.label.meta.clone(), memory: memory.clone(), offset, digest, stripes };
        self.new.shards.insert(place(item), kept);
        let within = offset + stripe.start as usize..offset + stripe.end as usize;
        Delta {
            encoding: Encoding::Delta { digest, stripe, base },
            memory: memory.clone(),
            stripe: within,
            changes,
        }
    }
}

fn place(item: &Item<'_>) -> (String, Vec<u64>) {
    (item.label.name.clone(), item.label.meta.region.offset.clone())
}

/// A baseline that has nothing yet.
pub(super) fn blank(id: u64, step: u64, replicas: u8) -> Baseline {
    Baseline { id, step, replicas, shards: BTreeMap::new() }
}
