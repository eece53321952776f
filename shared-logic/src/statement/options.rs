//! The `WITH (name = 'value', …)` options of streams and views.

use std::collections::BTreeMap;

use datafusion::sql::sqlparser::tokenizer::Token;
use itertools::Itertools;

use super::reader::Reader;
use crate::catalog::{Envelope, EpochUnit, Mode, RecordFormat, Secret, StreamOptions, Target, Undeclared};
use crate::{Error, Result};

pub(super) fn of_stream(reader: &mut Reader) -> Result<StreamOptions> {
    let mut options = StreamOptions::default();
    for (name, value) in with(reader)? {
        set(&mut options, &name, Some(value))?;
    }
    Ok(options)
}

/// Sets one option of a stream, or resets it if there is no value.
pub fn set(options: &mut StreamOptions, name: &str, value: Option<String>) -> Result<()> {
    use EpochUnit::{Ms, Ns, S, Us};
    let given = value.as_deref();
    let list =
        || given.iter().flat_map(|list| list.split(',')).map(|item| item.trim().to_owned()).collect_vec();
    match name {
        "event_time" => options.event_time = value,
        "time_zone" => options.time_zone = value,
        "timestamp_format" => options.timestamp_format = value,
        "epoch_unit" => {
            options.epoch_unit = choose(name, given, &[("s", S), ("ms", Ms), ("us", Us), ("ns", Ns)])?
        }
        "null_values" => options.null_values = list(),
        "decimal_mark" => options.decimal_mark = choose(name, given, &[(".", '.'), (",", ',')])?,
        "undeclared" => {
            let choices = [("keep", Undeclared::Keep), ("drop", Undeclared::Drop)];
            options.undeclared = choose(name, given, &choices)?.unwrap_or_default();
        }
        "unique_key" => options.unique_key = list(),
        "primary_key" => options.primary_key = list(),
        "version" => options.version = value,
        "deleted_when" => options.deleted_when = value,
        "topic" => options.topic = value.map(topic).transpose()?,
        "retention" => options.retention = given.map(str::parse).transpose()?,
        "delimiter" => {
            let choices = [(",", ','), (";", ';'), ("|", '|'), ("tab", '\t'), ("\t", '\t')];
            options.delimiter = choose(name, given, &choices)?;
        }
        "envelope" => options.envelope = choose(name, given, &[("debezium", Envelope::Debezium)])?,
        "format" => {
            options.format =
                choose(name, given, &[("json", None), ("avro", Some(RecordFormat::Avro))])?.flatten();
        }
        "postgres" => options.postgres = value.map(Secret::new),
        "table" => options.table = value,
        _ => {
            return Err(Error::invalid(format!(
                "a stream has no option {name}. Its options are event_time, time_zone, timestamp_format, \
                 epoch_unit, null_values, decimal_mark, undeclared, unique_key, primary_key, version, \
                 deleted_when, topic, retention, delimiter, envelope, format, postgres and table"
            )));
        }
    }
    Ok(())
}

/// Those that are given.
#[derive(Default)]
pub(super) struct ViewOptions {
    pub mode: Option<Mode>,
    pub changelog: Option<String>,
    pub drops_history: bool,
}

pub(super) fn of_view(reader: &mut Reader) -> Result<ViewOptions> {
    let modes = [("lambda", Mode::Lambda), ("kappa", Mode::Kappa), ("batch", Mode::Batch)];
    let mut options = ViewOptions::default();
    for (name, value) in with(reader)? {
        match name.as_str() {
            "mode" => options.mode = choose(&name, Some(&value), &modes)?,
            "changelog" => options.changelog = Some(topic(value)?),
            "history" => options.drops_history = drops_history(&value)?,
            _ => {
                return Err(Error::invalid(format!(
                    "a view has no option {name}. Its options are mode, changelog and history"
                )));
            }
        }
    }
    Ok(options)
}

pub(super) fn of_sink(reader: &mut Reader) -> Result<Target> {
    let mut options: BTreeMap<_, _> = with(reader)?.into_iter().collect();
    let mut take = |name: &str| options.remove(name);
    let target = if let Some(url) = take("webhook").map(Secret::new) {
        Some(Target::Webhook { url, secret: take("secret").map(Secret::new) })
    } else if let Some(url) = take("postgres").map(Secret::new) {
        take("table").map(|table| Target::Postgres { url, table })
    } else {
        take("redis").map(Secret::new).zip(take("prefix")).map(|(url, prefix)| Target::Redis { url, prefix })
    };
    target.filter(|_| options.is_empty()).ok_or_else(|| {
        Error::invalid(
            "a sink takes WITH (webhook = 'URL' [, secret = '…']), (postgres = 'URL', table = '…') or \
             (redis = 'URL', prefix = '…')",
        )
    })
}

/// Whether an `ALTER STREAM` or a new function may lose the expired history of views.
pub(super) fn of_alteration(reader: &mut Reader) -> Result<bool> {
    match &with(reader)?[..] {
        [] => Ok(false),
        [(name, value)] if name == "history" => drops_history(value),
        _ => Err(Error::invalid(
            "only WITH (history = 'drop') may end this statement: change a stream's options with SET (…)",
        )),
    }
}

fn drops_history(value: &str) -> Result<bool> {
    Ok(choose("history", Some(value), &[("keep", false), ("drop", true)])?.unwrap_or_default())
}

fn with(reader: &mut Reader) -> Result<Vec<(String, String)>> {
    if reader.take(&["WITH"]) { pairs(reader) } else { Ok(Vec::new()) }
}

pub(super) fn pairs(reader: &mut Reader) -> Result<Vec<(String, String)>> {
    let pairs = reader.list(|reader| {
        let name = reader.string()?.to_lowercase();
        reader.expect_token(&Token::Eq)?;
        Ok((name, reader.string()?))
    })?;
    if let Some(name) = pairs.iter().map(|(name, _)| name).duplicates().next() {
        return Err(Error::invalid(format!("the option {name} is given twice")));
    }
    Ok(pairs)
}

fn choose<T: Copy>(option: &str, value: Option<&str>, choices: &[(&str, T)]) -> Result<Option<T>> {
    let Some(value) = value else { return Ok(None) };
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value));
    chosen.map(|(_, choice)| Some(*choice)).ok_or_else(|| {
        let names = choices.iter().map(|(name, _)| format!("'{name}'")).join(", ");
        Error::invalid(format!("{option} cannot be '{value}': use one of {names}"))
    })
}

fn topic(name: String) -> Result<String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
    if (1..=249).contains(&name.len()) && name.chars().all(allowed) {
        return Ok(name);
    }
    Err(Error::invalid(format!(
        "'{name}' cannot name a Kafka topic: use 1 to 249 ASCII letters, digits, `.`, `_` and `-`"
    )))
}
