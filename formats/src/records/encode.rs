//! Writes accepted events as records that read back exactly, whatever the stream's options.
//!
//! Computed columns are written like the others, times are RFC 3339 in UTC, and decimals are text.

use std::io::Write;
use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{
    Date32Type, Decimal128Type, Float64Type, Int32Type, Int64Type, TimestampMicrosecondType,
};
use chrono::{DateTime, NaiveDate, SecondsFormat};
use itertools::Itertools;

use crate::column::is_json;
use crate::rows::Extra;
use dovetail_shared_logic::catalog::{ColumnType, Stream, hidden, revision_of};
use dovetail_shared_logic::{Error, Result};

/// The records of one request.
pub struct Encoded {
    pub revision: usize,
    /// How many of that revision's columns the events have.
    pub columns: usize,
    /// Whether `JSON` columns and `_extra` are written as strings, since some value would not read back.
    pub quoted: bool,
    keyed: bool,
    bytes: Vec<u8>,
    /// Where each key and each value stands in `bytes`.
    records: Vec<(Range<usize>, Range<usize>)>,
}

struct Cells<'a> {
    name: &'a str,
    /// What stands before a value.
    lead: String,
    kind: ColumnType,
    values: &'a ArrayRef,
}

impl Encoded {
    /// `events` have one schema, and may be of an earlier definition of `stream`.
    pub fn new(stream: &Stream, events: &[RecordBatch]) -> Result<Self> {
        let revision = events.first().map_or(0, |events| revision_of(events.schema_ref()));
        let stream = &stream.at(revision);
        let mut batches = events.iter().map(|batch| cells(stream, batch)).collect_vec();
        let mut json = batches.iter().flatten().filter(|cells| cells.kind == ColumnType::Json);
        let quoted = json.any(|cells| !cells.values.as_string::<i32>().iter().flatten().all(reads_back));
        for cells in batches.iter_mut().flatten().filter(|cells| quoted && cells.kind == ColumnType::Json) {
            cells.kind = ColumnType::Text;
        }
        let columns = batches.iter().take(1).flatten().filter(|cells| cells.name != hidden::EXTRA).count();
        let (mut bytes, mut records) = (Vec::new(), Vec::new());
        for (batch, cells) in events.iter().zip(&batches) {
            let key = stream.key().iter().filter_map(|name| cells.iter().find(|cells| cells.name == name));
            let key = key.collect_vec();
            for row in 0..batch.num_rows() {
                let start = bytes.len();
                write_key(&key, row, &mut bytes)?;
                let middle = bytes.len();
                write_object(cells, row, &mut bytes)?;
                records.push((start..middle, middle..bytes.len()));
            }
        }
        Ok(Self { revision, columns, quoted, keyed: !stream.key().is_empty(), bytes, records })
    }

    /// Each record's key, if the stream has one, and its value.
    pub fn records(&self) -> impl ExactSizeIterator<Item = (Option<&[u8]>, &[u8])> {
        let part = |range: &Range<usize>| &self.bytes[range.clone()];
        self.records.iter().map(move |(key, value)| (self.keyed.then(|| part(key)), part(value)))
    }
}

fn cells<'a>(stream: &'a Stream, batch: &'a RecordBatch) -> Vec<Cells<'a>> {
    let declared = stream.columns.iter().map(|column| (column.name.as_str(), column.kind));
    let present = |(name, kind)| {
        Some(Cells { name, lead: Extra::key(name), kind, values: batch.column_by_name(name)? })
    };
    declared.chain([(hidden::EXTRA, ColumnType::Json)]).filter_map(present).collect()
}

/// Delimited and columnar input can give a `JSON` column the text `null`, outer spaces, or great depth.
fn reads_back(json: &str) -> bool {
    json != "null" && json.trim_ascii() == json && is_json(json.as_bytes())
}

/// One column is plain text, as other producers mostly write it. Several are an object.
fn write_key(key: &[&Cells], row: usize, out: &mut Vec<u8>) -> Result<()> {
    match key {
        [] => Ok(()),
        [only] if only.kind == ColumnType::Text => {
            Ok(out.write_all(only.values.as_string::<i32>().value(row).as_bytes())?)
        }
        [only] => only.write(row, out),
        several => write_object(several.iter().copied(), row, out),
    }
}

/// NULLs are left out, except in the first column: an event needs one field.
fn write_object<'a>(
    columns: impl IntoIterator<Item = &'a Cells<'a>>,
    row: usize,
    out: &mut Vec<u8>,
) -> Result<()> {
    for (index, cells) in columns.into_iter().enumerate() {
        if index == 0 || cells.values.is_valid(row) {
            out.push(if index == 0 { b'{' } else { b',' });
            out.extend_from_slice(cells.lead.as_bytes());
            cells.write(row, out)?;
        }
    }
    out.push(b'}');
    Ok(())
}

impl Cells<'_> {
    fn write(&self, row: usize, out: &mut Vec<u8>) -> Result<()> {
        let values = self.values;
        let unwritable = || Error::internal(format!("a value of {} cannot be written as JSON", self.name));
        let written = match self.kind {
            _ if values.is_null(row) => return Ok(out.write_all(b"null")?),
            ColumnType::Json => return Ok(out.write_all(values.as_string::<i32>().value(row).as_bytes())?),
            ColumnType::Text => serde_json::to_writer(out, values.as_string::<i32>().value(row)),
            ColumnType::Boolean => serde_json::to_writer(out, &values.as_boolean().value(row)),
            ColumnType::Int => serde_json::to_writer(out, &values.as_primitive::<Int32Type>().value(row)),
            ColumnType::BigInt => serde_json::to_writer(out, &values.as_primitive::<Int64Type>().value(row)),
            ColumnType::Double => match values.as_primitive::<Float64Type>().value(row) {
                finite if finite.is_finite() => serde_json::to_writer(out, &finite),
                other => serde_json::to_writer(out, &other.to_string()),
            },
            ColumnType::Decimal { .. } => {
                serde_json::to_writer(out, &values.as_primitive::<Decimal128Type>().value_as_string(row))
            }
            ColumnType::Date => {
                let date = NaiveDate::from_epoch_days(values.as_primitive::<Date32Type>().value(row));
                serde_json::to_writer(out, &date.ok_or_else(unwritable)?)
            }
            ColumnType::Timestamp => {
                let micros = values.as_primitive::<TimestampMicrosecondType>().value(row);
                let time = DateTime::from_timestamp_micros(micros).ok_or_else(unwritable)?;
                serde_json::to_writer(out, &time.to_rfc3339_opts(SecondsFormat::AutoSi, true))
            }
        };
        written.map_err(|_| unwritable())
    }
}
