//! Reading stretches of a stored file, which any number of threads may do at once.

use std::fs::File;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use dovetail_shared_logic::{Error, ErrorKind, Result};

use crate::damage;

pub trait Blob: Send + Sync {
    fn read(&self, start: u64, length: u64) -> Result<Bytes>;

    /// Whether its bytes cross a network, and are kept in local copies.
    fn is_remote(&self) -> bool {
        false
    }

    /// Drops those copies.
    fn forget(&self) {}
}

impl dyn Blob {
    /// Runs a read that checks what it gets. If that finds damage, it may be in a local copy alone, so the read is
    /// tried once more without any.
    pub fn checked<T>(&self, mut read: impl FnMut() -> Result<T>) -> Result<T> {
        match read() {
            Err(error) if error.kind == ErrorKind::Damaged && self.is_remote() => {
                self.forget();
                read().inspect(|_| tracing::warn!("a local copy was fetched again: {error}"))
            }
            outcome => outcome,
        }
    }
}

pub struct LocalBlob {
    pub file: File,
    pub path: String,
}

impl Blob for LocalBlob {
    fn read(&self, start: u64, length: u64) -> Result<Bytes> {
        read_at(&self.file, &self.path, start, length)
    }
}

pub fn read_at(file: &File, path: &str, start: u64, length: u64) -> Result<Bytes> {
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, start).map_err(|error| match error.kind() {
        std::io::ErrorKind::UnexpectedEof => damage(path, "it is cut short"),
        _ => Error::unavailable(format!("cannot read {path}: {error}")),
    })?;
    Ok(bytes.into())
}
