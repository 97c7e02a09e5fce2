use std::{fs::File, os::unix::fs::FileExt};

use anyhow::Context;
use indicatif::ProgressBar;
use shardwell::{Client, Draft, Layout, PublishOptions, Put, Region, Shard, TensorSource, format_size};

use super::{
    checkpoint, files,
    pieces::{PIECE_BYTES, pieces},
};
use crate::{arguments::Import, show::progress};

/// A box of a tensor, with the tensor's name and layout.
type Piece<'a> = (&'a str, &'a Layout, Region);

pub async fn import(client: &Client, arguments: &Import) -> anyhow::Result<()> {
    let sources = checkpoint::survey(&arguments.path)?;
    let model = match &arguments.model {
        Some(model) => model.clone(),
        None => {
            let path = std::path::absolute(&arguments.path)?;
            let name = if path.is_dir() { path.file_name() } else { path.file_stem() };
            name.and_then(|name| name.to_str()).context("the path gives no name; use --model")?.into()
        }
    };
    let steps: Vec<_> = client.versions(Some(&model)).await?.iter().map(|known| known.step).collect();
    let step = arguments.step.unwrap_or_else(|| steps.iter().max().map_or(0, |last| last.saturating_add(1)));
    // Publishing it again would count as a trainer that has gone back, and end the later steps.
    anyhow::ensure!(
        !steps.contains(&step),
        "cannot publish step {step} of model {model:?}: it is already published"
    );
    let mut options = PublishOptions::default();
    (options.keep, options.replicas) = (arguments.keep, arguments.replicas);

    let tensors = || sources.iter().flat_map(|source| &source.tensors);
    let bytes = tensors().map(|(_, layout)| layout.data_len()).sum();
    let (mut draft, bar, mut buffer) =
        (client.draft(&model, step, &options).await?, progress(bytes)?, Vec::new());
    for source in &sources {
        copy_file(source, &mut draft, &mut buffer, &bar)
            .await
            .with_context(|| format!("cannot import {:?}", source.path))?;
    }
    draft.publish().await?;
    bar.finish_and_clear();
    eprintln!("Published step {step} of {model:?}: {} tensors, {}.", tensors().count(), format_size(bytes));
    Ok(())
}

async fn copy_file(
    source: &files::Source,
    draft: &mut Draft,
    buffer: &mut Vec<u8>,
    bar: &ProgressBar,
) -> anyhow::Result<()> {
    let all = source.tensors.iter().flat_map(|(name, layout)| {
        pieces(layout.shape(), layout.dtype().size(), PIECE_BYTES)
            .map(move |region| (name.as_str(), layout, region))
    });
    let size = |(_, layout, region): &Piece<'_>| region.volume() * layout.dtype().size();
    let (file, mut position, mut all) = (File::open(&source.path)?, source.data_start, all.peekable());
    while all.peek().is_some() {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while let Some(piece) = all.next_if(|piece| bytes + size(piece) <= PIECE_BYTES) {
            bytes += size(&piece);
            batch.push(piece);
        }
        buffer.resize(bytes as usize, 0);
        file.read_exact_at(buffer, position)?;
        let (mut puts, mut first) = (Vec::new(), 0);
        for piece @ (name, layout, region) in &batch {
            let tensor = TensorSource::new(
                buffer[..].into(),
                first,
                Layout::contiguous(layout.dtype(), &region.shape)?,
            )?;
            let mut shard = Shard::default();
            (shard.full_shape, shard.offset) = (Some(layout.shape().into()), Some(region.offset.clone()));
            puts.push(Put::shard(name, tensor, shard));
            first += size(piece);
        }
        draft.add(&puts).await?;
        position += bytes;
        bar.inc(bytes);
    }
    Ok(())
}
