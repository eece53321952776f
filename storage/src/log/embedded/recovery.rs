//! Opening the log: checking every segment, and cutting off what a crash left unfinished.
//!
//! Unsynced records may reach the disk in part and in any order, so an intact record after a broken one
//! proves nothing by itself. But each record says how much of the file was synced when it was written. If
//! any says that the broken one was, that is damage. So is a newer record that has moved, since no crash
//! moves bytes. Anything else is a torn tail, which nobody was promised.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Read};
use std::sync::Arc;

use dovetail_shared_logic::{Partition, Position, Result};

use super::frame::Frame;
use super::index::{Entry, Index};
use super::keys::{Key, Keys};
use super::segment::{Segment, Start};
use super::{FOLDER, Sealed, Tail};
use crate::clock::Clock;
use crate::damage;
use crate::disk::Disk;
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
    let Intact { start, length, unproven } = replay.segment(&segment, true)?;
    make_durable(&**files.disk(), &segment, length, &unproven)
        .map_err(|error| segment.failure("sync", error))?;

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

/// The last records may be intact and yet not on the disk, and are about to become readable. They are written
/// again, because Linux keeps the pages of a failed sync in its cache and counts them as stored.
fn make_durable(disk: &dyn Disk, segment: &Segment, length: u64, unproven: &[u8]) -> io::Result<()> {
    disk.truncate(&segment.file, length)?;
    match disk.write(&segment.file, length - unproven.len() as u64, &mut [IoSlice::new(unproven)]) {
        // Some file systems need space to overwrite. Reads must be served even so.
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge
            ) => {}
        outcome => outcome?,
    }
    disk.sync(&segment.file)
}

/// The intact records of a segment.
struct Intact {
    start: u64,
    length: u64,
    /// The last of their bytes, which no record shows to have been synced.
    unproven: Vec<u8>,
}

struct Replay<'a> {
    clock: &'a Clock,
    index: Index,
    keys: Keys,
    /// The end of the segments read so far.
    position: Option<Position>,
}

impl Replay<'_> {
    fn segment(&mut self, segment: &Arc<Segment>, is_last: bool) -> Result<Intact> {
        let path = &segment.path;
        let mut file = Vec::new();
        (&segment.file).read_to_end(&mut file).map_err(|error| segment.failure("read", error))?;

        let first =
            memchr::memchr(b'\n', &file).ok_or_else(|| damage(path, "its first line is cut off"))? + 1;
        let start: Start = document::decode(path, &file[..first])?;
        self.clock.raise(start.time);
        let position = self.position.get_or_insert_with(|| start.position.clone());
        if *position != start.position {
            let before = numbered_path(FOLDER, segment.number - 1, "log");
            return Err(damage(before, format_args!("it is missing, or does not end where {path} begins")));
        }

        let (mut at, mut synced, mut newest) = (first, first, start.time);
        while let Some(frame) = Frame::at(&file, at)
            && let Some(end) = frame.verified_end(&file)
        {
            for part in &frame.header.parts {
                if part.offset != position.offset(part.stream, Partition::FIRST) {
                    return Err(damage(path, format_args!("the record at byte {at} is out of sequence")));
                }
                position.set(part.stream, Partition::FIRST, part.end());
            }
            newest = frame.header.time;
            self.clock.raise(newest);
            self.index.extend(Entry::of(segment, &frame.header, frame.payloads as u64));
            if let Some(key) = Key::of(frame.header) {
                self.keys.insert(segment.number, key);
            }
            (at, synced) = (end, at.min(frame.synced as usize));
        }

        if at < file.len() {
            let shows_damage = |later: Frame| match later.has_moved {
                true => later.header.time > newest,
                false => later.synced > at as u64,
            };
            // A segment is synced whole before the next one is created.
            if !is_last || Frame::from_on(&file, at).any(shows_damage) {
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
        Ok(Intact { start: first as u64, length: at as u64, unproven: file[synced..at].to_vec() })
    }
}
