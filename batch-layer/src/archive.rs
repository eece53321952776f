//! The archiver: copies the log into the master dataset.
//!
//! Files and the offsets that they reach are committed in one step, and only if their range starts where
//! the archive ends. So a crash or a rival can waste work, but cannot lose or repeat an event.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dovetail_shared_logic::catalog::Stream;
use dovetail_shared_logic::decode::Decoder;
use dovetail_shared_logic::{Error, Partition, Position, Result};
use dovetail_storage::Storage;
use dovetail_storage::manifest::{Manifest, MasterFile, Writer};
use dovetail_storage::master::MasterWriter;
use parking_lot::Mutex;

/// Continuous archiving waits until this many events have gathered, or for this long.
const GATHER_EVENTS: u64 = 1_000_000;
const GATHER_TIME: Duration = Duration::from_secs(10);
/// The most that one commit takes on.
const PIECE_EVENTS: u64 = 2_000_000;
const COMMIT_PIECES: usize = 16;
/// Fewer events than this are not worth another thread, and another set of files.
const THREAD_EVENTS: u64 = 250_000;

pub struct Archiver {
    storage: Storage,
    /// Since when [`Archiver::tick`] has seen events waiting. Its lock makes archiving take turns.
    gathering: Mutex<Option<Instant>>,
}

/// The events that one thread writes at a time.
struct Piece {
    stream: Arc<Stream>,
    partition: Partition,
    offsets: Range<u64>,
}

impl Archiver {
    pub fn new(storage: Storage) -> Self {
        Self { storage, gathering: Mutex::new(None) }
    }

    /// Returns a manifest whose archive covers `up_to` for every stream that still exists. Somebody is
    /// waiting for it, so it uses every core.
    pub fn archive(&self, up_to: &Position) -> Result<Arc<Manifest>> {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        loop {
            let manifest = self.storage.manifests.latest();
            if pieces(&manifest, up_to, 1).is_empty() {
                return Ok(manifest);
            }
            self.step(&mut self.gathering.lock(), up_to, threads)?;
        }
    }

    /// Makes one commit if enough has gathered, and says whether it did. It leaves the other cores to ingest.
    pub fn tick(&self) -> Result<bool> {
        let mut gathering = self.gathering.lock();
        let end = self.storage.log.end().borrow().clone();
        let manifest = self.storage.manifests.latest();
        let waiting = end.only(|id| manifest.catalog.stream(id).is_some()).since(&manifest.archived());
        if waiting == 0 {
            *gathering = None;
            return Ok(false);
        }
        let due =
            waiting >= GATHER_EVENTS || gathering.get_or_insert_with(Instant::now).elapsed() >= GATHER_TIME;
        if due {
            self.step(&mut gathering, &end, 1)?;
        }
        Ok(due)
    }

    fn step(&self, gathering: &mut Option<Instant>, up_to: &Position, threads: usize) -> Result<()> {
        // Read after `up_to` was, so it knows every column of those events. It is also the lease on them.
        let manifest = self.storage.manifests.latest();
        let mut pieces = pieces(&manifest, up_to, threads);
        if pieces.is_empty() {
            return Ok(());
        }
        let takes_all = pieces.len() <= COMMIT_PIECES;
        pieces.truncate(COMMIT_PIECES);

        let writer = self.storage.manifests.writer()?;
        let files = self.write_all(&writer, &pieces, threads)?;
        writer.commit(|manifest| {
            for (piece, files) in pieces.iter().zip(&files) {
                land(manifest, piece, files);
            }
            Ok(())
        })?;
        if takes_all {
            *gathering = None;
        }
        Ok(())
    }

    /// The files of each piece. It has threads of its own, because a piece would hold up the shared pool's
    /// decoding for a long time.
    fn write_all(&self, writer: &Writer, pieces: &[Piece], threads: usize) -> Result<Vec<Vec<MasterFile>>> {
        let mut files = vec![Vec::new(); pieces.len()];
        let queue = Mutex::new(pieces.iter().zip(&mut files));
        let work = || {
            std::iter::from_fn(|| queue.lock().next()).try_for_each(|(piece, files)| {
                let written = self.write(writer, piece);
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

    fn write(&self, writer: &Writer, piece: &Piece) -> Result<Vec<MasterFile>> {
        let decoder = Decoder::new(piece.stream.clone())?;
        let mut master = MasterWriter::new(&self.storage.store, writer, &piece.stream, piece.partition);
        for batch in self.storage.log.read(piece.stream.id, piece.partition, piece.offsets.clone())? {
            master.write(&decoder.complete(&batch?)?)?;
        }
        master.finish()
    }
}

/// What `manifest` lacks before `up_to`, in order, cut so that `threads` can share it.
fn pieces(manifest: &Manifest, up_to: &Position, threads: usize) -> Vec<Piece> {
    let archived = manifest.archived();
    let mut pieces = Vec::new();
    for (id, partition, end) in up_to.iter().filter(|&(_, partition, _)| partition != Partition::LOADS) {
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
fn land(manifest: &mut Manifest, piece: &Piece, files: &[MasterFile]) {
    let id = piece.stream.id;
    if manifest.catalog.stream(id).is_some()
        && manifest.archived().offset(id, piece.partition) == piece.offsets.start
    {
        let archive = manifest.archive_mut(id);
        archive.offsets.insert(piece.partition, piece.offsets.end);
        archive.files.extend_from_slice(files);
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
        land(&mut manifest, &piece, &[]);
        assert!(manifest.archives.is_empty());
    }
}
