use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File, Permissions},
    io::Write,
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use anyhow::{Context, ensure};
use indicatif::ProgressBar;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::json;
use shardwell::{Client, Selection, TensorSpec, Version, Which, format_size};

use super::{
    files,
    pieces::{PIECE_BYTES, pieces},
};
use crate::{arguments::Export, show::progress};

type Tensors<'a> = Vec<(&'a str, &'a TensorSpec)>;

/// Everything is written beside the target and then renamed, so a failure leaves no part of a model.
pub async fn export(client: &Client, arguments: &Export) -> anyhow::Result<()> {
    let (path, which) =
        (std::path::absolute(&arguments.path)?, arguments.step.map_or(Which::Latest, Which::Step));
    let one_file = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("safetensors"));
    let taken = path.exists()
        && (one_file || fs::read_dir(&path).map_or(true, |mut entries| entries.next().is_some()));
    ensure!(!taken, "{path:?} already exists; give a new file, or a new or empty folder");
    let version = client.open_version(&arguments.model, which, Duration::ZERO).await?.without_relays();

    let (mut shards, mut room) = (Vec::<Tensors<'_>>::new(), 0);
    for (name, spec) in version.tensors() {
        if shards.is_empty() || (!one_file && spec.size() > room) {
            shards.push(Vec::new());
            room = arguments.max_file_size;
        }
        shards.last_mut().into_iter().for_each(|shard| shard.push((name, spec)));
        room = room.saturating_sub(spec.size());
    }
    let parent = path.parent().context("the path has no parent folder")?;
    let draft = tempfile::Builder::new()
        .prefix(".shardwell-")
        .permissions(Permissions::from_mode(0o777))
        .tempdir_in(parent);
    let draft = draft.with_context(|| format!("cannot write to {parent:?}"))?;
    let (info, count, mut homes) = (version.info(), shards.len(), BTreeMap::new());
    let bar = progress(info.bytes)?;
    for (number, tensors) in (1..).zip(shards) {
        let file = if count == 1 {
            "model.safetensors".into()
        } else {
            format!("model-{number:05}-of-{count:05}.safetensors")
        };
        homes.extend(tensors.iter().map(|(name, _)| (*name, file.clone())));
        write_file(client, &version, tensors, &draft.path().join(file), &bar)
            .await
            .with_context(|| format!("cannot write {path:?}"))?;
    }
    if count > 1 {
        let index = json!({"metadata": {"total_size": info.bytes}, "weight_map": homes});
        fs::write(draft.path().join(files::INDEX), serde_json::to_vec_pretty(&index)?)?;
    }
    let written = if one_file { draft.path().join("model.safetensors") } else { draft.path().into() };
    fs::rename(written, &path).with_context(|| format!("cannot write {path:?}"))?;
    bar.finish_and_clear();
    eprintln!(
        "Wrote step {} of {:?}: {} tensors, {}.",
        info.step,
        info.model,
        info.tensors,
        format_size(info.bytes)
    );
    Ok(())
}

async fn write_file(
    client: &Client,
    version: &Version,
    mut tensors: Tensors<'_>,
    path: &Path,
    bar: &ProgressBar,
) -> anyhow::Result<()> {
    // The format has no padding, so this order is what keeps each tensor aligned.
    tensors.sort_by_key(|(_, spec)| std::cmp::Reverse(spec.dtype.size()));
    let (mut infos, mut end) = (Vec::new(), 0);
    for (name, spec) in &tensors {
        let described = files::to_file(spec.dtype, &spec.shape).filter(|_| *name != "__metadata__");
        let (dtype, shape) = described.with_context(|| {
            format!("safetensors cannot hold tensor {name:?} of {} and shape {:?}", spec.dtype, spec.shape)
        })?;
        let start = end;
        end += spec.size() as usize;
        infos.push((name.to_string(), TensorInfo { dtype, shape, data_offsets: (start, end) }));
    }
    // transformers refuses a file that names no framework.
    let mut header =
        serde_json::to_vec(&Metadata::new(Some(HashMap::from([("format".into(), "pt".into())])), infos)?)?;
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut file = File::create(path)?;
    file.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat())?;
    for (name, spec) in tensors {
        for region in pieces(&spec.shape, spec.dtype.size(), PIECE_BYTES) {
            let piece = client.pull_tensor(version, name, Selection::of(&region)).await?;
            file.write_all(&piece.data)?;
            bar.inc(piece.data.len() as u64);
        }
    }
    Ok(file.sync_all()?)
}
