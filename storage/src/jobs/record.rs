//! What a job record holds.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use dovetail_formats::{EventLimits, Format, OnError, Reject};
use dovetail_shared_logic::Error;
use dovetail_shared_logic::catalog::{StreamId, ViewId};
use dovetail_shared_logic::change::Change;
use serde::{Deserialize, Serialize};

use crate::job_id::JobId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    Queued,
    Running,
    Landed,
    Failed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub done: u64,
    pub total: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub state: JobState,
    pub task: Task,
    pub created_at: DateTime<Utc>,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
    pub error: Option<Error>,
    pub progress: Progress,
    /// Asks the worker to stop.
    pub cancelled: bool,
    /// Names the current attempt. A worker with another claim has lost the job, and may not land it.
    #[serde(default)]
    pub claim: Option<String>,
    /// The id of the writer that is to land the job. It is stored before the commit, so that a restart can
    /// tell from the manifest whether the job landed.
    pub commit: Option<String>,
    /// The number of the manifest that it landed in.
    pub manifest: Option<u64>,
}

impl Job {
    pub fn is_finished(&self) -> bool {
        matches!(self.state, JobState::Landed | JobState::Failed)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    Run(Run),
    Backfill(Backfill),
    Erase(Erase),
    Load(Load),
}

/// A batch run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub incremental: bool,
    /// The views to compute, if not all.
    pub only: Option<Vec<String>>,
    pub trigger: Trigger,
    pub views: Vec<ViewReport>,
    /// Whether the speed layer has taken up the landing and recorded any drift.
    pub reconciled: bool,
    /// How many events of each stream it has removed for their age.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub expired: BTreeMap<String, u64>,
}

impl Run {
    /// A run of all views.
    pub fn new(trigger: Trigger, incremental: bool) -> Self {
        Self {
            incremental,
            only: None,
            trigger,
            views: Vec::new(),
            reconciled: false,
            expired: BTreeMap::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Trigger {
    Request,
    Schedule,
    /// The deltas outgrew their budget.
    Budget,
    /// A batch view could not be read.
    Repair,
}

/// How one view fared in a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ViewReport {
    pub name: String,
    pub id: ViewId,
    pub rows: u64,
    /// False if the run only extended the batch view, or failed on it. Older records do not say.
    #[serde(default)]
    pub recomputed: Option<bool>,
    /// The time that it took, summed over all threads, without the reading of events that views share.
    #[serde(default)]
    pub seconds: Option<f64>,
    /// `None` if the served view was not compared with a recomputation, and no wrong row came to light otherwise.
    pub drifted_rows: Option<u64>,
    pub drift_samples: Vec<serde_json::Value>,
    pub error: Option<String>,
}

/// A change of definitions that waits until its views are computed, and any events rewritten.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Backfill {
    pub change: Change,
    pub events_per_second: Option<u64>,
}

/// A `DELETE FROM`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Erase {
    /// For a view, it is `system.rejects`, which also holds something of every stream.
    pub stream: StreamId,
    /// Set if it is a view's expired history that is erased.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub view: Option<ViewId>,
    /// `None` erases every event. It may name a person, so clean-up replaces it once the job has ended.
    pub predicate: Option<String>,
    pub deleted: u64,
    /// The log's arrival clock just before the commit.
    #[serde(default)]
    pub arrival: Option<i64>,
    /// Whether clean-up has removed what records and replies may have quoted of the events.
    #[serde(default)]
    pub purged: bool,
}

impl Erase {
    pub fn new(stream: StreamId, predicate: Option<String>) -> Self {
        Self { stream, view: None, predicate, deleted: 0, arrival: None, purged: false }
    }
}

/// A file that goes straight to the master dataset.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Load {
    pub stream: StreamId,
    pub stream_name: String,
    /// The definition of the table that it fills, which lands with it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub table: Option<Change>,
    /// The idempotency key.
    pub key: Option<String>,
    pub format: Format,
    pub on_error: OnError,
    /// Those of the server that took the file.
    #[serde(default)]
    pub limits: EventLimits,
    /// The store's path, under `uploads/`, of the body as it was sent.
    pub upload: String,
    pub accepted: u64,
    pub rejected: u64,
    /// The first hundred.
    pub rejects: Vec<Reject>,
}
