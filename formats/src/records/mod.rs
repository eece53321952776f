//! Events as the records of a Kafka topic: one JSON object, or one [Avro](avro) datum, to a record.
//!
//! What a record becomes follows from the record and its [`Form`] alone, so every process reads a topic
//! alike.

mod avro;
mod encode;
#[cfg(test)]
mod tests;
mod tombstone;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use arrow::array::{ArrayRef, AsArray, Int32Array, Int64Array, RecordBatch, TimestampMicrosecondArray};
use arrow::compute::{concat_batches, sort_to_indices, take_record_batch};
use arrow::datatypes::{Int64Type, SchemaRef};
pub use avro::Schemas;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
pub use encode::Encoded;
use itertools::Itertools;
use jiter::Jiter;

use super::object::Objects;
use super::output::{Fault, Output};
use super::rows::Rows;
use super::time::MICROS;
use super::window::Lines;
use super::{Decoded, Decoder, OnError, Reject, json, rejects_batch};
use dovetail_shared_logic::catalog::{
    self, Column, ColumnType, Stream, StreamOptions, Undeclared, hidden, of_revision, timestamp_type,
};
use dovetail_shared_logic::{Error, Partition, Result};

/// How a record is to be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Form {
    /// From another producer. It is accepted or rejected by the first so many columns that the stream has ever had.
    Sent { columns: usize },
    /// Written as [`Encoded`], and so already accepted.
    Stored { columns: usize, quoted: bool },
    /// It has no value.
    Tombstone,
}

pub struct Record<'a> {
    pub offset: u64,
    /// Its timestamp, in microseconds.
    pub time: i64,
    /// That of the stream's definition by which it is read.
    pub revision: usize,
    pub form: Form,
    /// Its value, or the key of a tombstone.
    pub text: &'a [u8],
}

impl Record<'_> {
    /// A producer may set any timestamp.
    fn arrival(&self) -> i64 {
        self.time.clamp(0, *MICROS.end())
    }
}

/// What consecutive entries of one partition of the log hold.
#[derive(Clone, Debug)]
pub struct Stretch {
    /// The declared columns, `_extra`, `_ingested_at`, `_partition` and `_offset`.
    pub events: RecordBatch,
    /// Rows of `system.rejects` for the records that are not events, with their `_ingested_at`.
    pub rejects: Option<RecordBatch>,
}

/// Decodes the records of one stream definition.
pub struct RecordDecoder {
    whole: Decoder,
    schema: SchemaRef,
    registry: Option<Arc<dyn Schemas>>,
    by_form: Mutex<BTreeMap<(usize, Form), Arc<Decoder>>>,
}

impl RecordDecoder {
    pub fn new(stream: Arc<Stream>) -> Result<Self> {
        let schema =
            stream.schema_with(&[hidden::EXTRA, hidden::INGESTED_AT, hidden::PARTITION, hidden::OFFSET]);
        let schema = of_revision(&schema, stream.revision());
        Ok(Self { whole: Decoder::new(stream)?, schema, registry: None, by_form: Mutex::default() })
    }

    pub fn with_registry(self, registry: Option<Arc<dyn Schemas>>) -> Self {
        Self { registry, ..self }
    }

    /// `records` are in order of offset, and so are the events and the rejects. A reject names its record by
    /// Kafka's own offset, which is less by `base`.
    pub fn decode(&self, partition: Partition, base: u64, records: &[Record]) -> Result<Stretch> {
        let mut groups = BTreeMap::<(usize, Form), Vec<&Record>>::new();
        for alike in records.chunk_by(|a, b| (a.revision, a.form) == (b.revision, b.form)) {
            groups.entry((alike[0].revision, alike[0].form)).or_default().extend(alike);
        }
        let (mut batches, mut rejected) = (Vec::new(), Vec::new());
        for ((revision, form), mut records) in groups {
            let Decoded { events, rejects } = self.decode_alike(revision, form, &records)?;
            let mut rejects = rejects.into_iter().peekable();
            let mut line = 0;
            records.retain(|&record| {
                line += 1;
                let reject = rejects.next_if(|reject| reject.line == line);
                reject.map(|reject| rejected.push((record, reject))).is_none()
            });
            let mut rest = &records[..];
            for batch in events {
                let accepted;
                (accepted, rest) = rest.split_at(batch.num_rows());
                batches.push(self.place(&batch, partition, accepted)?);
            }
        }
        let mut events = concat_batches(&self.schema, &batches)?;
        if !events[hidden::OFFSET].as_primitive::<Int64Type>().values().is_sorted() {
            events = take_record_batch(&events, &sort_to_indices(&events[hidden::OFFSET], None, None)?)?;
        }
        rejected.sort_by_key(|(record, _)| record.offset);
        let rejects = (!rejected.is_empty()).then(|| self.rejects(partition, base, rejected)).transpose()?;
        Ok(Stretch { events, rejects })
    }

