//! What the readers of Parquet files share: finding a footer, and decoding from bytes that have been verified.

use bytes::{Buf, Bytes};
use dovetail_shared_logic::Result;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::file::reader::{ChunkReader, Length};

use crate::damage;
use crate::store::Blob;

/// The metadata of a file of `size` bytes, whose footer has this CRC-32.
pub fn footer(file: &(dyn Blob + 'static), path: &str, size: u64, checksum: u32) -> Result<ParquetMetaData> {
    /// Parquet ends with the length of its metadata and four magic bytes.
    const TRAILER: u64 = 8;
    let bad_footer = || damage(path, "its footer does not match its checksum");
    file.checked(|| {
        let length = u64::from(file.read(size.saturating_sub(TRAILER), TRAILER)?.get_u32_le());
        let footer =
            file.read(size.checked_sub(length + TRAILER).ok_or_else(bad_footer)?, length + TRAILER)?;
        if crc32fast::hash(&footer) != checksum {
            return Err(bad_footer());
        }
        ParquetMetaDataReader::decode_metadata(&footer[..length as usize])
            .map_err(|error| damage(path, error))
    })
}

/// The stretch of a file that has this CRC-32. `what` names it in the error.
pub fn verified(
    file: &(dyn Blob + 'static),
    path: &str,
    (start, length): (u64, u64),
    checksum: Option<u32>,
    what: impl std::fmt::Display,
) -> Result<Bytes> {
    file.checked(|| {
        let bytes = Some(file.read(start, length)?).filter(|bytes| checksum == Some(crc32fast::hash(bytes)));
        bytes.ok_or_else(|| damage(path, format_args!("{what} does not match its checksum")))
    })
}

/// Verified column chunks with their places in the file, in rising order.
pub struct Chunks(pub Vec<(u64, Bytes)>);

impl Chunks {
    /// The rest of the chunk that holds `start`, if that is at least `length` bytes.
    fn rest(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        let chunk = self.0.iter().rfind(|(place, _)| *place <= start);
        chunk
            .and_then(|(place, bytes)| Some(bytes.slice_ref(bytes.get((start - place) as usize..)?)))
            .filter(|rest| rest.len() >= length)
            .ok_or_else(|| ParquetError::EOF(format!("a page at byte {start} runs past its column chunk")))
    }
}

impl Length for Chunks {
    fn len(&self) -> u64 {
        self.0.last().map_or(0, |(place, bytes)| place + bytes.len() as u64)
    }
}

impl ChunkReader for Chunks {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        Ok(self.rest(start, 0)?.reader())
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        Ok(self.rest(start, length)?.slice(..length))
    }
}
