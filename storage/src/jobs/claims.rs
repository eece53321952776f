//! Claims: which worker has a job, and what becomes of the job when that worker is gone.
//!
//! A job lands at most once. Its worker stores the id of its writer under its claim, and only then commits.
//! Whoever takes the job away revokes that writer, and only then looks for the commit.

use chrono::Utc;
use dovetail_shared_logic::{Error, Result};
use itertools::Itertools;
use uuid::Uuid;

use super::{Job, JobId, JobState, Jobs, Progress};
use crate::manifest::{Manifest, Manifests};

#[derive(Clone)]
pub(super) struct Claim {
    id: String,
    pub progress: Progress,
    /// The progress that other processes can see.
    stored: Progress,
}

impl Claim {
    pub fn holds(&self, job: &Job) -> bool {
        job.state == JobState::Running && job.claim.as_ref() == Some(&self.id)
    }
}

impl Jobs {
    /// Marks the oldest queued job that `wanted` accepts as running. It is the caller's until [`Self::release`].
    pub fn claim(&self, wanted: impl Fn(&Job) -> bool) -> Result<Option<Job>> {
        let mut versions = self.turn.lock();
        let claim = Claim {
            id: Uuid::new_v4().to_string(),
            progress: Progress::default(),
            stored: Progress::default(),
        };
        loop {
            let Some(id) = self.oldest_claimable(&wanted) else { return Ok(None) };
            let job = self.change(&mut versions, &id, |job| {
                let is_queued = job.state == JobState::Queued;
                if is_queued {
                    (job.state, job.started_at) = (JobState::Running, Some(Utc::now()));
                    job.claim = Some(claim.id.clone());
                }
                Ok(is_queued)
            })?;
            if claim.holds(&job) {
                self.claims.lock().insert(id, claim);
                return Ok(Some(job));
            }
        }
    }

    /// A job that was taken from a worker here waits for that worker to let go.
    fn oldest_claimable(&self, wanted: impl Fn(&Job) -> bool) -> Option<JobId> {
        let (claims, jobs) = (self.claims.lock(), self.jobs.read());
        let is_free = |job: &Job| job.state == JobState::Queued && !claims.contains_key(&job.id);
        jobs.values().find(|job| is_free(job) && wanted(job)).map(|job| job.id.clone())
    }

    /// Ends a claim. If its job is still running, that is now an orphan.
    pub fn release(&self, id: &JobId) {
        self.claims.lock().remove(id);
    }

    /// As [`Self::update`], but refused if the job has been taken from this process.
    pub fn update_claimed(&self, id: &JobId, mut change: impl FnMut(&mut Job)) -> Result<Job> {
        self.change(&mut self.turn.lock(), id, |job| {
            job.progress = self.own_claim(job).ok_or_else(|| taken(id))?.progress;
            change(job);
            Ok(true)
        })
    }

    /// Notes progress, in memory only.
    pub fn report(&self, id: &JobId, progress: Progress) {
        if let Some(claim) = self.claims.lock().get_mut(id) {
            claim.progress = progress;
            if let Some(job) = self.jobs.write().get_mut(id).filter(|job| claim.holds(job)) {
                job.progress = progress;
            }
        }
    }

    /// Lets other processes see the progress that has been reported.
    pub(crate) fn store_progress(&self) -> Result<()> {
        let is_new =
            |claim: &mut Claim| std::mem::replace(&mut claim.stored, claim.progress) != claim.progress;
        let ids = self
            .claims
            .lock()
            .iter_mut()
            .filter_map(|(id, claim)| is_new(claim).then(|| id.clone()))
            .collect_vec();
        for id in ids {
            self.change(&mut self.turn.lock(), &id, |job| {
                Ok(self.own_claim(job).map(|claim| job.progress = claim.progress).is_some())
            })?;
        }
        Ok(())
    }

    /// Settles the running jobs that no worker of this process has. Only the active batch process may.
    pub fn settle_orphans(&self, manifests: &Manifests) -> Result<()> {
        let mut versions = self.turn.lock();
        let is_running = |job: &&Job| job.state == JobState::Running;
        let running = self.jobs.read().values().filter(is_running).cloned().collect_vec();
        for orphan in running.iter().filter(|job| self.own_claim(job).is_none()) {
            self.change(&mut versions, &orphan.id, |job| {
                if self.own_claim(job).is_some() {
                    return Ok(false);
                }
                let manifest = manifests.revoke(|writer| job.commit.as_ref() == Some(writer))?;
                Ok(settle(job, &manifest))
            })?;
        }
        Ok(())
    }

    fn own_claim(&self, job: &Job) -> Option<Claim> {
        self.claims.lock().get(&job.id).filter(|claim| claim.holds(job)).cloned()
    }
}

/// Lands a running job whose worker can no longer commit, or queues it again. Says whether it was running.
pub(super) fn settle(job: &mut Job, manifest: &Manifest) -> bool {
    if job.state != JobState::Running {
        return false;
    }
    if job.commit.as_ref().is_some_and(|commit| manifest.has_commit(commit)) {
        (job.state, job.finished_at) = (JobState::Landed, Some(Utc::now()));
        (job.manifest, job.progress.done) = (Some(manifest.number), job.progress.total);
    } else {
        (job.state, job.started_at) = (JobState::Queued, None);
        (job.claim, job.commit, job.progress) = (None, None, Progress::default());
    }
    true
}

fn taken(id: &JobId) -> Error {
    Error::unavailable(format!("job {id} has passed to another batch process"))
}
