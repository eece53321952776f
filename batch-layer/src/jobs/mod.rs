//! Claiming jobs, and recording how they end.

mod backfill;
mod erase;
mod expire;
mod forget;
mod load;
mod rewrite;
mod run;
mod threads;
mod work;

use std::sync::Arc;
use std::time::Duration;

use dovetail_query::Engine;
use dovetail_query::update::isolated;
use dovetail_shared_logic::{Error, Result};
use dovetail_storage::Storage;
use dovetail_storage::jobs::{Job, JobState, Task};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use work::Work;

use crate::archive::Archiver;
use crate::cluster::Cluster;

const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Worker {
    pub storage: Storage,
    pub engine: Arc<Engine>,
    pub archiver: Arc<Archiver>,
    pub memory_bytes: usize,
    /// The threads of each job, or `None` for one on each core.
    pub threads: Option<usize>,
    #[cfg_attr(not(feature = "ballista"), expect(dead_code))]
    pub cluster: Option<Cluster>,
    pub stop: CancellationToken,
}

/// How a job that committed has ended.
struct Landing {
    manifest: u64,
    /// Set if only a part of the job landed.
    error: Option<Error>,
}

impl Worker {
    /// Does the `wanted` jobs one at a time, until the layer stops.
    pub async fn run(&self, wanted: impl Fn(&Job) -> bool + Copy + Send + 'static) {
        let mut changes = self.storage.jobs.subscribe();
        while !self.stop.is_cancelled() {
            changes.mark_unchanged();
            let (worker, runtime) = (self.clone(), Handle::current());
            let turn = tokio::task::spawn_blocking(move || worker.take_one(wanted, runtime)).await;
            match turn.unwrap_or_else(|panic| Err(Error::internal(panic.to_string()))) {
                Ok(true) => {}
                Ok(false) => _ = self.stop.run_until_cancelled(changes.changed()).await,
                Err(error) => {
                    tracing::error!("a job is held up until storage works again: {error}");
                    self.stop.run_until_cancelled(tokio::time::sleep(RETRY_PAUSE)).await;
                }
            }
        }
    }

    /// Says whether there was a job.
    pub fn take_one(&self, wanted: impl Fn(&Job) -> bool, runtime: Handle) -> Result<bool> {
        // On a shared store, that is done with each renewal of the batch lease.
        if self.storage.peers.is_none() {
            self.storage.jobs.settle_orphans(&self.storage.manifests)?;
        }
        let Some(job) = self.storage.jobs.claim(wanted)? else { return Ok(false) };
        let recorded = self.carry_out(&job, runtime);
        self.storage.jobs.release(&job.id);
        recorded.map(|()| true)
    }

    /// A job that is left running here is settled later, by whether the manifest has its commit.
    fn carry_out(&self, job: &Job, runtime: Handle) -> Result<()> {
        // Another process may have sent the job along with definitions that have yet to arrive here.
        self.storage.manifests.refresh()?;
        let outcome = threads::run(&job.task, self.threads, |plans| {
            let work = Work::new(self, job.id.clone(), runtime, plans.clone());
            isolated(|| match &job.task {
                Task::Run(task) => run::run(&work, task),
                Task::Backfill(task) => backfill::run(&work, task),
                Task::Erase(task) => erase::run(&work, task),
                Task::Load(task) => load::run(&work, task),
            })
        });
        let (manifest, error) = match outcome {
            Ok(landing) => (Some(landing.manifest), landing.error),
            Err(_) if self.stop.is_cancelled() => return Ok(()),
            Err(error) if self.may_have_landed(job, &error) => return Err(error),
            Err(error) => (None, Some(error)),
        };
        match &error {
            Some(error) => tracing::warn!("job {} failed: {error}", job.id),
            None => tracing::debug!("job {} landed", job.id),
        }
        self.storage.jobs.update_claimed(&job.id, |job| {
            job.state = if error.is_some() { JobState::Failed } else { JobState::Landed };
            if manifest.is_some() {
                job.progress.done = job.progress.total;
            }
            (job.manifest, job.error) = (manifest, error.clone());
        })?;
        Ok(())
    }

    /// A job is called failed only when it is sure to have changed nothing.
    fn may_have_landed(&self, job: &Job, error: &Error) -> bool {
        let commit = self.storage.jobs.get(&job.id).and_then(|job| job.commit);
        error.is_in_doubt || commit.is_some_and(|commit| self.storage.manifests.latest().has_commit(&commit))
    }
}
