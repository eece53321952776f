//! Job records: how one layer asks the batch layer for work, and learns the outcome.
//!
//! Each job is one document, `jobs/<id>.json`, and goes from queued through running to landed or failed.
//! The manifest, not the record, decides whether work has landed: a job that a crash interrupted, or whose
//! commit is in doubt, is settled by looking for its commit there.
//!
//! Reads come from memory. On a shared store, a change applies to the stored record and replaces only the
//! version that it read, so the changes of different processes never undo each other.

mod claims;
mod record;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use chrono::Utc;
use claims::{Claim, settle};
use dovetail_shared_logic::catalog::StreamId;
use dovetail_shared_logic::{Error, Result};
use itertools::Itertools;
use parking_lot::{Mutex, RwLock};
pub use record::{Backfill, Erase, Job, JobState, Load, Progress, Run, Task, Trigger, ViewReport};
use tokio::sync::watch;

use crate::bell::Bell;
pub use crate::job_id::JobId;
use crate::manifest::Manifest;
use crate::store::{Store, Version, document};

pub const FOLDER: &str = "jobs";
const ATTEMPTS: usize = 100;
const PARALLEL_READS: usize = 16;

/// On a shared store, the versions of the records in memory.
type Versions = HashMap<JobId, Version>;

pub struct Jobs {
    store: Arc<dyn Store>,
    /// Set if other processes use the store too.
    bell: Option<Bell>,
    jobs: RwLock<BTreeMap<JobId, Job>>,
    /// Durable changes take turns under a lock of their own, so that readers never wait for the disk.
    turn: Mutex<Versions>,
    /// The jobs that workers of this process are doing. It is locked before `jobs`.
    claims: Mutex<HashMap<JobId, Claim>>,
    /// The jobs whose stored records are behind, for want of storage.
    unstored: Mutex<BTreeSet<JobId>>,
    changes: watch::Sender<()>,
}

impl Jobs {
    /// For the only process on `store`, to which any running job is one that a crash interrupted.
    pub fn open(store: Arc<dyn Store>, manifest: &Manifest) -> Result<Self> {
        let jobs = Self::new(store, None);
        for path in jobs.store.list(FOLDER)?.iter().filter(|path| path.ends_with(".json")) {
            let Some(mut job) = document::read::<Job>(&*jobs.store, path)? else { continue };
            let mut changed = settle(&mut job, manifest);
            // The deltas that a landing would be compared with were lost with the process.
            if job.is_finished()
                && let Task::Run(run) = &mut job.task
            {
                changed |= !std::mem::replace(&mut run.reconciled, true);
            }
            // Stored soon, because the manifest lists a commit only for a while. But a full disk must not keep
            // the server from starting.
            if changed && document::write(&*jobs.store, path, &job).is_err() {
                jobs.unstored.lock().insert(job.id.clone());
            }
            jobs.remember(job);
        }
        Ok(jobs)
    }

    pub(crate) fn open_shared(store: Arc<dyn Store>, bell: Bell) -> Result<Self> {
        let jobs = Self::new(store, Some(bell));
        jobs.refresh()?;
        Ok(jobs)
    }

    fn new(store: Arc<dyn Store>, bell: Option<Bell>) -> Self {
        let changes = watch::Sender::new(());
        Self {
            store,
            bell,
            jobs: RwLock::default(),
            turn: Mutex::default(),
            claims: Mutex::default(),
            unstored: Mutex::default(),
            changes,
        }
    }

    /// Takes up every change that other processes have made. They arrive by themselves, but a moment later.
    pub fn refresh(&self) -> Result<()> {
        if self.bell.is_none() {
            return Ok(());
        }
        let mut versions = self.turn.lock();
        let listed = self.store.list_versioned(FOLDER)?;
        let stored: Versions =
            listed.into_iter().filter_map(|(path, version)| Some((id_in(&path)?, version))).collect();
        self.jobs.write().retain(|id, _| stored.contains_key(id));
        versions.retain(|id, _| stored.contains_key(id));
        // Oldest first, so that no worker takes a job out of turn.
        let changed = stored.keys().filter(|&id| versions.get(id) != stored.get(id)).sorted().collect_vec();
        for ids in changed.chunks(PARALLEL_READS) {
            let read = std::thread::scope(|scope| {
                let readers = ids.iter().map(|id| scope.spawn(|| self.read(id))).collect_vec();
                readers.into_iter().map(|reader| reader.join()).collect_vec()
            });
            for read in read {
                if let Some((job, version)) =
                    read.map_err(|_| Error::internal("reading a job panicked"))??
                {
                    versions.insert(job.id.clone(), version);
                    self.remember(job);
                }
            }
        }
        Ok(())
    }

