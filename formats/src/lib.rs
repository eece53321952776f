//! Turns what people send into Arrow batches of a stream's columns, and the rows of [`results`] into bytes.
//!
//! JSON and delimited text are read one event at a time into [`rows::Rows`]; Arrow and Parquet are
//! read one column at a time. Every value that is not already of its column's type passes through
//! [`column::Builder`], so one set of rules holds for all formats: a value is stored exactly or its
//! event is refused. Computed columns are evaluated last, a batch at a time.
//!
//! The caller first undoes any [`Compression`]. `docs/events.md` states the rules for users.

mod column;
mod columnar;
mod compression;
mod computed;
mod convert;
mod delimited;
mod dialect;
mod envelope;
mod header;
mod json;
mod limits;
mod maps;
mod number;
mod object;
mod output;
mod plain;
pub mod records;
pub mod results;
mod revised;
mod rows;
#[cfg(test)]
mod tests;
mod time;
mod window;

use std::collections::HashMap;
use std::io::Read;
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, RecordBatch, StringArray, new_null_array};
use arrow::datatypes::{DataType, SchemaRef};
use bytes::Bytes;
use parquet::file::reader::ChunkReader;
use serde::{Deserialize, Serialize};

pub use self::compression::Compression;
use self::computed::Computed;
use self::delimited::Delimited;
pub use self::header::{HEADER_LINES, NO_HEADER};
use self::json::Json;
pub use self::limits::EventLimits;
use self::output::{Faults, Output};
use self::revised::Earlier;
use self::time::TimeRules;
use dovetail_shared_logic::catalog::{self, Column, Stream, Undeclared, hidden, revision_of};
use dovetail_shared_logic::change::Change;
use dovetail_shared_logic::{Error, ErrorKind, Result};

/// The most rows in one decoded batch.
const BATCH_ROWS: usize = 65_536;
/// The most text in one JSON or delimited event.
const MAX_EVENT_BYTES: usize = 16 << 20;
/// What [`Decoder::decode`] holds at most. A small body can stand for far more than its own size.
const MAX_DECODED_BYTES: usize = 1 << 30;
const MAX_REJECTS: usize = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Json,
    Csv,
    Tsv,
    Arrow,
    Parquet,
}

impl Format {
    /// No type at all means JSON, and so does the form type that curl sends by default.
    pub fn from_content_type(content_type: Option<&str>) -> Result<Self> {
        let essence = content_type.and_then(|text| text.split(';').next()).unwrap_or_default().trim();
        match essence.to_ascii_lowercase().as_str() {
            "" | "application/json" | "application/x-www-form-urlencoded" => Ok(Self::Json),
            "application/x-ndjson" | "application/ndjson" | "application/jsonl" => Ok(Self::Json),
            "text/csv" | "application/csv" => Ok(Self::Csv),
            "text/tab-separated-values" => Ok(Self::Tsv),
            "application/vnd.apache.arrow.stream" => Ok(Self::Arrow),
            "application/vnd.apache.parquet" | "application/x-parquet" => Ok(Self::Parquet),
            _ => Err(Error::invalid(format!(
                "events cannot be sent as {essence}: set Content-Type to application/x-ndjson, \
                 application/json, text/csv, text/tab-separated-values, \
                 application/vnd.apache.arrow.stream or application/vnd.apache.parquet"
            ))),
        }
    }
}

/// What one bad event does to the others that came with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnError {
    #[default]
    Refuse,
    Skip,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Decoded {
    /// Batches of [`Stream::decoded_schema`], in the order sent. None is empty.
    pub events: Vec<RecordBatch>,
    pub rejects: Vec<Reject>,
}

/// An event that was skipped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reject {
    /// The line on which the event starts, or its row in Arrow or Parquet, from 1.
    pub line: u64,
    pub column: Option<String>,
    pub message: String,
    /// The event as it was sent. A row of Arrow or Parquet is written as JSON.
    pub event: String,
}

/// The rows of `system.rejects` for events that `stream_name` skipped.
pub fn rejects_batch(stream_name: &str, rejects: &[Reject]) -> Result<RecordBatch> {
    let texts =
        |text: fn(&Reject) -> Option<&str>| Arc::new(rejects.iter().map(text).collect::<StringArray>());
    let columns: Vec<ArrayRef> = vec![
        Arc::new(StringArray::from_iter_values(rejects.iter().map(|_| stream_name))),
        Arc::new(Int64Array::from_iter_values(rejects.iter().map(|reject| reject.line.cast_signed()))),
        texts(|reject| reject.column.as_deref()),
        texts(|reject| Some(&reject.message)),
        texts(|reject| Some(&reject.event)),
        new_null_array(&DataType::Int32, rejects.len()),
        new_null_array(&DataType::Int64, rejects.len()),
        new_null_array(&DataType::Utf8, rejects.len()),
    ];
    Ok(RecordBatch::try_new(catalog::rejects().decoded_schema(), columns)?)
}

