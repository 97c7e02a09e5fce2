//! `shardwell ls` and `stat`.

use std::{collections::BTreeSet, pin::pin, time::Duration};

use anyhow::ensure;
use futures::TryStreamExt;
use serde::Serialize;
use serde_json::json;
use shardwell::{Client, Key, Part, Pin, Stat, Which, format_size};

use super::key;
use crate::{
    arguments,
    show::{key_text, print, table},
};

#[derive(Serialize)]
pub struct Listing {
    keys: Vec<Listed>,
    /// Whether there are more than were asked for.
    truncated: bool,
}

#[derive(Serialize)]
struct Listed {
    key: String,
    size: u64,
    /// Of the part that has the fewest.
    replicas: usize,
    tiers: BTreeSet<&'static str>,
    pin: &'static str,
    complete: bool,
}

impl Listed {
    fn new(key: &Key, Stat { parts, complete, .. }: &Stat) -> Self {
        Self {
            key: key_text(key),
            size: parts.iter().map(|part| part.size).sum(),
            replicas: parts.iter().map(|part| part.replicas.len()).min().unwrap_or(0),
            tiers: parts.iter().flat_map(|part| part.tiers.iter().copied()).collect(),
            pin: pin_name(parts.iter().map(|part| part.pin).max().unwrap_or(Pin::None)),
            complete: *complete,
        }
    }
}

fn pin_name(pin: Pin) -> &'static str {
    match pin {
        Pin::None => "none",
        Pin::Soft => "soft",
        Pin::Hard => "hard",
    }
}

/// The first keys that start with `prefix`.
pub async fn search(client: &Client, prefix: Key, limit: usize) -> shardwell::Result<Listing> {
    let (mut pages, mut keys) = (pin!(client.pages(prefix)), Vec::new());
    while let Some(mut page) = pages.try_next().await? {
        let truncated = page.len() > limit - keys.len();
        page.truncate(limit - keys.len());
        let stats = client.stat(page.clone()).await?;
        keys.extend(page.iter().zip(stats).filter_map(|(key, stat)| Some(Listed::new(key, &stat?))));
        if truncated {
            return Ok(Listing { keys, truncated });
        }
    }
    Ok(Listing { keys, truncated: false })
}

pub async fn ls(client: &Client, arguments: &arguments::Ls) -> anyhow::Result<()> {
    let prefix = arguments.prefix.as_ref().map(key).unwrap_or_default();
    let (mut versions, mut tables, mut tensors) = (client.versions(None).await?, Vec::new(), Vec::new());
    versions.retain(|version| version.model.as_bytes().starts_with(prefix.as_bytes()));
    if !versions.is_empty() {
        let rows = versions.iter().map(|info| {
            [info.model.clone(), info.step.to_string(), info.tensors.to_string(), format_size(info.bytes)]
        });
        tables.push(table(["MODEL", "STEP", "TENSORS", "SIZE"], rows));
    }
    let (model, mut step) = (key_text(&prefix), None);
    if arguments.step.is_some() || versions.iter().any(|version| version.model == model) {
        let version = client
            .open_version(&model, arguments.step.map_or(Which::Latest, Which::Step), Duration::ZERO)
            .await?;
        let shown = *step.insert(version.info().step);
        let rows = version.tensors().map(|(name, spec)| {
            tensors.push(
                json!({"name": name, "dtype": spec.dtype.name(), "shape": spec.shape, "bytes": spec.size()}),
            );
            [name.into(), spec.dtype.to_string(), format!("{:?}", spec.shape), format_size(spec.size())]
        });
        tables.push(table([&format!("TENSOR OF STEP {shown}"), "DTYPE", "SHAPE", "SIZE"], rows));
    }
    let Listing { keys, truncated } = search(client, prefix, arguments.limit).await?;
    if !keys.is_empty() {
        let rows = keys.iter().map(|listed| {
            let size = format_size(listed.size) + if listed.complete { "" } else { " so far" };
            let tiers = Vec::from_iter(listed.tiers.iter().copied()).join(",");
            [listed.key.clone(), size, listed.replicas.to_string(), tiers, listed.pin.into()]
        });
        tables.push(table(["KEY", "SIZE", "REPLICAS", "TIERS", "PIN"], rows));
    }
    tables.extend(truncated.then(|| "There are more keys; raise --limit to see them.\n".into()));
    let all =
        json!({"versions": versions, "step": step, "tensors": tensors, "keys": keys, "truncated": truncated});
    print(arguments.json, &all, tables.join("\n"))
}

pub async fn stat(client: &Client, arguments: &arguments::Stat) -> anyhow::Result<()> {
    let keys: Vec<_> = arguments.keys.iter().map(key).collect();
    let (mut described, mut rows, mut missing) = (Vec::new(), Vec::new(), Vec::new());
    for (key, stat) in keys.iter().map(key_text).zip(client.stat(keys.clone()).await?) {
        let Some(Stat { version, complete, parts, .. }) = stat else {
            missing.push(key);
            continue;
        };
        rows.extend(parts.iter().map(|part| row(&key, complete, part)));
        let describe = |part: &Part| {
            let tensor = part.tensor.as_ref().map(|meta| {
                json!({"dtype": meta.dtype.name(), "full_shape": meta.shape, "offset": meta.region.offset, "shape": meta.region.shape})
            });
            json!({"size": part.size, "pin": pin_name(part.pin), "replicas": part.replicas, "tiers": part.tiers, "tensor": tensor})
        };
        let parts: Vec<_> = parts.iter().map(describe).collect();
        described.push(json!({"key": key, "version": version, "complete": complete, "parts": parts}));
    }
    let text =
        (!rows.is_empty()).then(|| table(["KEY", "SIZE", "PIN", "REPLICAS", "HOLDS"], rows.into_iter()));
    print(arguments.json, &described, text.unwrap_or_default())?;
    ensure!(missing.is_empty(), "not found: {missing:?}");
    Ok(())
}

fn row(key: &str, complete: bool, part: &Part) -> [String; 5] {
    let places: Vec<_> = part
        .replicas
        .iter()
        .zip(&part.tiers)
        .map(|(nodes, tier)| format!("{} ({tier})", nodes.join("+")))
        .collect();
    let holds = part.tensor.as_ref().map_or("bytes".into(), |meta| match meta.region.shape == meta.shape {
        true => format!("{} {:?}", meta.dtype, meta.shape),
        false => {
            format!("{} {:?} at {:?} of {:?}", meta.dtype, meta.region.shape, meta.region.offset, meta.shape)
        }
    });
    let holds = holds + if complete { "" } else { ", incomplete" };
    [key.into(), format_size(part.size), pin_name(part.pin).into(), places.join(", "), holds]
}
