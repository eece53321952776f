//! The archiver: copies the log into the master dataset.
//!
//! Files and the offsets that they reach are committed in one step, and only if their range starts where
//! the archive ends. So a crash or a rival can waste work, but cannot lose or repeat an event. The bad
//! records of a Kafka topic enter `system.rejects` in that same step.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use dovetail_formats::Decoder;
use dovetail_query::Priority;
use dovetail_shared_logic::catalog::{Stream, StreamId, hidden, rejects};
use dovetail_shared_logic::{Error, Partition, Position, Result};
use dovetail_storage::Storage;
use dovetail_storage::manifest::{Checkpoint, Manifest, MasterFile, Writer};
use dovetail_storage::master::MasterWriter;
use parking_lot::{Mutex, RwLock};

/// Continuous archiving waits until this many events have gathered, or for this long.
const GATHER_EVENTS: u64 = 1_000_000;
const GATHER_TIME: Duration = Duration::from_secs(10);
/// Until this many are waiting, it gives way to ingest and queries.
const URGENT_EVENTS: u64 = 8_000_000;
/// The most that one thread, and one commit, takes on.
const PIECE_EVENTS: u64 = 2_000_000;
const COMMIT_EVENTS: u64 = 16 * PIECE_EVENTS;
/// Fewer events than this are not worth another thread, and another set of files.
const THREAD_EVENTS: u64 = 250_000;

pub struct Archiver {
    storage: Storage,
    /// The most threads that archive for somebody who waits.
    threads: usize,
    /// Since when [`Archiver::tick`] has seen events waiting. Its lock makes archiving take turns.
    gathering: Mutex<Option<Instant>>,
    /// Jobs that replace master files share it, since they must start again if one is merged. Compaction takes it alone.
    pub(crate) rewriting: RwLock<()>,
}

/// The events that one thread writes at a time.
struct Piece {
    stream: Arc<Stream>,
    partition: Partition,
    offsets: Range<u64>,
}

/// The files of one piece.
#[derive(Clone, Default)]
struct Written {
    events: Vec<MasterFile>,
    rejects: Vec<MasterFile>,
    checkpoint: Option<Checkpoint>,
}

/// What the pieces of one commit share.
struct Round<'a> {
    /// It says which records are events, and is the lease on them.
    manifest: &'a Manifest,
    writer: &'a Writer,
    /// The next offset for a reject.
    skipped: &'a AtomicU64,
}

impl Archiver {
    pub fn new(storage: Storage) -> Self {
        Self::with_threads(storage, std::thread::available_parallelism().map_or(1, usize::from))
    }

    pub fn with_threads(storage: Storage, threads: usize) -> Self {
        Self { storage, threads, gathering: Mutex::new(None), rewriting: RwLock::default() }
    }

    /// Keeps files from being added to the master dataset for as long as the result lives.
    pub(crate) fn pause(&self) -> impl Sized {
        self.gathering.lock()
    }

    /// Returns a manifest whose archive covers `up_to` for every stream that still exists and has no gap.
    /// Somebody is waiting for it, so it uses every core.
    pub fn archive(&self, up_to: &Position) -> Result<Arc<Manifest>> {
        loop {
            let reach = self.storage.log.within_reach(up_to);
            let manifest = self.storage.manifests.latest();
            if pieces(&manifest, &reach, 1).is_empty() {
                return Ok(manifest);
            }
            let outcome = self.step(&mut self.gathering.lock(), up_to, self.threads);
            // A gap that came to light just now stops only its own stream.
            if self.storage.log.within_reach(up_to).covers(&reach) {
                outcome?;
            }
        }
    }

    /// Makes one commit if enough has gathered, and says whether it did. It leaves the other cores to ingest.
    pub fn tick(&self) -> Result<bool> {
        let mut gathering = self.gathering.lock();
        let log = &self.storage.log;
        let end = log.end().borrow().clone();
        let (end, manifest) = (log.within_reach(&end), self.storage.manifests.latest());
        let archived = manifest.archived();
        let waiting = end.only(|id| manifest.catalog.stream(id).is_some()).since(&archived);
        if waiting == 0 {
            *gathering = None;
            return Ok(false);
        }
        // What a topic has lost exists only in this process's memory.
        let at_risk = end.only(|id| log.check(&manifest, id).is_err()).since(&archived) > 0;
        let due = at_risk
            || waiting >= GATHER_EVENTS
            || gathering.get_or_insert_with(Instant::now).elapsed() >= GATHER_TIME;
        if due {
            let thread =
                Priority::low_unless(at_risk || waiting >= URGENT_EVENTS).pool("archive", Some(1))?;
            let gathering = &mut *gathering;
            thread.install(|| self.step(gathering, &end, 1))?;
        }
        Ok(due)
    }

