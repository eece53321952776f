//! The embedded log: one sequence of segment files for all streams, with group commit.
//!
//! An append encodes its events, takes the lock just to number and write them, and waits for a sync. The
//! first waiter syncs, without the lock, for all who have written by then; those who write meanwhile share
//! the next sync. Only after its sync does a record enter the index and the end position.
//!
//! A failed write is cut off again, and the log goes on. After a failed sync nobody knows what the disk
//! holds, and a second one could report success for lost pages, so writes stop until a restart.

mod copy;
mod frame;
mod index;
mod keys;
#[cfg(test)]
mod promises;
mod recovery;
mod segment;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;

use arrow::buffer::Buffer;
use dovetail_shared_logic::catalog::StreamId;
use dovetail_shared_logic::{Error, Partition, Position, Result};
use frame::{Header, encode_payload};
use index::{Entry, Index};
use keys::{Key, Keys};
use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};
use segment::{Segment, Start};
use serde_json::Value;
use tokio::sync::watch;

use super::{Append, Log, LogCopy, Receipt, Stretch, Stretches};
use crate::clock::Clock;
use crate::disk::Disk;
use crate::manifest::Manifest;
use crate::store::{LocalStore, Store, document, numbered_path};

const FOLDER: &str = "log";
const SEGMENT_BYTES: u64 = 64 << 20;

pub struct EmbeddedLog {
    files: LocalStore,
    clock: Arc<Clock>,
    disk: Arc<dyn Disk>,
    segment_bytes: u64,
    tail: Mutex<Tail>,
    /// Signals the end of each sync.
    sync_ended: Condvar,
    index: RwLock<Index>,
    end: watch::Sender<Position>,
    /// The numbers of the key files, oldest first. Its lock makes trims take turns.
    key_files: Mutex<VecDeque<u64>>,
}

/// The writing end of the log.
struct Tail {
    segment: Arc<Segment>,
    /// Where the segment's records start, where they end, and up to where they are durable.
    start: u64,
    length: u64,
    synced: u64,
    /// The position after the last record written, durable or not.
    position: Position,
    sealed: VecDeque<Sealed>,
    keys: Keys,
    /// The entries that the next sync will make readable.
    unsynced: Vec<Entry>,
    /// The arrival times of the last record written, and of the last one synced, since opening.
    written: i64,
    durable: i64,
    syncing: bool,
    /// The segment takes no more records.
    full: bool,
    stopped: Option<Error>,
}

struct Sealed {
    number: u64,
    end: Position,
}

impl EmbeddedLog {
    pub fn open(files: LocalStore, clock: Arc<Clock>) -> Result<Self> {
        let (tail, index, key_files) = recovery::recover(&files, &clock)?;
        Ok(Self {
            disk: files.disk().clone(),
            files,
            clock,
            segment_bytes: SEGMENT_BYTES,
            end: watch::Sender::new(tail.position.clone()),
            tail: Mutex::new(tail),
            sync_ended: Condvar::new(),
            index: RwLock::new(index),
            key_files: Mutex::new(key_files),
        })
    }

    /// Starts a new segment if the current one is full. May release the lock on the way.
    fn make_room(&self, tail: &mut MutexGuard<Tail>) -> Result<()> {
        loop {
            if let Some(error) = &tail.stopped {
                return Err(error.clone());
            } else if !tail.full {
                return Ok(());
            } else if tail.synced < tail.length {
                // Nobody writes to a full segment, so this comes to an end.
                self.sync_or_wait(tail);
            } else {
                let start = Start { position: tail.position.clone(), time: self.clock.now() };
                let number = tail.segment.number;
                let (segment, length) = Segment::create(&self.files, number + 1, &start)?;
                tail.sealed.push_back(Sealed { number, end: start.position });
                (tail.segment, tail.full) = (segment, false);
                (tail.start, tail.length, tail.synced) = (length, length, length);
            }
        }
    }

