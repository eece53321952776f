//! Adding the events between two positions to the state of views.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use dovetail_shared_logic::catalog::StreamId;
use dovetail_shared_logic::state::used_bytes;
use dovetail_shared_logic::view::{CompiledView, Events, Room};
use dovetail_shared_logic::{Error, Position, Result};
use dovetail_storage::Storage;
use dovetail_storage::manifest::Manifest;
use dovetail_storage::snapshot::Kept;
use itertools::Itertools;

use crate::events::{EventReader, Piece};

/// The most events that go into one update, and about the most memory that they take.
const MICRO_BATCH_EVENTS: usize = 1 << 18;
const MICRO_BATCH_BYTES: usize = 32 << 20;

/// What some views read between two positions. Each stream is read once for all of them.
pub struct Scan {
    pub pieces: Vec<(StreamId, Arc<EventReader>, Piece)>,
}

impl Scan {
    pub fn new<'a>(
        storage: &Storage,
        manifest: &Arc<Manifest>,
        views: impl IntoIterator<Item = &'a CompiledView>,
        from: &Position,
        to: &Position,
    ) -> Result<Self> {
        let mut inputs: BTreeMap<StreamId, BTreeSet<&str>> = BTreeMap::new();
        for (&stream, columns) in views.into_iter().flat_map(|view| &view.inputs) {
            inputs.entry(stream).or_default().extend(columns.iter().map(String::as_str));
        }
        let mut pieces = Vec::new();
        for (stream, columns) in inputs {
            if to.iter().any(|(s, partition, end)| s == stream && from.offset(s, partition) < end) {
                let reader = EventReader::new(storage, manifest, stream, columns)?;
                let found = reader.pieces(from, to, i64::MIN..=i64::MAX);
                pieces.extend(found.into_iter().map(|piece| (stream, reader.clone(), piece)));
            }
        }
        Ok(Self { pieces })
    }

    pub fn events(&self) -> u64 {
        self.pieces.iter().map(|(.., piece)| piece.events()).sum()
    }

    /// The events in micro-batches, each with its size.
    pub fn micro_batches(&self) -> impl Iterator<Item = Result<(Events, usize)>> {
        let batches = self
            .pieces
            .iter()
            .flat_map(|(stream, reader, piece)| reader.read(piece).map_ok(|rows| (*stream, rows)));
        batches.batching(|batches| {
            let (mut events, mut size, mut bytes) = (Events::new(), 0, 0);
            while size < MICRO_BATCH_EVENTS && bytes < MICRO_BATCH_BYTES {
                match batches.next() {
                    Some(Ok((stream, rows))) => {
                        size += rows.num_rows();
                        bytes += used_bytes(rows.columns());
                        events.entry(stream).or_default().push(rows);
                    }
                    Some(Err(error)) => return Some(Err(error)),
                    None => break,
                }
            }
            (size > 0).then_some(Ok((events, size)))
        })
    }
}

/// Adds a micro-batch to a view's delta, then compacts the tiers that hold at most `compact_bytes`.
pub fn apply(kept: &mut Kept, events: &Events, room: Room, compact_bytes: usize) -> Result<()> {
    if !events.keys().any(|&stream| kept.compiled.reads(stream)) {
        return Ok(());
    }
    kept.compiled.clone().work.time(|| isolated(|| kept.update(events, room, compact_bytes)))
}

/// Runs one view's work, so that a function that panics on its data fails that view and nothing else.
pub fn isolated<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::internal(format!("the computation stopped: {}", message.unwrap_or("no reason was given"))))
    })
}
