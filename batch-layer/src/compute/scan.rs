//! One scan of the master dataset, shared by views and spread over every core.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::RecordBatch;
use dovetail_query::update::{Scan, isolated};
use dovetail_shared_logic::catalog::StreamId;
use dovetail_shared_logic::state::Run;
use dovetail_shared_logic::view::{Collectors, CompiledView, Room};
use dovetail_shared_logic::{Position, Result};
use itertools::Itertools;
use parking_lot::Mutex;

use super::Context;

/// Each view takes about this much of the events at a time, so that its tables stay in the processor's cache for a while.
const TURN_BYTES: usize = 8 << 20;

/// The runs that each part of a view has gained.
pub(crate) type PartRuns = Vec<Vec<Arc<dyn Run>>>;
type Gained = Mutex<Result<PartRuns>>;

/// Whether a view can take its events after `from` from a scan, which never looks at earlier state.
pub(crate) fn suffices(view: &CompiledView, from: &Position) -> bool {
    view.is_additive() || view.is_live() && *from == Position::default()
}

/// Views with equal keys can share a scan.
pub(crate) fn key(view: &CompiledView, from: &Position) -> (String, Vec<StreamId>) {
    let is_full = *from == Position::default();
    (from.to_string(), view.inputs.keys().copied().filter(|_| !is_full).collect())
}

/// For each view, the runs of the archived events after `from`, or why it failed.
pub(crate) fn collect(
    context: &Context,
    views: &[Arc<CompiledView>],
    from: &Position,
) -> Result<Vec<Result<PartRuns>>> {
    let Context { storage, manifest, .. } = context;
    let mut scan = Scan::new(storage, manifest, views.iter().map(Arc::as_ref), from, &manifest.archived())?;
    // With the small pieces last, the threads end together.
    scan.pieces.sort_by_key(|(.., piece)| std::cmp::Reverse(piece.events()));
    context.pace.expect(scan.events());

    let gained: Vec<Gained> =
        views.iter().map(|view| Mutex::new(Ok(vec![Vec::new(); view.parts.len()]))).collect();
    let next = AtomicUsize::new(0);
    let read = |_: rayon::BroadcastContext| -> Result<()> {
        let check = || context.pace.advance(0);
        let room = context.room(&check);
        let collectors = views.iter().map(|view| Some(Collectors::new(view, room))).collect();
        let mut thread =
            Thread { views, room, gained: &gained, collectors, waiting: Vec::new(), waiting_bytes: 0 };
        while let Some((stream, reader, piece)) = scan.pieces.get(next.fetch_add(1, Ordering::Relaxed)) {
            if gained.iter().all(|gained| gained.lock().is_err()) {
                break;
            }
            for events in reader.read(piece) {
                let events = events?;
                context.pace.advance(events.num_rows() as u64)?;
                thread.add(*stream, events);
            }
        }
        thread.close();
        Ok(())
    };
    rayon::broadcast(read).into_iter().collect::<Result<()>>()?;
    Ok(gained.into_iter().map(Mutex::into_inner).collect())
}

/// What one thread has collected for each view that has not failed.
struct Thread<'a> {
    views: &'a [Arc<CompiledView>],
    room: Room<'a>,
    gained: &'a [Gained],
    collectors: Vec<Option<Collectors<'a>>>,
    /// Events that no view has taken yet.
    waiting: Vec<(StreamId, RecordBatch)>,
    waiting_bytes: usize,
}

impl Thread<'_> {
    /// Runs `work` for one view. If it fails there or in another thread, the view's collectors go.
    fn attempt(&mut self, view: usize, work: impl FnOnce(&mut Collectors) -> Result<()>) {
        let Some(collectors) = &mut self.collectors[view] else { return };
        let outcome = self.views[view].work.time(|| isolated(|| work(collectors)));
        let mut gained = self.gained[view].lock();
        if let (Ok(_), Err(error)) = (&*gained, outcome) {
            *gained = Err(error);
        }
        self.collectors[view].take_if(|_| gained.is_err());
    }

    fn add(&mut self, stream: StreamId, events: RecordBatch) {
        self.waiting_bytes += events.get_array_memory_size() + events.num_rows();
        self.waiting.push((stream, events));
        if self.waiting_bytes >= TURN_BYTES.min(self.room.bytes / 16) {
            self.take_turns();
        }
    }

    fn take_turns(&mut self) {
        let waiting = std::mem::take(&mut self.waiting);
        self.waiting_bytes = 0;
        for view in 0..self.collectors.len() {
            self.attempt(view, |view| {
                waiting.iter().try_for_each(|(stream, events)| view.add_events(*stream, events))
            });
            let memory = |collectors: &Option<Collectors>| collectors.as_ref().map_or(0, Collectors::memory);
            while self.memory() > self.room.bytes
                && let Some(largest) = self.collectors.iter().map(memory).position_max()
            {
                self.attempt(largest, |view| view.relieve());
            }
        }
    }

    /// Views are closed one by one, so they share the room for that.
    fn memory(&self) -> usize {
        let sizes = self.collectors.iter().flatten().map(|view| (view.memory(), view.scratch()));
        let (held, scratch) =
            sizes.fold((0, 0), |(held, most), (all, scratch)| (held + all - scratch, scratch.max(most)));
        held + scratch
    }

    fn close(mut self) {
        self.take_turns();
        let views = self.views;
        for (view, gained) in self.gained.iter().enumerate() {
            self.attempt(view, |collectors| {
                for part in 0..views[view].parts.len() {
                    let runs = collectors.close(part)?.runs;
                    if let Ok(parts) = &mut *gained.lock() {
                        parts[part].extend(runs);
                    }
                }
                Ok(())
            });
        }
    }
}
