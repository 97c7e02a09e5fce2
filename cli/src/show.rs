//! `shardwell status` and `ls`.

use std::{
    io::{self, Write},
    time::Duration,
};

use serde::Serialize;
use serde_json::json;
use shardwell::{Client, DiskStatus, Status, Which, format_size};

use crate::arguments;

pub async fn status(arguments: arguments::Status) -> anyhow::Result<()> {
    let status = arguments.leader.admin()?.status().await?;
    print(arguments.json, &status, tables(&status))
}

pub async fn ls(client: &Client, arguments: &arguments::Ls) -> anyhow::Result<()> {
    let Some(model) = &arguments.model else {
        let versions = client.versions(None).await?;
        let rows = versions.iter().map(|info| {
            [info.model.clone(), info.step.to_string(), info.tensors.to_string(), format_size(info.bytes)]
        });
        return print(arguments.json, &versions, table(["MODEL", "STEP", "TENSORS", "SIZE"], rows));
    };
    let version =
        client.open_version(model, arguments.step.map_or(Which::Latest, Which::Step), Duration::ZERO).await?;
    let (step, tensors) = (version.info().step, version.tensors());
    let tensors: Vec<_> = tensors.map(|(name, spec)| json!({"name": name, "dtype": spec.dtype.name(), "shape": spec.shape, "bytes": spec.size()})).collect();
    let rows = version.tensors().map(|(name, spec)| {
        [name.into(), spec.dtype.to_string(), format!("{:?}", spec.shape), format_size(spec.size())]
    });
    let text = format!(
        "{}\nStep {step}, {}\n",
        table(["TENSOR", "DTYPE", "SHAPE", "SIZE"], rows),
        format_size(version.info().bytes)
    );
    print(arguments.json, &json!({"model": model, "step": step, "tensors": tensors}), text)
}

pub fn print(json: bool, value: &impl Serialize, text: String) -> anyhow::Result<()> {
    let text = if json { serde_json::to_string_pretty(value)? + "\n" } else { text };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

fn tables(status: &Status) -> String {
    let masters = status.masters.iter().map(|master| [master.address.clone(), master.role.into()]);
    let disk_row = |disk: &DiskStatus, state: &str| {
        [disk.name.clone(), String::new(), state.into(), format_size(disk.used), format_size(disk.capacity)]
    };
    let nodes = status.nodes.iter().flat_map(|node| {
        let (used, capacity) = (format_size(node.used), format_size(node.capacity));
        let row = [node.name.clone(), node.address.clone(), node.state.into(), used, capacity];
        [row].into_iter().chain(node.disk.iter().map(|disk| disk_row(disk, node.state)))
    });
    let nodes = nodes.chain(status.away_disks.iter().map(|disk| disk_row(disk, "away")));
    let namespaces = status.namespaces.iter().map(|space| {
        let quota = space.quota.map_or_else(|| "none".into(), format_size);
        [space.name.clone(), space.objects.to_string(), format_size(space.used), quota]
    });
    let mut tables = vec![
        table(["MASTER", "ROLE"], masters),
        table(["NODE", "ADDRESS", "STATE", "USED", "CAPACITY"], nodes),
    ];
    if status.namespaces.iter().any(|space| space.name != "default" || space.quota.is_some()) {
        tables.push(table(["NAMESPACE", "OBJECTS", "USED", "QUOTA"], namespaces));
    }
    format!("{}\n{} objects\n", tables.join("\n"), status.objects)
}

pub fn table<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    // Names are users' text, and must not be able to steer the terminal.
    let escaped = rows.map(|row| row.map(|cell| cell.escape_debug().to_string()));
    let rows: Vec<_> = [heading.map(String::from)].into_iter().chain(escaped).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        cells.join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
