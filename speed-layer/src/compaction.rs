//! Merging the large tiers of deltas beside the updates, one at a time.
//!
//! A job works on its own copy of a lane's states. So a merge starts, and its result is put in place, only while
//! no job has taken the view.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use dovetail_query::Priority;
use dovetail_query::update::isolated;
use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::ViewId;
use dovetail_shared_logic::state::Run;
use dovetail_storage::deltas::Compaction;
use dovetail_storage::snapshot::Snapshot;
use tokio::time::Instant;

use crate::pools::apart;
use crate::spill::MemoryLimit;

/// After this long without events, deltas are merged further than updates need, for the sake of queries.
const QUIET: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Compactions {
    is_queried: bool,
    is_running: bool,
    /// Those whose view is taken.
    finished: Vec<Merged>,
    last_events: Option<Instant>,
    /// Whether the deltas have changed since they last had nothing left to merge.
    has_changed: bool,
}

pub struct Merge {
    compaction: Compaction,
    priority: Priority,
}

pub struct Merged {
    compaction: Compaction,
    output: Result<Arc<dyn Run>>,
}

impl Compactions {
    pub fn new(is_queried: bool) -> Self {
        Self { is_queried, ..Self::default() }
    }

    pub fn note_events(&mut self) {
        self.last_events = self.is_queried.then(Instant::now);
    }

    /// Starts on the tier with the most runs, unless a merge is under way. Call it after each change.
    pub fn due(
        &mut self,
        served: &Snapshot,
        taken: &BTreeSet<ViewId>,
        memory: &MemoryLimit,
    ) -> Option<Merge> {
        self.has_changed = true;
        if self.is_running {
            return None;
        }
        let compaction = Compaction::due(served.views.iter().filter(|(view, _)| !taken.contains(view)))?;
        self.is_running = true;
        // While the deltas are small, merging can give way to updates and queries.
        Some(Merge { compaction, priority: Priority::low_unless(memory.held() >= memory.bytes / 4) })
    }

    /// When to call [`Self::idle`].
    pub fn alarm(&self) -> Option<Instant> {
        self.last_events.filter(|_| self.has_changed && !self.is_running).map(|time| time + QUIET)
    }

    /// Starts on a merge that is not due, if it has been quiet.
    pub fn idle(&mut self, served: &Snapshot, taken: &BTreeSet<ViewId>) -> Option<Merge> {
        self.alarm().filter(|&time| time <= Instant::now())?;
        self.has_changed = false;
        let compaction = Compaction::idle(served.views.iter().filter(|(view, _)| !taken.contains(view)))?;
        self.is_running = true;
        Some(Merge { compaction, priority: Priority::Low })
    }

    pub fn finish(&mut self, merged: Merged) {
        self.is_running = false;
        self.finished.push(merged);
    }

    /// Puts in place what has been merged of the views that are not `taken`.
    pub fn apply(&mut self, served: &mut Snapshot, taken: &BTreeSet<ViewId>) {
        for merged in self.finished.extract_if(.., |merged| !taken.contains(&merged.compaction.view)) {
            merged.compaction.apply(merged.output, served);
        }
    }
}

impl Merge {
    pub fn run(self) -> Merged {
        let output = apart("merge", self.priority, Some(1), || isolated(|| self.compaction.merge()));
        Merged { compaction: self.compaction, output }
    }
}
