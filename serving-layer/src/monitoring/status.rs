//! The state of the streams, the views and the batch layer, for `/v1/status` and the metrics.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use dovetail_shared_logic::catalog::{Mode, Stream, rejects};
use dovetail_shared_logic::{Position, Result};
use dovetail_storage::jobs::{Job, JobId, Progress, Task};
use dovetail_storage::log::Log;
use dovetail_storage::manifest::Manifest;
use dovetail_storage::snapshot::Snapshot;
use serde::Serialize;
use utoipa::ToSchema;

use crate::host::Host;
use crate::host::backlog::backlogs;
use crate::host::connectors::{SinkStatus, SourceStatus};
use crate::host::position::ReplyPosition;
use crate::monitoring::problems::Problem;
use crate::monitoring::workers::{self, WorkerStatus};
use crate::writes::jobs::{JobKind, Record};
use std::sync::Arc;

#[derive(Serialize, ToSchema)]
pub(crate) struct Status {
    position: ReplyPosition,
    pub(crate) streams: Vec<StreamStatus>,
    pub(crate) views: Vec<ViewStatus>,
    pub(crate) sources: Vec<SourceStatus>,
    pub(crate) sinks: Vec<SinkStatus>,
    /// The speed workers whose deltas are served. Empty without Redis.
    workers: Vec<WorkerStatus>,
    batch: BatchStatus,
    backends: Backends,
    /// What needs a person.
    pub(crate) problems: Vec<Problem>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct StreamStatus {
    pub(crate) name: String,
    /// Those in the master dataset, and those only in the log.
    pub(crate) events: u64,
    pub(crate) archived_events: u64,
    /// Those that its retention has removed.
    expired_events: u64,
    /// `stream` or `table`.
    kind: &'static str,
    /// Those that are durable but not yet visible.
    pub(crate) lag_events: u64,
    /// Its Kafka topic, if the log is Kafka.
    topic: Option<String>,
    /// Why it has stopped.
    pub(crate) error: Option<String>,
    /// The lag of all the streams of its lane.
    #[serde(skip)]
    pub(crate) backlog: u64,
}

#[derive(Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum ViewCondition {
    Live,
    Recovering,
    Failed,
    Backfilling,
}

impl ViewCondition {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Live => "live",
            Self::Recovering => "recovering",
            Self::Failed => "failed",
            Self::Backfilling => "backfilling",
        }
    }
}

#[derive(Serialize, ToSchema)]
pub(crate) struct ViewStatus {
    pub(crate) name: String,
    /// `lambda`, `kappa` or `batch`.
    #[schema(value_type = Option<String>)]
    mode: Option<Mode>,
    pub(super) state: ViewCondition,
    pub(crate) batch_rows: u64,
    pub(crate) speed_rows: u64,
    /// From the last run that has a figure for the view.
    pub(crate) drifted_rows: Option<u64>,
    pub(crate) error: Option<String>,
    /// The backfill that is computing a new definition, and how far it is.
    #[schema(value_type = Option<String>)]
    backfill: Option<JobId>,
    #[schema(value_type = Option<HashMap<String, u64>>)]
    progress: Option<Progress>,
}

#[derive(Serialize, ToSchema)]
struct BatchStatus {
    schedule: String,
    next_run: Option<DateTime<Utc>>,
    last_run: Option<Record>,
}

#[derive(Serialize, ToSchema)]
struct Backends {
    log: &'static str,
    store: &'static str,
    deltas: &'static str,
    engine: &'static str,
}

pub(crate) struct Monitor {
    pub(crate) host: Arc<Host>,
}