/// Decodes the events of one stream definition.
#[derive(Debug)]
pub struct Decoder {
    stream: Arc<Stream>,
    schema: SchemaRef,
    /// The columns that are sent rather than computed, by folded name.
    sent: HashMap<String, usize>,
    /// For each column that may not be NULL, the reason.
    required: Vec<Option<&'static str>>,
    time: TimeRules,
    computed: Vec<Computed>,
    limits: EventLimits,
    /// Made when the first events of an earlier revision are read.
    earlier: OnceLock<Result<Option<Box<Earlier>>>>,
}

impl Decoder {
    /// Fails if the definition could not take events: a bad time zone or format.
    pub fn new(stream: Arc<Stream>) -> Result<Self> {
        let mut sent = HashMap::new();
        for (index, column) in stream.columns.iter().enumerate() {
            if column.computed.is_none()
                && let Some(other) = sent.insert(fold(&column.name), index)
            {
                return Err(Error::invalid(format!(
                    "the columns \"{}\" and \"{}\" would match the same field, since letter case and outer \
                     spaces are ignored: rename one",
                    stream.columns[other].name, column.name
                )));
            }
        }
        if sent.is_empty() {
            return Err(Error::invalid("a stream needs at least one column that is not computed"));
        }
        Ok(Self {
            schema: stream.decoded_schema(),
            sent,
            required: stream.columns.iter().map(|column| why_required(&stream, column)).collect(),
            time: TimeRules::new(&stream.options)?,
            computed: Computed::compile(&stream),
            limits: EventLimits::HIGHEST,
            earlier: OnceLock::new(),
            stream,
        })
    }

    /// For a stream that is being defined, whose computed columns must all compile.
    fn checked(stream: Arc<Stream>) -> Result<Self> {
        let decoder = Self::new(stream)?;
        decoder.computed.iter().try_for_each(|computed| computed.expression.clone().map(drop))?;
        decoder.earlier()?.map_or(Ok(()), Earlier::check)?;
        Ok(decoder)
    }

    pub fn within(self, limits: EventLimits) -> Self {
        Self { limits, ..self }
    }

    pub fn stream(&self) -> &Arc<Stream> {
        &self.stream
    }

    /// Decodes a whole body.
    pub fn decode(&self, format: Format, body: Bytes, on_error: OnError) -> Result<Decoded> {
        let (mut all, mut bytes) = (Decoded::default(), 0);
        let mut collect = |part: Decoded| {
            bytes += part.events.iter().map(output::size).sum::<usize>();
            bytes += part.rejects.iter().map(|reject| reject.event.len()).sum::<usize>();
            all.events.extend(part.events);
            all.rejects.extend(part.rejects);
            if bytes > MAX_DECODED_BYTES {
                return Err(too_large("the events take more than 1 GiB once decoded: send them as a load"));
            }
            match all.rejects.first() {
                Some(first) if all.rejects.len() > MAX_REJECTS => Err(too_large(format!(
                    "more than {MAX_REJECTS} events would be skipped: mend them, or send them as a load. \
                     The first is on line {}: {}",
                    first.line, first.message
                ))),
                _ => Ok(()),
            }
        };
        let output = Output::new(self, on_error, &mut collect);
        match format {
            Format::Json => window::whole(Json::new(output), &body, self.limits),
            Format::Csv => window::whole(Delimited::new(output, b','), &body, self.limits),
            Format::Tsv => window::whole(Delimited::new(output, b'\t'), &body, self.limits),
            Format::Arrow => columnar::arrow(output, &body[..]),
            Format::Parquet => columnar::parquet(output, body),
        }?;
        Ok(all)
    }

    /// For delimited text, the length of the title and the header: what each further part of it must start with.
    pub fn header_length(&self, format: Format, body: &[u8]) -> Option<usize> {
        match format {
            Format::Csv => header::length(self, body, b','),
            Format::Tsv => header::length(self, body, b'\t'),
            Format::Json | Format::Arrow | Format::Parquet => None,
        }
    }

