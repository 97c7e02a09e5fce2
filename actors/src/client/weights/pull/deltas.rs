//! Reads shards that are stored as changes to earlier versions.

use std::{collections::BTreeMap, iter::once, ops::Range, sync::Arc};

use shardwell_tensor::{StridedCopy, changes::Tiles};
use shardwell_transport::{Float, Scratch, Writable};

use super::{reader::Reader, shards::Read};
use crate::{
    Error, Result,
    client::weights::{
        encoding::{Edition, Encoding, INDEX_ENTRY},
        manifest::Shard,
        view::View,
        waves,
    },
    error::invalid,
};

/// Changes that are read and decoded at once. Decoded, they take up to 5 times as much.
const WAVE_BYTES: u64 = 32 << 20;

/// One version's changes to one shard, for one target.
struct Changes<'p> {
    shard: Arc<Shard>,
    view: View<'p, Writable>,
    /// The shard's bytes that need them. The others come from this version's stripe or a later one's.
    needed: Vec<Range<u64>>,
    index: u64,
}

/// The changes that targets still lack, by version.
#[derive(Default)]
pub(super) struct Backlog<'p>(BTreeMap<u64, Vec<Changes<'p>>>);

fn stripe_and_base(shard: &Shard) -> Result<(&Range<u64>, Option<Edition>)> {
    match shard.encoding() {
        Some(Encoding::Delta { stripe, base, .. })
            if base.is_none_or(|base| base.version < shard.version) =>
        {
            Ok((stripe, *base))
        }
        _ => Err(Error::mismatched_answer()),
    }
}

async fn fetch_base(reader: Reader<'_>, shard: &Shard, base: Edition) -> Result<Arc<Shard>> {
    let found = reader.listings.counterpart(reader.client, base.version, shard).await?;
    Some(found).filter(|found| found.edition() == Some(base)).ok_or_else(Error::mismatched_answer)
}

fn without(ranges: &[Range<u64>], gap: &Range<u64>) -> Vec<Range<u64>> {
    let sides =
        |range: &Range<u64>| [range.start..range.end.min(gap.start), range.start.max(gap.end)..range.end];
    ranges.iter().flat_map(sides).filter(|range| !range.is_empty()).collect()
}

impl<'p> Backlog<'p> {
    /// For a target with arbitrary contents. Adds the reads of the newest stripe for each of its bytes, which come first.
    pub async fn rebuild(
        &mut self,
        reader: Reader<'_>,
        mut shard: Arc<Shard>,
        view: &View<'p, Writable>,
        copy: StridedCopy,
        reads: &mut Vec<Read<'p>>,
    ) -> Result<()> {
        let mut needed = Vec::from_iter(once(copy.object..copy.object_end()));
        loop {
            let (stripe, base) = stripe_and_base(&shard)?;
            for range in &needed {
                copy.clip(range.start.max(stripe.start)..range.end.min(stripe.end), &mut |part| {
                    let copy = StridedCopy { object: part.object - stripe.start, ..part };
                    reads.push(Read { shard: shard.clone(), copy, memory: view.memory });
                });
            }
            needed = without(&needed, stripe);
            let Some(base) = base.filter(|_| !needed.is_empty()) else { return Ok(()) };
            self.add(&shard, view, needed.clone())?;
            shard = fetch_base(reader, &shard, base).await?;
        }
    }

    /// For a target that holds `held`. Returns false if the changes since are not all kept.
    pub async fn catch_up(
        &mut self,
        reader: Reader<'_>,
        mut shard: Arc<Shard>,
        view: &View<'p, Writable>,
        held: Edition,
    ) -> Result<bool> {
        let all = Vec::from_iter(once(0..shard.meta.data_len()));
        let (mut steps, mut uncovered) = (Vec::new(), all.clone());
        while shard.edition() != Some(held) {
            let (stripe, Some(base)) = stripe_and_base(&shard)? else { return Ok(false) };
            uncovered = without(&uncovered, stripe);
            steps.push(shard.clone());
            match base == held {
                true => break,
                false if base.version <= held.version || uncovered.is_empty() => return Ok(false),
                false => shard = fetch_base(reader, &shard, base).await?,
            }
        }
        steps.iter().try_for_each(|shard| self.add(shard, view, all.clone())).map(|()| true)
    }