impl Monitor {
    pub(crate) async fn status(&self) -> Result<Status> {
        let connectors = self.host.connectors().await?;
        // In this order, each is at least as new as the one before.
        let snapshot = self.host.snapshot()?;
        let manifest = self.host.storage.manifests.latest();
        let log_end = self.host.storage.log.end().borrow().clone();
        let (log, jobs) = (&*self.host.storage.log, self.host.storage.jobs.list());
        let streams = manifest.catalog.streams.values();
        let lag = |id| log.count(&snapshot.position, &log_end.only(|other| other == id));
        let backlog = backlogs(&snapshot.manifest.catalog, lag);
        let status = |stream: &Arc<Stream>| StreamStatus {
            backlog: backlog(stream.id),
            ..stream_status(log, stream, &manifest, &log_end, &snapshot)
        };
        let streams: Vec<_> = streams.map(status).collect();
        let views = view_statuses(log, &snapshot, &jobs);
        let last_run = jobs.iter().rfind(|job| JobKind::Run.holds(job) && job.is_finished());
        Ok(Status {
            position: ReplyPosition::of(&snapshot),
            problems: self.problems(&streams, &views, &connectors, &jobs),
            sources: connectors.sources,
            sinks: connectors.sinks,
            streams,
            views,
            workers: self.host.storage.deltas.pieces().iter().map(workers::status).collect(),
            batch: BatchStatus {
                schedule: self.host.options.schedule.clone(),
                next_run: (self.host.options.run_after)(Utc::now()),
                last_run: last_run.cloned().map(Record::from),
            },
            backends: Backends {
                log: self.host.storage.log.name(),
                store: self.host.storage.store.name(),
                deltas: self.host.storage.deltas.name(),
                engine: self.host.options.batch_engine,
            },
        })
    }

    /// The rows of `system.rejects`, wherever their events came from.
    pub(crate) fn stored_rejects(&self) -> Result<u64> {
        let (snapshot, manifest) = (self.host.snapshot()?, self.host.storage.manifests.latest());
        let log_end = self.host.storage.log.end().borrow().clone();
        Ok(stream_status(&*self.host.storage.log, rejects(), &manifest, &log_end, &snapshot).events)
    }
}

fn stream_status(
    log: &dyn Log,
    stream: &Stream,
    manifest: &Manifest,
    log_end: &Position,
    snapshot: &Snapshot,
) -> StreamStatus {
    let end = log_end.only(|id| id == stream.id);
    let archived_events = manifest.archives.get(&stream.id).map_or(0, |archive| archive.files.rows());
    StreamStatus {
        name: stream.name.clone(),
        events: archived_events + log.count(&manifest.archived(), &end),
        archived_events,
        expired_events: manifest.expired(stream.id).events,
        kind: stream.kind(),
        lag_events: log.count(&snapshot.position, &end),
        topic: manifest.topic(stream.id).map(|topic| topic.name.clone()),
        error: log
            .check(manifest, stream.id)
            .err()
            .or_else(|| log.delay(stream.id))
            .map(|error| error.message),
        backlog: 0,
    }
}

pub(super) fn view_statuses(log: &dyn Log, snapshot: &Snapshot, jobs: &[Job]) -> Vec<ViewStatus> {
    let blank = |name: &str, mode| ViewStatus {
        name: name.to_owned(),
        mode,
        state: ViewCondition::Live,
        batch_rows: 0,
        speed_rows: 0,
        drifted_rows: None,
        error: None,
        backfill: None,
        progress: None,
    };
    let reports = jobs.iter().flat_map(|job| match &job.task {
        Task::Run(run) => run.views.as_slice(),
        _ => &[],
    });
    // Jobs are listed oldest first, so the newest report stays.
    let drift: BTreeMap<_, _> =
        reports.filter_map(|report| Some((report.id, report.drifted_rows?))).collect();
    let mut views = BTreeMap::new();
    for view in snapshot.manifest.catalog.materialized() {
        let mut status =
            ViewStatus { drifted_rows: drift.get(&view.id).copied(), ..blank(&view.name, view.mode) };
        if let Some(state) = snapshot.views.get(&view.id) {
            (status.batch_rows, status.speed_rows) = (state.batch_rows(), state.speed_rows());
            if state.is_recovering() {
                status.state = ViewCondition::Recovering;
            } else if let Some(error) = state.failure().or_else(|| snapshot.check_streams(log, view).err()) {
                (status.state, status.error) = (ViewCondition::Failed, Some(error.message));
            }
        }
        views.insert(view.name.clone(), status);
    }
    for job in jobs.iter().rev().filter(|job| !job.is_finished()) {
        let Task::Backfill(backfill) = &job.task else { continue };
        for view in backfill.change.backfills() {
            let status = views.entry(view.name.clone()).or_insert_with(|| blank(&view.name, view.mode));
            status.state = ViewCondition::Backfilling;
            (status.backfill, status.progress) = (Some(job.id.clone()), Some(job.progress));
        }
    }
    views.into_values().collect()
}
