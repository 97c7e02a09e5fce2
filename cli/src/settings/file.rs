//! The TOML file: settings for any command at the top, and tables `[master]` and `[node]` that overrule those.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use clap::Command;
use toml::de::{DeTable, DeValue};

use super::flags::{SERVERS, settings};

const MAX_FILE_BYTES: u64 = 1 << 20;

pub struct ConfigFile {
    pub path: PathBuf,
    /// By table and name, each with its line. The top has an empty table name.
    values: BTreeMap<(String, String), (String, usize)>,
}

/// A small text file, without its byte order mark.
pub fn read_text(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is larger than {MAX_FILE_BYTES} bytes");
    Ok(String::from_utf8(bytes).ok().context("it is not UTF-8")?.trim_start_matches('\u{feff}').into())
}

impl ConfigFile {
    pub fn read(path: PathBuf, root: &Command) -> anyhow::Result<Self> {
        let mut file = Self { path, values: BTreeMap::new() };
        let mut parse = || {
            let text = read_text(&file.path)?;
            // The library's own message would quote the line, and so any secret on it.
            let table = DeTable::parse(&text).map_err(|error| {
                let line = line_at(&text, error.span().unwrap_or_default().start);
                anyhow::anyhow!("line {line} is not TOML: {}", error.message())
            })?;
            file.take(&text, "", table.get_ref(), root)
        };
        parse().with_context(|| format!("cannot use the config file {:?}", file.path))?;
        Ok(file)
    }

    /// An empty value counts as missing.
    pub fn get(&self, command: &str, name: &str) -> Option<(&str, usize)> {
        let (value, line) =
            [command, ""].iter().find_map(|table| self.values.get(&(table.to_string(), name.into())))?;
        (!value.is_empty()).then_some((value, *line))
    }

    fn take(&mut self, text: &str, table: &str, entries: &DeTable<'_>, root: &Command) -> anyhow::Result<()> {
        let commands =
            root.get_subcommands().filter(|command| table.is_empty() || command.get_name() == table);
        let known: BTreeSet<_> = commands.flat_map(settings).map(|(name, _)| name).collect();
        for (key, value) in entries {
            let (typed, line) = (key.get_ref(), line_at(text, key.span().start));
            let name = typed.trim().to_ascii_lowercase().replace(['_', ' '], "-");
            match value.get_ref() {
                DeValue::Table(inner) if table.is_empty() && SERVERS.contains(&&*name) => {
                    self.take(text, &name, inner, root)?;
                }
                DeValue::Table(_) => bail!(
                    "line {line}: there is no table {typed:?} here; did you mean [{}]?",
                    nearest(&name, SERVERS)
                ),
                _ if !known.contains(&*name) => {
                    let place = if table.is_empty() { String::new() } else { format!(" in [{table}]") };
                    bail!(
                        "line {line}: there is no setting {typed:?}{place}; did you mean {:?}?",
                        nearest(&name, known)
                    )
                }
                value => {
                    let items = match value {
                        DeValue::Array(items) => items.iter().map(|item| scalar(item.get_ref())).collect(),
                        single => scalar(single).map(|text| vec![text]),
                    };
                    let value = items
                        .with_context(|| {
                            format!("line {line}: {name} takes text, a number, a truth value or a list")
                        })?
                        .join(",");
                    let earlier = self.values.insert((table.into(), name.clone()), (value.clone(), line));
                    if let Some((_, other)) = earlier.filter(|(earlier, _)| *earlier != value) {
                        bail!(
                            "lines {} and {} give {name} different values",
                            line.min(other),
                            line.max(other)
                        );
                    }
                }
            }
        }
        Ok(())
    }
}

fn scalar(value: &DeValue<'_>) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.trim().into()),
        DeValue::Integer(number) => {
            i128::from_str_radix(number.as_str(), number.radix()).ok().map(|number| number.to_string())
        }
        DeValue::Float(number) => Some(number.to_string()),
        DeValue::Boolean(truth) => Some(truth.to_string()),
        _ => None,
    }
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}

fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> &'a str {
    let likeness = |other: &&str| strsim::jaro_winkler(name, other);
    known.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default()
}
