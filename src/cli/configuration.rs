//! Where a flag's value comes from: the command line, else its `DOVETAIL_*` variable, else its key in the
//! configuration file, else its default.
//!
//! Variables and keys are derived from the flags' names, so a new flag has both without further code.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use clap::{Arg, CommandFactory, FromArgMatches};

use crate::cli::arguments::{Arguments, Command};

/// The file's values, by flag name.
type Values = BTreeMap<String, String>;

/// Exits if the command line is wrong or asks for help.
pub fn read() -> Result<Command> {
    let words: Vec<OsString> = env::args_os().collect();
    let mut arguments = parse(&words, &Values::new());
    if let Some(path) = &arguments.config {
        let values = read_file(path).with_context(|| format!("in the configuration {}", path.display()))?;
        arguments = parse(&words, &values);
    }
    Ok(arguments.command)
}

fn parse(words: &[OsString], values: &Values) -> Arguments {
    let matches = configure_all(Arguments::command(), values).get_matches_from(words);
    Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

fn configure_all(command: clap::Command, values: &Values) -> clap::Command {
    command.mut_args(|flag| configure(flag, values)).mut_subcommands(|inner| configure_all(inner, values))
}

fn configure(flag: Arg, values: &Values) -> Arg {
    let Some(name) = flag.get_long().map(str::to_owned) else { return flag };
    let variable = format!("DOVETAIL_{}", name.to_uppercase().replace('-', "_"));
    // Help must not print a token, and a switch set by a variable should take `1` as well as `true`.
    let mut flag = flag.env(variable).hide_env_values(true);
    if !flag.get_action().takes_values() {
        flag = flag.value_parser(clap::builder::BoolishValueParser::new());
    }
    match values.get(&name) {
        Some(value) => flag.required(false).default_value(value.clone()),
        None => flag,
    }
}

fn read_file(path: &Path) -> Result<Values> {
    values(&fs::read_to_string(path)?)
}

fn values(text: &str) -> Result<Values> {
    let command = Arguments::command();
    let commands = command.get_subcommands().flat_map(|inner| inner.get_subcommands().chain([inner]));
    let flags = commands.flat_map(clap::Command::get_arguments);
    let known: BTreeSet<_> = flags.filter_map(Arg::get_long).collect();
    // The parser's own report quotes the line, which may hold a token.
    let table: toml::Table = text.parse().or_else(|error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        bail!("line {}: {}", before.matches('\n').count() + 1, error.message())
    })?;
    let mut values = Values::new();
    for (key, value) in table {
        let name = key.replace('_', "-");
        if !known.contains(name.as_str()) {
            bail!("{key} is not a flag; the keys are {}", Vec::from_iter(known).join(", "));
        }
        let value = match value {
            toml::Value::String(text) => text,
            toml::Value::Integer(_) | toml::Value::Boolean(_) => value.to_string(),
            _ => bail!("{key} takes text, a whole number or a boolean"),
        };
        values.insert(name, value);
    }
    Ok(values)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_outranks_the_file_and_the_file_outranks_a_default() {
        let values = values("dry_run = true\nbackfill-rate = 5\nlisten = '127.0.0.1:1'").unwrap();
        let words = ["dovetail", "apply", "schema.sql", "--backfill-rate", "7"].map(OsString::from);
        let Command::Apply(apply) = parse(&words, &values).command else { panic!("not apply") };
        assert_eq!((apply.dry_run, apply.backfill_rate), (true, Some(7)));
    }

    #[test]
    fn a_misspelt_key_is_refused_and_a_broken_line_is_not_quoted() {
        assert!(values("lisen = 'x'").unwrap_err().to_string().contains("lisen"));
        let broken = values("\ntoken = s3cret").unwrap_err().to_string();
        assert!(broken.starts_with("line 2") && !broken.contains("s3cret"), "{broken}");
    }
}
