//! Reading stretches of a file at given places, which any number of threads may do at once.

use std::fs::File;
use std::os::unix::fs::FileExt;

use bytes::{Buf, Bytes};
use dovetail_shared_logic::{Error, Result};
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};

use crate::damage;

pub fn read_at(file: &File, path: &str, start: u64, length: u64) -> Result<Bytes> {
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, start).map_err(|error| match error.kind() {
        std::io::ErrorKind::UnexpectedEof => damage(path, "it is cut short"),
        _ => Error::unavailable(format!("cannot read {path}: {error}")),
    })?;
    Ok(bytes.into())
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
