//! Debezium's change records. Each becomes a plain JSON event, or a deletion that has only its key:
//!
//! ```text
//! {"op": "u", "before": null, "after": {"id": 1, "since": 20522}}   ►   {"id": 1, "since": "2026-03-10"}
//! {"op": "d", "before": {"id": 2, "since": null}, "after": null}    ►   {"id": 2}, as a tombstone
//! ```
//!
//! A record's schema says how its numbers encode times and decimals. Without one, the column's type does where it can.

use std::collections::{BTreeMap, HashMap};

use arrow::datatypes::{Decimal256Type, DecimalType, i256};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use chrono::{DateTime, NaiveDate, NaiveTime, SecondsFormat, TimeDelta};
use dovetail_shared_logic::catalog::{Column, ColumnType};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::Decoder;
use crate::column::is_json;
use crate::number::Digits;
use crate::object::Objects;
use crate::output::Fault;
use crate::rows::{Extra, Rows};

/// What Debezium writes for a long value that an update has left as it was.
const UNAVAILABLE: &str = "\"__debezium_unavailable_value\"";

type Row<'a> = BTreeMap<String, &'a RawValue>;

#[derive(Deserialize)]
struct Wrapped<'a> {
    schema: Option<Schema>,
    #[serde(borrow)]
    payload: &'a RawValue,
}

/// One of Kafka Connect's.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Schema {
    field: String,
    name: Option<String>,
    parameters: HashMap<String, String>,
    fields: Vec<Schema>,
}

#[derive(Deserialize)]
struct Record<'a> {
    op: String,
    #[serde(borrow)]
    before: Option<Row<'a>>,
    after: Option<Row<'a>>,
    ts_ms: Option<i64>,
}

#[derive(Deserialize)]
struct VariableScale {
    scale: i32,
    value: String,
}

/// Gives `rows` the values of the change record that `text` starts with, and returns the record's length.
pub fn read(text: &[u8], objects: &mut Objects, rows: &mut Rows) -> Result<usize, Fault> {
    let mut values = serde_json::Deserializer::from_slice(text).into_iter::<&RawValue>();
    let not_one = || {
        Fault::new("the event is not a change record of Debezium's: it needs `op`, and `after` or `before`")
    };
    let (schema, payload) = unwrapped(values.next().and_then(Result::ok).ok_or_else(not_one)?.get());
    let Record { op, before, after, ts_ms } = serde_json::from_str(payload).map_err(|_| not_one())?;
    let (decoder, options) = (rows.decoder, &rows.decoder.stream.options);
    let event = match (op.as_str(), before, after) {
        ("c" | "r" | "u", before, Some(mut after)) => {
            for (name, value) in after.iter_mut().filter(|(_, value)| value.get() == UNAVAILABLE) {
                let old = before.as_ref().and_then(|before| before.get(name));
                *value = old.filter(|old| old.get() != "null").unwrap_or(value);
            }
            plain(decoder, after, schema.of("after"))?
        }
        ("d", Some(mut before), _) => {
            let name =
                |field: &str| decoder.column_of(field).map(|index| &decoder.stream.columns[index].name);
            before.retain(|field, _| name(field).is_some_and(|name| options.primary_key.contains(name)));
            let mut key = plain(decoder, before, schema.of("before"))?;
            if let Some(column) =
                options.event_time.as_ref().filter(|name| !options.primary_key.contains(name))
            {
                let time = ts_ms.and_then(DateTime::from_timestamp_millis).unwrap_or_default();
                key.push(format!("{}\"{}\"", Extra::key(column), time.to_rfc3339()));
            }
            rows.extra.mark_deletion();
            key
        }
        ("t", ..) => {
            return Err(Fault::new(
                "the source table was truncated, which names no row: DELETE the stream's earlier events to follow it",
            ));
        }
        _ => return Err(not_one()),
    };
    objects.read(format!("{{{}}}", event.join(",")).as_bytes(), rows)?;
    Ok(values.byte_offset())
}

/// A record's key as a plain object. Anything else stays as it is.
pub fn key(decoder: &Decoder, text: &[u8]) -> Vec<u8> {
    let fields = || {
        let (schema, payload) = unwrapped(std::str::from_utf8(text).ok()?);
        plain(decoder, serde_json::from_str(payload).ok()?, Some(&schema)).ok()
    };
    fields().map_or_else(|| text.to_vec(), |fields| format!("{{{}}}", fields.join(",")).into_bytes())
}

