//! Brings targets up to date by their changes alone, if they still hold what an earlier pull left there.
//!
//! A digest of the target's memory decides that, so an engine may do what it likes to its weights between two pulls.

use shardwell_transport::{Alias, Task, codec};

use super::{
    deltas::Backlog,
    pieces::{Piece, Scales, Stored, fill},
    reader::Reader,
};
use crate::{
    Result,
    client::weights::{
        WAVE_BYTES,
        pulled::{Filled, TargetId},
        view::View,
        waves,
    },
};

/// The pieces share no memory.
pub(super) async fn refresh(reader: Reader<'_>, pieces: Vec<Piece<'_>>) -> Result<()> {
    // Each of `tracked` lies within one shard.
    let (mut tracked, mut whole) = (Vec::new(), Vec::new());
    for piece in pieces {
        if !matches!(piece.scales, Scales::None)
            || !piece.stored.shards.iter().all(|shard| shard.edition().is_some())
        {
            whole.push(piece);
            continue;
        }
        for shards in piece.stored.shards.chunks(1) {
            let Some(shared) = shards[0].meta.region.intersect(&piece.view.region) else { continue };
            let part = Piece::plain(Stored { shards, ..piece.stored }, piece.view.narrow(shared)?);
            tracked.push((identify(reader, &part)?, part));
        }
    }
    let pulled = &reader.client.weights().pulled;
    let (mut known, mut backlog) = (Vec::new(), Backlog::default());
    for (target, part) in &tracked {
        match pulled.get(target) {
            Some(filled) => known.push((filled, part)),
            None => whole.push(part.clone()),
        }
    }
    let now = digests(reader, &Vec::from_iter(known.iter().map(|(_, part)| *part)))?;
    for ((Filled { from, digest }, part), now) in known.into_iter().zip(now) {
        if digest != now || !backlog.catch_up(reader, part.stored.shards[0].clone(), &part.view, from).await?
        {
            whole.push(part.clone());
        }
    }
    fill(reader, whole).await?;
    backlog.apply(reader).await?;
    let now = digests(reader, &Vec::from_iter(tracked.iter().map(|(_, part)| part)))?;
    let filled = tracked.iter().zip(now).filter_map(|((target, part), digest)| {
        Some((*target, Filled { from: part.stored.shards[0].edition()?, digest }))
    });
    pulled.note(filled.collect());
    Ok(())
}

fn identify(reader: Reader<'_>, Piece { stored, view, .. }: &Piece<'_>) -> Result<TargetId> {
    let (shard, layout, mut id) = (&stored.shards[0], &view.layout, TargetId::default());
    let place = (view.memory.address().wrapping_add(view.first), layout.dtype(), layout.strides());
    let described = (&reader.listings.info.model, &shard.name, &view.region, place);
    blake3::Hasher::new().update(&codec::encode(&described)?).finalize_xof().fill(&mut id);
    Ok(id)
}

fn digests(reader: Reader<'_>, parts: &[&Piece<'_>]) -> Result<Vec<u64>> {
    let mut digests = Vec::with_capacity(parts.len());
    for wave in waves(parts, WAVE_BYTES, |part| part.view.bytes()) {
        let sources = Vec::from_iter(wave.iter().map(|part| part.view.memory.as_source()));
        let task = |(part, memory): (&&Piece<'_>, _)| {
            let View { region, first, layout, .. } = part.view.clone();
            View { region, memory, first, layout }.plan().map(Task::digest)
        };
        let (call, tasks) =
            (reader.client.begin(0)?, wave.iter().zip(&sources).map(task).collect::<Result<Vec<_>>>()?);
        digests.extend(call.mover.engine().compute(&tasks, call.deadline)?);
    }
    Ok(digests)
}
