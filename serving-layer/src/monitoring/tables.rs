//! The rows of `system.views` and `system.queries`.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray};
use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::{SystemTable, timestamp_type};
use dovetail_storage::jobs::Task;
use dovetail_storage::snapshot::Snapshot;

use super::journal::{Entry, Journal};
use super::status::{ViewStatus, view_statuses};
use crate::access::Role;
use crate::host::Host;

pub(crate) fn rows(
    host: &Host,
    journal: &Journal,
    snapshot: &Snapshot,
    role: Role,
    table: SystemTable,
) -> Result<RecordBatch> {
    let columns = match table {
        SystemTable::Views => views(host, snapshot),
        SystemTable::Queries => {
            role.require(&[])?;
            queries(host, journal)
        }
    };
    Ok(RecordBatch::try_new(table.schema(), columns)?)
}

/// One column, of the array type `A`.
fn column<R, V, A: FromIterator<Option<V>> + arrow::array::Array + 'static>(
    rows: &[R],
    value: impl Fn(&R) -> Option<V>,
) -> ArrayRef {
    Arc::new(rows.iter().map(value).collect::<A>())
}

fn texts<R>(rows: &[R], value: impl Fn(&R) -> Option<String>) -> ArrayRef {
    column::<_, _, StringArray>(rows, value)
}

fn counts<R>(rows: &[R], value: impl Fn(&R) -> Option<u64>) -> ArrayRef {
    column::<_, _, Int64Array>(rows, |row| value(row).map(u64::cast_signed))
}

fn seconds<R>(rows: &[R], value: impl Fn(&R) -> Option<f64>) -> ArrayRef {
    column::<_, _, Float64Array>(rows, value)
}

fn views(host: &Host, snapshot: &Snapshot) -> Vec<ArrayRef> {
    let (jobs, manifest) = (host.storage.jobs.list(), &snapshot.manifest);
    let reports =
        jobs.iter().flat_map(|job| if let Task::Run(run) = &job.task { &run.views[..] } else { &[] });
    let last_runs: BTreeMap<_, _> = reports.filter_map(|report| Some((report.id, report.seconds?))).collect();
    let id = |view: &ViewStatus| Some(manifest.catalog.views.get(&view.name)?.id);
    let state = |view: &ViewStatus| snapshot.views.get(&id(view)?);
    let history =
        |view: &ViewStatus| Some(manifest.history(id(view)?).files().map(|file| file.bytes).sum::<u64>());
    let bytes = |view: &ViewStatus| {
        let files: u64 = state(view)?.batch.parts.iter().flatten().map(|file| file.bytes).sum();
        Some(files + state(view)?.memory() as u64 + history(view)?)
    };
    let views = view_statuses(&*host.storage.log, snapshot, &jobs);
    vec![
        texts(&views, |view| Some(view.name.clone())),
        texts(&views, |view| Some(view.state.name().into())),
        counts(&views, |view| Some(view.batch_rows + view.speed_rows)),
        counts(&views, bytes),
        counts(&views, history),
        seconds(&views, |view| Some(state(view)?.work().as_secs_f64())),
        seconds(&views, |view| last_runs.get(&id(view)?).copied()),
    ]
}

fn queries(host: &Host, journal: &Journal) -> Vec<ArrayRef> {
    // Any earlier statement or error may quote what was erased, whichever process took the DELETE.
    let erasure =
        host.storage.jobs.newest(|job| matches!(job.task, Task::Erase(_)) && job.manifest.is_some());
    erasure.and_then(|job| job.finished_at).into_iter().for_each(|time| journal.forget_before(time));
    let entries = journal.entries();
    let starts = TimestampMicrosecondArray::from_iter_values(
        entries.iter().map(|it| it.started_at.timestamp_micros()),
    );
    let state = |entry: &Entry| match &entry.ending {
        None => "running",
        Some(ending) if ending.error.is_some() => "failed",
        Some(_) => "done",
    };
    vec![
        Arc::new(starts.with_data_type(timestamp_type())),
        texts(&entries, |entry| Some(state(entry).into())),
        texts(&entries, |entry| Some(entry.sql.to_string())),
        seconds(&entries, |entry| Some(entry.took().as_secs_f64())),
        counts(&entries, |entry| Some(entry.ending.as_ref()?.rows)),
        texts(&entries, |entry| Some(entry.ending.as_ref()?.views.clone()).filter(|views| !views.is_empty())),
        texts(&entries, |entry| entry.ending.as_ref()?.error.clone()),
    ]
}