fn unwrapped(json: &str) -> (Schema, &str) {
    let wrapped = serde_json::from_str::<Wrapped>(json).ok().filter(|it| it.payload.get().starts_with('{'));
    wrapped.map_or((Schema::default(), json), |it| (it.schema.unwrap_or_default(), it.payload.get()))
}

impl Schema {
    fn of(&self, field: &str) -> Option<&Self> {
        self.fields.iter().find(|schema| schema.field == field)
    }
}

/// Each field as `"name":value`, with its value as any JSON event would have it.
fn plain(decoder: &Decoder, row: Row, schema: Option<&Schema>) -> Result<Vec<String>, Fault> {
    let field = |(name, json): (String, &RawValue)| {
        let column = decoder.column_of(&name).map(|index| &decoder.stream.columns[index]);
        let value = match (decoded(json.get(), schema.and_then(|schema| schema.of(&name)), column), column) {
            (Ok(value), _) => value,
            (Err(reason), Some(column)) => return Err(Fault::in_column(column, reason)),
            (Err(_), None) => None,
        };
        Ok(format!("{}{}", Extra::key(&name), value.as_deref().unwrap_or(json.get())))
    };
    row.into_iter().map(field).collect()
}

/// The JSON of an encoded value. `None` if it is plain already.
fn decoded(
    json: &str,
    schema: Option<&Schema>,
    column: Option<&Column>,
) -> Result<Option<String>, &'static str> {
    let (number, text) = (json.parse::<i64>().ok(), serde_json::from_str::<String>(json).ok());
    let name = schema.and_then(|schema| schema.name.as_deref()?.rsplit('.').next());
    let micros = |number: i64| match name {
        Some("Timestamp" | "Time") => number.checked_mul(1000),
        Some("NanoTimestamp" | "NanoTime") => Some(number.div_euclid(1000)),
        _ => Some(number),
    };
    let value = match (name, column.map(|column| column.kind), number, text) {
        _ if json == UNAVAILABLE => {
            return Err(
                "Debezium left this long value out of an update: give the source table REPLICA IDENTITY FULL",
            );
        }
        (Some("Date"), _, Some(days), _) | (None, Some(ColumnType::Date), Some(days), _) => {
            days.try_into().ok().and_then(NaiveDate::from_epoch_days).map(|date| date.to_string())
        }
        (Some("Timestamp" | "MicroTimestamp" | "NanoTimestamp"), _, Some(number), _) => {
            let time = micros(number).and_then(DateTime::from_timestamp_micros);
            // The source's column has no zone, so the stream's time_zone applies.
            time.map(|time| time.to_rfc3339_opts(SecondsFormat::AutoSi, true).replace('Z', ""))
        }
        (Some("Time" | "MicroTime" | "NanoTime"), _, Some(number), _) => {
            micros(number).map(|micros| (NaiveTime::MIN + TimeDelta::microseconds(micros)).to_string())
        }
        (Some("Decimal"), _, _, Some(bytes)) => {
            schema.and_then(|schema| decimal(&bytes, schema.parameters.get("scale")?.parse().ok()?))
        }
        (Some("VariableScaleDecimal"), ..)
        | (None, Some(ColumnType::Decimal { .. } | ColumnType::Double), ..)
            if let Ok(VariableScale { scale, value }) = serde_json::from_str(json) =>
        {
            decimal(&value, scale)
        }
        (None, Some(ColumnType::Decimal { .. }), _, Some(text))
            if BASE64_STANDARD.decode(&text).is_ok() && Digits::parse(text.as_bytes()).is_err() =>
        {
            return Err(
                "the value is not a number. If it is a decimal's bytes, only a schema can give its scale: set \
                        Debezium's decimal.handling.mode to string, or turn schemas.enable on",
            );
        }
        (_, Some(ColumnType::Json), _, Some(text)) if is_json(text.as_bytes()) => return Ok(Some(text)),
        _ => return Ok(None),
    };
    value
        .map(|text| Some(Value::from(text).to_string()))
        .ok_or("the encoded value is out of range, or is not of its type")
}

/// From the Base64 of its digits as a big-endian integer.
fn decimal(bytes: &str, scale: i32) -> Option<String> {
    let bytes = BASE64_STANDARD.decode(bytes).ok()?;
    let mut wide = [if *bytes.first()? >= 0x80 { 0xFF } else { 0 }; 32];
    wide[32_usize.checked_sub(bytes.len())?..].copy_from_slice(&bytes);
    let scale = i8::try_from(scale).ok()?;
    Some(Decimal256Type::format_decimal(i256::from_be_bytes(wide), 76, scale))
}
