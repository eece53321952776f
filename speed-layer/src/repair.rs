//! A batch view that is damaged, or of another layout, is derived data: a run is requested to rebuild it.

use chrono::{TimeDelta, Utc};
use dovetail_shared_logic::catalog::View;
use dovetail_shared_logic::{Error, ErrorKind};
use dovetail_storage::Storage;
use dovetail_storage::jobs::{Job, Run, Task, Trigger};
use dovetail_storage::manifest::Manifest;
use dovetail_storage::snapshot::ViewState;

/// How long after a failed run the next is requested: if it lacked storage, and if it met any other fault.
const SHORT_PAUSE: TimeDelta = TimeDelta::seconds(15);
const LONG_PAUSE: TimeDelta = TimeDelta::minutes(10);

/// Whether a view is to be opened again: it lacked storage, it awaits its rebuilding, or a read has found damage.
pub fn is_due(storage: &Storage, state: &ViewState) -> bool {
    state.error().is_some_and(|error| matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Busy))
        || storage.run_files.damage.found_in(&state.batch).is_some()
}

/// Requests the run, unless one is under way or has just failed. Returns what queries are told meanwhile.
pub fn request(storage: &Storage, manifest: &Manifest, view: &View, damage: &Error) -> Error {
    let task = Run { only: Some(vec![view.name.clone()]), ..Run::new(Trigger::Repair, false) };
    let is_same = |job: &Job| matches!(&job.task, Task::Run(run) if run.trigger == task.trigger && run.only == task.only);
    let busy = |message: String| Error::new(ErrorKind::Busy, message);
    let rebuilding = busy("its batch view cannot be read, and is being rebuilt; try again shortly".into());
    match storage.jobs.newest(is_same) {
        Some(Job { error: Some(error), finished_at: Some(end), .. }) if Utc::now() < end + pause(&error) => {
            busy(format!("its batch view cannot be read, and rebuilding it has failed: {error}"))
        }
        Some(job) if !job.is_finished() || job.manifest > Some(manifest.number) => rebuilding,
        _ => match storage.jobs.submit(Task::Run(task)) {
            Ok(_) => {
                tracing::warn!("view {} will be rebuilt: {damage}", view.name);
                rebuilding
            }
            Err(error) => Error::unavailable(format!("its batch view cannot be read or rebuilt: {error}")),
        },
    }
}

fn pause(error: &Error) -> TimeDelta {
    if error.kind == ErrorKind::Unavailable { SHORT_PAUSE } else { LONG_PAUSE }
}