    /// Applies the changes, oldest first. A target of another float type gets them converted.
    pub async fn apply(self, reader: Reader<'_>) -> Result<()> {
        for changes in self.0.values() {
            let entries = |changes: &Changes<'_>| INDEX_ENTRY * Tiles::of(&changes.shard.meta).count();
            let ranges =
                changes.iter().map(|changes| (changes, changes.index..changes.index + entries(changes)));
            let indexes = fetch(reader, ranges).await?;
            let (mut rest, mut tiles) = (indexes.bytes(), Vec::new());
            for changes in changes {
                changes.list_tiles(
                    rest.split_off(..entries(changes) as usize).unwrap_or_default(),
                    &mut tiles,
                )?;
            }
            for wave in waves(&tiles, WAVE_BYTES, |(.., range)| range.end - range.start) {
                apply_tiles(reader, wave).await?;
            }
        }
        Ok(())
    }

    fn add(&mut self, shard: &Arc<Shard>, view: &View<'p, Writable>, needed: Vec<Range<u64>>) -> Result<()> {
        let (stripe, _) = stripe_and_base(shard)?;
        let changes =
            Changes { shard: shard.clone(), view: view.clone(), needed, index: stripe.end - stripe.start };
        self.0.entry(shard.version).or_default().push(changes);
        Ok(())
    }
}

/// A tile's number, and its bytes in the object.
type Tile<'c, 'p> = (&'c Changes<'p>, u64, Range<u64>);

impl<'p> Changes<'p> {
    fn list_tiles<'c>(&'c self, index: &[u8], wanted: &mut Vec<Tile<'c, 'p>>) -> Result<()> {
        let (tiles, mut end) = (Tiles::of(&self.shard.meta), self.index + index.len() as u64);
        for (tile, len) in (0..).zip(index.as_chunks().0) {
            let (bytes, span) = (end..end + u64::from(u32::from_le_bytes(*len)), tiles.span(tile));
            end = bytes.end;
            let is_needed = self.needed.iter().any(|range| range.start < span.end && span.start < range.end);
            if !bytes.is_empty() && is_needed && tiles.touches(tile, self.view.placement()) {
                wanted.push((self, tile, bytes));
            }
        }
        if end == self.shard.len() {
            Ok(())
        } else {
            Err(invalid!("the changes of tensor {:?} are damaged", self.shard.name))
        }
    }
}

async fn apply_tiles(reader: Reader<'_>, tiles: &[Tile<'_, '_>]) -> Result<()> {
    let fetched = fetch(reader, tiles.iter().map(|(changes, _, range)| (*changes, range.clone()))).await?;
    let mut rest = fetched.bytes();
    let tiles = tiles.iter().map(|(changes, tile, range)| {
        (*changes, *tile, rest.split_off(..(range.end - range.start) as usize).unwrap_or_default())
    });
    let (call, tiles) = (reader.client.begin(0)?, Vec::from_iter(tiles));
    // Decoding a byte takes far longer than copying it.
    let decoded =
        call.mover.engine().map(&tiles, 16 * fetched.bytes().len() as u64, |(changes, tile, bytes)| {
            let Changes { shard, view, .. } = changes;
            let mut updates = Tiles::of(&shard.meta).decode(*tile, bytes, view.placement())?;
            if let (Some(from), Some(to)) = (Float::of(shard.meta.dtype), Float::of(view.layout.dtype()))
                && from != to
            {
                updates.values = from.converted(&updates.values, to);
            }
            Ok((view.memory, updates))
        });
    Ok(call.mover.engine().scatter(&decoded.into_iter().collect::<Result<Vec<_>>>()?, call.deadline)?)
}

/// Reads ranges of objects into host memory, one after another.
async fn fetch<'c, 'p: 'c>(
    reader: Reader<'_>,
    ranges: impl IntoIterator<Item = (&'c Changes<'p>, Range<u64>)>,
) -> Result<Scratch> {
    let (mut copies, mut end) = (Vec::<(&Arc<Shard>, StridedCopy)>::new(), 0);
    for (Changes { shard, .. }, range) in ranges {
        let len = range.end - range.start;
        match copies.last_mut() {
            Some((last, copy)) if Arc::ptr_eq(last, shard) && copy.object_end() == range.start => {
                copy.run += len
            }
            _ => copies.push((shard, StridedCopy::contiguous(range.start, end, len))),
        }
        end += len;
    }
    let mut scratch = reader.client.connection.mover.engine().scratch(None, end)?;
    let memory = &scratch.target();
    reader
        .read(copies.into_iter().map(|(shard, copy)| Read { shard: shard.clone(), copy, memory }).collect())
        .await?;
    Ok(scratch)
}