    fn write(&self, tail: &mut Tail, header: &Header, payloads: &[Buffer]) -> Result<()> {
        let head = header.encode(tail.length, tail.synced)?;
        let pieces = [head.as_slice()].into_iter().chain(payloads.iter().map(Buffer::as_slice));
        let mut slices: Vec<_> = pieces.filter(|piece| !piece.is_empty()).map(IoSlice::new).collect();
        let bytes: usize = slices.iter().map(|slice| slice.len()).sum();

        let segment = tail.segment.clone();
        if let Err(error) = self.disk.write(&segment.file, tail.length, &mut slices) {
            // The cut is synced, or a crash could bring the remains back in a segment sealed since.
            let cut = self.disk.truncate(&segment.file, tail.length);
            if let Err(error) = cut.and_then(|()| self.disk.sync(&segment.file)) {
                tail.stop(segment.failure("undo a failed write to", error));
            }
            return Err(segment.failure("write to", error));
        }
        tail.unsynced.extend(Entry::of(&segment, header, tail.length + head.len() as u64));
        tail.length += bytes as u64;
        tail.written = header.time;
        tail.full = tail.length >= self.segment_bytes;
        for part in &header.parts {
            tail.position.set(part.stream, Partition::FIRST, part.end());
        }
        Ok(())
    }

    /// Returns once the record that arrived at `time` is durable.
    fn await_durable(&self, tail: &mut MutexGuard<Tail>, time: i64) -> Result<()> {
        while tail.durable < time.min(tail.written) {
            if let Some(error) = &tail.stopped {
                return Err(Error::internal(format!("the events may or may not be stored: {error}")));
            }
            self.sync_or_wait(tail);
        }
        Ok(())
    }

    fn sync_or_wait(&self, tail: &mut MutexGuard<Tail>) {
        if tail.syncing {
            self.sync_ended.wait(tail);
            return;
        }
        tail.syncing = true;
        let entries = std::mem::take(&mut tail.unsynced);
        let (segment, position) = (tail.segment.clone(), tail.position.clone());
        let (length, written) = (tail.length, tail.written);
        let outcome = MutexGuard::unlocked(tail, || {
            self.disk.sync(&segment.file)?;
            self.index.write().extend(entries);
            self.end.send_replace(position);
            Ok(())
        });
        match outcome {
            Ok(()) => (tail.synced, tail.durable) = (length, written),
            Err(error) => tail.stop(segment.failure("sync", error)),
        }
        tail.syncing = false;
        self.sync_ended.notify_all();
    }
}

impl Tail {
    fn stop(&mut self, cause: Error) {
        let message = format!("{cause}; the log takes no more events: check the disk and restart the server");
        tracing::error!("{message}");
        self.stopped = Some(Error::unavailable(message));
    }
}

impl Log for EmbeddedLog {
    fn append(&self, append: Append) -> Result<Receipt> {
        let Append { stream, events, rejects, key, reply } = append;
        let (part, mut payloads) = encode_payload(stream, &events)?;
        let mut parts = vec![part];
        if let Some(rejects) = rejects.filter(|rejects| rejects.num_rows() > 0) {
            if stream == StreamId::REJECTS {
                return Err(Error::internal("an append to system.rejects cannot have rejects of its own"));
            }
            let (part, buffers) = encode_payload(StreamId::REJECTS, &[rejects])?;
            parts.push(part);
            payloads.extend(buffers);
        }
        if key.is_none() && payloads.is_empty() {
            return Ok(Receipt {
                position: self.end.borrow().only(|id| id == stream),
                reply,
                repeated: false,
            });
        }
        let key = key.map(|key| (key, reply.clone()));

        let mut tail = self.tail.lock();
        self.make_room(&mut tail)?;
        let time = self.clock.now();
        tail.keys.expire(time);
        if let Some(first) = key.as_ref().and_then(|(key, _)| tail.keys.get(stream, key)).cloned() {
            self.await_durable(&mut tail, first.time)?;
            return Ok(first.receipt());
        }
        for part in &mut parts {
            part.offset = tail.position.offset(part.stream, Partition::FIRST);
        }
        let header = Header { time, parts, key };
        self.write(&mut tail, &header, &payloads)?;
        self.index.write().hold(header.parts[0], events);
        let position = header.end();
        if let Some(key) = Key::of(header) {
            let segment = tail.segment.number;
            tail.keys.insert(segment, key);
        }
        self.await_durable(&mut tail, time)?;
        Ok(Receipt { position, reply, repeated: false })
    }