    /// Queues `task` durably.
    pub fn submit(&self, task: Task) -> Result<Job> {
        let _turn = self.turn.lock();
        let job = Job {
            id: JobId::fresh(),
            state: JobState::Queued,
            task,
            created_at: Utc::now(),
            started_at: None,
            finished_at: None,
            error: None,
            progress: Progress::default(),
            cancelled: false,
            claim: None,
            commit: None,
            manifest: None,
        };
        if let Some(bell) = &self.bell {
            // Only if absent: a write that is sent again must not queue a job that has been taken meanwhile.
            let created = self.store.put_new(&path(&job.id), &document::encode(&job)?);
            bell.ring();
            created?;
            self.remember(job.clone());
            return Ok(job);
        }
        let saved = self.save(&job);
        if saved.as_ref().is_err_and(|error| error.is_in_doubt) {
            // The record may be in place, and the next start would do the job. The error allows for that.
            self.store.delete(&path(&job.id)).ok();
        }
        saved.map(|()| job)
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

    /// The load into `stream` that has this idempotency key, unless it failed: a failed job has changed nothing.
    pub fn with_key(&self, stream: StreamId, key: Option<&str>) -> Option<Job> {
        let has_key = |load: &Load| key.is_some() && load.stream == stream && load.key.as_deref() == key;
        self.newest(|job| {
            job.state != JobState::Failed && matches!(&job.task, Task::Load(load) if has_key(load))
        })
    }

    /// Changes a record durably, and sets `finished_at` if the change finishes the job. `change` runs again
    /// if another process changes the record first.
    pub fn update(&self, id: &JobId, mut change: impl FnMut(&mut Job)) -> Result<Job> {
        self.change(&mut self.turn.lock(), id, |job| {
            change(job);
            Ok(true)
        })
    }

    /// Signals every change but the progress of this process's own workers.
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
    /// Then stores the records that are behind.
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
        self.store_unstored()
    }

    /// `edit` says whether there is anything to store.
    fn change(
        &self,
        versions: &mut Versions,
        id: &JobId,
        mut edit: impl FnMut(&mut Job) -> Result<bool>,
    ) -> Result<Job> {
        let mut edit = |job: &mut Job| {
            let edited = edit(job)?;
            if job.is_finished() {
                job.finished_at.get_or_insert_with(Utc::now);
            }
            Ok::<_, Error>(edited)
        };
        let Some(bell) = &self.bell else {
            let mut job = self.get(id).ok_or_else(|| unknown(id))?;
            if edit(&mut job)? {
                self.save(&job)?;
            }
            return Ok(job);
        };
        for _ in 0..ATTEMPTS {
            let (mut job, mut version) = self.read(id)?.ok_or_else(|| unknown(id))?;
            if edit(&mut job)? {
                let Some(new) = self.store.replace(&path(id), &document::encode(&job)?, &version)? else {
                    continue;
                };
                version = new;
                bell.ring();
            }
            versions.insert(id.clone(), version);
            self.remember(job.clone());
            return Ok(job);
        }
        Err(Error::unavailable(format!("other processes keep changing job {id}; try again")))
    }

    /// Writes a record on a store that is not shared.
    fn save(&self, job: &Job) -> Result<()> {
        let stored = document::write(&*self.store, &path(&job.id), job);
        if stored.is_ok() {
            self.remember(job.clone());
            // What still cannot be stored stays listed.
            self.store_unstored().ok();
        } else if job.is_finished() {
            self.end_in_memory(job.clone());
        }
        stored
    }

    /// A job that has ended must not look busy because the disk is full. If it landed, a restart learns that
    /// from the manifest. If not, a restart would do it after all, so its record is deleted, which takes no space.
    fn end_in_memory(&self, mut job: Job) {
        if job.manifest.is_none() && self.store.delete(&path(&job.id)).is_err() {
            let doubt =
                |error| Error::internal(format!("the job may or may not be done at the next start: {error}"));
            job.error = job.error.map(doubt);
        }
        self.unstored.lock().insert(job.id.clone());
        self.remember(job);
    }

    fn store_unstored(&self) -> Result<()> {
        let mut unstored = self.unstored.lock();
        while let Some(id) = unstored.first() {
            self.get(id).map_or(Ok(()), |job| document::write(&*self.store, &path(id), &job))?;
            unstored.pop_first();
        }
        Ok(())
    }

    fn read(&self, id: &JobId) -> Result<Option<(Job, Version)>> {
        let path = path(id);
        let Some((bytes, version)) = self.store.get_versioned(&path)? else { return Ok(None) };
        Ok(Some((document::decode(&path, &bytes)?, version)))
    }

    fn remember(&self, mut job: Job) {
        let claims = self.claims.lock();
        if let Some(claim) = claims.get(&job.id).filter(|claim| claim.holds(&job)) {
            job.progress = claim.progress;
        }
        self.jobs.write().insert(job.id.clone(), job);
        self.changes.send_replace(());
    }
}

pub(crate) fn path(id: &JobId) -> String {
    format!("{FOLDER}/{id}.json")
}

fn id_in(path: &str) -> Option<JobId> {
    Some(JobId(path.strip_prefix(FOLDER)?.strip_prefix('/')?.strip_suffix(".json")?.to_owned()))
}

fn unknown(id: &JobId) -> Error {
    Error::not_found(format!("there is no job {id}; the records of old jobs are deleted"))
}
