//! Splits an Arrow stream into messages and checks the sizes that they claim.
//!
//! Arrow's reader allocates whatever a message declares, and a failed allocation ends the process.

use std::io::{self, BufRead, Cursor, Read};

use arrow::array::RecordBatch;
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::{Message, root_as_message};

use super::{ARROW, malformed};
use crate::window::unreadable;
use crate::{MAX_DECODED_BYTES, too_large};
use dovetail_shared_logic::{Error, Result};

const CONTINUATION: [u8; 4] = [0xFF; 4];
/// More than zstd or LZ4 can make of a byte.
const MAX_GROWTH: usize = 1 << 16;

/// Input that is handed out one whole, checked message at a time.
pub struct Messages<R> {
    input: R,
    message: Cursor<Vec<u8>>,
}

impl<R: Read> Messages<R> {
    pub fn new(input: R) -> Self {
        Self { input, message: Cursor::default() }
    }

    /// The batches of the next stream, if there is one. Joined files hold several.
    pub fn stream(&mut self) -> Result<Option<impl Iterator<Item = Result<RecordBatch>>>> {
        if !self.fill()? {
            return Ok(None);
        }
        Ok(Some(StreamReader::try_new(self, None).map_err(explain)?.map(|batch| batch.map_err(explain))))
    }

    /// Tells whether there is more to read.
    fn fill(&mut self) -> Result<bool> {
        if self.message.fill_buf()?.is_empty() {
            self.message = Cursor::new(self.next_message()?);
        }
        Ok(!self.message.get_ref().is_empty())
    }

    fn next_message(&mut self) -> Result<Vec<u8>> {
        let (mut bytes, cut_off) = (Vec::new(), || malformed(ARROW, "it is cut off"));
        if !self.append(4, &mut bytes)? && bytes.is_empty() {
            return Ok(bytes);
        }
        if bytes == b"ARRO" {
            return Err(malformed(ARROW, "it is in Arrow's file format, not its stream format"));
        }
        if bytes == CONTINUATION && !self.append(4, &mut bytes)? {
            return Err(cut_off());
        }
        let (start, length) =
            (bytes.len(), u32::from_le_bytes(*bytes.last_chunk().ok_or_else(cut_off)?) as usize);
        if length == 0 {
            return Ok(bytes);
        }
        if length > MAX_DECODED_BYTES || !self.append(length, &mut bytes)? {
            return Err(cut_off());
        }
        let metadata = bytes[start..].to_vec();
        let message = root_as_message(&metadata).map_err(|_| malformed(ARROW, "a message is damaged"))?;
        if !self.append(checked_size(message.bodyLength())?, &mut bytes)? {
            return Err(cut_off());
        }
        let body = &bytes[start + length..];
        if checked_size(inflated_size(&message, body))? > body.len().saturating_mul(MAX_GROWTH) {
            return Err(malformed(ARROW, "a compressed buffer is damaged"));
        }
        checked_size(least_size(&message))?;
        Ok(bytes)
    }

    /// Tells whether the input had all of `length` more bytes.
    fn append(&mut self, length: usize, bytes: &mut Vec<u8>) -> Result<bool> {
        Ok(self.input.by_ref().take(length as u64).read_to_end(bytes).map_err(unreadable)? == length)
    }
}

impl<R: Read> Read for Messages<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !buffer.is_empty() {
            self.fill().map_err(io::Error::other)?;
        }
        self.message.read(buffer)
    }
}

fn explain(error: ArrowError) -> Error {
    match error {
        ArrowError::IoError(_, error) => error.downcast().unwrap_or_else(|error| malformed(ARROW, error)),
        other => malformed(ARROW, other),
    }
}

fn checked_size(size: i64) -> Result<usize> {
    usize::try_from(size).ok().filter(|size| *size <= MAX_DECODED_BYTES).ok_or_else(|| {
        too_large(
            "an Arrow batch is damaged or larger than 1 GiB: write the stream again, in smaller batches",
        )
    })
}

/// Each compressed buffer starts with its size once inflated.
fn inflated_size(message: &Message, body: &[u8]) -> i64 {
    let batch = message.header_as_record_batch().or_else(|| message.header_as_dictionary_batch()?.data());
    let buffers = batch.filter(|batch| batch.compression().is_some()).and_then(|batch| batch.buffers());
    let sizes = buffers.into_iter().flatten().filter(|buffer| buffer.length() != 0).filter_map(|buffer| {
        Some(i64::from_le_bytes(*body.get(usize::try_from(buffer.offset()).ok()?..)?.first_chunk()?).max(0))
    });
    sizes.fold(0, i64::saturating_add)
}

/// Arrays of NULLs and of runs claim any length without a byte to show for it. Each value takes some once decoded.
fn least_size(message: &Message) -> i64 {
    let batch = message.header_as_record_batch().or_else(|| message.header_as_dictionary_batch()?.data());
    let lengths = batch.and_then(|batch| batch.nodes()).into_iter().flatten().map(|node| node.length());
    let lengths = lengths.chain(batch.map(|batch| batch.length()));
    lengths.map(|length| if length < 0 { i64::MAX } else { length.saturating_mul(8) }).max().unwrap_or(0)
}
