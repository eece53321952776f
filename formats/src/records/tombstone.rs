//! Tombstones: a record without a value deletes the row that its key names.
//!
//! It becomes a version of that row with nothing but the key. The record's timestamp is its event time, and
//! its version too if that is a timestamp.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, RecordBatch, StringArray, TimestampMicrosecondArray, new_null_array,
};
use itertools::Itertools;
use serde_json::{Value, json};

use super::{Record, each};
use crate::{Decoded, Decoder, Reject, envelope, fold};
use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::{
    Column, ColumnType, Stream, StreamOptions, Undeclared, hidden, timestamp_type,
};

/// The columns and options by which a key is read.
pub fn key_definition(stream: &Stream) -> (Vec<Column>, StreamOptions) {
    let key = stream.columns.iter().filter(|column| stream.key().contains(&column.name));
    let options = StreamOptions { undeclared: Undeclared::Drop, envelope: None, ..stream.options.clone() };
    (key.map(|column| Column { computed: None, ..column.clone() }).collect(), options)
}

pub fn decode(
    stream: &Stream,
    records: &[&Record],
    key_decoder: impl FnOnce() -> Result<Arc<Decoder>>,
) -> Result<Decoded> {
    let text = |line: u64| String::from_utf8_lossy(records[line as usize - 1].text).into_owned();
    if let Some(message) = refusal(stream) {
        let reject = |line| Reject { line, column: None, message: message.into(), event: text(line) };
        return Ok(Decoded { events: Vec::new(), rejects: (1..=records.len() as u64).map(reject).collect() });
    }
    let decoder = key_decoder()?;
    let object = |record: &&Record| match stream.options.envelope {
        Some(_) => key_object(stream.key(), &envelope::key(&decoder, record.text)),
        None => key_object(stream.key(), record.text),
    };
    let objects = records.iter().map(object).collect_vec();
    let Decoded { events, mut rejects } = each(&decoder, objects.iter().map(Vec::as_slice))?;
    for reject in &mut rejects {
        reject.message = format!("the key of a tombstone must name its row: {}", reject.message);
        reject.event = text(reject.line);
    }
    let is_accepted = |line: &u64| rejects.binary_search_by_key(line, |reject| reject.line).is_err();
    let mut times =
        (1..).zip(records).filter(|(line, _)| is_accepted(line)).map(|(_, record)| record.arrival());
    let deletions = events.iter().map(|keys| deletions(stream, keys, times.by_ref().take(keys.num_rows())));
    Ok(Decoded { events: deletions.try_collect()?, rejects })
}

fn refusal(stream: &Stream) -> Option<&'static str> {
    let version = stream.options.version.as_ref().and_then(|name| stream.column(name));
    if !stream.takes_tombstones() {
        Some("the record has no value: such a tombstone needs a stream with a topic and a primary_key")
    } else if version.is_some_and(|column| column.kind != ColumnType::Timestamp) {
        Some("a tombstone has no version to be ranked by: send a version with deleted_when set")
    } else {
        None
    }
}

/// A key is a JSON object of the key's columns. One column may also come alone, as plain text or a JSON
/// string.
fn key_object(columns: &[String], key: &[u8]) -> Vec<u8> {
    let ([column], Ok(text)) = (columns, std::str::from_utf8(key)) else { return key.to_vec() };
    let value = match serde_json::from_str(text) {
        Ok(Value::Object(fields)) if fields.keys().any(|name| fold(name) == fold(column)) => {
            return key.to_vec();
        }
        Ok(Value::String(text)) => json!(text),
        _ if text.is_empty() => Value::Null,
        _ => json!(text),
    };
    json!({column: value}).to_string().into_bytes()
}

fn deletions(stream: &Stream, keys: &RecordBatch, times: impl Iterator<Item = i64>) -> Result<RecordBatch> {
    let (rows, options, schema) = (keys.num_rows(), &stream.options, stream.decoded_schema());
    let times: ArrayRef =
        Arc::new(TimestampMicrosecondArray::from_iter_values(times).with_data_type(timestamp_type()));
    let columns = schema.fields().iter().map(|field| -> ArrayRef {
        let is = |option: &Option<String>| option.as_ref() == Some(field.name());
        if field.name() == hidden::EXTRA {
            Arc::new(StringArray::from(vec![hidden::TOMBSTONE; rows]))
        } else if let Some(values) = keys.column_by_name(field.name()) {
            values.clone()
        } else if is(&options.event_time) || is(&options.version) {
            times.clone()
        } else if is(&options.deleted_when) {
            Arc::new(BooleanArray::from(vec![true; rows]))
        } else {
            new_null_array(field.data_type(), rows)
        }
    });
    Ok(RecordBatch::try_new(schema.clone(), columns.collect())?)
}
