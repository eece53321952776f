//! Keeping deltas within their memory, however far the batch layer lags.
//!
//! The views of a lane may hold what the others leave, and always their share. With a limit of 100 for four views,
//! a lane of one view has a budget of 90 while the others hold 10, and of 25 once they hold 75 or more.
//!
//! Spilling is part of an update. So while the disk is the bottleneck, the backlog grows and writers are refused.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dovetail_query::update::isolated;
use dovetail_shared_logic::catalog::ViewId;
use dovetail_storage::runs::RunFiles;
use dovetail_storage::snapshot::{Kept, States, ViewState};
use itertools::Itertools;
use parking_lot::Mutex;
use rayon::prelude::*;

/// Trying at every update would keep a nearly full disk full.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(15);

pub struct MemoryLimit {
    pub bytes: usize,
    /// What each view's delta held when it was last measured, also in the midst of a job.
    held: Mutex<BTreeMap<ViewId, usize>>,
    /// When a spill last failed, under this limit or one beside it.
    failure: Arc<Mutex<Option<Instant>>>,
}

impl MemoryLimit {
    pub fn new(bytes: usize) -> Self {
        Self { bytes, held: Mutex::default(), failure: Arc::default() }
    }

    /// The limit of the new deltas of a handoff: half of the memory that their run has just left.
    pub fn beside(&self, views: impl Iterator<Item = ViewId>) -> Self {
        let held = Mutex::new(views.map(|view| (view, 0)).collect());
        Self { bytes: self.bytes / 2, held, failure: self.failure.clone() }
    }

    /// Makes `served` the views that share the limit. Those that a job has `taken` are left for it to measure.
    pub fn measure(&self, served: &States, taken: &BTreeSet<ViewId>) {
        let mut held = self.held.lock();
        held.retain(|id, _| served.contains_key(id));
        for (&id, state) in served {
            let bytes = held.entry(id).or_default();
            if !taken.contains(&id) {
                *bytes = state.memory();
            }
        }
    }

    pub fn held(&self) -> usize {
        self.held.lock().values().sum()
    }

    /// Whether `views` hold more than their budget, and spilling is not paused.
    pub fn must_spill(&self, views: &BTreeSet<ViewId>) -> bool {
        let (held, budget) = self.held_and_budget(views.iter());
        held > budget && !self.is_paused()
    }

    fn held_and_budget<'a>(&self, views: impl ExactSizeIterator<Item = &'a ViewId>) -> (usize, usize) {
        let all = self.held.lock();
        let share = self.bytes / all.len().max(views.len()).max(1) * views.len();
        let held: usize = views.filter_map(|view| all.get(view)).sum();
        let others = all.values().sum::<usize>() - held;
        (held, share.max(self.bytes.saturating_sub(others)))
    }

    fn is_paused(&self) -> bool {
        self.failure.lock().is_some_and(|time| time.elapsed() < PAUSE_AFTER_FAILURE)
    }

    /// If the deltas hold more than their budget, moves the largest to files until a quarter of it is free.
    pub fn enforce(&self, files: &RunFiles, views: &mut States) {
        self.note(views);
        let (_, budget) = self.held_and_budget(views.keys());
        let mut held: usize = views.values().map(ViewState::memory).sum();
        if held <= budget || self.is_paused() {
            return;
        }
        let kept = views.values_mut().flat_map(|state| &mut state.kept);
        let largest = kept.sorted_by_key(|kept| Reverse(kept.memory())).take_while(|kept| {
            let is_over = held > budget / 4 * 3;
            held -= kept.memory();
            is_over
        });
        let largest = largest.collect_vec();
        let spill = |kept: &mut Kept| isolated(|| kept.spill_all(files));
        if let Err(error) = largest.into_par_iter().with_max_len(1).try_for_each(spill) {
            *self.failure.lock() = Some(Instant::now());
            tracing::error!("deltas could not be spilled to the data folder, and stay in memory: {error}");
        }
        self.note(views);
    }

    fn note(&self, views: &States) {
        self.held.lock().extend(views.iter().map(|(&id, state)| (id, state.memory())));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lane_may_hold_what_the_others_leave_and_always_its_share() {
        let spills = |held: [usize; 4]| {
            let limit = MemoryLimit::new(100);
            limit.held.lock().extend((0..).map(ViewId).zip(held));
            [&[0][..], &[1, 2, 3]].map(|lane| limit.must_spill(&lane.iter().copied().map(ViewId).collect()))
        };
        assert_eq!(spills([90, 10, 0, 0]), [false, false]);
        assert_eq!(spills([90, 10, 1, 0]), [true, false]);
        assert_eq!(spills([25, 70, 5, 1]), [false, true]);
    }
}
