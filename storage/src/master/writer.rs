//! Sorting events into master files by date, with a bounded number of files and bounded memory.
//!
//! Events wait as Arrow batches until their date has a row group's worth, or memory is short. So only one
//! row group's encoders exist at a time, however many files are open.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Int32Array, PrimitiveArray, RecordBatch, TimestampMicrosecondArray,
    UInt32Array, new_null_array,
};
use arrow::compute::{max, min, take_record_batch};
use arrow::datatypes::{ArrowPrimitiveType, Int64Type, Schema, SchemaRef, TimestampMicrosecondType};
use arrow::temporal_conversions::MICROSECONDS_IN_DAY;
use chrono::{DateTime, Datelike, NaiveDate};
use dovetail_shared_logic::catalog::{Stream, hidden};
use dovetail_shared_logic::{Error, Partition, Result};
use itertools::Itertools;

use super::file::FileEncoder;
use super::{FOLDER, HIDDEN, PENDING};
use crate::manifest::{MasterFile, Writer};
use crate::store::{Store, document};

const ROW_GROUP_ROWS: usize = 256 * 1024;
const WAITING_BYTES: usize = 64 << 20;
/// Roughly what an array takes beside its values, which matters when batches are tiny.
const ARRAY_OVERHEAD: usize = 256;
/// The first dates get a file whatever their size. Later ones need a fair share of a batch, as in a load of
/// ordered history. The rest go to `date=mixed`.
const ANY_DATES: usize = 32;
const LARGE_DATES: usize = 256;
const LARGE_DATE_ROWS: usize = 1_000;

/// Writes events of one partition of one stream.
pub struct MasterWriter<'a> {
    store: Arc<dyn Store>,
    writer: &'a Writer,
    stream: Stream,
    partition: Partition,
    /// Set by the first batch.
    schema: Option<SchemaRef>,
    /// Whether every event goes to `date=mixed`.
    mixed: bool,
    outputs: BTreeMap<Option<NaiveDate>, Output>,
}

struct Output {
    file: MasterFile,
    encoder: FileEncoder,
    waiting: Vec<RecordBatch>,
    waiting_rows: usize,
    waiting_bytes: usize,
}

impl<'a> MasterWriter<'a> {
    pub fn new(store: &Arc<dyn Store>, writer: &'a Writer, stream: &Stream, partition: Partition) -> Self {
        let (store, stream) = (store.clone(), stream.clone());
        Self { store, writer, stream, partition, schema: None, mixed: false, outputs: BTreeMap::new() }
    }

    /// Puts every event in one `date=mixed` file if `mixed`, so that rewriting such files adds none.
    pub fn mixed(self, mixed: bool) -> Self {
        Self { mixed, ..self }
    }

    /// Columns are found by name, and every batch must have the same ones: the first so many of the stream's current revision,
    /// `_ingested_at` and `_offset`. `_extra`, `_load_id` and `_partition` are filled in where absent.
    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        if batch.num_rows() == 0 {
            return Ok(());
        }
        let batch = self.arrange(batch)?;
        let mut days = rows_by_day(column::<TimestampMicrosecondType>(&batch, self.stream.event_time())?);
        days.sort_by_key(|(_, rows)| Reverse(rows.len()));

