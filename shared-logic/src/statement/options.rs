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
            "undeclared" => {
                let choices = [("keep", Undeclared::Keep), ("drop", Undeclared::Drop)];
                options.undeclared = choose(&name, &value, &choices)?;
            }
            "unique_key" => options.unique_key = list(),
            "primary_key" => options.primary_key = list(),
            "version" => options.version = Some(value),
            "deleted_when" => options.deleted_when = Some(value),
            "topic" => return Err(needs_kafka(&name, "send the events over HTTP")),
            _ => {
                return Err(Error::invalid(format!(
                    "a stream has no option {name}. Its options are event_time, time_zone, timestamp_format, \
                     epoch_unit, null_values, undeclared, unique_key, primary_key, version and deleted_when"
                )));
            }
        }
    }
    Ok(options)
}

/// The mode, if one is given.
pub(super) fn of_view(reader: &mut Reader) -> Result<Option<Mode>> {
    let modes = [("lambda", Mode::Lambda), ("kappa", Mode::Kappa), ("batch", Mode::Batch)];
    let mut mode = None;
    for (name, value) in pairs(reader)? {
        match name.as_str() {
            "mode" => mode = Some(choose(&name, &value, &modes)?),
            "changelog" => return Err(needs_kafka(&name, "follow GET /v1/views/{view}/changes")),
            _ => return Err(Error::invalid(format!("a view has no option {name}. Its only option is mode"))),
        }
    }
    Ok(mode)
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

fn needs_kafka(option: &str, instead: &str) -> Error {
    Error::invalid(format!("the option {option} needs Kafka, which this release does not support: {instead}"))
}
