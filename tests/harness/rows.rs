//! Rows in the API's JSON form, and their comparison up to order and floating-point rounding.

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use arrow::util::display::array_value_to_string;
use chrono::{DateTime, SecondsFormat, TimeDelta, TimeZone, Utc};
use serde_json::Value;

pub type Row = Vec<Value>;

/// A timestamp, as minutes from the start of 1 June 2025.
pub fn at(minute: i64) -> String {
    spell(Utc.with_ymd_and_hms(2025, 6, 1, 0, 0, 0).unwrap() + TimeDelta::minutes(minute))
}

fn spell(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::AutoSi, true)
}

/// RFC 3339 has several spellings of an instant; this picks the one of [`at`].
fn canonical(value: &Value) -> Value {
    match value.as_str().map(DateTime::parse_from_rfc3339) {
        Some(Ok(time)) => spell(time.to_utc()).into(),
        _ => value.clone(),
    }
}

pub(super) fn rows_of_reply(rows: &Value) -> Vec<Row> {
    let rows = rows.as_array().unwrap_or_else(|| panic!("{rows} is not a list of rows"));
    rows.iter().map(|row| row.as_array().unwrap().iter().map(canonical).collect()).collect()
}

pub fn rows_of(batches: &[RecordBatch]) -> Vec<Row> {
    let row = |batch: &RecordBatch, row| batch.columns().iter().map(|column| cell(column, row)).collect();
    batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |index| row(batch, index))).collect()
}

fn cell(column: &dyn Array, row: usize) -> Value {
    let text = || array_value_to_string(column, row).unwrap();
    match column.data_type() {
        kind if kind.is_null() || column.is_null(row) => Value::Null,
        kind if kind.is_integer() || *kind == DataType::Boolean => text().parse().unwrap(),
        kind if kind.is_floating() => {
            let value = cast(&column.slice(row, 1), &DataType::Float64).unwrap();
            value.as_primitive::<Float64Type>().value(0).into()
        }
        DataType::List(_) => {
            let items = column.as_list::<i32>().value(row);
            (0..items.len()).map(|item| cell(&items, item)).collect()
        }
        _ => canonical(&text().into()),
    }
}

fn same(served: &Value, expected: &Value) -> bool {
    match (served.as_f64(), expected.as_f64()) {
        (Some(a), Some(b)) if expected.is_f64() => (a - b).abs() <= 1e-7 + 1e-9 * b.abs(),
        _ => served == expected,
    }
}

/// Describes how two multisets of rows differ, if they do.
pub fn difference(served: &[Row], expected: &[Row]) -> Option<String> {
    let mut surplus: Vec<_> = served.iter().collect();
    let mut missing = Vec::new();
    for row in expected {
        let matches =
            |other: &&Row| other.len() == row.len() && other.iter().zip(row).all(|(a, b)| same(a, b));
        match surplus.iter().position(matches) {
            Some(index) => drop(surplus.remove(index)),
            None => missing.push(row),
        }
    }
    let list = |rows: &[&Row]| {
        let shown = rows.iter().take(12).map(|row| format!("\n    {}", Value::from(row.to_vec())));
        format!("{}{}", rows.len(), shown.collect::<String>())
    };
    (!missing.is_empty() || !surplus.is_empty())
        .then(|| format!("  rows missing: {}\n  rows in surplus: {}", list(&missing), list(&surplus)))
}

#[track_caller]
pub fn assert_rows(served: &[Row], expected: &Value, what: &str) {
    if let Some(difference) = difference(served, &rows_of_reply(expected)) {
        panic!("{what}\n{difference}");
    }
}
