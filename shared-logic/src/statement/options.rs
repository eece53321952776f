//! The `WITH (name = 'value', …)` options of streams and views.

use datafusion::sql::sqlparser::tokenizer::Token;
use itertools::Itertools;

use super::reader::Reader;
use crate::catalog::{EpochUnit, Mode, StreamOptions, Undeclared};
use crate::{Error, Result};

pub(super) fn of_stream(reader: &mut Reader) -> Result<StreamOptions> {
    use EpochUnit::{Ms, Ns, S, Us};
    let mut options = StreamOptions::default();
    for (name, value) in pairs(reader)? {
        let list = || value.split(',').map(|item| item.trim().to_owned()).collect_vec();
        match name.as_str() {
            "event_time" => options.event_time = Some(value),
            "time_zone" => options.time_zone = Some(value),
            "timestamp_format" => options.timestamp_format = Some(value),
            "epoch_unit" => {
                let units = [("s", S), ("ms", Ms), ("us", Us), ("ns", Ns)];
                options.epoch_unit = Some(choose(&name, &value, &units)?);
            }
            "null_values" => options.null_values = list(),
            "decimal_mark" => options.decimal_mark = Some(choose(&name, &value, &[(".", '.'), (",", ',')])?),
            "undeclared" => {
                let choices = [("keep", Undeclared::Keep), ("drop", Undeclared::Drop)];
                options.undeclared = choose(&name, &value, &choices)?;
            }
            "unique_key" => options.unique_key = list(),
            "primary_key" => options.primary_key = list(),
            "version" => options.version = Some(value),
            "deleted_when" => options.deleted_when = Some(value),
            "topic" => options.topic = Some(topic(value)?),
            _ => {
                return Err(Error::invalid(format!(
                    "a stream has no option {name}. Its options are event_time, time_zone, timestamp_format, \
                     epoch_unit, null_values, decimal_mark, undeclared, unique_key, primary_key, version, \
                     deleted_when and topic"
                )));
            }
        }
    }
    Ok(options)
}

/// The mode and the changelog, where given.
pub(super) fn of_view(reader: &mut Reader) -> Result<(Option<Mode>, Option<String>)> {
    let modes = [("lambda", Mode::Lambda), ("kappa", Mode::Kappa), ("batch", Mode::Batch)];
    let (mut mode, mut changelog) = (None, None);
    for (name, value) in pairs(reader)? {
        match name.as_str() {
            "mode" => mode = Some(choose(&name, &value, &modes)?),
            "changelog" => changelog = Some(topic(value)?),
            _ => {
                return Err(Error::invalid(format!(
                    "a view has no option {name}. Its options are mode and changelog"
                )));
            }
        }
    }
    Ok((mode, changelog))
}

fn pairs(reader: &mut Reader) -> Result<Vec<(String, String)>> {
    if !reader.take(&["WITH"]) {
        return Ok(Vec::new());
    }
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

fn choose<T: Copy>(option: &str, value: &str, choices: &[(&str, T)]) -> Result<T> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value));
    chosen.map(|(_, choice)| *choice).ok_or_else(|| {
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
