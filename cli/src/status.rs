//! `shardwell status`.

use std::io::{self, Write};

use shardwell::{Status, format_size};

use crate::arguments;

pub async fn show(arguments: arguments::Status) -> anyhow::Result<()> {
    let status = arguments.leader.admin()?.status().await?;
    let text = if arguments.json { serde_json::to_string_pretty(&status)? + "\n" } else { tables(&status) };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

fn tables(status: &Status) -> String {
    let masters = status.masters.iter().map(|master| [master.address.clone(), master.role.into()]);
    let nodes = status.nodes.iter().map(|node| {
        [
            node.name.clone(),
            node.address.clone(),
            node.state.into(),
            format_size(node.used),
            format_size(node.capacity),
        ]
    });
    let (masters, nodes) =
        (table(["MASTER", "ROLE"], masters), table(["NODE", "ADDRESS", "STATE", "USED", "CAPACITY"], nodes));
    format!("{masters}\n{nodes}\n{} objects\n", status.objects)
}

fn table<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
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
