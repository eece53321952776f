//! The handoff: from the snapshot of one manifest to that of a newer one, at one position.
//!
//! The views that cannot keep their delta get new states, called *shadows*. These are built beside the lanes, up to
//! near the end of the log. From then on each job of a lane brings its shadows to the same offsets as its served
//! states. Once every shadow has been level, the switch only swaps states, and no lane waits for another:
//!
//! ```text
//! build       |-- b --|------- a -------|
//! lane {a}    |---- served ----|         |---- served, shadow ----|
//! lane {b}    |s| |s|  |s,s| |s,s|  |s,s|   |s,s|   |s,s|   |s,s| ^ switch
//! ```

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering};

use dovetail_query::Priority;
use dovetail_shared_logic::catalog::{Lane, Share, View, ViewId};
use dovetail_shared_logic::state::KeyRange;
use dovetail_shared_logic::{Partition, Position};
use dovetail_storage::Storage;
use dovetail_storage::manifest::Manifest;
use dovetail_storage::snapshot::Snapshot;
use rayon::prelude::*;

use crate::catch_up::{Cohort, Updater};
use crate::pools::apart;
use crate::repair;
use crate::replay::{self, Replay};

/// Shadows chase the log until they are this few events behind, or have tried this often. The rest is added while
/// their lane's writes wait.
const CLOSE_ENOUGH: u64 = 20_000;
const MOST_ROUNDS: usize = 8;

/// The views of `manifest` that cannot keep their delta from `current`: their batch view or their names are new, or a load
/// has landed on a stream that they read. So are those that are due for repair.
pub fn stale_views(storage: &Storage, current: &Snapshot, manifest: &Manifest) -> Vec<Arc<View>> {
    let (loads, earlier) = (manifest.archived(), current.manifest.archived());
    let is_loaded = |stream| {
        loads.offset(stream, Partition::LOADS) != earlier.offset(stream, Partition::LOADS)
            || manifest.restates(&current.manifest, stream)
    };
    let can_keep = |view: &View| {
        current.views.get(&view.id).is_some_and(|state| {
            let has_failed = state.kept.is_err() && !state.is_recovering();
            manifest.batch_views.get(&view.id) == Some(&state.batch)
                && !manifest.redefines(&current.manifest, view)
                && !repair::is_due(storage, state)
                && (has_failed || !manifest.catalog.followed_by(view).into_iter().any(is_loaded))
        })
    };
    manifest.catalog.materialized().filter(|view| !can_keep(view)).cloned().collect()
}

/// A handoff that is under way.
pub struct Handoff {
    /// Those that have been built. All of one lane stand at the same offsets.
    pub shadows: Cohort,
    /// The stale views whose shadow has yet to be level with its lane.
    awaited: BTreeSet<ViewId>,
}

impl Handoff {
    pub fn new(shadows: Cohort, stale: &[Arc<View>]) -> Self {
        Self { shadows, awaited: stale.iter().map(|view| view.id).collect() }
    }

    pub fn keep(&mut self, shadows: Cohort, is_level: bool) {
        self.awaited.retain(|view| !(is_level && shadows.views.contains_key(view)));
        self.shadows.position = self.shadows.position.latest(&shadows.position);
        self.shadows.views.extend(shadows.views);
    }

    /// Whether `lane` has shadows that only a job can make level.
    pub fn awaits(&self, lane: &Lane) -> bool {
        lane.views.iter().any(|view| self.awaited.contains(view) && self.shadows.views.contains_key(view))
    }

    pub fn is_level(&self) -> bool {
        self.awaited.is_empty()
    }
}

/// The building of a handoff's shadows.
pub struct Build {
    /// What the shadows have in common. It has no views.
    pub shadows: Cohort,
    pub share: Arc<Share>,
    pub lanes: Vec<Replay>,
    pub priority: Priority,
}

impl Build {
    /// Builds one lane's shadows at a time, and gives them to `deliver` before the log can leave them behind.
    pub fn run(&self, updater: &Updater, deliver: impl Fn(Cohort, &Lane)) {
        // The cache is about as large as this limit, and also holds the views that are still served.
        let cache_room = AtomicIsize::new((self.shadows.memory.bytes / 2).cast_signed());
        for replay in &self.lanes {
            let end = || {
                let end = updater.storage.log.end().borrow().clone();
                replay::position_at(&self.shadows.manifest, &self.share, &end)
                    .only(|stream| replay.lane.has(stream))
            };
            let mut shadows = apart("handoff", self.priority, None, || {
                let opened = replay.open(&updater.storage, &self.shadows.manifest);
                let mut shadows = Cohort { position: end(), ..self.shadows.clone() };
                let groups = replay::from_cuts(updater, opened, &shadows);
                shadows.views = groups.flat_map(|group| group.views).collect();
                if self.priority == Priority::Low {
                    warm(updater, &shadows, &cache_room);
                }
                chase(updater, &mut shadows, end, |behind, before| behind < before / 2);
                shadows
            });
            // What could not gain on the log at a low priority must, for the rest is added while writes wait.
            if end().since(&shadows.position) >= CLOSE_ENOUGH {
                apart("handoff", Priority::Normal, None, || chase(updater, &mut shadows, end, |_, _| true));
            }
            deliver(shadows, &replay.lane);
        }
    }
}

/// Reads the first results of the new batch views into the cache, or queries would all have to after the switch.
/// The check for drift then finds them there. An error is left to whoever needs the block.
fn warm(updater: &Updater, shadows: &Cohort, room: &AtomicIsize) {
    let kept = shadows.views.values().flat_map(|state| &state.kept);
    let parts = kept.flat_map(|kept| kept.compiled.parts.iter().zip(kept.batch_stacks()));
    let scans =
        parts.filter(|(part, _)| part.is_scanned()).flat_map(|(_, stack)| stack.scans(&KeyRange::default()));
    scans.collect::<Vec<_>>().into_par_iter().with_max_len(1).for_each(|mut blocks| {
        while room.load(Ordering::Relaxed) > 0
            && !updater.stop.is_cancelled()
            && let Some(Ok(block)) = blocks.next()
        {
            room.fetch_sub(block.memory().cast_signed(), Ordering::Relaxed);
        }
    });
}

/// Follows the log while `goes_on` accepts how far behind it is, given how far it was a round before.
fn chase(updater: &Updater, shadows: &mut Cohort, end: impl Fn() -> Position, goes_on: fn(u64, u64) -> bool) {
    let mut before = u64::MAX;
    for _ in 0..MOST_ROUNDS {
        let end = end();
        let behind = end.since(&shadows.position);
        if behind < CLOSE_ENOUGH || !goes_on(behind, std::mem::replace(&mut before, behind)) {
            break;
        }
        shadows.advance(updater, &end, usize::MAX);
    }
}
