//! Jobs as clients see them: asking for a batch run, waiting for a job, and the records in replies.

use std::collections::BTreeMap;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use dovetail_shared_logic::{Error, Result};
use dovetail_storage::jobs::{Job, JobId, JobState, Progress, Run, Task, Trigger};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::host::names::find_materialized;
use crate::host::position::ReplyPosition;
use crate::host::{Host, blocking};
use crate::writes::ingest::Rejected;

#[derive(Clone, Debug, Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RunRequest {
    pub incremental: bool,
    /// The views to compute. All, if there is no list.
    pub views: Option<Vec<String>>,
    /// Whether to return only once queries read the new batch views.
    pub wait: bool,
}

/// The kinds of job that have routes of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum JobKind {
    Run,
    Backfill,
    Load,
}

impl JobKind {
    pub(crate) fn holds(self, job: &Job) -> bool {
        matches!(
            (self, &job.task),
            (Self::Run, Task::Run(_)) | (Self::Backfill, Task::Backfill(_)) | (Self::Load, Task::Load(_))
        )
    }

    fn name(self) -> &'static str {
        match self {
            Self::Run => "batch run",
            Self::Backfill => "backfill",
            Self::Load => "load",
        }
    }
}

pub struct Jobs {
    pub(crate) host: Arc<Host>,
}

impl Jobs {
    pub async fn start_run(self: &Arc<Self>, request: RunRequest) -> Result<Job> {
        let catalog = self.host.catalog()?;
        let resolve = |name: &String| Ok(find_materialized(&catalog, name)?.name.clone());
        let only = request.views.map(|names| names.iter().map(resolve).collect::<Result<_>>()).transpose()?;
        let task = Task::Run(Run { only, ..Run::new(Trigger::Request, request.incremental) });
        let job = blocking(self, |this| this.host.storage.jobs.submit(task)).await?;
        if request.wait { self.finished(&job.id).await } else { Ok(job) }
    }

    pub(crate) async fn get(self: &Arc<Self>, kind: JobKind, id: &str) -> Result<Job> {
        // Another replica may have just handed out the id, or reported the job's end.
        if self.host.storage.jobs.get(&JobId(id.to_owned())).is_none_or(|job| !job.is_finished()) {
            blocking(self, |this| this.host.storage.jobs.refresh()).await?;
        }
        let job = self.host.storage.jobs.get(&JobId(id.to_owned())).filter(|job| kind.holds(job));
        job.ok_or_else(|| Error::not_found(format!("there is no {} {id:?}", kind.name())))
    }

    /// Waits until the job has ended, queries see what it landed, and a run has its drift report.
    pub(crate) async fn finished(&self, id: &JobId) -> Result<Job> {
        let settled = |job: &Job| match &job.task {
            Task::Run(run) if job.manifest.is_some() => job.is_finished() && run.reconciled,
            _ => job.is_finished(),
        };
        let job = self.host.until_stopped(self.host.storage.jobs.wait(id, settled)).await;
        let job =
            job.map_err(|error| error.within(format!("job {id} is recorded, but waiting for it ended")))?;
        if let Some(number) = job.manifest {
            self.host.reach_manifest(number).await?;
        }
        Ok(job)
    }

    /// Waits until queries see what the job landed. A job that failed gives its error.
    pub async fn landed(&self, id: &JobId) -> Result<(Job, ReplyPosition)> {
        let job = self.finished(id).await.map_err(Error::in_doubt)?;
        if job.state == JobState::Failed {
            return Err(job.error.unwrap_or_else(|| Error::internal(format!("job {id} failed"))));
        }
        Ok((job, ReplyPosition::of(&*self.host.snapshot()?)))
    }