        let mut mixed = Vec::new();
        for (day, rows) in days {
            let files = self.outputs.len();
            let has_room = files < ANY_DATES || (files < LARGE_DATES && rows.len() >= LARGE_DATE_ROWS);
            let date = day.and_then(date).filter(|&date| has_room || self.outputs.contains_key(&Some(date)));
            match date {
                Some(date) if !self.mixed => self.add(Some(date), &batch, rows)?,
                _ => mixed.extend(rows),
            }
        }
        if !mixed.is_empty() {
            mixed.sort_unstable();
            self.add(None, &batch, mixed)?;
        }
        while self.outputs.values().map(|output| output.waiting_bytes).sum::<usize>() > WAITING_BYTES {
            self.outputs
                .values_mut()
                .max_by_key(|output| output.waiting_bytes)
                .map_or(Ok(()), Output::flush)?;
        }
        Ok(())
    }

    /// Makes the files durable. Their `offsets` enclose the values of `_offset`: for a load, the commit must
    /// replace them with the load's entry.
    pub fn finish(self) -> Result<Vec<MasterFile>> {
        let paths = self.outputs.values().map(|output| &output.file.path).collect_vec();
        if !paths.is_empty() {
            document::write(&*self.store, &self.writer.path(PENDING, "json"), &paths)
                .map_err(Error::harmless)?;
        }
        let finish = |mut output: Output| {
            output.flush()?;
            let (bytes, checksum) = output.encoder.finish()?;
            Ok(MasterFile { bytes, checksum, ..output.file })
        };
        self.outputs.into_values().map(finish).collect()
    }

    /// The batch in the schema of the files.
    fn arrange(&mut self, batch: &RecordBatch) -> Result<RecordBatch> {
        let schema = self.schema.get_or_insert_with(|| {
            let all = self.stream.schema_with(&HIDDEN);
            let present = |name: &str| HIDDEN.contains(&name) || batch.column_by_name(name).is_some();
            let fields = all.fields().iter().filter(|field| present(field.name()));
            Arc::new(Schema::new(fields.cloned().collect_vec()))
        });
        let mut names = batch.schema_ref().fields().iter().map(|field| field.name());
        if let Some(name) = names.find(|&name| name != hidden::ORDER && schema.fields().find(name).is_none())
        {
            return Err(Error::internal(format!("the master file has no place for the column {name}")));
        }
        let rows = batch.num_rows();
        let columns = schema.fields().iter().map(|field| {
            match (batch.column_by_name(field.name()), field.name().as_str()) {
                (Some(column), _) => Ok(column.clone()),
                (None, hidden::EXTRA | hidden::LOAD_ID) => Ok(new_null_array(field.data_type(), rows)),
                (None, hidden::PARTITION) => {
                    Ok(Arc::new(Int32Array::from_value(self.partition.0, rows)) as ArrayRef)
                }
                (None, name) => Err(missing(name)),
            }
        });
        let columns = columns.collect::<Result<_>>()?;
        RecordBatch::try_new(schema.clone(), columns).map_err(|error| Error::internal(error.to_string()))
    }

    /// Adds `rows`, which are in rising order, to the file of `date`.
    fn add(&mut self, date: Option<NaiveDate>, batch: &RecordBatch, rows: Vec<u32>) -> Result<()> {
        let batch = if rows.len() == batch.num_rows() {
            batch.clone()
        } else {
            take_record_batch(batch, &UInt32Array::from(rows))?
        };
        let times = column::<TimestampMicrosecondType>(&batch, self.stream.event_time())?;
        let (min_time, max_time) = min(times).zip(max(times)).unwrap_or((i64::MIN, i64::MAX));
        let offsets = column::<Int64Type>(&batch, hidden::OFFSET)?;
        let (first, last) = min(offsets).zip(max(offsets)).ok_or_else(|| missing(hidden::OFFSET))?;
        let offsets = first as u64..last as u64 + 1;

        let output = match self.outputs.entry(date) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let day = date.map_or_else(|| "mixed".to_owned(), |date| date.to_string());
                let path =
                    self.writer.path(&format!("{FOLDER}/stream={}/date={day}", self.stream.id), "parquet");
                let encoder = FileEncoder::new(self.store.create(&path)?, &self.stream, batch.schema())?;
                let (partition, offsets) = (self.partition, offsets.clone());
                let file = MasterFile {
                    path,
                    partition,
                    offsets,
                    rows: 0,
                    bytes: 0,
                    checksum: 0,
                    min_time,
                    max_time,
                    date,
                };
                entry.insert(Output { file, encoder, waiting: Vec::new(), waiting_rows: 0, waiting_bytes: 0 })
            }
        };
        let file = &mut output.file;
        file.offsets = file.offsets.start.min(offsets.start)..file.offsets.end.max(offsets.end);
        (file.min_time, file.max_time) = (file.min_time.min(min_time), file.max_time.max(max_time));
        file.rows += batch.num_rows() as u64;

        output.waiting_rows += batch.num_rows();
        for column in batch.columns() {
            // Columns from the log share one allocation, which each would otherwise count in full.
            output.waiting_bytes += column.to_data().get_slice_memory_size()? + ARRAY_OVERHEAD;
        }
        output.waiting.push(batch);
        if output.waiting_rows >= ROW_GROUP_ROWS { output.flush() } else { Ok(()) }
    }
}

impl Output {
    fn flush(&mut self) -> Result<()> {
        if self.waiting.is_empty() {
            return Ok(());
        }
        (self.waiting_rows, self.waiting_bytes) = (0, 0);
        self.encoder.write_row_group(std::mem::take(&mut self.waiting))
    }
}

/// The rows of each day since 1970, and of NULL.
fn rows_by_day(times: &TimestampMicrosecondArray) -> Vec<(Option<i64>, Vec<u32>)> {
    let day = |row: usize| times.is_valid(row).then(|| times.value(row).div_euclid(MICROSECONDS_IN_DAY));
    let mut days = BTreeMap::<_, Vec<u32>>::new();
    let mut start = 0;
    // Neighbours mostly share their day, so the map is searched once for each stretch.
    while start < times.len() {
        let first = day(start);
        let end = (start + 1..times.len()).find(|&row| day(row) != first).unwrap_or(times.len());
        days.entry(first).or_default().extend(start as u32..end as u32);
        start = end;
    }
    days.into_iter().collect()
}

/// The date of a day since 1970, if it can be written as `YYYY-MM-DD`.
fn date(day: i64) -> Option<NaiveDate> {
    let date = DateTime::from_timestamp_micros(day.checked_mul(MICROSECONDS_IN_DAY)?)?.date_naive();
    (1..=9999).contains(&date.year()).then_some(date)
}

fn column<'a, T: ArrowPrimitiveType>(batch: &'a RecordBatch, name: &str) -> Result<&'a PrimitiveArray<T>> {
    batch.column_by_name(name).and_then(|column| column.as_primitive_opt()).ok_or_else(|| missing(name))
}

fn missing(name: &str) -> Error {
    Error::internal(format!("events for the master dataset lack the column {name}"))
}
