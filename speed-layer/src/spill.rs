//! Keeping deltas within their memory, however far the batch layer lags.
//!
//! Spilling is part of an update. So while the disk is the bottleneck, the backlog grows and writers are refused.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dovetail_query::update::isolated;
use dovetail_storage::runs::RunFiles;
use dovetail_storage::snapshot::{Kept, ViewState};
use itertools::Itertools;
use parking_lot::Mutex;
use rayon::prelude::*;

/// Trying at every update would keep a nearly full disk full.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct MemoryLimit {
    pub bytes: usize,
    /// When a spill last failed, under this limit or one cloned from it.
    failure: Arc<Mutex<Option<Instant>>>,
}

pub fn held<'a>(states: impl IntoIterator<Item = &'a ViewState>) -> usize {
    states.into_iter().map(ViewState::memory).sum()
}

impl MemoryLimit {
    pub fn new(bytes: usize) -> Self {
        Self { bytes, failure: Arc::default() }
    }

    /// If the deltas hold more than the limit, moves the largest to files until a quarter of it is free.
    pub fn enforce(&self, files: &RunFiles, states: &mut [&mut ViewState]) {
        let mut held = held(states.iter().map(|state| &**state));
        if held <= self.bytes || self.failure.lock().is_some_and(|time| time.elapsed() < PAUSE_AFTER_FAILURE)
        {
            return;
        }
        let kept = states.iter_mut().flat_map(|state| &mut state.kept);
        let largest = kept.sorted_by_key(|kept| Reverse(kept.memory())).take_while(|kept| {
            let is_over = held > self.bytes / 4 * 3;
            held -= kept.memory();
            is_over
        });
        let spill = |kept: &mut Kept| {
            let parts = kept.stacks.iter().positions(|stack| stack.memory() > 0).collect_vec();
            isolated(|| parts.into_iter().try_for_each(|part| kept.spill(part, files)))
        };
        if let Err(error) = largest.collect_vec().into_par_iter().with_max_len(1).try_for_each(spill) {
            *self.failure.lock() = Some(Instant::now());
            tracing::error!("deltas could not be spilled to the data folder, and stay in memory: {error}");
        }
    }
}