    fn end(&self) -> watch::Receiver<Position> {
        self.end.subscribe()
    }

    fn read(
        &self,
        _: &Manifest,
        stream: StreamId,
        partition: Partition,
        offsets: Range<u64>,
    ) -> Result<Stretches> {
        let batches = self.index.read().read(stream, partition, offsets)?;
        Ok(Box::new(batches.map(|events| Ok(Stretch { events: events?, rejects: None }))))
    }

    fn trim(&self, unneeded: &Position) -> Result<()> {
        let mut key_files = self.key_files.lock();
        let oldest_key = {
            let mut tail = self.tail.lock();
            tail.keys.expire(self.clock.now());
            tail.keys.oldest_segment()
        };
        while let Some(&number) = key_files.front().filter(|&&number| oldest_key.is_none_or(|n| number < n)) {
            self.files.delete(&numbered_path(FOLDER, number, "keys"))?;
            key_files.pop_front();
        }
        loop {
            let (number, keys) = {
                let tail = self.tail.lock();
                match tail.sealed.front() {
                    Some(oldest) if unneeded.covers(&oldest.end) => {
                        (oldest.number, tail.keys.in_segment(oldest.number))
                    }
                    _ => return Ok(()),
                }
            };
            if !keys.is_empty() {
                document::write(&self.files, &numbered_path(FOLDER, number, "keys"), &keys)?;
                key_files.push_back(number);
            }
            self.files.delete(&numbered_path(FOLDER, number, "log"))?;
            let forgotten = self.index.write().trim(number);
            self.tail.lock().sealed.pop_front();
            // Closing a deleted file frees its blocks, which takes too long for appends and reads to wait on a lock.
            drop(forgotten);
        }
    }

    fn seal(&self) -> Result<()> {
        let mut tail = self.tail.lock();
        if tail.length == tail.start {
            return Ok(());
        }
        tail.full = true;
        self.make_room(&mut tail)
    }

    fn edit_replies(&self, time: i64, edit: &dyn Fn(StreamId, &mut Value)) -> Result<bool> {
        // Holds off trimming and backups.
        let key_files = self.key_files.lock();
        let (last, oldest, open) = {
            let tail = self.tail.lock();
            let open = tail.segment.number;
            (tail.keys.segment_at(time), tail.sealed.front().map_or(open, |sealed| sealed.number), open)
        };
        if last == Some(open) {
            self.seal()?;
        }
        if last >= Some(oldest) {
            return Ok(false);
        }
        // A file may also hold keys that have expired from memory.
        for &number in key_files.iter().filter(|&&number| number < oldest) {
            let path = numbered_path(FOLDER, number, "keys");
            let mut keys: Vec<Key> = document::read(&self.files, &path)?.unwrap_or_default();
            let mut changed = false;
            for key in keys.iter_mut().filter(|key| key.time <= time) {
                changed |= key.edit_reply(edit);
            }
            if changed {
                document::write(&self.files, &path, &keys)?;
            }
            self.tail.lock().keys.update(keys);
        }
        Ok(true)
    }

    fn copy(&self) -> Result<LogCopy> {
        copy::copy(self)
    }

    fn now(&self) -> i64 {
        self.clock.now()
    }

    fn name(&self) -> &'static str {
        "embedded"
    }
}
