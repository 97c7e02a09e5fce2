//! Fills boxes of tensors: from whichever shards they touch, and through a scratch if their elements change type.

use std::sync::Arc;

use shardwell_tensor::{DType, Region, fp8};
use shardwell_transport::{Alias, Task, Writable};

use super::{deltas::Backlog, reader::Reader, shards::Read};
use crate::{
    Result,
    client::weights::{encoding::Encoding, manifest::Shard, padded, view::View, waves},
};

/// With its last part a wave stays within 256 MiB. The link is idle for about 0.2 ms between two waves.
const CONVERSION_WAVE_BYTES: u64 = 223 << 20;

/// A tensor of a version: its stored type, and shards that tile it.
#[derive(Debug, Clone, Copy)]
pub(super) struct Stored<'p> {
    pub dtype: DType,
    pub shards: &'p [Arc<Shard>],
}

/// A box of a tensor, and where it goes.
#[derive(Debug, Clone)]
pub(super) struct Piece<'p> {
    pub stored: Stored<'p>,
    pub view: View<'p, Writable>,
    pub scales: Scales<'p>,
}

#[derive(Debug, Clone)]
pub(super) enum Scales<'p> {
    None,
    /// The elements are quantised, and their scales go here.
    To(View<'p, Writable>),
    /// The elements are dequantised by these scales.
    From(Stored<'p>),
}

impl<'p> Piece<'p> {
    pub fn plain(stored: Stored<'p>, view: View<'p, Writable>) -> Self {
        Self { stored, view, scales: Scales::None }
    }

    /// The part for a box that lies inside its own.
    fn with_view(&self, view: View<'p, Writable>) -> Result<Self> {
        let scales = match &self.scales {
            Scales::To(scales) => Scales::To(scales.narrow(fp8::scales_of(&view.region)?)?),
            other => other.clone(),
        };
        Ok(Self { stored: self.stored, view, scales })
    }

    fn scratch_len(&self) -> u64 {
        let scales = fp8::scales_of(&self.view.region).map_or(0, |scales| 4 * scales.volume());
        let scales = if matches!(self.scales, Scales::From(_)) { padded(scales) } else { 0 };
        padded(self.view.region.volume() * self.stored.dtype.size()) + scales
    }
}

/// The pieces share no memory.
pub(super) async fn fill(reader: Reader<'_>, pieces: Vec<Piece<'_>>) -> Result<()> {
    let (mut plain, mut converted) = (Vec::with_capacity(pieces.len()), Vec::new());
    for piece in pieces {
        if piece.stored.dtype == piece.view.layout.dtype() {
            plain.push(piece);
            continue;
        }
        for part in piece.view.parts(piece.stored.dtype.size().max(piece.view.layout.dtype().size()))? {
            converted.push(piece.with_view(part)?);
        }
    }
    fill_plain(reader, &plain).await?;
    let turn = reader.client.connection.env.random() as usize % converted.len().max(1);
    converted.rotate_left(turn);
    converted.sort_by_key(|piece| piece.view.memory.gpu());
    for on_one_device in converted.chunk_by(|a, b| a.view.memory.gpu() == b.view.memory.gpu()) {
        for wave in waves(on_one_device, CONVERSION_WAVE_BYTES, Piece::scratch_len) {
            fill_converted(reader, wave).await?;
        }
    }
    Ok(())
}

async fn fill_plain(reader: Reader<'_>, pieces: &[Piece<'_>]) -> Result<()> {
    let (mut reads, mut backlog) = (Vec::with_capacity(pieces.len()), Backlog::default());
    for Piece { stored, view, .. } in pieces {
        for shard in stored.shards {
            let Some(copy) = shard.meta.plan_read(&view.region, &view.layout, view.first) else { continue };
            match shard.encoding() {
                Some(Encoding::Delta { .. }) => {
                    backlog.rebuild(reader, shard.clone(), view, copy, &mut reads).await?
                }
                _ => reads.push(Read { shard: shard.clone(), copy, memory: view.memory }),
            }
        }
    }
    reader.read(reads).await?;
    backlog.apply(reader).await
}

async fn fill_converted(reader: Reader<'_>, wave: &[Piece<'_>]) -> Result<()> {
    let (engine, len) = (reader.client.connection.mover.engine(), wave.iter().map(Piece::scratch_len).sum());
    let mut scratch = engine.scratch(wave[0].view.memory.gpu(), len)?;
    let target = scratch.target();
    let (source, mut staged, mut tasks, mut next) = (target.as_source(), Vec::new(), Vec::new(), 0);
    let mut stage = |stored, region: &Region| {
        let Stored { dtype, .. } = stored;
        let result = View::packed(&source, &mut next.clone(), dtype, region);
        staged.push(Piece::plain(stored, View::packed(&target, &mut next, dtype, region)?));
        result
    };
    for Piece { stored, view, scales } in wave {
        let (elements, region) = (stage(*stored, &view.region)?, &view.region);
        tasks.push(match scales {
            Scales::None => Task::convert(elements.floats()?, view.floats()?),
            Scales::To(scales) => Task::quantize(region, elements.floats()?, view.plan()?, scales.plan()?),
            Scales::From(scales) => {
                let scales = stage(*scales, &fp8::scales_of(region)?)?;
                Task::dequantize(region, elements.plan()?, scales.plan()?, view.floats()?)
            }
        });
    }
    fill_plain(reader, &staged).await?;
    engine.compute(&tasks, reader.client.begin(0)?.deadline)?;
    Ok(())
}
