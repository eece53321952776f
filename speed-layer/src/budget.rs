//! Asking for an incremental run when the deltas have grown too large, or would take too long to replay.

use std::time::Duration;

use dovetail_storage::Storage;
use dovetail_storage::jobs::{Job, JobState, Run, Task, Trigger};
use dovetail_storage::snapshot::Snapshot;
use tokio::time::Instant;

/// A restart replays the events after the cuts, at a few million a second.
const MOST_REPLAYED_EVENTS: u64 = 20_000_000;
const RECHECK_PAUSE: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(15);

pub struct Budget {
    memory_bytes: usize,
    /// When to look again, while the deltas are over budget.
    recheck: Option<Instant>,
}

impl Budget {
    pub fn new(memory_bytes: usize) -> Self {
        Self { memory_bytes, recheck: None }
    }

    pub fn check(&mut self, storage: &Storage, snapshot: &Snapshot) {
        let (mut memory, mut has_spilled, mut replayed) = (0, false, 0);
        for state in snapshot.views.values() {
            if let Some(kept) = state.kept.as_ref().ok().filter(|kept| kept.compiled.is_live()) {
                memory += kept.memory();
                has_spilled |= kept.has_spilled();
                replayed = replayed.max(
                    snapshot.position.only(|stream| kept.compiled.reads(stream)).since(&state.batch.cut),
                );
            }
        }
        // Early enough for the run to land before anything spills.
        let is_over = has_spilled || memory > self.memory_bytes / 4 * 3 || replayed > MOST_REPLAYED_EVENTS;
        let is_standby = storage.deltas.is_standby();
        self.recheck = is_over.then(|| Instant::now() + RECHECK_PAUSE);
        let is_pending = |job: Job| {
            let since_end = job.finished_at.and_then(|end| (chrono::Utc::now() - end).to_std().ok());
            // Until its drift is known, the deltas from before a run are still in memory.
            let is_comparing = !is_standby && matches!(&job.task, Task::Run(run) if !run.reconciled);
            !job.is_finished()
                || job.manifest.is_some_and(|number| number > snapshot.manifest.number || is_comparing)
                || job.state == JobState::Failed && since_end.is_none_or(|since| since < PAUSE_AFTER_FAILURE)
        };
        let is_for_budget = |job: &Job| matches!(&job.task, Task::Run(run) if run.trigger == Trigger::Budget);
        if is_over
            && !storage.jobs.newest(is_for_budget).is_some_and(is_pending)
            && let Err(error) = storage.jobs.submit(Task::Run(Run::new(Trigger::Budget, true)))
        {
            tracing::error!("the deltas are over budget, and no run could be requested: {error}");
        }
    }

    pub fn is_over(&self) -> bool {
        self.recheck.is_some()
    }

    /// When the budget should be checked again, though no event has come.
    pub fn alarm(&self) -> Option<Instant> {
        self.recheck
    }
}
