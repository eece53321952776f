//! The bytes of one log record.
//!
//! ```text
//! "DREC"  checksum: u32  position: u64  synced: u64  header length: u64  header (JSON)  payloads
//! ```
//!
//! Numbers are little-endian. The checksum covers everything from `position` to the end of the header, and
//! the header holds the checksum of each payload, an Arrow IPC stream. So the large part of a record is
//! encoded and summed before its place in the log is known.

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::error::ArrowError;
use arrow::ipc::MetadataVersion;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::{IpcWriteOptions, StreamEncoder};
use dovetail_shared_logic::catalog::StreamId;
use dovetail_shared_logic::{Error, Partition, Position, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::store::document::unwritable;

const MAGIC: &[u8; 4] = b"DREC";

#[derive(Serialize, Deserialize)]
pub struct Header {
    /// The time of arrival.
    pub time: i64,
    /// The events, then the rejects if there are any.
    pub parts: Vec<Part>,
    /// The idempotency key, which belongs to the first part's stream, and its reply.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<(String, Value)>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Part {
    pub stream: StreamId,
    pub offset: u64,
    pub rows: u64,
    pub bytes: usize,
    pub checksum: u32,
}

impl Part {
    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.rows)
    }
}

impl Header {
    /// The position just after this record, for the streams in it.
    pub fn end(&self) -> Position {
        self.parts.iter().map(|part| (part.stream, Partition::FIRST, part.end())).collect()
    }

    /// The bytes before the payloads, for a record at `position` in a file of which `synced` bytes are durable.
    pub fn encode(&self, position: u64, synced: u64) -> Result<Vec<u8>> {
        let json = serde_json::to_vec(self).map_err(unwritable)?;
        let numbers = [position, synced, json.len() as u64].map(u64::to_le_bytes);
        let summed = [numbers.as_flattened(), &json].concat();
        Ok([MAGIC.as_slice(), &crc32fast::hash(&summed).to_le_bytes(), &summed].concat())
    }
}

/// A record whose header is intact, as found in a segment.
pub struct Frame {
    pub header: Header,
    /// How much of the file was durable when the record was written.
    pub synced: u64,
    /// Whether it lies elsewhere than it was written, because bytes before it were added or removed.
    pub has_moved: bool,
    /// Where its payloads start.
    pub payloads: usize,
}

impl Frame {
    /// The frame that was written at `position` of `file`, if there is one.
    pub fn at(file: &[u8], position: usize) -> Option<Self> {
        // Event data may look like a frame, but not like one that knows its own place.
        Self::found_at(file, position).filter(|frame| !frame.has_moved)
    }

    fn found_at(file: &[u8], position: usize) -> Option<Self> {
        let (checksum, summed) = file.get(position..)?.strip_prefix(MAGIC)?.split_first_chunk()?;
        let (numbers, rest) = summed.split_first_chunk::<24>()?;
        let number = |index: usize| u64::from_le_bytes(numbers.as_chunks().0[index]);
        let (json, payloads) = rest.split_at_checked(usize::try_from(number(2)).ok()?)?;
        if crc32fast::hash(&summed[..numbers.len() + json.len()]) != u32::from_le_bytes(*checksum) {
            return None;
        }
        let header = serde_json::from_slice(json).ok()?;
        let has_moved = number(0) != position as u64;
        Some(Self { header, synced: number(1), has_moved, payloads: file.len() - payloads.len() })
    }

    /// Every frame that starts at `position` or later, moved or not.
    pub fn from_on(file: &[u8], position: usize) -> impl Iterator<Item = Self> {
        let starts = memchr::memmem::find_iter(file, MAGIC).filter(move |&start| start >= position);
        starts.filter_map(|start| Self::found_at(file, start))
    }

    /// Where the record ends, if its payloads are intact too.
    pub fn verified_end(&self, file: &[u8]) -> Option<usize> {
        self.header.parts.iter().try_fold(self.payloads, |start, part| {
            let end = start.checked_add(part.bytes)?;
            (crc32fast::hash(file.get(start..end)?) == part.checksum).then_some(end)
        })
    }
}

/// Encodes `batches` as a part at offset 0. The buffers share the memory of the batches.
pub fn encode_payload(stream: StreamId, batches: &[RecordBatch]) -> Result<(Part, Vec<Buffer>)> {
    let rows = batches.iter().map(|batch| batch.num_rows() as u64).sum();
    let mut buffers = Vec::new();
    if let Some(first) = batches.iter().find(|batch| batch.num_rows() > 0) {
        // Decimals need 16-byte alignment; the default of 64 would bloat single events.
        let options = IpcWriteOptions::try_new(16, false, MetadataVersion::V5)?;
        let mut encoder = StreamEncoder::try_new_with_options(first.schema_ref(), options)?;
        for batch in batches.iter().filter(|batch| batch.num_rows() > 0) {
            if batch.schema_ref() != first.schema_ref() {
                return Err(Error::internal("the batches of one append differ in schema"));
            }
            buffers.extend(encoder.encode(batch)?);
        }
        buffers.extend(encoder.finish()?);
    }
    let mut checksum = crc32fast::Hasher::new();
    buffers.iter().for_each(|buffer| checksum.update(buffer));
    let bytes = buffers.iter().map(Buffer::len).sum();
    Ok((Part { stream, offset: 0, rows, bytes, checksum: checksum.finalize() }, buffers))
}

/// The batches of a payload, which share its memory.
pub fn decode_payload(mut payload: Buffer) -> Result<Vec<RecordBatch>, ArrowError> {
    let mut decoder = StreamDecoder::new();
    std::iter::from_fn(|| decoder.decode(&mut payload).transpose()).collect()
}
