//! Job records: how one layer asks the batch layer for work, and learns the outcome.
//!
//! Each job is one document, `jobs/<id>.json`, and goes from queued through running to landed or failed.
//! The manifest, not the record, decides whether work has landed: opening settles each job that a crash
//! interrupted by looking for its commit there.

mod record;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use chrono::Utc;
use dovetail_shared_logic::{Error, Result};
use parking_lot::{Mutex, RwLock};
pub use record::{Backfill, Erase, Job, JobId, JobState, Load, Progress, Run, Task, Trigger, ViewReport};
use tokio::sync::watch;

use crate::manifest::Manifest;
use crate::store::{Store, document};

const FOLDER: &str = "jobs";

pub struct Jobs {
    store: Arc<dyn Store>,
    jobs: RwLock<BTreeMap<JobId, Job>>,
    /// Durable changes take turns under a lock of their own, so that readers never wait for the disk.
    turn: Mutex<()>,
    changes: watch::Sender<()>,
}

impl Jobs {
    pub fn open(store: Arc<dyn Store>, manifest: &Manifest) -> Result<Self> {
        let mut jobs = BTreeMap::new();
        for path in store.list(FOLDER)?.iter().filter(|path| path.ends_with(".json")) {
            let Some(mut job) = document::read::<Job>(&*store, path)? else { continue };
            // Stored at once, because the manifest lists a commit only for a while.
            if settle(&mut job, manifest) {
                document::write(&*store, path, &job)?;
            }
            jobs.insert(job.id.clone(), job);
        }
        Ok(Self { store, jobs: RwLock::new(jobs), turn: Mutex::new(()), changes: watch::Sender::new(()) })
    }

    /// Queues `task` durably.
    pub fn submit(&self, task: Task) -> Result<Job> {
        let _turn = self.turn.lock();
        self.save(Job {
            id: JobId::fresh(),
            state: JobState::Queued,
            task,
            created_at: Utc::now(),
            started_at: None,
            finished_at: None,
            error: None,
            progress: Progress::default(),
            cancelled: false,
            commit: None,
            manifest: None,
        })
    }

    pub fn get(&self, id: &JobId) -> Option<Job> {
        self.jobs.read().get(id).cloned()
    }

    /// All jobs, oldest first.
    pub fn list(&self) -> Vec<Job> {
        self.jobs.read().values().cloned().collect()
    }

    /// The newest job that `wanted` accepts.
    pub fn newest(&self, wanted: impl Fn(&Job) -> bool) -> Option<Job> {
        self.jobs.read().values().rfind(|job| wanted(job)).cloned()
    }

    /// Marks the oldest queued job that `wanted` accepts as running.
    pub fn claim(&self, wanted: impl Fn(&Job) -> bool) -> Result<Option<Job>> {
        let _turn = self.turn.lock();
        let job = self.jobs.read().values().find(|job| job.state == JobState::Queued && wanted(job)).cloned();
        job.map(|job| self.save(Job { state: JobState::Running, started_at: Some(Utc::now()), ..job }))
            .transpose()
    }

    /// Changes a record durably, and sets `finished_at` if the change finishes the job.
    pub fn update(&self, id: &JobId, change: impl FnOnce(&mut Job)) -> Result<Job> {
        let _turn = self.turn.lock();
        let mut job = self.get(id).ok_or_else(|| unknown(id))?;
        change(&mut job);
        if job.is_finished() {
            job.finished_at.get_or_insert_with(Utc::now);
        }
        self.save(job)
    }

    /// Notes progress, in memory only.
    pub fn report(&self, id: &JobId, progress: Progress) {
        if let Some(job) = self.jobs.write().get_mut(id) {
            job.progress = progress;
        }
    }

    /// Signals every change but progress.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Returns the job once `ready` accepts it.
    pub async fn wait(&self, id: &JobId, ready: impl Fn(&Job) -> bool) -> Result<Job> {
        let mut changes = self.subscribe();
        loop {
            let job = self.get(id).ok_or_else(|| unknown(id))?;
            if ready(&job) {
                return Ok(job);
            }
            changes.changed().await.map_err(|_| Error::unavailable("the server is stopping"))?;
        }
    }

    /// Deletes the records of finished jobs, but for the newest `keep` of each kind and those still `needed`.
    pub fn prune(&self, keep: usize, needed: impl Fn(&Job) -> bool) -> Result<()> {
        let _turn = self.turn.lock();
        let mut seen = HashMap::new();
        let mut is_old = |job: &Job| {
            let count = seen.entry(std::mem::discriminant(&job.task)).or_insert(0);
            *count += 1;
            *count > keep
        };
        let old: Vec<JobId> = (self.jobs.read().values().rev())
            .filter(|job| job.is_finished() && is_old(job) && !needed(job))
            .map(|job| job.id.clone())
            .collect();
        for id in old {
            self.store.delete(&path(&id))?;
            self.jobs.write().remove(&id);
        }
        Ok(())
    }

    fn save(&self, job: Job) -> Result<Job> {
        let stored = document::write(&*self.store, &path(&job.id), &job);
        // A job that has ended must not look busy because the disk is full. A restart settles its record.
        if stored.is_ok() || job.is_finished() {
            self.jobs.write().insert(job.id.clone(), job.clone());
            self.changes.send_replace(());
        }
        stored.map(|()| job)
    }
}

/// Brings a record from before a restart up to date, and says whether that changed it.
fn settle(job: &mut Job, manifest: &Manifest) -> bool {
    let mut changed = job.state == JobState::Running;
    if changed {
        if job.commit.as_ref().is_some_and(|commit| manifest.commits.contains(commit)) {
            (job.state, job.finished_at) = (JobState::Landed, Some(Utc::now()));
            (job.manifest, job.progress.done) = (Some(manifest.number), job.progress.total);
        } else {
            (job.state, job.started_at) = (JobState::Queued, None);
            (job.commit, job.progress) = (None, Progress::default());
        }
    }
    // The deltas that a landing would be compared with were lost with the process.
    if job.is_finished()
        && let Task::Run(run) = &mut job.task
    {
        changed |= !std::mem::replace(&mut run.reconciled, true);
    }
    changed
}

fn path(id: &JobId) -> String {
    format!("{FOLDER}/{id}.json")
}

fn unknown(id: &JobId) -> Error {
    Error::not_found(format!("there is no job {id}; the records of old jobs are deleted"))
}
