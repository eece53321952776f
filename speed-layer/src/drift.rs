//! Reconciliation: after each handoff, what was being served is compared with what the run computed.

use std::sync::Arc;
use std::time::Duration;

use dovetail_query::Priority;
use dovetail_query::compare::{Comparison, drift};
use dovetail_query::update::isolated;
use dovetail_shared_logic::Result;
use dovetail_storage::Storage;
use dovetail_storage::Trail;
use dovetail_storage::jobs::{Job, JobId, Run, Task, ViewReport};
use dovetail_storage::manifest::Manifest;
use dovetail_storage::snapshot::Snapshot;
use rayon::prelude::*;
use tokio::sync::mpsc;

use crate::pools::apart;

const RECHECK_PAUSE: Duration = Duration::from_secs(1);

/// The snapshots before and after a handoff, at one end of the log.
pub struct Landing {
    old: Option<Snapshot>,
    new: Snapshot,
    priority: Priority,
}

/// Only the leader records. A worker that takes the lead closes the records that the last one left open.
pub async fn reconcile(storage: Storage, mut landings: mpsc::UnboundedReceiver<Landing>) {
    let mut served = None;
    loop {
        let landing = match tokio::time::timeout(RECHECK_PAUSE, landings.recv()).await {
            Ok(Some(landing)) => Some(landing),
            Ok(None) => return,
            Err(_) => None,
        };
        served = landing.as_ref().map(|landing| landing.manifest().clone()).or(served);
        let Some(manifest) = served.clone().filter(|_| landing.is_some() || !storage.deltas.is_standby())
        else {
            continue;
        };
        let storage = storage.clone();
        let recording = tokio::task::spawn_blocking(move || record(&storage, &manifest, landing.as_ref()));
        if let Ok(Err(error)) = recording.await {
            tracing::error!("a run's drift could not be recorded: {error}");
        }
    }
}

/// Completes the records of the runs that `manifest` has taken up.
pub fn record(storage: &Storage, manifest: &Manifest, landing: Option<&Landing>) -> Result<()> {
    // A run's record names its commit before the commit is made, but another process may have written it.
    let has_landed = |landing: &Landing| {
        landing.old.as_ref().is_some_and(|old| old.manifest.batch_views != manifest.batch_views)
    };
    let is_running = |job: &Job| matches!(job.task, Task::Run(_)) && !job.is_finished();
    if landing.is_some_and(|landing| has_landed(landing) || storage.jobs.newest(is_running).is_some()) {
        storage.jobs.refresh()?;
    }
    let is_due = |job: &Job| {
        matches!(&job.task, Task::Run(run) if !run.reconciled)
            && (job.commit.as_ref().is_some_and(|commit| manifest.has_commit(commit))
                || job.manifest.is_some_and(|number| number <= manifest.number))
    };
    let mut seen = Vec::new();
    while let Some(Job { id, task: Task::Run(mut run), .. }) =
        storage.jobs.newest(|job| is_due(job) && !seen.contains(&job.id))
    {
        seen.push(id.clone());
        let joined = landing.and_then(|landing| landing.pool(storage, &id, &run));
        if storage.deltas.is_standby() {
            continue;
        }
        let landing = joined.as_ref().or(landing.filter(|landing| landing.new.share.is_whole()));
        let compared = landing.map(|landing| landing.compare_all(&run.views)).unwrap_or_default();
        for (report, found) in run.views.iter_mut().zip(compared) {
            // An extension shares its batch view with what was served. It can find drift, but cannot rule it out.
            let is_telling = |found: &Comparison| found.differing > 0 || report.recomputed != Some(false);
            if let Some(found) = found.filter(is_telling) {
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
        storage.jobs.update(&id, |job| job.task = Task::Run(run.clone()))?;
    }
    Ok(())
}

impl Landing {
    /// Landings queue while one is compared, so each holds only the state of views with a new batch view.
    pub fn new(old: Option<&Snapshot>, new: &Snapshot, priority: Priority) -> Self {
        let lighten = |snapshot: &Snapshot, other: Option<&Snapshot>| {
            let mut snapshot = snapshot.clone();
            for (id, state) in &mut snapshot.views {
                let other = other.and_then(|other| other.views.get(id));
                let is_compared = other.is_some_and(|other| other.batch != state.batch);
                if let Ok(kept) = &mut state.kept {
                    kept.trail = Trail::default();
                    kept.stacks.retain(|_| is_compared);
                }
            }
            snapshot
        };
        Self { old: old.map(|old| lighten(old, Some(new))), new: lighten(new, old), priority }
    }

    pub fn manifest(&self) -> &Arc<Manifest> {
        &self.new.manifest
    }

    /// Hands this worker's pieces in, and gives the leader those of all workers, joined. That is not worth it for a run
    /// that only extends batch views.
    fn pool(&self, storage: &Storage, id: &JobId, run: &Run) -> Option<Self> {
        run.views.iter().find(|report| report.recomputed != Some(false))?;
        let sides = self.old.as_ref().filter(|_| !self.new.share.is_whole()).map(|old| [old, &self.new]);
        let joined = storage.deltas.hand_in(id, sides).and_then(|()| match sides {
            Some(own) if !storage.deltas.is_standby() => storage.deltas.gather(id, own),
            _ => Ok(None),
        });
        let joined =
            joined.inspect_err(|error| tracing::warn!("run {id} could not be checked for drift: {error}"));
        let [old, new] = joined.ok()??;
        Some(Self { old: Some(old), new, priority: self.priority })
    }

    fn compare_all(&self, reports: &[ViewReport]) -> Vec<Option<Comparison>> {
        let compare = |report| self.compare(report);
        apart("drift", self.priority, None, || reports.par_iter().with_max_len(1).map(compare).collect())
    }

    /// `None` if the two states are not of the same events, or one of them has failed.
    fn compare(&self, report: &ViewReport) -> Option<Comparison> {
        let old = self.old.as_ref().filter(|_| report.error.is_none())?;
        let (before, after) = (old.views.get(&report.id)?, self.new.views.get(&report.id)?);
        let (served, recomputed) = (before.kept.as_ref().ok()?, after.kept.as_ref().ok()?);
        let is_same_history = |&stream| {
            let history = |snapshot: &Snapshot| {
                let erasures = snapshot.manifest.archives.get(&stream).map_or(0, |archive| archive.erasures);
                (erasures, snapshot.position.only(|other| other == stream))
            };
            history(old) == history(&self.new)
        };
        if !recomputed.compiled.is_live() || !recomputed.compiled.inputs.keys().all(is_same_history) {
            return None;
        }
        if before.batch == after.batch {
            // A run writes to fresh paths. So it has either written nothing, or landed in an earlier handoff.
            return after.batch.parts.iter().all(Vec::is_empty).then(Comparison::default);
        }
        isolated(|| drift(served, recomputed))
            .inspect_err(|error| {
                tracing::warn!("view {} could not be checked for drift: {error}", report.name)
            })
            .ok()
    }
}
