//! The conversion of single values to a column's type, straight into Arrow buffers.
//!
//! Arrow's own builders cannot take a value back, which a row that turns out bad requires.

use std::mem::take;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, BooleanBufferBuilder, Date32Array, Decimal128Array, Float64Array, Int32Array,
    Int64Array, StringArray, TimestampMicrosecondArray,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use jiter::Jiter;

use super::number::{self, Unfit};
use super::plain;
use super::time::TimeRules;
use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::{ColumnType, timestamp_type};

/// A value that is not NULL, as it was sent.
#[derive(Clone, Copy)]
pub enum Value<'a> {
    /// A string, a field of delimited text, or the digits of a number: UTF-8 in each case.
    Scalar(&'a [u8]),
    /// Valid JSON: anything for a `JSON` column, and an object or an array for the others.
    Json(&'a str),
    /// An Arrow date or timestamp, printed.
    Time(&'a [u8]),
}

enum Values {
    Boolean(Vec<bool>),
    Int(Vec<i32>),
    BigInt(Vec<i64>),
    Double(Vec<f64>),
    Decimal(Vec<i128>, u8, i8),
    Date(Vec<i32>),
    Timestamp(Vec<i64>),
    Text { offsets: Vec<i32>, bytes: Vec<u8> },
}

pub struct Builder<'a> {
    kind: ColumnType,
    time: &'a TimeRules,
    values: Values,
    len: usize,
    /// The rows that are NULL, in order.
    nulls: Vec<usize>,
    /// The text and the start of the last timestamp's minute, which the next one mostly shares.
    minute: ([u8; 16], Option<i64>),
}

impl<'a> Builder<'a> {
    pub fn new(kind: ColumnType, time: &'a TimeRules) -> Self {
        let values = match kind {
            ColumnType::Boolean => Values::Boolean(Vec::new()),
            ColumnType::Int => Values::Int(Vec::new()),
            ColumnType::BigInt => Values::BigInt(Vec::new()),
            ColumnType::Double => Values::Double(Vec::new()),
            ColumnType::Decimal { precision, scale } => Values::Decimal(Vec::new(), precision, scale),
            ColumnType::Date => Values::Date(Vec::new()),
            ColumnType::Timestamp => Values::Timestamp(Vec::new()),
            ColumnType::Text | ColumnType::Json => Values::Text { offsets: vec![0], bytes: Vec::new() },
        };
        Self { kind, time, values, len: 0, nulls: Vec::new(), minute: Default::default() }
    }

    pub fn kind(&self) -> ColumnType {
        self.kind
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Appends the value, or nothing, with a message that says why not.
    #[inline]
    pub fn push(&mut self, value: Value) -> Result<(), String> {
        let kind = self.kind;
        let text = match value {
            Value::Scalar(text) | Value::Time(text) => text,
            Value::Json(text) if kind == ColumnType::Json => text.as_bytes(),
            Value::Json(text) => {
                let reason = format!("is an object or an array, not a {kind}: declare the column JSON");
                return Err(refusal(text.as_bytes(), &reason));
            }
        };
        let unfit = |unfit| refusal(text, &explain(unfit, kind));
        let refuse = |reason| refusal(text, reason);
        match (&mut self.values, value) {
            (Values::Text { offsets, bytes }, _) => {
                if kind == ColumnType::Json && !matches!(value, Value::Json(_)) && !is_json(text) {
                    return Err(refuse("is not JSON: mend it, or declare the column TEXT"));
                }
                let end = i32::try_from(bytes.len() + text.len());
                offsets.push(end.map_err(|_| refuse("takes its batch past 2 GiB: send smaller batches"))?);
                bytes.extend_from_slice(text);
            }
            (Values::Int(values), _) => values.push(number::integer(text.trim_ascii()).map_err(unfit)?),
            (Values::BigInt(values), _) => values.push(number::integer(text.trim_ascii()).map_err(unfit)?),
            (Values::Double(values), _) => values.push(number::double(text.trim_ascii()).map_err(unfit)?),
            (Values::Decimal(values, precision, scale), _) => {
                values.push(number::decimal(text.trim_ascii(), *precision, *scale).map_err(unfit)?);
            }
            (Values::Boolean(values), _) => {
                let value = boolean(text.trim_ascii());
                values.push(value.ok_or_else(|| refuse("is not a BOOLEAN: send true or false"))?);
            }
            (Values::Date(values), Value::Time(_)) => values.push(TimeRules::iso_date(text).map_err(refuse)?),
            (Values::Date(values), _) => values.push(self.time.date(text.trim_ascii()).map_err(refuse)?),
            (Values::Timestamp(values), Value::Time(_)) => {
                values.push(self.time.iso_timestamp(text).map_err(refuse)?);
            }
            (Values::Timestamp(values), _) => {
                values.push(self.time.timestamp(text.trim_ascii()).map_err(refuse)?);
            }
        }
        self.len += 1;
        Ok(())
    }

    /// Appends the value that `json` starts with and returns its length, if it has a [`plain`] form that fits.
    /// The value is the one that [`Self::push`] would store.
    #[inline(always)]
    pub fn push_plain(&mut self, json: &[u8]) -> Option<usize> {
        fn pushed<T>(values: &mut Vec<T>, (value, length): (T, usize)) -> usize {
            values.push(value);
            length
        }
        let length = match &mut self.values {
            Values::Text { offsets, bytes } if self.kind == ColumnType::Text => {
                let (text, length) = plain::string(json)?;
                let end = bytes.len() + text.len();
                offsets.push(i32::try_from(end).ok()?);
                // Copying too much and cutting it off is faster than a copy of varying length.
                match json[length - 1 - text.len()..].first_chunk::<16>() {
                    Some(padded) if text.len() <= 16 => bytes.extend_from_slice(padded),
                    _ => bytes.extend_from_slice(text),
                }
                bytes.truncate(end);
                length
            }
            Values::Timestamp(values) => {
                let in_minute = plain::time(json).and_then(|((minute, micros), length)| {
                    if self.minute.0 != *minute {
                        self.minute = (*minute, self.time.minute(minute));
                    }
                    Some((self.minute.1? + micros, length))
                });
                let in_any_form = || {
                    let (text, length) = plain::string(json)?;
                    Some((self.time.timestamp(text.trim_ascii()).ok()?, length))
                };
                pushed(values, in_minute.or_else(in_any_form)?)
            }
            Values::Int(values) => {
                let (value, length) = plain::integer(json)?;
                pushed(values, (value.try_into().ok()?, length))
            }
            Values::BigInt(values) => pushed(values, plain::integer(json)?),
            Values::Double(values) => pushed(values, plain::double(json)?),
            _ => return None,
        };
        self.len += 1;
        Some(length)
    }

    #[inline]
    pub fn push_null(&mut self) {
        self.nulls.push(self.len);
        self.len += 1;
        match &mut self.values {
            // Every event without undeclared fields comes here.
            Values::Text { offsets, .. } => offsets.push(offsets[offsets.len() - 1]),
            _ => self.resize_values(),
        }
    }

    /// Makes room for `times` as much as it holds, and a little more, which spares copying it as it grows.
    pub fn expect(&mut self, times: usize) {
        fn grow<T>(values: &mut Vec<T>, times: usize) {
            let more = values.len() * times;
            values.reserve_exact(more + more / 16);
        }
        grow(&mut self.nulls, times);
        match &mut self.values {
            Values::Boolean(values) => grow(values, times),
            Values::Int(values) | Values::Date(values) => grow(values, times),
            Values::BigInt(values) | Values::Timestamp(values) => grow(values, times),
            Values::Double(values) => grow(values, times),
            Values::Decimal(values, ..) => grow(values, times),
            Values::Text { offsets, bytes } => {
                grow(offsets, times);
                grow(bytes, times);
            }
        }
    }

    pub fn truncate(&mut self, len: usize) {
        if len < self.len() {
            self.nulls.truncate(self.nulls.partition_point(|&row| row < len));
            self.len = len;
            self.resize_values();
        }
    }

    fn resize_values(&mut self) {
        let len = self.len();
        match &mut self.values {
            Values::Boolean(values) => values.resize(len, false),
            Values::Int(values) | Values::Date(values) => values.resize(len, 0),
            Values::BigInt(values) | Values::Timestamp(values) => values.resize(len, 0),
            Values::Double(values) => values.resize(len, 0.0),
            Values::Decimal(values, ..) => values.resize(len, 0),
            Values::Text { offsets, bytes } => {
                offsets.resize(len + 1, offsets[offsets.len() - 1]);
                bytes.truncate(offsets[len] as usize);
            }
        }
    }

    /// Takes the values so far, and leaves the builder empty.
    pub fn finish(&mut self) -> Result<ArrayRef> {
        let mut valid = BooleanBufferBuilder::new(self.len);
        // `_extra` is mostly NULL throughout.
        let has_values = self.nulls.len() < self.len;
        valid.append_n(take(&mut self.len), has_values);
        if has_values {
            self.nulls.iter().for_each(|&row| valid.set_bit(row, false));
        }
        self.nulls.clear();
        let nulls = Some(NullBuffer::new(valid.finish())).filter(|nulls| nulls.null_count() > 0);
        Ok(match &mut self.values {
            Values::Boolean(values) => Arc::new(BooleanArray::new(take(values).into(), nulls)),
            Values::Int(values) => Arc::new(Int32Array::try_new(take(values).into(), nulls)?),
            Values::BigInt(values) => Arc::new(Int64Array::try_new(take(values).into(), nulls)?),
            Values::Double(values) => Arc::new(Float64Array::try_new(take(values).into(), nulls)?),
            Values::Date(values) => Arc::new(Date32Array::try_new(take(values).into(), nulls)?),
            Values::Decimal(values, precision, scale) => Arc::new(
                Decimal128Array::try_new(take(values).into(), nulls)?
                    .with_precision_and_scale(*precision, *scale)?,
            ),
            Values::Timestamp(values) => Arc::new(
                TimestampMicrosecondArray::try_new(take(values).into(), nulls)?
                    .with_data_type(timestamp_type()),
            ),
            Values::Text { offsets, bytes } => {
                let offsets = OffsetBuffer::new(std::mem::replace(offsets, vec![0]).into());
                Arc::new(StringArray::try_new(offsets, take(bytes).into(), nulls)?)
            }
        })
    }
}

pub fn is_json(text: &[u8]) -> bool {
    let mut jiter = Jiter::new(text);
    jiter.next_skip().and_then(|()| jiter.finish()).is_ok()
}

fn boolean(text: &[u8]) -> Option<bool> {
    let any_of = |words: [&str; 5]| words.iter().any(|word| text.eq_ignore_ascii_case(word.as_bytes()));
    if any_of(["false", "f", "no", "n", "0"]) {
        Some(false)
    } else {
        any_of(["true", "t", "yes", "y", "1"]).then_some(true)
    }
}

#[cold]
fn explain(unfit: Unfit, kind: ColumnType) -> String {
    match (unfit, kind) {
        (Unfit::NotANumber, _) => {
            format!(
                "is not a number, which {kind} needs: send plain digits or NULL, or declare the column TEXT. In \
                 delimited text, the stream's null_values can make it NULL"
            )
        }
        (Unfit::Fraction, ColumnType::Decimal { .. }) => {
            format!("has more decimal places than {kind} keeps: round it, or declare a larger scale")
        }
        (Unfit::Fraction, _) => {
            format!(
                "has a fraction, which {kind} cannot keep: round it, or declare the column DECIMAL or DOUBLE"
            )
        }
        (Unfit::Range, ColumnType::Int) => "does not fit INT: declare the column BIGINT".into(),
        (Unfit::Range, _) => {
            format!("does not fit {kind}: declare the column as a wider DECIMAL, or as TEXT")
        }
    }
}

/// The start of a value, quoted, and then the reason for which it is refused.
#[cold]
pub fn refusal(value: &[u8], reason: &str) -> String {
    const SHOWN: usize = 60;
    let start = String::from_utf8_lossy(&value[..value.len().min(SHOWN)]);
    let more = if value.len() > SHOWN { "…" } else { "" };
    format!("'{start}{more}' {reason}")
}
