//! The rules for names, columns and stream options.

use std::sync::Arc;

use itertools::Itertools;

use crate::catalog::{Column, ColumnType, Stream, StreamOptions, hidden};
use crate::{Error, Result};

const MAX_NAME_LENGTH: usize = 128;
const MAX_COLUMNS: usize = 2000;

/// Names of streams and views stand in URL paths without escaping.
pub(super) fn object_name(name: &str) -> Result<()> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    if (1..=MAX_NAME_LENGTH).contains(&name.len()) && name.chars().all(allowed) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the name \"{name}\" cannot stand in a URL path: use 1 to {MAX_NAME_LENGTH} ASCII letters, digits, \
         `_` and `-`"
    )))
}

/// Checks a stream, and makes its options spell column names as its columns do.
pub(super) fn stream(mut stream: Stream) -> Result<Arc<Stream>> {
    object_name(&stream.name)?;
    let options = check_columns(&stream.columns).and_then(|()| resolve(&stream.options, &stream.columns));
    stream.options = options.map_err(|error| error.within(format!("{} {}", stream.kind(), stream.name)))?;
    Ok(Arc::new(stream))
}

fn check_columns(columns: &[Column]) -> Result<()> {
    if !(1..=MAX_COLUMNS).contains(&columns.len()) {
        return Err(Error::invalid(format!("declare from 1 to {MAX_COLUMNS} columns")));
    }
    for Column { name, .. } in columns {
        if name.is_empty() || name.trim() != name {
            return Err(Error::invalid(format!(
                "the column name \"{name}\" is empty or has outer spaces, so no field could match it"
            )));
        }
        if hidden::ALL.iter().any(|reserved| reserved.eq_ignore_ascii_case(name)) {
            return Err(Error::invalid(format!(
                "every stream has a hidden column {name}: choose another name"
            )));
        }
    }
    match columns.iter().duplicates_by(|column| column.name.to_lowercase()).next() {
        None => Ok(()),
        Some(Column { name, .. }) => Err(Error::invalid(format!(
            "the column {name} is declared twice (fields match columns in any letter case)"
        ))),
    }
}

fn resolve(options: &StreamOptions, columns: &[Column]) -> Result<StreamOptions> {
    use ColumnType::{Boolean, Double, Json, Timestamp};

    if !options.primary_key.is_empty() && !options.unique_key.is_empty() {
        return Err(Error::invalid(
            "choose one of primary_key (the latest version of a row counts) and unique_key (the first event \
             counts)",
        ));
    }
    for (option, value) in [("version", &options.version), ("deleted_when", &options.deleted_when)] {
        if value.is_some() && options.primary_key.is_empty() {
            return Err(Error::invalid(format!(
                "{option} needs a primary_key, which says what row is meant"
            )));
        }
    }

    check_origin(options, columns)?;

    let one = |option, name: &Option<String>, needs, fits| {
        name.as_ref().map(|name| named_column(columns, option, name, needs, fits)).transpose()
    };
    let key = |option, names: &[String]| {
        let exact = |kind| !matches!(kind, Double | Json);
        let needs = "columns that compare exactly (a computed column can convert it)";
        let key: Vec<_> =
            names.iter().map(|name| named_column(columns, option, name, needs, exact)).try_collect()?;
        match key.iter().duplicates().next() {
            Some(name) => Err(Error::invalid(format!("{option} names the column {name} twice"))),
            None => Ok(key.clone()),
        }
    };
    Ok(StreamOptions {
        event_time: one("event_time", &options.event_time, "a TIMESTAMP", |kind| kind == Timestamp)?,
        unique_key: key("unique_key", &options.unique_key)?,
        primary_key: key("primary_key", &options.primary_key)?,
        version: one("version", &options.version, "a number, a time or a text", |kind| {
            !matches!(kind, Boolean | Json)
        })?,
        deleted_when: one("deleted_when", &options.deleted_when, "a BOOLEAN", |kind| kind == Boolean)?,
        ..options.clone()
    })
}

fn check_origin(options: &StreamOptions, columns: &[Column]) -> Result<()> {
    let is_computed = |name: &String| {
        columns
            .iter()
            .any(|column| column.computed.is_some() && column.name.eq_ignore_ascii_case(name.trim()))
    };
    let (follows, changes) = (options.postgres.is_some(), options.takes_changes());
    let fault = if follows != options.table.is_some() {
        "postgres and table go together: name both the database and its table"
    } else if follows && (options.topic.is_some() || options.envelope.is_some()) {
        "a stream that follows Postgres takes no topic and no envelope"
    } else if options.format.is_some() && options.topic.is_none() {
        "format is that of a topic's records, so it needs a topic"
    } else if changes && options.primary_key.is_empty() {
        "a stream of a table's changes needs a primary_key, which says what row is meant"
    } else if changes && (options.version.is_some() || options.deleted_when.is_some()) {
        "a table's changes say by themselves what is current and what is deleted: leave out version and deleted_when"
    } else if changes && options.primary_key.iter().chain(&options.event_time).any(is_computed) {
        "a deletion has nothing to compute from, so the primary_key and the event_time must be sent columns"
    } else {
        return Ok(());
    };
    Err(Error::invalid(fault))
}

/// The name of the column that an option means. No two columns differ only in case, so case is ignored.
fn named_column(
    columns: &[Column],
    option: &str,
    name: &str,
    needs: &str,
    fits: fn(ColumnType) -> bool,
) -> Result<String> {
    let wanted = name.trim().to_lowercase();
    match columns.iter().find(|column| column.name.to_lowercase() == wanted) {
        Some(column) if fits(column.kind) => Ok(column.name.clone()),
        Some(Column { name, kind, .. }) => {
            Err(Error::invalid(format!("{option} needs {needs}, but the column {name} is {kind}")))
        }
        None => {
            let names = columns.iter().map(|column| &column.name).join(", ");
            Err(Error::invalid(format!("{option} names '{name}', which is not among the columns: {names}")))
        }
    }
}
