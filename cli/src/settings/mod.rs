//! One precedence for every setting: a flag, then its `SHARDWELL_` variable, then the config file.
//! What the last two say is added to the arguments as flags, so all three are parsed alike.

mod file;
mod flags;

use std::{
    collections::BTreeSet,
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::anyhow;
use clap::{Arg, ArgAction, Command, CommandFactory, parser::ValueSource};

pub use self::file::read_text;
use self::{
    file::ConfigFile,
    flags::{is_setting, settings},
};
use crate::arguments::Arguments;

/// Gives a setting's value, and where that is from.
type Source<'a> = &'a dyn Fn(&str, &Arg) -> Option<(OsString, String)>;

pub fn command() -> Command {
    with_switches_that_take_values(Arguments::command())
}

/// So that `--tls=false` can overrule a file.
fn with_switches_that_take_values(command: Command) -> Command {
    let name = command.get_name().to_owned();
    let loosen = |flag: Arg| {
        let is_plain = matches!(flag.get_action(), ArgAction::SetTrue);
        if !is_setting(&name, &flag) || !(is_plain || has_value_name(&flag, "BOOL")) {
            return flag;
        }
        let flag = if is_plain { flag.default_value("false").hide_default_value(true) } else { flag };
        let flag = flag.action(ArgAction::Set).value_name("BOOL").value_parser(shardwell::parse_switch);
        flag.num_args(0..=1).require_equals(true).default_missing_value("true")
    };
    command.mut_args(loosen).mut_subcommands(with_switches_that_take_values)
}

fn has_value_name(flag: &Arg, name: &str) -> bool {
    flag.get_value_names().is_some_and(|names| names[0] == name)
}

/// Adds the settings that the arguments leave open. `environment` looks a variable up.
pub fn complete(
    mut arguments: Vec<OsString>,
    environment: impl Fn(&str) -> Option<OsString>,
) -> anyhow::Result<Vec<OsString>> {
    let root = command();
    // Whatever is wrong with the arguments is left for the real parse to explain.
    let Ok(matches) = root.clone().ignore_errors(true).try_get_matches_from(&arguments) else {
        return Ok(arguments);
    };
    let (mut command, mut given, mut position) = (&root, &matches, 1);
    while let Some((name, inner)) = given.subcommand()
        && let Some(subcommand) = command.find_subcommand(name)
    {
        (command, given, position) = (subcommand, inner, position + 1);
    }
    if settings(command).next().is_none() {
        return Ok(arguments);
    }

    let variable = |name: &str| {
        let value = environment(name)?;
        Some(value.to_str().map_or(value.clone(), |text| text.trim().into()))
            .filter(|value| !value.is_empty())
    };
    let path =
        given.get_one::<PathBuf>("config").cloned().or_else(|| variable("SHARDWELL_CONFIG").map(Into::into));
    let file = path.map(|path| ConfigFile::read(path, &root)).transpose()?;
    let from_environment = |name: &str, _: &Arg| {
        let name = format!("SHARDWELL_{}", name.to_ascii_uppercase().replace('-', "_"));
        Some((variable(&name)?, name))
    };
    let from_file = |name: &str, flag: &Arg| {
        let (file, (value, line)) = (file.as_ref()?, file.as_ref()?.get(command.get_name(), name)?);
        let is_path = has_value_name(flag, "FILE") || has_value_name(flag, "DIR");
        let folder = file.path.parent().filter(|_| is_path).unwrap_or(Path::new(""));
        Some((folder.join(value).into_os_string(), format!("{name}, on line {line} of {:?}", file.path)))
    };

    let is_typed = |flag: &Arg| given.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine);
    let mut settled: BTreeSet<_> =
        settings(command).filter(|(_, flag)| is_typed(flag)).map(|(name, _)| name).collect();
    // The library reads it, and minds if a file is named in the environment as well.
    settled.extend(variable("SHARDWELL_TOKEN").map(|_| "token-file"));
    for source in [&from_environment as Source<'_>, &from_file] {
        // Two ways to say one thing are one setting.
        if settled.contains("peers") || settled.contains("join") {
            settled.extend(["peers", "join"]);
        }
        for (name, flag) in settings(command) {
            if let Some((value, origin)) = source(name, flag).filter(|_| settled.insert(name)) {
                let argument = OsString::from_iter([format!("--{name}=").into(), value]);
                check(name, flag, &argument).map_err(|cause| anyhow!("{origin}: {cause}"))?;
                arguments.insert(position, argument);
            }
        }
    }
    Ok(arguments)
}

/// Parses one setting alone, so that a complaint can say where it came from.
fn check(name: &str, flag: &Arg, argument: &OsString) -> Result<(), String> {
    let alone = Arg::new("VALUE").long(name.to_owned()).value_parser(flag.get_value_parser().clone());
    let alone = alone.value_delimiter(flag.get_value_delimiter()).ignore_case(true);
    let parsed = Command::new("shardwell").no_binary_name(true).arg(alone).try_get_matches_from([argument]);
    parsed.map(drop).map_err(|error| match std::error::Error::source(&error) {
        Some(cause) => cause.to_string(),
        None => {
            let choices = flag.get_possible_values();
            format!(
                "give one of {}",
                Vec::from_iter(choices.iter().map(|choice| choice.get_name())).join(", ")
            )
        }
    })
}

#[cfg(test)]
mod tests;
