//! From fetched messages to chunks of decoded events.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use dovetail_formats::records::{Form, Record, RecordDecoder, Stretch};
use dovetail_shared_logic::catalog::{Stream, StreamId, hidden};
use dovetail_shared_logic::{Partition, Result};
use itertools::Itertools;
use rdkafka::error::RDKafkaErrorCode;

use super::header::{self, Header};
use super::native::{Content, Message};
use crate::manifest::{Checkpoint, Manifest, Topic};

/// A stream and its topic, as one manifest has them.
#[derive(Clone, PartialEq)]
pub struct Source {
    pub stream: Arc<Stream>,
    pub topic: Arc<Topic>,
}

impl Source {
    pub fn of(manifest: &Manifest, stream: StreamId) -> Option<Self> {
        Some(Self {
            stream: manifest.catalog.stream(stream)?.clone(),
            topic: manifest.topic(stream)?.clone(),
        })
    }

    pub fn all(manifest: &Manifest) -> Vec<Self> {
        manifest.archives.keys().filter_map(|&stream| Self::of(manifest, stream)).collect()
    }

    /// Whether Dovetail made the topic.
    pub fn is_own(&self) -> bool {
        self.stream.options.topic.is_none()
    }
}

/// Everything that one partition holds at `offsets`.
pub struct Chunk {
    pub offsets: Range<u64>,
    /// The rules by which it was decoded.
    pub topic: Arc<Topic>,
    pub fetched: Instant,
    stretch: Stretch,
}

impl Chunk {
    pub fn bytes(&self) -> usize {
        let batches = [&self.stretch.events].into_iter().chain(&self.stretch.rejects);
        batches.map(RecordBatch::get_array_memory_size).sum()
    }

    pub fn count(&self, offsets: &Range<u64>) -> usize {
        rows(&self.stretch.events[hidden::OFFSET], offsets).len()
    }

    pub fn slice(&self, partition: Partition, offsets: &Range<u64>) -> Stretch {
        let cut = |batch: &RecordBatch, column: &str, offsets: &Range<u64>| {
            let rows = rows(&batch[column], offsets);
            batch.slice(rows.start, rows.len())
        };
        // A reject names its record as Kafka does.
        let base = self.topic.base(partition);
        let in_kafka = offsets.start.saturating_sub(base)..offsets.end.saturating_sub(base);
        let rejects = self.stretch.rejects.as_ref().map(|rejects| cut(rejects, "offset", &in_kafka));
        Stretch {
            events: cut(&self.stretch.events, hidden::OFFSET, offsets),
            rejects: rejects.filter(|rejects| rejects.num_rows() > 0),
        }
    }
}

fn rows(column: &dyn arrow::array::Array, offsets: &Range<u64>) -> Range<usize> {
    let held = column.as_primitive::<Int64Type>().values();
    let before = |bound: u64| held.partition_point(|offset| offset.cast_unsigned() < bound);
    before(offsets.start)..before(offsets.end)
}

/// What one fetch brought of one partition.
pub struct Fetched {
    /// It covers no offsets if nothing came.
    pub chunk: Chunk,
    /// Of each run of records of one request: its number, the records that came, and how many it has in all.
    pub requests: Vec<(u64, usize, usize)>,
    /// The latest timestamp that Dovetail gave any of them.
    pub written: i64,
    /// Just after the last record, with the epoch in which that was written.
    pub reached: Option<Checkpoint>,
    /// Whether the partition has nothing more for now.
    pub at_end: bool,
    /// Why the partition cannot be read past the chunk.
    pub failure: Option<RDKafkaErrorCode>,
}

/// Decodes the messages that follow the offset `start`.
pub fn decode(
    topic: &Arc<Topic>,
    decoder: &RecordDecoder,
    partition: Partition,
    start: u64,
    messages: &[Message],
) -> Result<Fetched> {
    let (base, mut next) = (topic.base(partition), start);
    let (mut at_end, mut failure, mut written) = (false, None, 0);
    let (mut records, mut requests) = (Vec::with_capacity(messages.len()), Vec::new());
    let mut reached = None;
    let mut last: (Option<&[u8]>, Option<Header>) = (None, None);
    for message in messages {
        let offset = match message.content() {
            Content::Record(offset) if base + offset >= next => base + offset,
            Content::End(offset) if base + offset >= next => {
                (next, at_end) = (base + offset, true);
                continue;
            }
            // Offsets go back only if the topic was cut back or replaced.
            other => {
                let code =
                    if let Content::Failure(code) = other { code } else { RDKafkaErrorCode::LogTruncation };
                failure = Some(code);
                break;
            }
        };
        (next, at_end) = (offset + 1, false);
        reached = Some(Checkpoint { epoch: message.epoch(), offset: next - base });
        let value = message.header(header::NAME);
        if value != last.0 {
            last = (value, value.and_then(Header::parse).filter(|header| header.mark == topic.mark));
        }
        let arrival = last.1.and_then(|header| header.arrival);
        let time = arrival.map_or_else(|| message.time(), |millis| millis.saturating_mul(1000));
        let (form, text) = match (message.value(), last.1) {
            (None, _) => (Form::Tombstone, message.key()),
            (Some(text), None) => (Form::Sent { columns: topic.columns_at(partition, offset) }, text),
            (Some(text), Some(Header { columns, quoted, request, records, .. })) => {
                written = written.max(time);
                requests.push((request, 1, records));
                (Form::Stored { columns, quoted }, text)
            }
        };
        let revision = last.1.map_or_else(|| topic.revision_at(partition, offset), |header| header.revision);
        records.push(Record { offset, time, revision, form, text });
    }
    let join = |a: (u64, usize, usize), b: (u64, usize, usize)| match a.0 == b.0 {
        true => Ok((a.0, a.1 + b.1, a.2)),
        false => Err((a, b)),
    };
    let mut stretch = decoder.decode(partition, base, &records)?;
    // The cache counts what the buffers hold in reserve.
    let (schema, mut columns, _) = stretch.events.into_parts();
    columns.iter_mut().for_each(arrow::array::Array::shrink_to_fit);
    stretch.events = RecordBatch::try_new(schema, columns)?;
    let chunk = Chunk { offsets: start..next, topic: topic.clone(), fetched: Instant::now(), stretch };
    let reached = reached.filter(|reached| reached.epoch >= 0);
    Ok(Fetched {
        chunk,
        requests: requests.into_iter().coalesce(join).collect(),
        written,
        reached,
        at_end,
        failure,
    })
}
