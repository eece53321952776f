//! Moving views from one position to a later one.

use std::sync::Arc;

use dovetail_shared_logic::Position;
use dovetail_shared_logic::catalog::ViewId;
use dovetail_storage::Storage;
use dovetail_storage::deltas::{INLINE_COMPACTION_BYTES, Snapshot, ViewState};
use dovetail_storage::manifest::Manifest;
use dovetail_tables::update::{self, Scan};
use itertools::Itertools;
use rayon::prelude::*;
use tokio_util::sync::CancellationToken;

/// The position that a snapshot of `manifest` has when the log ends at `end`. Loads come with the manifest.
pub fn position_at(manifest: &Manifest, end: &Position) -> Position {
    end.only(|stream| manifest.catalog.stream(stream).is_some()).latest(&manifest.archived())
}

/// Brings a served snapshot to the log's `end`.
pub fn advance(storage: &Storage, snapshot: &mut Arc<Snapshot>, end: &Position, stop: &CancellationToken) {
    let to = position_at(&snapshot.manifest, end);
    if to != snapshot.position {
        let Snapshot { manifest, position, views } = Arc::make_mut(snapshot);
        views.values_mut().filter_map(|state| state.kept.as_mut().ok()).for_each(|kept| kept.trail.record());
        let span =
            Span { storage, manifest, from: position, to: &to, compact_bytes: INLINE_COMPACTION_BYTES, stop };
        span.add_to(views.iter_mut());
        *position = to;
    }
}

/// The events between two positions.
pub struct Span<'a> {
    pub storage: &'a Storage,
    pub manifest: &'a Arc<Manifest>,
    pub from: &'a Position,
    pub to: &'a Position,
    pub compact_bytes: usize,
    pub stop: &'a CancellationToken,
}

impl Span<'_> {
    /// Adds the events to each live view. One that cannot take them fails, so none is ever left short, unless
    /// the layer is stopping.
    pub fn add_to<'a>(&self, views: impl Iterator<Item = (&'a ViewId, &'a mut ViewState)>) {
        let is_affected = |state: &&mut ViewState| {
            let moved =
                |(stream, partition, end)| (self.from.offset(stream, partition) < end).then_some(stream);
            state.kept.as_ref().is_ok_and(|kept| {
                kept.compiled.is_live()
                    && self.to.iter().filter_map(moved).any(|stream| kept.compiled.reads(stream))
            })
        };
        let mut states = views.map(|(_, state)| state).filter(is_affected).collect_vec();
        // The views share one read, which a stream with a gap must not spoil for the others.
        states.retain_mut(|state| {
            let mut streams = state.kept.iter().flat_map(|kept| kept.compiled.inputs.keys());
            let gap = streams.find_map(|&stream| self.storage.log.check(self.manifest, stream).err());
            gap.map(|gap| state.kept = Err(gap)).is_none()
        });
        let compiled =
            states.iter().filter_map(|state| Some(state.kept.as_ref().ok()?.compiled.clone())).collect_vec();
        let read =
            Scan::new(self.storage, self.manifest, compiled.iter().map(Arc::as_ref), self.from, self.to)
                .and_then(|scan| {
                    for batch in scan.micro_batches().take_while(|_| !self.stop.is_cancelled()) {
                        let (events, count) = batch?;
                        // A long catch-up must not leave a run for each micro-batch.
                        let compact_bytes =
                            if scan.events() > 8 * count as u64 { usize::MAX } else { self.compact_bytes };
                        let update = |state: &mut &mut ViewState| {
                            if let Ok(kept) = &mut state.kept
                                && let Err(error) = update::apply(kept, &events, compact_bytes)
                            {
                                tracing::warn!("view {} has failed: {error}", kept.compiled.view.name);
                                state.kept = Err(error);
                            }
                        };
                        // Waking other threads takes longer than a small update.
                        if count < 256 {
                            states.iter_mut().for_each(update)
                        } else {
                            states.par_iter_mut().with_max_len(1).for_each(update)
                        }
                    }
                    Ok(())
                });
        if let Err(error) = read {
            tracing::error!("events could not be read: {error}");
            states.into_iter().for_each(|state| state.kept = Err(error.clone()));
        }
    }
}
