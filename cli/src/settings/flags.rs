//! Which flags are settings, and so may also come from the environment or a file.

use clap::{Arg, Command};

use crate::arguments::SETTINGS;

/// The commands whose every flag is a setting. Each has a table in the file.
pub(super) const SERVERS: [&str; 2] = ["master", "node"];

pub(super) fn is_setting(command: &str, flag: &Arg) -> bool {
    flag.get_long().is_some() && (SERVERS.contains(&command) || flag.get_help_heading() == Some(SETTINGS))
}

/// Each with its flag's name. A file cannot name another.
pub(super) fn settings(command: &Command) -> impl Iterator<Item = (&str, &Arg)> {
    let flags = command.get_arguments().filter(|flag| is_setting(command.get_name(), flag));
    flags.filter_map(|flag| Some((flag.get_long().filter(|name| *name != "config")?, flag)))
}
