//! The conversion of an Arrow array to a column's type.
//!
//! An array that is sure to convert exactly is passed on or cast whole. Any other is printed value by
//! value and read like text, so that it meets the same rules.

use std::fmt::Write;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, LargeStringArray, LargeStringBuilder};
use arrow::compute::{CastOptions, cast, cast_with_options, max, min};
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Field, FieldRef, Float64Type, Int64Type, TimeUnit,
};
use arrow::json::writer::{EncoderOptions, make_encoder};
use arrow::util::display::{ArrayFormatter, FormatOptions};

use super::column::{Builder, Value};
use super::maps::AnyKeys;
use super::output::{Fault, Faults};
use super::time::{DAYS, MICROS, TimeRules};
use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::{Column, ColumnType};

/// Values that do not convert become NULL, and their rows are added to `faults`.
pub fn convert(array: &ArrayRef, column: &Column, time: &TimeRules, faults: &mut Faults) -> Result<ArrayRef> {
    let array = match array.data_type() {
        DataType::Dictionary(_, values) => &cast(array, values)?,
        DataType::RunEndEncoded(_, values) => &cast(array, values.data_type())?,
        _ => array,
    };
    if let Some(converted) = whole(array, column.kind, time) {
        return Ok(converted);
    }
    let mut builder = Builder::new(column.kind, time);
    each_value(array, column.kind, |row, value| {
        let pushed = value.and_then(|value| value.map_or(Ok(()), |value| builder.push(value)));
        if let Err(message) = pushed {
            faults.entry(row).or_insert_with(|| Fault::in_column(column, message));
        }
        if builder.len() == row {
            builder.push_null();
        }
    })?;
    builder.finish()
}

fn whole(array: &ArrayRef, kind: ColumnType, time: &TimeRules) -> Option<ArrayRef> {
    use DataType::*;
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    let exact = match (array.data_type(), kind) {
        (Null, _) | (Boolean, ColumnType::Boolean) => true,
        (from, ColumnType::Int | ColumnType::BigInt) => from.is_integer(),
        (
            Float16 | Float32 | Float64 | Int8 | Int16 | Int32 | UInt8 | UInt16 | UInt32,
            ColumnType::Double,
        ) => true,
        (Utf8 | LargeUtf8 | Utf8View, ColumnType::Text) => true,
        (Decimal128(_, from), ColumnType::Decimal { precision, scale }) if *from == scale => {
            let decimals = array.as_primitive::<Decimal128Type>();
            decimals.validate_decimal_precision(precision).ok()?;
            return Some(Arc::new(decimals.clone().with_precision_and_scale(precision, scale).ok()?));
        }
        (Date32, ColumnType::Date) => {
            let days = array.as_primitive::<Date32Type>();
            [min(days), max(days)].iter().flatten().all(|day| DAYS.contains(day))
        }
        (Timestamp(unit, zone), ColumnType::Timestamp) if zone.is_some() || time.is_utc() => {
            let micros = micros(cast(array, &Int64).ok()?.as_primitive(), *unit)?;
            let in_range =
                [min(&micros), max(&micros)].iter().flatten().all(|micros| MICROS.contains(micros));
            return cast(&micros, &kind.data_type()).ok().filter(|_| in_range);
        }
        _ => false,
    };
    exact.then(|| cast_with_options(array, &kind.data_type(), &strict).ok())?
}

/// Rounds down as text does, where Arrow's cast would round towards 1970.
fn micros(counts: &Int64Array, unit: TimeUnit) -> Option<Int64Array> {
    Some(match unit {
        TimeUnit::Second => counts.try_unary(|count| count.checked_mul(1_000_000).ok_or(())).ok()?,
        TimeUnit::Millisecond => counts.try_unary(|count| count.checked_mul(1000).ok_or(())).ok()?,
        TimeUnit::Microsecond => counts.clone(),
        TimeUnit::Nanosecond => counts.unary::<_, Int64Type>(|count| count.div_euclid(1000)),
    })
}

/// Gives `visit` each row's value in the form that a column of type `kind` takes, or why it has none.
fn each_value(
    array: &ArrayRef,
    kind: ColumnType,
    mut visit: impl FnMut(usize, Result<Option<Value>, String>),
) -> Result<()> {
    use DataType::*;
    let from = array.data_type();
    let binary = matches!(from, Binary | LargeBinary | BinaryView | FixedSizeBinary(_));
    if from.is_nested() || (kind == ColumnType::Json && !binary && !from.is_string()) {
        return each_json(array, |row, json| visit(row, Ok(json.map(Value::Json))));
    }
    if binary {
        for (row, bytes) in cast(array, &LargeBinary)?.as_binary::<i64>().iter().enumerate() {
            match bytes.map(std::str::from_utf8) {
                Some(Err(_)) => {
                    visit(row, Err("the bytes are not UTF-8 text: send them as hex or base64".into()))
                }
                _ => visit(row, Ok(bytes.map(Value::Scalar))),
            }
        }
        return Ok(());
    }
    // A zone's historic offsets are printed without their seconds.
    let array = match from {
        Timestamp(unit, Some(_)) if kind == ColumnType::Timestamp => {
            &cast(array, &Timestamp(*unit, Some("+00:00".into())))?
        }
        _ => array,
    };
    let floats = from.is_floating().then(|| cast(array, &Float64)).transpose()?;
    let floats = floats.as_ref().map(|floats| floats.as_primitive::<Float64Type>());
    let formatter = ArrayFormatter::try_new(array, &FormatOptions::new().with_display_error(false))?;
    let (dated, mut text) = (matches!(from, Timestamp(..) | Date32 | Date64), String::new());
    for row in 0..array.len() {
        text.clear();
        let printed = match floats.map(|floats| floats.value(row)) {
            _ if array.is_null(row) => Ok(()),
            // The shortest digits of a large float name another integer than the one it holds.
            Some(float) if float.fract() == 0.0 => write!(text, "{float:.0}"),
            _ => write!(text, "{}", formatter.value(row)),
        };
        let value = if dated { Value::Time(text.as_bytes()) } else { Value::Scalar(text.as_bytes()) };
        let unprintable = |_| format!("the value is outside the range of its own type, {from}: mend it");
        visit(row, printed.map(|()| array.is_valid(row).then_some(value)).map_err(unprintable));
    }
    Ok(())
}

fn each_json(array: &ArrayRef, mut visit: impl FnMut(usize, Option<&str>)) -> Result<()> {
    let field: FieldRef = Arc::new(Field::new("", array.data_type().clone(), true));
    let options = EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Arc::new(AnyKeys));
    let (mut encoder, mut json) = (make_encoder(&field, array, &options)?, Vec::new());
    let nulls = array.logical_nulls();
    for row in 0..array.len() {
        if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            visit(row, None);
        } else {
            json.clear();
            encoder.encode(row, &mut json);
            visit(row, Some(&String::from_utf8_lossy(&json)));
        }
    }
    Ok(())
}

/// Each value of an array as JSON text.
pub fn to_json(array: &ArrayRef) -> Result<LargeStringArray> {
    let mut texts = LargeStringBuilder::new();
    each_json(array, |_, json| texts.append_option(json))?;
    Ok(texts.finish())
}
