//! Output for people and for scripts.

use std::{
    fmt::Write as _,
    io::{self, Write},
};

use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

/// A longer cell pushes its own row along, and not all the others.
const WIDEST_PADDING: usize = 120;

pub fn print(json: bool, value: &impl Serialize, text: String) -> anyhow::Result<()> {
    let text = if json { serde_json::to_string_pretty(value)? + "\n" } else { text };
    write(text.as_bytes()).map(drop)
}

/// Writes to standard output, and says whether anybody is still reading.
pub fn write(bytes: &[u8]) -> anyhow::Result<bool> {
    match io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        written => Ok(written.is_ok()),
    }
}

/// It shows only on a terminal.
pub fn progress(bytes: u64) -> anyhow::Result<ProgressBar> {
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
    Ok(ProgressBar::new(bytes).with_style(style))
}

/// A key, with `\xNN` for each byte that is not UTF-8.
pub fn key_text(key: &shardwell::Key) -> String {
    let mut text = String::new();
    for chunk in key.as_bytes().utf8_chunks() {
        text += chunk.valid();
        chunk.invalid().iter().for_each(|byte| write!(text, "\\x{byte:02x}").unwrap_or_default());
    }
    text
}

/// Users' text on one line, and unable to steer a terminal.
pub fn escaped(text: &str) -> String {
    text.split_inclusive(['"', '\'', '\\']).fold(String::new(), |mut line, part| {
        let plain = part.trim_end_matches(['"', '\'', '\\']);
        line.extend(plain.escape_debug());
        line + &part[plain.len()..]
    })
}

pub fn table<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows = rows.map(|row| row.map(|cell| escaped(&cell)));
    let rows: Vec<_> = [heading.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(WIDEST_PADDING)
    });
    let line = |row: &[String; N]| {
        let cells: Vec<_> = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| cell.clone() + &" ".repeat(width.saturating_sub(cell.chars().count())))
            .collect();
        cells.join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
