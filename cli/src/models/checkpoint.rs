//! Finds the files of a checkpoint, and checks that none is missing.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use serde::Deserialize;

use super::files::{INDEX, MAX_JSON_BYTES, Source, read_header};

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// A safetensors file, the files that an index names, or those of a folder.
pub fn survey(path: &Path) -> anyhow::Result<Vec<Source>> {
    let (index, files) = match path.is_dir() {
        true => list_folder(path)?,
        false if is_index(path) => (Some(path.into()), Vec::new()),
        false => (None, vec![path.into()]),
    };
    let expected = match &index {
        Some(index) => read_index(index).with_context(|| format!("cannot read {index:?}"))?,
        None => BTreeMap::new(),
    };
    let files = BTreeSet::from_iter(files.iter().chain(expected.values()));
    let sources = files.iter().map(|file| read_header(file).with_context(|| format!("cannot read {file:?}")));
    let sources = sources.collect::<anyhow::Result<Vec<_>>>()?;

    let mut homes = BTreeMap::new();
    for source in &sources {
        for (name, _) in &source.tensors {
            if let Some(other) = homes.insert(name, &source.path) {
                bail!("tensor {name:?} is in both {other:?} and {:?}", source.path);
            }
        }
    }
    for (name, file) in &expected {
        ensure!(homes.get(name) == Some(&file), "the index puts tensor {name:?} in {file:?}, which lacks it");
    }
    ensure!(!homes.is_empty(), "{path:?} has no safetensors file with a tensor in it");
    Ok(sources)
}

/// The folder's index, or else all its safetensors files.
fn list_folder(folder: &Path) -> anyhow::Result<(Option<PathBuf>, Vec<PathBuf>)> {
    let files = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<BTreeSet<_>>>()?;
    if let Some(usual) = files.get(&folder.join(INDEX)) {
        return Ok((Some(usual.clone()), Vec::new()));
    }
    match files.iter().filter(|file| is_index(file)).collect::<Vec<_>>()[..] {
        [] => {}
        [index] => return Ok((Some(index.clone()), Vec::new())),
        [one, other, ..] => bail!("the folder has both {one:?} and {other:?}; import one of those"),
    }
    let files: Vec<_> = files.into_iter().filter(|file| lower_name(file).ends_with(".safetensors")).collect();
    check_numbering(&files)?;
    Ok((None, files))
}

fn lower_name(file: &Path) -> String {
    file.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Some libraries put a variant in the name, as in `model.safetensors.index.fp16.json`.
fn is_index(file: &Path) -> bool {
    let name = lower_name(file);
    name.contains(".safetensors.index.") && name.ends_with(".json")
}

/// Without an index, only names like `model-00002-of-00003.safetensors` say how many files there are.
fn check_numbering(files: &[PathBuf]) -> anyhow::Result<()> {
    let mut series = BTreeMap::<(String, u64), BTreeSet<u64>>::new();
    for file in files {
        if let Some((pattern, number, count)) = numbered(&lower_name(file)) {
            series.entry((pattern, count)).or_default().insert(number);
        }
    }
    for ((pattern, count), numbers) in series {
        // Most checkpoints count from 1. Some count from 0, and end either at the count or before it.
        let first = u64::from(!numbers.contains(&0));
        if let Some(missing) = (0..count).map(|place| first + place).find(|number| !numbers.contains(number))
        {
            bail!("the folder lacks file {missing} of {count}, of those named like {pattern:?}");
        }
    }
    Ok(())
}

/// The name without its number, the number, and the count.
fn numbered(name: &str) -> Option<(String, u64, u64)> {
    let (before, after) = name.rsplit_once("-of-")?;
    let stem = before.trim_end_matches(|c: char| c.is_ascii_digit());
    let count = after.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?;
    Some((format!("{stem}*-of-{after}"), before[stem.len()..].parse().ok()?, count))
}

/// The file of each tensor.
fn read_index(path: &Path) -> anyhow::Result<BTreeMap<String, PathBuf>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_JSON_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_JSON_BYTES, "it is larger than {MAX_JSON_BYTES} bytes");
    let index: Index = serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))?;
    for file in index.weight_map.values() {
        ensure!(
            Path::new(file).file_name() == Some(file.as_ref()),
            "it names {file:?}, which is not a file in its folder"
        );
    }
    Ok(index.weight_map.into_iter().map(|(tensor, file)| (tensor, path.with_file_name(file))).collect())
}