    /// A reject's line is the place of its record, from 1.
    fn decode_alike(&self, revision: usize, form: Form, records: &[&Record]) -> Result<Decoded> {
        let stream = self.whole.stream();
        if revision > stream.revision() {
            return Err(self.whole.too_new());
        }
        let then = stream.at(revision);
        match form {
            Form::Sent { .. } | Form::Tombstone if then.options.format.is_some() => {
                self.decode_avro(&then, form, records)
            }
            _ => self.decode_json(&then, form, records),
        }
    }

    fn decode_avro(&self, stream: &Stream, form: Form, records: &[&Record]) -> Result<Decoded> {
        let registry = self.registry.as_deref();
        let registry = registry.ok_or_else(|| Error::unavailable("Avro records need --schema-registry"))?;
        let texts = records.iter().map(|record| record.text).collect_vec();
        let mut objects = avro::to_json(registry, &texts, stream.options.envelope.is_some())?;
        // Many topics have Avro values under plain keys.
        for (object, text) in objects
            .iter_mut()
            .zip(texts)
            .filter(|(_, text)| form == Form::Tombstone && !text.starts_with(&[0]))
        {
            *object = Ok(text.to_vec());
        }
        let as_json = records.iter().zip(&objects);
        let as_json = as_json
            .map(|(&record, json)| Record { text: json.as_deref().unwrap_or_default(), ..*record })
            .collect_vec();
        let mut decoded = self.decode_json(stream, form, &as_json.iter().collect_vec())?;
        for reject in &mut decoded.rejects {
            let index = reject.line as usize - 1;
            if let Err(reason) = &objects[index] {
                (reject.message, reject.event) =
                    (reason.clone(), BASE64_STANDARD.encode(records[index].text));
            }
        }
        Ok(decoded)
    }

    fn decode_json(&self, stream: &Stream, form: Form, records: &[&Record]) -> Result<Decoded> {
        let revision = stream.revision();
        if form == Form::Tombstone {
            return tombstone::decode(stream, records, || self.decoder(revision, form));
        }
        let mut decoded = each(&*self.decoder(revision, form)?, records.iter().map(|record| record.text))?;
        if matches!(form, Form::Stored { .. }) {
            // The stored `_extra` was read as a column, and the decoder's own is empty.
            for batch in &mut decoded.events {
                batch.remove_column(batch.num_columns() - 1);
            }
        }
        Ok(decoded)
    }

    fn decoder(&self, revision: usize, form: Form) -> Result<Arc<Decoder>> {
        let mut by_form = self.by_form.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(decoder) = by_form.get(&(revision, form)) {
            return Ok(decoder.clone());
        }
        let stream = &self.whole.stream().at(revision);
        let first = |count: usize| stream.columns.iter().take(count);
        let (columns, options) = match form {
            Form::Sent { columns } => {
                (first(columns - stream.dropped_before(revision)).cloned().collect(), stream.options.clone())
            }
            Form::Stored { columns, quoted } => {
                let declared = first(columns).map(|column| (column.name.as_str(), column.kind));
                let columns =
                    declared.chain([(hidden::EXTRA, ColumnType::Json)]).map(|(name, kind)| Column {
                        name: name.into(),
                        kind: if quoted && kind == ColumnType::Json { ColumnType::Text } else { kind },
                        not_null: false,
                        computed: None,
                    });
                (columns.collect(), StreamOptions { undeclared: Undeclared::Drop, ..Default::default() })
            }
            Form::Tombstone => tombstone::key_definition(stream),
        };
        let decoder = Arc::new(Decoder::new(Arc::new(Stream { columns, options, ..Stream::clone(stream) }))?);
        by_form.insert((revision, form), decoder.clone());
        Ok(decoder)
    }

