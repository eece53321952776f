//! What needs a person: the `problems` of the status, on which `dovetail status --check` fails.

use bytesize::ByteSize;
use chrono::{DateTime, SecondsFormat, Utc};
use dovetail_storage::jobs::{Job, JobState, Task};
use serde::Serialize;
use utoipa::ToSchema;

use super::status::Monitor;
use crate::host::connectors::{Connectors, SinkStatus, SourceStatus};
use crate::host::resources::Disk;
use crate::monitoring::status::{StreamStatus, ViewStatus};

/// A disk is short of space below both of these.
const LOW_DISK_PERCENT: u64 = 5;
const LOW_DISK_BYTES: u64 = 10 << 30;

#[derive(Serialize, ToSchema)]
pub(crate) struct Problem {
    /// Such as `view_failed` or `low_disk`.
    pub(crate) kind: &'static str,
    /// What is wrong, and what to do.
    message: String,
}

impl Problem {
    pub(crate) const KINDS: [&str; 9] = [
        "stream_stopped",
        "source_failing",
        "sink_failing",
        "view_failed",
        "drift",
        "run_failed",
        "run_overdue",
        "backlog",
        "low_disk",
    ];
}

impl Monitor {
    pub(crate) fn problems(
        &self,
        streams: &[StreamStatus],
        views: &[ViewStatus],
        connectors: &Connectors,
        jobs: &[Job],
    ) -> Vec<Problem> {
        let mut problems = Vec::new();
        let mut add = |kind, message| problems.push(Problem { kind, message });
        for StreamStatus { name, error, .. } in streams {
            if let Some(error) = error {
                add("stream_stopped", format!("the stream {name} has stopped: {error}"));
            }
        }
        for SourceStatus { stream, error, .. } in &connectors.sources {
            error.iter().for_each(|error| {
                add("source_failing", format!("the source of {stream} is failing: {error}"))
            });
        }
        for SinkStatus { name, error, .. } in &connectors.sinks {
            error
                .iter()
                .for_each(|error| add("sink_failing", format!("the sink {name} is failing: {error}")));
        }
        for ViewStatus { name, error, drifted_rows, .. } in views {
            if let Some(error) = error {
                add("view_failed", format!("the view {name} has failed: {error}"));
            }
            if let Some(rows @ 1..) = drifted_rows {
                let advice = format!(
                    "it repaired them, but check what was read from the view before, and then recompute it with \
                     `dovetail batch {name}`"
                );
                add("drift", format!("a run found {rows} wrong rows in the view {name}; {advice}"));
            }
        }
        let ended = |job: &&Job| matches!(job.task, Task::Run(_)) && job.is_finished();
        if let Some(run) = jobs.iter().rfind(ended).filter(|run| run.state == JobState::Failed) {
            let reason = run.error.as_ref().map_or("see its record", |error| &error.message);
            add("run_failed", format!("the last batch run failed: {reason}"));
        }
        if let Some(due) = self.overdue_run(jobs) {
            let due = due.to_rfc3339_opts(SecondsFormat::Secs, true);
            let advice = "check that a process has the batch role, or raise --batch-deadline";
            add("run_overdue", format!("the batch run that was due at {due} has not ended; {advice}"));
        }
        let behind = || streams.iter().filter(|stream| stream.backlog > self.host.options.limits.backlog);
        if let Some(lag) = behind().map(|stream| stream.backlog).max() {
            let names = behind().map(|stream| stream.name.as_str()).collect::<Vec<_>>().join(", ");
            add(
                "backlog",
                format!("the speed layer is {lag} events behind, so writers to {names} are refused"),
            );
        }
        if let Some(Disk { free_bytes, .. }) = Disk::of(&self.host.options.resources.folder).filter(is_low) {
            add("low_disk", format!("the data folder's disk has only {} free", ByteSize::b(free_bytes)));
        }
        problems
    }

    /// The first scheduled time since a run of all views last ended, if its deadline has passed.
    fn overdue_run(&self, jobs: &[Job]) -> Option<DateTime<Utc>> {
        let runs = jobs.iter().filter(|job| matches!(&job.task, Task::Run(run) if run.only.is_none()));
        let since = runs.filter_map(|run| run.finished_at).fold(self.host.started, DateTime::max);
        let due = (self.host.options.run_after)(since)?;
        ((Utc::now() - due).to_std().ok()? > self.host.options.batch_deadline).then_some(due)
    }
}

fn is_low(disk: &Disk) -> bool {
    disk.free_bytes < (disk.bytes / 100 * LOW_DISK_PERCENT).min(LOW_DISK_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_is_low_only_by_both_measures() {
        let low = |free_gib: u64, gib: u64| is_low(&Disk { free_bytes: free_gib << 30, bytes: gib << 30 });
        assert_eq!([low(4, 100), low(6, 100), low(9, 4000), low(11, 4000)], [true, false, true, false]);
    }
}
