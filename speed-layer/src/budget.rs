//! Asking for an incremental run when the deltas have grown too large, or would take too long to replay.

use std::time::Duration;

use dovetail_storage::Storage;
use dovetail_storage::deltas::Snapshot;
use dovetail_storage::jobs::{JobId, JobState, Run, Task, Trigger};
use tokio::time::Instant;

/// A restart replays the events after the cuts, at a few million a second.
const MOST_REPLAYED_EVENTS: u64 = 20_000_000;
const RECHECK_PAUSE: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(15);

pub struct Budget {
    memory_bytes: usize,
    /// The last run that was asked for.
    requested: Option<JobId>,
    /// When to look again, while the deltas are over budget.
    recheck: Option<Instant>,
}

impl Budget {
    pub fn new(memory_bytes: usize) -> Self {
        Self { memory_bytes, requested: None, recheck: None }
    }

    pub fn check(&mut self, storage: &Storage, snapshot: &Snapshot) {
        let (mut memory, mut replayed) = (0, 0);
        for state in snapshot.views.values() {
            if let Some(kept) = state.kept.as_ref().ok().filter(|kept| kept.compiled.is_live()) {
                memory += kept.memory();
                replayed = replayed.max(
                    snapshot.position.only(|stream| kept.compiled.reads(stream)).since(&state.batch.cut),
                );
            }
        }
        // A standby asks only if the leader has not, as when that has died while Redis is away.
        let slack = if storage.deltas.is_standby() { 2 } else { 1 };
        let is_over = memory / slack > self.memory_bytes || replayed / slack as u64 > MOST_REPLAYED_EVENTS;
        self.recheck = is_over.then(|| Instant::now() + RECHECK_PAUSE);
        let is_pending = |id| {
            storage.jobs.get(id).is_some_and(|job| {
                let since_end = job.finished_at.and_then(|end| (chrono::Utc::now() - end).to_std().ok());
                !job.is_finished()
                    || job.manifest.is_some_and(|number| number > snapshot.manifest.number)
                    || job.state == JobState::Failed
                        && since_end.is_none_or(|since| since < PAUSE_AFTER_FAILURE)
            })
        };
        if is_over && !self.requested.as_ref().is_some_and(is_pending) {
            match storage.jobs.submit(Task::Run(Run::new(Trigger::Budget, true))) {
                Ok(job) => self.requested = Some(job.id),
                Err(error) => {
                    tracing::error!("the deltas are over budget, and no run could be requested: {error}")
                }
            }
        }
    }

    /// Waits until the budget should be checked again, though no event has come.
    pub async fn retry(&self) {
        match self.recheck {
            Some(time) => tokio::time::sleep_until(time).await,
            None => std::future::pending().await,
        }
    }
}
