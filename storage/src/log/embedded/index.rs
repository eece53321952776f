//! Where each stream's durable events lie, and reading them back.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array, Int64Array, RecordBatch, TimestampMicrosecondArray};
use arrow::buffer::Buffer;
use arrow::compute::concat_batches;
use arrow::datatypes::Schema;
use dovetail_shared_logic::catalog::{StreamId, hidden, hidden_field, timestamp_type};
use dovetail_shared_logic::{Error, Partition, Result};

use super::frame::{Header, Part, decode_payload};
use super::segment::Segment;
use crate::damage;

/// Small records are joined into batches of about this many rows, or bytes.
const BATCH_ROWS: usize = 16_384;
const BATCH_BYTES: usize = 16 << 20;
/// The latest events stay in memory up to this size, since the speed layer wants them at once.
const HELD_BYTES: usize = 16 << 20;
/// A smaller record is read from its file in a moment.
const LEAST_HELD_BYTES: usize = 32 << 10;

/// One payload in a segment.
#[derive(Clone)]
pub struct Entry {
    segment: Arc<Segment>,
    position: u64,
    time: i64,
    part: Part,
    /// Its events, if they need not be read.
    held: Option<Vec<RecordBatch>>,
}

impl Entry {
    /// The entries of a record whose payloads start at `position`.
    pub fn of(segment: &Arc<Segment>, header: &Header, mut position: u64) -> impl Iterator<Item = Self> {
        header.parts.iter().filter(|part| part.rows > 0).map(move |&part| {
            let entry = Self { segment: segment.clone(), position, time: header.time, part, held: None };
            position += part.bytes as u64;
            entry
        })
    }

    fn load(&self) -> Result<Vec<RecordBatch>> {
        let Self { segment, position, part, held, .. } = self;
        if let Some(events) = held {
            return Ok(events.clone());
        }
        let mut bytes = vec![0; part.bytes];
        let damaged = |fault| damage(&segment.path, format_args!("the events at byte {position} {fault}"));
        segment.file.read_exact_at(&mut bytes, *position).map_err(|error| match error.kind() {
            std::io::ErrorKind::UnexpectedEof => damaged("are cut off"),
            _ => segment.failure("read", error),
        })?;
        if crc32fast::hash(&bytes) != part.checksum {
            return Err(damaged("do not match their checksum"));
        }
        decode_payload(Buffer::from_vec(bytes)).map_err(|error| damage(&segment.path, error))
    }
}

#[derive(Default)]
pub struct Index {
    /// Each stream's entries, in order and without gaps.
    streams: HashMap<StreamId, VecDeque<Entry>>,
    /// Oldest first.
    held: VecDeque<Held>,
}

struct Held {
    part: Part,
    events: Vec<RecordBatch>,
    bytes: usize,
}

impl Index {
    pub fn extend(&mut self, entries: impl IntoIterator<Item = Entry>) {
        for entry in entries {
            self.streams.entry(entry.part.stream).or_default().push_back(entry);
        }
    }

    /// Keeps for a while the `events` that were just written as `part`. Only its entry makes them readable.
    pub fn hold(&mut self, part: Part, events: Vec<RecordBatch>) {
        let bytes = events.iter().map(RecordBatch::get_array_memory_size).sum();
        if part.bytes >= LEAST_HELD_BYTES && bytes <= HELD_BYTES {
            self.held.push_back(Held { part, events, bytes });
            while self.held.iter().map(|held| held.bytes).sum::<usize>() > HELD_BYTES {
                self.held.pop_front();
            }
        }
    }

    /// Forgets the segments up to and including `number`. The entries that it returns keep their files open.
    #[must_use]
    pub fn trim(&mut self, number: u64) -> Vec<Entry> {
        let mut forgotten = Vec::new();
        self.held.clear();
        self.streams.retain(|_, entries| {
            forgotten
                .extend(entries.drain(..entries.partition_point(|entry| entry.segment.number <= number)));
            !entries.is_empty()
        });
        forgotten
    }

