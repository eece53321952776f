//! Opening the log: checking every segment, and cutting off what a crash left unfinished.
//!
//! Unsynced records may reach the disk in part and in any order, so an intact record after a broken one
//! proves nothing by itself. But each record says how much of the file was synced when it was written. If
//! any says that the broken one was, that is damage. Otherwise it is a torn tail, which nobody was promised.

use std::collections::VecDeque;
use std::io::Read;
use std::sync::Arc;

use dovetail_shared_logic::{Partition, Position, Result};

use super::frame::Frame;
use super::index::{Entry, Index};
use super::keys::{Key, Keys};
use super::segment::{Segment, Start};
use super::{FOLDER, Sealed, Tail};
use crate::clock::Clock;
use crate::damage;
use crate::store::{LocalStore, document, list_numbers, numbered_path};

/// Returns the log's state, and the numbers of its key files.
pub fn recover(files: &LocalStore, clock: &Clock) -> Result<(Tail, Index, VecDeque<u64>)> {
    let mut numbers = list_numbers(files, FOLDER, "log")?;
    if numbers.is_empty() {
        Segment::create(files, 1, &Start { position: Position::default(), time: clock.now() })?;
        numbers.push(1);
    }
    let mut replay = Replay { clock, index: Index::default(), keys: Keys::default(), position: None };

    // A crash during a trim leaves a key file beside its segment. The next trim writes it again.
    let mut key_files = list_numbers(files, FOLDER, "keys")?;
    key_files.retain(|&number| number < numbers[0]);
    for &number in &key_files {
        let keys: Option<Vec<Arc<Key>>> = document::read(files, &numbered_path(FOLDER, number, "keys"))?;
        keys.into_iter().flatten().for_each(|key| replay.keys.insert(number, key));
    }

    let mut sealed = VecDeque::new();
    let last = numbers[numbers.len() - 1];
    for &number in &numbers[..numbers.len() - 1] {
        replay.segment(&Segment::open(files, number)?, false)?;
        sealed.push_back(Sealed { number, end: replay.position.clone().unwrap_or_default() });
    }
    let segment = Segment::open(files, last)?;
    let (start, length) = replay.segment(&segment, true)?;
    // The records of a killed process may be intact and yet unsynced. They are about to become readable.
    let file = &segment.file;
    file.set_len(length).and_then(|()| file.sync_all()).map_err(|error| segment.failure("sync", error))?;

    let tail = Tail {
        segment,
        start,
        length,
        synced: length,
        position: replay.position.unwrap_or_default(),
        sealed,
        keys: replay.keys,
        unsynced: Vec::new(),
        written: 0,
        durable: 0,
        syncing: false,
        full: false,
        stopped: None,
    };
    Ok((tail, replay.index, key_files.into()))
}

struct Replay<'a> {
    clock: &'a Clock,
    index: Index,
    keys: Keys,
    /// The end of the segments read so far.
    position: Option<Position>,
}

impl Replay<'_> {
    /// Returns where the segment's records start, and where its intact ones end.
    fn segment(&mut self, segment: &Arc<Segment>, is_last: bool) -> Result<(u64, u64)> {
        let path = &segment.path;
        let mut file = Vec::new();
        (&segment.file).read_to_end(&mut file).map_err(|error| segment.failure("read", error))?;

        let first =
            memchr::memchr(b'\n', &file).ok_or_else(|| damage(path, "its first line is cut off"))? + 1;
        let start: Start = document::decode(path, &file[..first])?;
        self.clock.raise(start.time);
        let position = self.position.get_or_insert_with(|| start.position.clone());
        if *position != start.position {
            return Err(damage(path, "the segment before it is missing or cut short"));
        }

        let mut at = first;
        while let Some(frame) = Frame::at(&file, at)
            && let Some(end) = frame.verified_end(&file)
        {
            for part in &frame.header.parts {
                if part.offset != position.offset(part.stream, Partition::FIRST) {
                    return Err(damage(path, format_args!("the record at byte {at} is out of sequence")));
                }
                position.set(part.stream, Partition::FIRST, part.end());
            }
            self.clock.raise(frame.header.time);
            self.index.extend(Entry::of(segment, &frame.header, frame.payloads as u64));
            if let Some(key) = Key::of(frame.header) {
                self.keys.insert(segment.number, key);
            }
            at = end;
        }

        if at < file.len() {
            // A segment is synced whole before the next one is created.
            if !is_last || Frame::after(&file, at).any(|later| later.synced > at as u64) {
                return Err(damage(
                    path,
                    format_args!("the record at byte {at} does not match its checksum"),
                ));
            }
            tracing::warn!(
                path,
                bytes = file.len() - at,
                "dropping an unfinished write at the end of the log"
            );
        }
        Ok((first as u64, at as u64))
    }
}