    /// Stops a backfill, and returns once it has ended. The definitions stay as they were.
    pub(crate) async fn cancel_backfill(self: &Arc<Self>, id: &str) -> Result<Job> {
        let id = self.get(JobKind::Backfill, id).await?.id;
        let cancel = |job: &mut Job| {
            job.cancelled |= !job.is_finished();
            // No worker would look at a queued job until those before it are done.
            if job.state == JobState::Queued {
                job.state = JobState::Failed;
                job.error = Some(Error::conflict("the backfill was cancelled"));
            }
        };
        let job = blocking(self, move |this| this.host.storage.jobs.update(&id, cancel)).await?;
        let job = self.finished(&job.id).await?;
        if job.state == JobState::Landed {
            return Err(Error::conflict("the backfill has landed already; replace or drop the view instead"));
        }
        Ok(job)
    }
}

/// A job in a reply.
#[derive(Serialize, ToSchema)]
pub(crate) struct Record {
    #[schema(value_type = String)]
    id: JobId,
    /// `queued`, `running`, `landed` or `failed`.
    #[schema(value_type = String)]
    state: JobState,
    created_at: DateTime<Utc>,
    started_at: Option<DateTime<Utc>>,
    finished_at: Option<DateTime<Utc>>,
    error: Option<String>,
    /// `done` and `total`.
    #[schema(value_type = HashMap<String, u64>)]
    progress: Progress,
    #[serde(flatten)]
    details: Details,
}

/// What only one kind of job has.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Details {
    Run {
        incremental: bool,
        #[schema(value_type = String)]
        trigger: Trigger,
        views: Vec<ViewRecord>,
        /// For each stream, how many events it has removed for their age.
        expired: BTreeMap<String, u64>,
    },
    Backfill {
        views: Vec<String>,
        backfill_rate: Option<u64>,
        cancelled: bool,
    },
    Load {
        stream: String,
        key: Option<String>,
        accepted: u64,
        rejected: u64,
        rejects: Vec<Rejected>,
        line: Option<u64>,
        column: Option<String>,
    },
    Erase {
        deleted: u64,
    },
}

/// How one view fared in a run.
#[derive(Serialize, ToSchema)]
struct ViewRecord {
    name: String,
    rows: u64,
    /// False if the run only extended the view, or failed on it.
    recomputed: Option<bool>,
    /// The time that it took, summed over all threads.
    seconds: Option<f64>,
    drifted_rows: Option<u64>,
    drift_samples: Vec<Value>,
    error: Option<String>,
}

impl From<Job> for Record {
    fn from(job: Job) -> Self {
        let details = match &job.task {
            Task::Run(run) => {
                let views = run.views.iter().map(|view| ViewRecord {
                    name: view.name.clone(),
                    rows: view.rows,
                    recomputed: view.recomputed,
                    seconds: view.seconds,
                    drifted_rows: view.drifted_rows,
                    drift_samples: view.drift_samples.clone(),
                    error: view.error.clone(),
                });
                Details::Run {
                    incremental: run.incremental,
                    trigger: run.trigger,
                    views: views.collect(),
                    expired: if job.manifest.is_some() { run.expired.clone() } else { BTreeMap::new() },
                }
            }
            Task::Backfill(backfill) => Details::Backfill {
                views: backfill.change.backfills().iter().map(|view| view.name.clone()).collect(),
                backfill_rate: backfill.events_per_second,
                cancelled: job.cancelled,
            },
            Task::Load(load) => Details::Load {
                stream: load.stream_name.clone(),
                key: load.key.clone(),
                accepted: load.accepted,
                rejected: load.rejected,
                rejects: load.rejects.iter().map(Rejected::from).collect(),
                line: job.error.as_ref().and_then(|error| error.line),
                column: job.error.as_ref().and_then(|error| error.column.clone()),
            },
            Task::Erase(erase) => Details::Erase { deleted: erase.deleted },
        };
        // To its sender, a load runs from the first byte of the upload.
        let is_waiting_load = JobKind::Load.holds(&job) && job.state == JobState::Queued;
        Self {
            id: job.id,
            state: if is_waiting_load { JobState::Running } else { job.state },
            created_at: job.created_at,
            started_at: job.started_at,
            finished_at: job.finished_at,
            error: job.error.map(|error| error.message),
            progress: job.progress,
            details,
        }
    }
}
