//! Segment files: one line that says where the log stood when the segment began, then records.

use std::fs::File;
use std::io;
use std::sync::Arc;

use dovetail_shared_logic::{Error, Position, Result};
use serde::{Deserialize, Serialize};

use super::FOLDER;
use crate::store::{LocalStore, Store, document, numbered_path};

/// The first line of a segment. It is what keeps the offsets and the clock when all records are trimmed.
#[derive(Serialize, Deserialize)]
pub struct Start {
    pub position: Position,
    pub time: i64,
}

pub struct Segment {
    pub number: u64,
    pub path: String,
    pub file: File,
}

impl Segment {
    /// Returns the segment and its length. It appears whole, so its first line is never torn.
    pub fn create(files: &LocalStore, number: u64, start: &Start) -> Result<(Arc<Self>, u64)> {
        let line = document::encode(start)?;
        files.put(&numbered_path(FOLDER, number, "log"), &line)?;
        Ok((Self::open(files, number)?, line.len() as u64))
    }

    pub fn open(files: &LocalStore, number: u64) -> Result<Arc<Self>> {
        let path = numbered_path(FOLDER, number, "log");
        match File::options().read(true).write(true).open(files.locate(&path)?) {
            Ok(file) => Ok(Arc::new(Self { number, path, file })),
            Err(error) => Err(Error::unavailable(format!("cannot open {path}: {error}"))),
        }
    }

    pub fn failure(&self, action: &str, error: io::Error) -> Error {
        Error::unavailable(format!("cannot {action} {}: {error}", self.path))
    }
}