    fn step(&self, gathering: &mut Option<Instant>, up_to: &Position, threads: usize) -> Result<()> {
        let up_to = &self.storage.log.within_reach(up_to);
        // Read after `up_to` was, so it knows every column of those events.
        let manifest = self.storage.manifests.latest();
        let mut pieces = pieces(&manifest, up_to, threads);
        if pieces.is_empty() {
            return Ok(());
        }
        let mut events = 0;
        pieces.retain(|piece| {
            events += piece.offsets.end - piece.offsets.start;
            events <= COMMIT_EVENTS
        });

        let writer = self.storage.manifests.writer()?;
        let skipped = AtomicU64::new(skipped_offset(&manifest));
        let round = Round { manifest: &manifest, writer: &writer, skipped: &skipped };
        let files = self.write_all(&round, &pieces, threads)?;
        writer.commit(|latest| {
            let has_room = skipped_offset(latest) == skipped_offset(&manifest);
            for (piece, files) in pieces.iter().zip(&files) {
                // An alteration or an accepted gap may have changed what the events are.
                let is_current = latest.topic(piece.stream.id) == manifest.topic(piece.stream.id)
                    && latest
                        .catalog
                        .stream(piece.stream.id)
                        .is_some_and(|it| it.revision() == piece.stream.revision());
                if is_current && (has_room || files.rejects.is_empty()) {
                    land(latest, piece, files);
                }
            }
            Ok(())
        })?;
        if events <= COMMIT_EVENTS {
            *gathering = None;
        }
        Ok(())
    }

    /// The files of each piece. It has threads of its own, because a piece would hold up the shared pool's
    /// decoding for a long time.
    fn write_all(&self, round: &Round, pieces: &[Piece], threads: usize) -> Result<Vec<Written>> {
        let mut files = vec![Written::default(); pieces.len()];
        let queue = Mutex::new(pieces.iter().zip(&mut files));
        let work = || {
            std::iter::from_fn(|| queue.lock().next()).try_for_each(|(piece, files)| {
                let written = self.write(round, piece);
                *files =
                    written.map_err(|error| error.within(format_args!("archiving {}", piece.stream.name)))?;
                Ok(())
            })
        };
        std::thread::scope(|scope| {
            let helpers: Vec<_> = (1..threads.min(pieces.len())).map(|_| scope.spawn(work)).collect();
            helpers.into_iter().fold(work(), |outcome: Result<()>, helper| {
                outcome.and(
                    helper.join().unwrap_or_else(|_| Err(Error::internal("an archiving thread panicked"))),
                )
            })
        })?;
        Ok(files)
    }

    fn write(&self, round: &Round, piece: &Piece) -> Result<Written> {
        let Storage { store, log, .. } = &self.storage;
        let decoder = Decoder::new(piece.stream.clone())?;
        let mut master = MasterWriter::new(store, round.writer, &piece.stream, piece.partition);
        let mut skipped = MasterWriter::new(store, round.writer, rejects(), Partition::SKIPPED);
        for stretch in log.read(round.manifest, piece.stream.id, piece.partition, piece.offsets.clone())? {
            let stretch = stretch?;
            master.write(&decoder.complete(&stretch.events)?)?;
            if let Some(rejects) = &stretch.rejects {
                skipped.write(&numbered(rejects, round.skipped)?)?;
            }
        }
        let Piece { stream, partition, offsets } = piece;
        let checkpoint = log.checkpoint(round.manifest, stream.id, *partition, offsets.end);
        Ok(Written { events: master.finish()?, rejects: skipped.finish()?, checkpoint })
    }
}

fn skipped_offset(manifest: &Manifest) -> u64 {
    manifest.archived().offset(StreamId::REJECTS, Partition::SKIPPED)
}

/// Gives rejects the next offsets.
fn numbered(rejects: &RecordBatch, next: &AtomicU64) -> Result<RecordBatch> {
    let rows = rejects.num_rows();
    let first = next.fetch_add(rows as u64, Ordering::Relaxed).cast_signed();
    let offsets: ArrayRef = Arc::new(Int64Array::from_iter_values((first..).take(rows)));
    let names = rejects.schema_ref().fields().iter().map(|field| field.name().as_str());
    let columns = names.zip(rejects.columns().iter().cloned()).chain([(hidden::OFFSET, offsets)]);
    Ok(RecordBatch::try_from_iter(columns)?)
}

