//! One scan of the master dataset, shared by views and spread over every core.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use dovetail_query::update::{Scan, isolated};
use dovetail_shared_logic::catalog::StreamId;
use dovetail_shared_logic::state::{Collector, MemoryRun, Run};
use dovetail_shared_logic::view::CompiledView;
use dovetail_shared_logic::{Position, Result};
use itertools::Itertools;
use parking_lot::Mutex;

use super::Context;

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
        let mut thread = Thread { context, views, gained: &gained, open: Vec::new() };
        while let Some((stream, reader, piece)) = scan.pieces.get(next.fetch_add(1, Ordering::Relaxed)) {
            if gained.iter().all(|gained| gained.lock().is_err()) {
                break;
            }
            for events in reader.read(piece) {
                let events = events?;
                thread.feed(*stream, &events);
                thread.spill();
                context.pace.advance(events.num_rows() as u64)?;
            }
        }
        while let Some(open) = thread.open.pop() {
            thread.close(open, false);
        }
        Ok(())
    };
    rayon::broadcast(read).into_iter().collect::<Result<()>>()?;
    Ok(gained.into_iter().map(Mutex::into_inner).collect())
}

/// What one thread has collected and not yet turned into runs.
struct Thread<'a> {
    context: &'a Context<'a>,
    views: &'a [Arc<CompiledView>],
    gained: &'a [Gained],
    open: Vec<Open<'a>>,
}

struct Open<'a> {
    view: usize,
    part: usize,
    collector: Box<dyn Collector + 'a>,
}

impl<'a> Thread<'a> {
    fn feed(&mut self, stream: StreamId, events: &arrow::array::RecordBatch) {
        for (view, compiled) in self.views.iter().enumerate() {
            if self.gained[view].lock().is_err() {
                self.open.retain(|open| open.view != view);
                continue;
            }
            let fed = isolated(|| {
                for (part, fed) in compiled.parts.iter().enumerate().filter(|(_, part)| part.reads(stream)) {
                    let known = self.open.iter().position(|open| (open.view, open.part) == (view, part));
                    if known.is_none() {
                        self.open.push(Open { view, part, collector: fed.keeper.collector()? });
                    }
                    let place = known.unwrap_or(self.open.len() - 1);
                    fed.feed_events(stream, events, &mut |rows| self.open[place].collector.push(rows))?;
                }
                Ok(())
            });
            if let Err(error) = fed {
                *self.gained[view].lock() = Err(error);
            }
        }
    }

    /// Writes out the largest collectors until the rest fit in the thread's memory.
    fn spill(&mut self) {
        while self.open.iter().map(|open| open.collector.memory()).sum::<usize>() > self.context.thread_bytes
            && let Some(largest) = self.open.iter().position_max_by_key(|open| open.collector.memory())
        {
            let open = self.open.swap_remove(largest);
            self.close(open, true);
        }
    }

    fn close(&self, Open { view, part, collector }: Open, to_file: bool) {
        let run = isolated(|| {
            let run: Arc<dyn Run> = MemoryRun::new(vec![collector.finish()?]);
            if to_file { self.context.spill(&self.views[view], part, run) } else { Ok(run) }
        });
        match (&mut *self.gained[view].lock(), run) {
            (Ok(parts), Ok(run)) => parts[part].push(run),
            (gained @ Ok(_), Err(error)) => *gained = Err(error),
            (Err(_), _) => {}
        }
    }
}
