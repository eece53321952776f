//! Reconciliation: after each handoff, what was being served is compared with what the run computed.

use std::sync::Arc;

use dovetail_shared_logic::{Partition, Result};
use dovetail_storage::Storage;
use dovetail_storage::deltas::Snapshot;
use dovetail_storage::jobs::{Job, Task, ViewReport};
use dovetail_tables::compare::{Comparison, drift};
use dovetail_tables::update::isolated;
use tokio::sync::mpsc;

/// The snapshots before and after a handoff, at one end of the log.
pub struct Landing {
    pub old: Option<Arc<Snapshot>>,
    pub new: Arc<Snapshot>,
}

pub async fn reconcile(storage: Storage, mut landings: mpsc::UnboundedReceiver<Landing>) {
    while let Some(landing) = landings.recv().await {
        let storage = storage.clone();
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || landing.record(&storage)).await {
            tracing::error!("a run's drift could not be recorded: {error}");
        }
    }
}

impl Landing {
    /// Completes the records of the runs that the new snapshot has taken up.
    fn record(&self, storage: &Storage) -> Result<()> {
        let manifest = &self.new.manifest;
        let is_due = |job: &Job| {
            matches!(&job.task, Task::Run(run) if !run.reconciled)
                && (job.commit.as_ref().is_some_and(|commit| manifest.commits.contains(commit))
                    || job.manifest.is_some_and(|number| number <= manifest.number))
        };
        while let Some(Job { id, task: Task::Run(mut run), .. }) = storage.jobs.newest(is_due) {
            for report in run.views.iter_mut().filter(|report| report.error.is_none()) {
                if let Some(found) = self.compare(report) {
                    if found.differing > 0 {
                        tracing::warn!(
                            "{} rows of view {} had drifted, and are repaired",
                            found.differing,
                            report.name
                        );
                    }
                    (report.drifted_rows, report.drift_samples) = (Some(found.differing), found.samples);
                }
            }
            run.reconciled = true;
            storage.jobs.update(&id, |job| job.task = Task::Run(run))?;
        }
        Ok(())
    }

    /// `None` if the two states are not of the same events, or one of them has failed.
    fn compare(&self, report: &ViewReport) -> Option<Comparison> {
        let old = self.old.as_ref()?;
        let (before, after) = (old.views.get(&report.id)?, self.new.views.get(&report.id)?);
        let (served, recomputed) = (before.kept.as_ref().ok()?, after.kept.as_ref().ok()?);
        let is_same_history = |&stream| {
            let history = |snapshot: &Snapshot| {
                let erasures = snapshot.manifest.archives.get(&stream).map_or(0, |archive| archive.erasures);
                (erasures, snapshot.position.offset(stream, Partition::LOADS))
            };
            history(old) == history(&self.new)
        };
        if !recomputed.compiled.is_live() || !recomputed.compiled.inputs.keys().all(is_same_history) {
            return None;
        }
        if before.batch == after.batch {
            return Some(Comparison::default());
        }
        isolated(|| drift(served, recomputed))
            .inspect_err(|error| {
                tracing::warn!("view {} could not be checked for drift: {error}", report.name)
            })
            .ok()
    }
}