    /// Decodes input of any size in bounded memory. If it fails, `sink` may have been given a part.
    pub fn decode_reader(
        &self,
        format: Format,
        mut reader: impl Read,
        on_error: OnError,
        sink: &mut dyn FnMut(Decoded) -> Result<()>,
    ) -> Result<()> {
        let output = Output::new(self, on_error, sink);
        match format {
            Format::Json => window::slide(Json::new(output), &mut reader, self.limits),
            Format::Csv => window::slide(Delimited::new(output, b','), &mut reader, self.limits),
            Format::Tsv => window::slide(Delimited::new(output, b'\t'), &mut reader, self.limits),
            Format::Arrow => columnar::arrow(output, reader),
            Format::Parquet => Err(Error::invalid("Parquet is read from its end, so it must come as a file")),
        }
    }

    /// As [`Self::decode_reader`], for a Parquet file.
    pub fn decode_parquet(
        &self,
        file: impl ChunkReader + 'static,
        on_error: OnError,
        sink: &mut dyn FnMut(Decoded) -> Result<()>,
    ) -> Result<()> {
        columnar::parquet(Output::new(self, on_error, sink), file)
    }

    /// Brings stored events to the stream's revision, and appends the declared columns that they lack because those were
    /// added later. Such values come from `_extra` or from the column's expression, and are NULL where that fails.
    pub fn complete(&self, stored: &RecordBatch) -> Result<RecordBatch> {
        self.revise(stored, &mut Faults::new())
    }

    /// As [`Self::complete`], but fails on an event that the stream's last alteration does not allow.
    pub fn complete_strictly(&self, stored: &RecordBatch) -> Result<RecordBatch> {
        let mut faults = Faults::new();
        let events = self.revise(stored, &mut faults)?;
        if let Some((_, fault)) = faults.pop_first() {
            return Err(Error { column: fault.column, ..Error::invalid(fault.message) });
        }
        // A tombstone has only its key.
        let extra = events.column_by_name(hidden::EXTRA).map(AsArray::as_string::<i32>);
        let is_whole = |row: usize| extra.is_none_or(|extra| extra.value(row) != hidden::TOMBSTONE);
        for (Column { name, .. }, reason) in self.stream.columns.iter().zip(&self.required) {
            let values = &events[name.as_str()];
            if let Some(reason) = reason.filter(|_| values.null_count() > 0)
                && (0..values.len()).any(|row| values.is_null(row) && is_whole(row))
            {
                return Err(Error::invalid(format!(
                    "the column {name} {reason}, but an event would have no value for it"
                )));
            }
        }
        Ok(events)
    }

    /// `faults` gets those of the last step.
    fn revise(&self, stored: &RecordBatch, faults: &mut Faults) -> Result<RecordBatch> {
        let revision = revision_of(stored.schema_ref());
        if revision == self.stream.revision() {
            return computed::complete(self, stored);
        }
        let earlier = self.earlier()?.filter(|_| revision < self.stream.revision());
        let earlier = earlier.ok_or_else(|| self.too_new())?;
        computed::complete(self, &earlier.advance(self, &earlier.decoder.complete(stored)?, faults)?)
    }

    fn earlier(&self) -> Result<Option<&Earlier>> {
        let earlier = self.earlier.get_or_init(|| Ok(Earlier::of(&self.stream)?.map(Box::new)));
        earlier.as_ref().map(Option::as_deref).map_err(Clone::clone)
    }

    fn too_new(&self) -> Error {
        Error::unavailable(format!("the stream {} has just been altered; try again", self.stream.name))
    }

    /// The column that a field fills.
    fn column_of(&self, field: &str) -> Option<usize> {
        self.sent.get(&fold(field)).copied()
    }

    fn keeps_undeclared(&self) -> bool {
        self.stream.options.undeclared == Undeclared::Keep
    }

    /// The names of the columns that are sent, for a message.
    fn expected_fields(&self) -> String {
        let sent = self.stream.columns.iter().filter(|column| column.computed.is_none());
        sent.map(|column| column.name.as_str()).collect::<Vec<_>>().join(", ")
    }
}

/// Fails if a stream that `change` defines could not take events: for a bad time zone, format or expression.
pub fn check(change: &Change) -> Result<()> {
    let check = |stream: &Arc<Stream>| {
        Decoder::checked(stream.clone())
            .map(drop)
            .map_err(|error| error.within(format!("stream {}", stream.name)))
    };
    change.new_streams().try_for_each(check)
}

fn fold(name: &str) -> String {
    name.trim().to_lowercase()
}

fn why_required(stream: &Stream, column: &Column) -> Option<&'static str> {
    if stream.event_time() == column.name {
        Some("is the event time")
    } else if stream.key().contains(&column.name) {
        Some("is part of the key")
    } else if stream.options.version.as_ref() == Some(&column.name) {
        Some("is the version")
    } else {
        column.not_null.then_some("is NOT NULL")
    }
}

fn too_large(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::TooLarge, message)
}
