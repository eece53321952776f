//! Reads Arrow streams and Parquet files as events. A row's number stands for its line.

use std::collections::HashSet;
use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};

use arrow::array::{Array, ArrayRef, LargeStringArray, RecordBatch, new_null_array};
use arrow::datatypes::{DataType, Schema};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::file::reader::ChunkReader;

use super::column::Builder;
use super::convert::{convert, to_json};
use super::output::{Fault, Faults, Output};
use super::rows::Extra;
use super::{BATCH_ROWS, Decoder, ipc};
use crate::catalog::ColumnType;
use crate::{Error, Result};

pub const ARROW: &str = "Arrow stream";
const PARQUET: &str = "Parquet file";

pub fn arrow(mut output: Output, reader: impl Read) -> Result<()> {
    let (mut messages, mut line) = (ipc::Messages::new(reader), 1);
    while let Some(batches) = guarded(ARROW, || messages.stream())? {
        decode(&mut output, ARROW, batches, &mut line)?;
    }
    Ok(())
}

pub fn parquet(mut output: Output, file: impl ChunkReader + 'static) -> Result<()> {
    let batches = guarded(PARQUET, || {
        let builder = ParquetRecordBatchReaderBuilder::try_new(file);
        // Smaller than a batch of text, since nothing tells how wide the rows are.
        let reader = builder.and_then(|builder| builder.with_batch_size(BATCH_ROWS / 4).build());
        reader.map_err(|error| malformed(PARQUET, error))
    })?;
    decode(
        &mut output,
        PARQUET,
        batches.map(|batch| batch.map_err(|error| malformed(PARQUET, error))),
        &mut 1,
    )
}

pub fn malformed(what: &str, problem: impl std::fmt::Display) -> Error {
    Error::invalid(format!(
        "the input is not a valid {what} ({problem}): check its format, and write it again"
    ))
}

/// The Arrow and Parquet readers panic on some malformed input.
fn guarded<T>(what: &str, step: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|_| Err(malformed(what, "its parts do not agree")))
}

fn decode(
    output: &mut Output,
    what: &str,
    mut batches: impl Iterator<Item = Result<RecordBatch>>,
    line: &mut u64,
) -> Result<()> {
    let decoder = output.decoder;
    while let Some(batch) = guarded(what, || batches.next().transpose())? {
        let targets = targets(decoder, batch.schema_ref()).map_err(|fault| fault.at(*line))?;
        for start in (0..batch.num_rows()).step_by(BATCH_ROWS) {
            let part = batch.slice(start, BATCH_ROWS.min(batch.num_rows() - start));
            let mut faults = Faults::new();
            let columns = guarded(what, || columns(decoder, &part, &targets, &mut faults))?;
            output.send(columns, faults, |row| {
                Ok((*line + row as u64, guarded(what, || row_as_json(&part, row))?.into_bytes()))
            })?;
            *line += part.num_rows() as u64;
        }
    }
    Ok(())
}

/// The column that each field fills.
fn targets(decoder: &Decoder, schema: &Schema) -> Result<Vec<Option<usize>>, Fault> {
    let targets: Vec<_> = schema.fields().iter().map(|field| decoder.column_of(field.name())).collect();
    let mut seen = HashSet::new();
    for (field, target) in schema.fields().iter().zip(&targets) {
        let name = target.map_or(field.name(), |index| &decoder.stream.columns[index].name);
        if !seen.insert(name) {
            return Err(Fault::twice(name));
        }
    }
    if targets.iter().all(Option::is_none) {
        return Err(Fault::unmatched(decoder));
    }
    Ok(targets)
}

fn columns(
    decoder: &Decoder,
    batch: &RecordBatch,
    targets: &[Option<usize>],
    faults: &mut Faults,
) -> Result<Vec<ArrayRef>> {
    let rows = batch.num_rows();
    let mut columns = Vec::new();
    for (index, column) in decoder.stream.columns.iter().enumerate() {
        columns.push(match targets.iter().position(|target| *target == Some(index)) {
            Some(field) => convert(batch.column(field), column, &decoder.time, faults)
                .map_err(|error| error.within(format_args!("column \"{}\"", column.name)))?,
            None => new_null_array(&column.kind.data_type(), rows),
        });
    }
    let undeclared =
        (0..targets.len()).filter(|&field| targets[field].is_none() && decoder.keeps_undeclared());
    let undeclared = undeclared.map(|field| json_field(batch, field)).collect::<Result<Vec<_>>>()?;
    if undeclared.is_empty() {
        columns.push(new_null_array(&DataType::Utf8, rows));
        return Ok(columns);
    }
    let (mut extra, mut extras) = (Extra::default(), Builder::new(ColumnType::Json, &decoder.time));
    for row in 0..rows {
        for (key, values) in undeclared.iter().filter(|(_, values)| values.is_valid(row)) {
            extra.push(key, values.value(row));
        }
        if let Err(fault) = extra.close(&mut extras) {
            faults.entry(row).or_insert(fault);
            extras.push_null();
        }
    }
    columns.push(extras.finish()?);
    Ok(columns)
}

/// A field's key and values, as JSON.
fn json_field(batch: &RecordBatch, field: usize) -> Result<(String, LargeStringArray)> {
    let name = batch.schema_ref().field(field).name();
    let values = to_json(batch.column(field)).map_err(|error| {
        error.within(format_args!("the field \"{name}\" cannot be kept as JSON, so leave it out or cast it"))
    })?;
    Ok((Extra::key(name), values))
}

fn row_as_json(batch: &RecordBatch, row: usize) -> Result<String> {
    let row = batch.slice(row, 1);
    // The reject matters more than a field that JSON cannot express.
    let fields = (0..row.num_columns()).filter_map(|field| json_field(&row, field).ok());
    let fields = fields.map(|(key, value)| key + if value.is_valid(0) { value.value(0) } else { "null" });
    Ok(format!("{{{}}}", fields.collect::<Vec<_>>().join(",")))
}
