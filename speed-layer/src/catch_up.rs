//! Moving views from one position to a later one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dovetail_query::update::{self, Scan};
use dovetail_shared_logic::catalog::View;
use dovetail_shared_logic::view::{Events, Room};
use dovetail_shared_logic::{Error, Position, Result};
use dovetail_storage::Storage;
use dovetail_storage::Trail;
use dovetail_storage::deltas::INLINE_COMPACTION_BYTES;
use dovetail_storage::manifest::Manifest;
use dovetail_storage::snapshot::{Kept, States, ViewState};
use itertools::Itertools;
use rayon::prelude::*;
use tokio_util::sync::CancellationToken;

use crate::spill::MemoryLimit;

/// Past this many events, a catch-up merges every tier as it goes, or it would leave too many runs. It also
/// reads its next events during each update.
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
    pub stop: CancellationToken,
    /// How long a catch-up goes on with a view that is being dropped.
    pub drop_grace: Duration,
}

impl Updater {
    /// Fails if the work on `view` that began at `started` must end. A view that is replaced keeps its name, and is
    /// served until the switch.
    fn check(&self, view: &View, started: Instant) -> Result<()> {
        if self.stop.is_cancelled() {
            return Err(Error::unavailable("the server is stopping"));
        }
        let is_dropped = || {
            let catalog = &self.storage.manifests.latest().catalog;
            !catalog.views.contains_key(&view.name)
                && catalog.materialized().all(|renamed| renamed.id != view.id)
        };
        if started.elapsed() > self.drop_grace && is_dropped() {
            return Err(Error::not_found("it is being dropped"));
        }
        Ok(())
    }
}

/// States that stand at one position, and read their events through one manifest.
#[derive(Clone)]
pub struct Cohort {
    pub manifest: Arc<Manifest>,
    /// How many switches will have taken place when its states are served.
    pub generation: u64,
    pub memory: Arc<MemoryLimit>,
    pub position: Position,
    pub views: States,
}

impl Cohort {
    /// Adds the events up to `to` to each live view. One that cannot take them all fails, so none is left short.
    pub fn advance(&mut self, updater: &Updater, to: &Position, compact_bytes: usize) {
        let (storage, started) = (&updater.storage, Instant::now());
        let Self { manifest, memory, position, views, .. } = self;
        let from = std::mem::replace(position, position.latest(to));
        let moved = |(stream, partition, end)| (from.offset(stream, partition) < end).then_some(stream);
        let is_affected = |kept: &Kept| {
            kept.compiled.is_live() && to.iter().filter_map(moved).any(|stream| kept.compiled.reads(stream))
        };
        for state in views.values_mut() {
            // The views share one read, which a stream with a gap must not spoil for the others.
            let mut streams = state
                .kept
                .iter()
                .filter(|kept| is_affected(kept))
                .flat_map(|kept| kept.compiled.inputs.keys());
            if let Some(gap) = streams.find_map(|&stream| storage.log.check(manifest, stream).err()) {
                state.kept = Err(gap);
            }
        }
        let compiled = affected(views, is_affected).flat_map(|state| &state.kept);
        let compiled = compiled.map(|kept| kept.compiled.clone()).collect_vec();

        let scan = Scan::new(storage, manifest, compiled.iter().map(Arc::as_ref), &from, to);
        let read = scan.and_then(|scan| {
            let is_long = scan.events() > LONG_CATCH_UP;
            let compact = if is_long { usize::MAX } else { compact_bytes };
            let mut batches = scan.micro_batches();
            let mut next = batches.next();
            while let Some((events, count)) = next.transpose()? {
                let states = affected(views, is_affected).collect_vec();
                if states.is_empty() {
                    break;
                }
                let at_once = states.len().min(rayon::current_num_threads()).max(2);
                let bytes = Bytes { room: memory.bytes / 2 / at_once, compact };
                let update = |state| apply(updater, state, &events, bytes, started);
                let update_all = || match states.len() {
                    many @ 2.. if count * many >= SHARED_UPDATE => {
                        states.into_par_iter().with_max_len(1).for_each(update);
                    }
                    _ => states.into_iter().for_each(update),
                };
                next = if is_long {
                    rayon::join(update_all, || batches.next()).1
                } else {
                    update_all();
                    drop(events);
                    batches.next()
                };
                Trail::limit(trails(views));
                memory.enforce(&storage.run_files, views);
            }
            Ok(())
        });
        if let Err(error) = read {
            tracing::error!("events could not be read: {error}");
            affected(views, is_affected).for_each(|state| state.kept = Err(error.clone()));
        }
    }
}

pub fn trails(views: &mut States) -> impl Iterator<Item = &mut Trail> {
    views.values_mut().flat_map(|state| &mut state.kept).map(|kept| &mut kept.trail)
}

fn affected(views: &mut States, test: impl Fn(&Kept) -> bool) -> impl Iterator<Item = &mut ViewState> {
    views.values_mut().filter(move |state| state.kept.as_ref().is_ok_and(&test))
}

/// What one view's update may collect in memory, and the size of the tiers that it merges itself.
#[derive(Clone, Copy)]
struct Bytes {
    room: usize,
    compact: usize,
}

fn apply(updater: &Updater, state: &mut ViewState, events: &Events, bytes: Bytes, started: Instant) {
    let Ok(kept) = &mut state.kept else { return };
    let view = kept.compiled.view.clone();
    let check = || updater.check(&view, started);
    let room = Room { bytes: bytes.room, files: &*updater.storage.run_files, check: &check };
    if let Err(error) = check().and_then(|()| update::apply(kept, events, room, bytes.compact)) {
        if check().is_ok() {
            tracing::warn!("view {} has failed: {error}", view.name);
        }
        state.kept = Err(error);
    }
}