    pub fn read(&self, stream: StreamId, partition: Partition, offsets: Range<u64>) -> Result<Reader> {
        let mut entries = Vec::new();
        if !offsets.is_empty() {
            if let Some(all) = self.streams.get(&stream).filter(|_| partition == Partition::FIRST) {
                let first = all.partition_point(|entry| entry.part.end() <= offsets.start);
                entries
                    .extend(all.range(first..).take_while(|entry| entry.part.offset < offsets.end).cloned());
            }
            let ends = entries.first().zip(entries.last());
            if !ends.is_some_and(|(first, last)| {
                first.part.offset <= offsets.start && last.part.end() >= offsets.end
            }) {
                return Err(Error::unavailable(format!(
                    "the log does not hold offsets {offsets:?} of stream {stream}, partition {}: they are \
                     trimmed or not yet written",
                    partition.0
                )));
            }
        }
        for held in self.held.iter().filter(|held| held.part.stream == stream) {
            if let Ok(index) = entries.binary_search_by_key(&held.part.offset, |entry| entry.part.offset) {
                entries[index].held = Some(held.events.clone());
            }
        }
        Ok(Reader { entries: entries.into_iter(), offsets, loaded: VecDeque::new() })
    }
}

/// Its entries keep their segments open, so a trim cannot take events from under it.
pub struct Reader {
    entries: std::vec::IntoIter<Entry>,
    /// The offsets that are yet to be returned.
    offsets: Range<u64>,
    loaded: VecDeque<Loaded>,
}

struct Loaded {
    events: RecordBatch,
    time: i64,
    bytes: usize,
}

impl Reader {
    /// Reads the next entry unless a batch is at hand.
    fn fill(&mut self) -> Result<()> {
        if self.loaded.is_empty()
            && let Some(entry) = self.entries.next()
        {
            let batches = entry.load()?;
            let bytes = entry.part.bytes / batches.len().max(1);
            let mut offset = entry.part.offset;
            for batch in batches {
                let end = offset + batch.num_rows() as u64;
                let wanted = offset.max(self.offsets.start)..end.min(self.offsets.end);
                if !wanted.is_empty() {
                    let events =
                        batch.slice((wanted.start - offset) as usize, (wanted.end - wanted.start) as usize);
                    self.loaded.push_back(Loaded { events, time: entry.time, bytes });
                }
                offset = end;
            }
        }
        Ok(())
    }

    fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let (mut batches, mut times, mut bytes) = (Vec::<RecordBatch>::new(), Vec::new(), 0);
        // A batch of half the size is large enough to go out as it is, without a copy.
        while times.len() < BATCH_ROWS / 2 && bytes < BATCH_BYTES {
            self.fill()?;
            let fits = |next: &mut Loaded| {
                batches.first().is_none_or(|first| {
                    first.schema_ref() == next.events.schema_ref()
                        && times.len() + next.events.num_rows() <= BATCH_ROWS
                        && bytes + next.bytes <= BATCH_BYTES
                })
            };
            let Some(next) = self.loaded.pop_front_if(fits) else { break };
            times.resize(times.len() + next.events.num_rows(), next.time);
            bytes += next.bytes;
            batches.push(next.events);
        }
        let events = match batches.as_slice() {
            [] => return Ok(None),
            [only] => only.clone(),
            [first, ..] => concat_batches(first.schema_ref(), &batches)?,
        };

        let (schema, mut columns, rows) = events.into_parts();
        let start = self.offsets.start as i64;
        self.offsets.start += rows as u64;
        columns.extend([
            Arc::new(TimestampMicrosecondArray::from(times).with_data_type(timestamp_type())) as ArrayRef,
            Arc::new(Int32Array::from_value(Partition::FIRST.0, rows)),
            Arc::new(Int64Array::from_iter_values(start..start + rows as i64)),
        ]);
        let added =
            [hidden::INGESTED_AT, hidden::PARTITION, hidden::OFFSET].into_iter().filter_map(hidden_field);
        let fields: Vec<_> = schema.fields().iter().cloned().chain(added.map(Arc::new)).collect();
        Ok(Some(RecordBatch::try_new(
            Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone())),
            columns,
        )?))
    }
}

impl Iterator for Reader {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        // Going on after an error would skip events.
        self.next_batch().inspect_err(|_| self.entries = Default::default()).transpose()
    }
}