/// What `manifest` lacks before `up_to`, in order, cut so that `threads` can share it.
fn pieces(manifest: &Manifest, up_to: &Position, threads: usize) -> Vec<Piece> {
    let archived = manifest.archived();
    let mut pieces = Vec::new();
    for (id, partition, end) in up_to.logged().iter() {
        let Some(stream) = manifest.catalog.stream(id) else { continue };
        let start = archived.offset(id, partition);
        let events = end.saturating_sub(start);
        let count = events
            .div_ceil(PIECE_EVENTS)
            .next_multiple_of(threads as u64)
            .min(events.div_ceil(THREAD_EVENTS));
        let bound = |piece: u64| start + events * piece / count;
        pieces.extend((0..count).map(|n| Piece {
            stream: stream.clone(),
            partition,
            offsets: bound(n)..bound(n + 1),
        }));
    }
    pieces
}

/// Adds a piece to the archive, unless its stream is gone or another archiver was first.
fn land(manifest: &mut Manifest, piece: &Piece, files: &Written) {
    let id = piece.stream.id;
    if manifest.catalog.stream(id).is_some()
        && manifest.archived().offset(id, piece.partition) == piece.offsets.start
    {
        let archive = manifest.archive_mut(id);
        archive.offsets.insert(piece.partition, piece.offsets.end);
        archive.checkpoints.extend(files.checkpoint.map(|checkpoint| (piece.partition, checkpoint)));
        archive.files.extend(files.events.iter().cloned());
        for file in &files.rejects {
            let end = skipped_offset(manifest).max(file.offsets.end);
            let archive = manifest.archive_mut(StreamId::REJECTS);
            archive.offsets.insert(Partition::SKIPPED, end);
            archive.files.insert(file.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;
    use crate::fixture::{Fixture, STREAM};

    #[test]
    fn archiving_stops_at_the_position_and_goes_on_from_it() {
        let fixture = Fixture::new();
        fixture.send(0..5);
        let archiver = Archiver::new(fixture.storage.clone());
        let manifest = archiver.archive(&"1:-1:4,1:0:2,9:0:7".parse().unwrap()).unwrap();
        assert_eq!((manifest.archived().to_string(), fixture.archived("n")), ("1:0:2".into(), vec![0, 1]));
        archiver.archive(&fixture.send(5..6)).unwrap();
        assert_eq!(fixture.archived("n"), (0..6).collect_vec());
    }

    #[test]
    fn rival_archivers_store_each_event_once() {
        let fixture = Fixture::new();
        std::thread::scope(|scope| {
            for first in [0, 10, 20] {
                let fixture = &fixture;
                scope.spawn(move || (first..first + 10).for_each(|n| fixture.send_and_archive(n..n + 1)));
            }
        });
        assert_eq!(fixture.archived("n"), (0..30).collect_vec());
    }

    #[test]
    fn events_from_both_sides_of_an_added_column_keep_its_values() {
        let fixture = Fixture::new();
        fixture.send(0..2);
        fixture.add_column();
        fixture.send_and_archive(2..4);
        assert_eq!(fixture.archived("double"), [0, 2, 4, 6]);
    }

    #[test]
    fn a_tick_waits_for_events_to_gather() {
        let fixture = Fixture::new();
        let archiver = Archiver::new(fixture.storage.clone());
        fixture.send(0..2);
        assert!(!archiver.tick().unwrap());
        *archiver.gathering.lock() = Instant::now().checked_sub(GATHER_TIME);
        assert_eq!([archiver.tick().unwrap(), archiver.tick().unwrap()], [true, false]);
        assert_eq!(fixture.archived("n"), [0, 1]);
    }

    #[test]
    fn a_large_range_is_shared_evenly_in_bounded_pieces() {
        let manifest = Fixture::new().storage.manifests.latest();
        let ends = |events: u64| {
            let pieces = pieces(&manifest, &[(STREAM, Partition::FIRST, events)].into_iter().collect(), 2);
            assert!(pieces.windows(2).all(|pair| pair[0].offsets.end == pair[1].offsets.start));
            pieces.iter().map(|piece| piece.offsets.end).collect_vec()
        };
        assert_eq!(ends(1_000), [1_000]);
        assert_eq!(ends(1_000_001), [500_000, 1_000_001]);
        assert_eq!(ends(6_000_000), [1_500_000, 3_000_000, 4_500_000, 6_000_000]);
    }

    #[test]
    fn a_piece_of_a_dropped_stream_does_not_land() {
        let fixture = Fixture::new();
        let end = fixture.send(0..1);
        let piece = pieces(&fixture.storage.manifests.latest(), &end, 1).remove(0);
        let mut manifest = Manifest::default();
        land(&mut manifest, &piece, &Written::default());
        assert!(manifest.archives.is_empty());
    }
}
