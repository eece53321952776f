//! Moving views from one position to a later one.

use std::sync::Arc;

use dovetail_query::update::{self, Scan};
use dovetail_shared_logic::Position;
use dovetail_shared_logic::view::Events;
use dovetail_storage::Storage;
use dovetail_storage::deltas::{INLINE_COMPACTION_BYTES, Trail};
use dovetail_storage::manifest::Manifest;
use dovetail_storage::snapshot::{Kept, Snapshot, ViewState};
use itertools::Itertools;
use rayon::prelude::*;
use tokio_util::sync::CancellationToken;

use crate::spill::MemoryLimit;

/// Past this many events, a catch-up merges every tier as it goes, or it would leave too many runs.
const LONG_CATCH_UP: u64 = 1 << 20;
/// Tiers of up to this size are merged within an update. Left to wait behind a large merge, those of requests of a
/// few thousand events would pile up, and every lookup would search them all.
pub const INLINE_BYTES: usize = 4 * INLINE_COMPACTION_BYTES;
/// With fewer events times views, an update takes a few milliseconds. Where cores are busy, waiting for other
/// threads takes longer.
const SHARED_UPDATE: usize = 1 << 15;

/// What every update works with.
#[derive(Clone)]
pub struct Updater {
    pub storage: Storage,
    /// For all the deltas that it updates together.
    pub memory: MemoryLimit,
    pub stop: CancellationToken,
}

/// The position that a snapshot of `manifest` has when the log ends at `end`. Loads come with the manifest.
pub fn position_at(manifest: &Manifest, end: &Position) -> Position {
    end.only(|stream| manifest.catalog.stream(stream).is_some()).latest(&manifest.archived())
}

/// Brings a served snapshot to the log's `end`.
pub fn advance(updater: &Updater, snapshot: &mut Arc<Snapshot>, end: &Position) {
    let to = position_at(&snapshot.manifest, end);
    if to != snapshot.position {
        let Snapshot { manifest, position, views } = Arc::make_mut(snapshot);
        views.values_mut().filter_map(|state| state.kept.as_mut().ok()).for_each(|kept| kept.trail.record());
        let span = Span { updater, manifest, from: position, to: &to, compact_bytes: INLINE_BYTES };
        span.add_to(views.values_mut());
        *position = to;
    }
}

/// The events between two positions.
pub struct Span<'a> {
    pub updater: &'a Updater,
    pub manifest: &'a Arc<Manifest>,
    pub from: &'a Position,
    pub to: &'a Position,
    pub compact_bytes: usize,
}

impl Span<'_> {
    /// Adds the events to each live view. One that cannot take them fails, so none is ever left short, unless
    /// the layer is stopping.
    pub fn add_to<'a>(&self, views: impl Iterator<Item = &'a mut ViewState>) {
        let Updater { storage, memory, stop } = self.updater;
        let moved = |(stream, partition, end)| (self.from.offset(stream, partition) < end).then_some(stream);
        let is_affected = |kept: &Kept| {
            kept.compiled.is_live()
                && self.to.iter().filter_map(moved).any(|stream| kept.compiled.reads(stream))
        };
        let (mut states, mut others) = (Vec::new(), Vec::new());
        for state in views {
            // The views share one read, which a stream with a gap must not spoil for the others.
            let mut streams = state
                .kept
                .iter()
                .filter(|kept| is_affected(kept))
                .flat_map(|kept| kept.compiled.inputs.keys());
            if let Some(gap) = streams.find_map(|&stream| storage.log.check(self.manifest, stream).err()) {
                state.kept = Err(gap);
            }
            if state.kept.as_ref().is_ok_and(is_affected) { states.push(state) } else { others.push(state) }
        }
        let compiled =
            states.iter().flat_map(|state| &state.kept).map(|kept| kept.compiled.clone()).collect_vec();
        let affected = states.len();
        states.append(&mut others);

        let scan = Scan::new(storage, self.manifest, compiled.iter().map(Arc::as_ref), self.from, self.to);
        let read = scan.and_then(|scan| {
            let compact_bytes = if scan.events() > LONG_CATCH_UP { usize::MAX } else { self.compact_bytes };
            for batch in scan.micro_batches().take_while(|_| !stop.is_cancelled()) {
                let (events, count) = batch?;
                let update = |state: &mut &mut ViewState| apply(state, &events, compact_bytes);
                if count * affected < SHARED_UPDATE {
                    states[..affected].iter_mut().for_each(update);
                } else {
                    states[..affected].par_iter_mut().with_max_len(1).for_each(update);
                }
                Trail::limit(states.iter_mut().flat_map(|state| &mut state.kept).map(|kept| &mut kept.trail));
                memory.enforce(&storage.run_files, &mut states);
            }
            Ok(())
        });
        if let Err(error) = read {
            tracing::error!("events could not be read: {error}");
            states[..affected].iter_mut().for_each(|state| state.kept = Err(error.clone()));
        }
    }
}

fn apply(state: &mut ViewState, events: &Events, compact_bytes: usize) {
    if let Ok(kept) = &mut state.kept
        && let Err(error) = update::apply(kept, events, compact_bytes)
    {
        tracing::warn!("view {} has failed: {error}", kept.compiled.view.name);
        state.kept = Err(error);
    }
}