    /// The events of `records`, with the columns added since, and their places in the log.
    fn place(&self, events: &RecordBatch, partition: Partition, records: &[&Record]) -> Result<RecordBatch> {
        let events = self.whole.complete(events)?;
        let decoded = self.whole.schema.fields().iter();
        let mut columns =
            decoded.filter_map(|field| events.column_by_name(field.name()).cloned()).collect_vec();
        columns.extend(places(partition, 0, records));
        Ok(RecordBatch::try_new(self.schema.clone(), columns)?)
    }

    fn rejects(
        &self,
        partition: Partition,
        base: u64,
        rejected: Vec<(&Record, Reject)>,
    ) -> Result<RecordBatch> {
        let (records, rejects): (Vec<_>, Vec<_>) = rejected.into_iter().unzip();
        let rows = rejects_batch(&self.whole.stream().name, &rejects)?;
        let [arrivals, partitions, offsets] = places(partition, base, &records);
        let schema = catalog::rejects().schema_with(&[hidden::EXTRA, hidden::INGESTED_AT]);
        let columns = schema.fields().iter().map(|field| match field.name().as_str() {
            "line" => arrow::array::new_null_array(field.data_type(), records.len()),
            "partition" => partitions.clone(),
            "offset" => offsets.clone(),
            hidden::INGESTED_AT => arrivals.clone(),
            name => rows[name].clone(),
        });
        Ok(RecordBatch::try_new(schema.clone(), columns.collect())?)
    }
}

/// `_ingested_at`, `_partition` and `_offset`.
fn places(partition: Partition, base: u64, records: &[&Record]) -> [ArrayRef; 3] {
    let arrivals = TimestampMicrosecondArray::from_iter_values(records.iter().map(|record| record.arrival()));
    [
        Arc::new(arrivals.with_data_type(timestamp_type())),
        Arc::new(Int32Array::from_value(partition.0, records.len())),
        Arc::new(Int64Array::from_iter_values(
            records.iter().map(|record| (record.offset - base).cast_signed()),
        )),
    ]
}

/// Reads each text as exactly one event, whatever its neighbours hold.
fn each<'a>(decoder: &Decoder, texts: impl Iterator<Item = &'a [u8]>) -> Result<Decoded> {
    let mut all = Decoded::default();
    let mut collect = |part: Decoded| {
        all.events.extend(part.events);
        all.rejects.extend(part.rejects);
        Ok(())
    };
    let mut rows = Rows::new(Output::new(decoder, OnError::Skip, &mut collect));
    let mut objects = Objects::default();
    for (line, text) in (1..).zip(texts) {
        let text = text.trim_ascii();
        let mut lines = Lines::from_line(text, line);
        match text.starts_with(b"{").then(|| objects.event(text, &mut rows)) {
            Some(Ok(length)) if length == text.len() => rows.accept(&mut lines, 0, length)?,
            read => rows.reject(&mut lines, 0, text.len(), diagnose(text, read.and_then(Result::err)))?,
        }
    }
    rows.flush()?;
    Ok(all)
}

/// Broken text outranks a bad value.
#[cold]
fn diagnose(text: &[u8], fault: Option<Fault>) -> Fault {
    if std::str::from_utf8(text).is_err() {
        return Fault::new("the record is not UTF-8: send each event as JSON text");
    }
    let mut jiter = Jiter::new(text);
    match (jiter.next_skip(), fault) {
        (Err(error), _) => Fault::new(format!(
            "the JSON is not valid ({}): send one whole object in each record",
            json::syntax(&error)
        )),
        (Ok(()), Some(fault)) if jiter.finish().is_ok() => fault,
        (Ok(()), _) => Fault::new("a record must hold one JSON object, and nothing else"),
    }
}
