//! Copying the log for a backup, while it takes events and is trimmed.
//!
//! The segments are opened at once and read later. An open file outlives its trimming, and what a segment holds
//! up to a durable length never changes.

use std::sync::Arc;

use bytes::Bytes;
use dovetail_shared_logic::Result;
use itertools::Itertools;

use super::frame::Frame;
use super::keys::Key;
use super::segment::{Segment, Start};
use super::{EmbeddedLog, FOLDER};
use crate::damage;
use crate::log::LogCopy;
use crate::store::read_at;
use crate::store::{document, numbered_path};

pub fn copy(log: &EmbeddedLog) -> Result<LogCopy> {
    // Holds off trimming.
    let key_files = log.key_files.lock();
    let mut tail = log.tail.lock();
    while tail.stopped.is_some() && tail.syncing {
        log.sync_ended.wait(&mut tail);
    }
    let last = tail.segment.clone();
    let sealed = tail.sealed.iter().map(|sealed| sealed.number).collect_vec();
    let first = sealed.first().copied().unwrap_or(last.number);
    let trimmed = key_files.iter().filter(|&&number| number < first).dedup();
    let keys: Vec<Arc<Key>> = trimmed.flat_map(|&number| tail.keys.in_segment(number)).collect();
    let (length, end) = if tail.stopped.is_some() {
        (tail.synced, log.end.borrow().clone())
    } else {
        let (reached, written) = ((tail.length, tail.position.clone()), tail.written);
        log.await_durable(&mut tail, written)?;
        reached
    };
    drop(tail);

    let mut segments = Vec::new();
    for number in sealed {
        let segment = Segment::open(&log.files, number)?;
        segments
            .push((segment.file.metadata().map_err(|error| segment.failure("read", error))?.len(), segment));
    }
    segments.push((length, last));
    let keys = (!keys.is_empty())
        .then_some(keys)
        .into_iter()
        .map(move |keys| Ok((numbered_path(FOLDER, first - 1, "keys"), document::encode(&keys)?.into())));
    let segments =
        segments.into_iter().map(|(length, segment)| Ok((segment.path.clone(), read(&segment, length)?)));
    Ok(LogCopy { end, files: Box::new(keys.chain(segments)) })
}

/// All of it was synced, so any fault is damage.
fn read(segment: &Segment, length: u64) -> Result<Bytes> {
    let path = &segment.path;
    let file = read_at(&segment.file, path, 0, length)?;
    let mut at = memchr::memchr(b'\n', &file).map_or(0, |end| end + 1);
    document::decode::<Start>(path, &file[..at])?;
    while at < file.len() {
        at = Frame::at(&file, at).and_then(|frame| frame.verified_end(&file)).ok_or_else(|| {
            damage(path, format_args!("the record at byte {at} does not match its checksum"))
        })?;
    }
    Ok(file)
}
