//! Reads Arrow streams and Parquet files as events. A row's number stands for its line.

mod footer;
mod ipc;
mod pages;
mod thrift;

use std::collections::HashSet;
use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeStringArray, RecordBatch, make_array, new_null_array};
use arrow::compute::kernels::length::length;
use arrow::compute::{cast, max};
use arrow::datatypes::{DataType, Int64Type, Schema};
use bytes::Bytes;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};

use super::column::Builder;
use super::convert::{convert, to_json};
use super::output::{Fault, Faults, Output};
use super::rows::Extra;
use super::{BATCH_ROWS, Decoder, MAX_DECODED_BYTES, too_large};
use dovetail_shared_logic::catalog::ColumnType;
use dovetail_shared_logic::{Error, Result};

pub const ARROW: &str = "Arrow stream";
const PARQUET: &str = "Parquet file";
/// Rows may share one stored value, as in a dictionary. A batch has so few rows that their copies fit in this.
const BATCH_BYTES: u64 = 64 << 20;

pub fn arrow(mut output: Output, reader: impl Read) -> Result<()> {
    let (mut messages, mut line) = (ipc::Messages::new(reader), 1);
    while let Some(batches) = guarded(ARROW, || messages.stream())? {
        decode(&mut output, ARROW, batches, &mut line)?;
    }
    Ok(())
}

pub fn parquet(mut output: Output, file: impl ChunkReader + 'static) -> Result<()> {
    let (batches, rows) = guarded(PARQUET, || {
        footer::check(&file)?;
        let metadata = ArrowReaderMetadata::load(&file, ArrowReaderOptions::new()).map_err(unreadable)?;
        let (file, rows) = (Arc::new(file), metadata.metadata().file_metadata().num_rows());
        // Smaller than a batch of text, since only the width of shared values is known.
        let batch_rows = rows_per_batch(pages::check(&file, metadata.metadata())?)?.min(BATCH_ROWS / 4);
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(SharedFile(file), metadata);
        Ok((builder.with_batch_size(batch_rows).build().map_err(unreadable)?, rows))
    })?;
    let mut line = 1;
    decode(
        &mut output,
        PARQUET,
        batches.map(|batch| batch.map_err(|error| malformed(PARQUET, error))),
        &mut line,
    )?;
    if line - 1 != rows.cast_unsigned() {
        return Err(malformed(PARQUET, format_args!("it holds {} of its {rows} rows", line - 1)));
    }
    Ok(())
}

struct SharedFile<F>(Arc<F>);

impl<F: Length> Length for SharedFile<F> {
    fn len(&self) -> u64 {
        self.0.len()
    }
}

impl<F: ChunkReader> ChunkReader for SharedFile<F> {
    type T = F::T;

    fn get_read(&self, start: u64) -> Result<F::T, ParquetError> {
        self.0.get_read(start)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        self.0.get_bytes(start, length)
    }
}

fn unreadable(error: ParquetError) -> Error {
    malformed(PARQUET, error)
}

fn rows_per_batch(row_bytes: u64) -> Result<usize> {
    if row_bytes > MAX_DECODED_BYTES as u64 {
        return Err(too_large(
            "a row is damaged or larger than 1 GiB: write the input again, with smaller rows",
        ));
    }
    Ok((BATCH_BYTES / row_bytes.max(1)).clamp(1, BATCH_ROWS as u64) as usize)
}

/// The longest text or bytes in an array whose rows can share them, and 0 for any other.
fn shared_bytes(array: &ArrayRef) -> u64 {
    let longest = |values: &ArrayRef| {
        let lengths = cast(&length(values).ok()?, &DataType::Int64).ok()?;
        max(lengths.as_primitive::<Int64Type>()).map(i64::unsigned_abs)
    };
    let children = || array.to_data().child_data().iter().cloned().map(make_array).collect::<Vec<_>>();
    match array.data_type() {
        DataType::Utf8View | DataType::BinaryView => longest(array).unwrap_or(0),
        DataType::Dictionary(..) | DataType::RunEndEncoded(..) => children().iter().filter_map(longest).sum(),
        _ => children().iter().map(shared_bytes).sum(),
    }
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
        let rows = guarded(what, || rows_per_batch(batch.columns().iter().map(shared_bytes).sum()))?;
        for start in (0..batch.num_rows()).step_by(rows) {
            let part = guarded(what, || Ok(batch.slice(start, rows.min(batch.num_rows() - start))))?;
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
