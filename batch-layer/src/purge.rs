//! The last step of a `DELETE`: removing the texts that may quote what it erased.
//!
//! Those are its own condition, and the errors, rejects and drift samples in earlier job records and in the replies
//! kept with idempotency keys. A text does not say whose data it holds, so all of them go. Counts and lines stay.
//!
//! The job's record says whether this has been done, so a crash only delays it.

use std::time::Duration;

use chrono::Utc;
use dovetail_shared_logic::catalog::{Catalog, StreamId};
use dovetail_shared_logic::{ErrorKind, Result};
use dovetail_storage::Storage;
use dovetail_storage::jobs::{Erase, Job, Task};
use serde_json::Value;

const REMOVED: &str = "the text was removed by a later DELETE, since it may have quoted erased events";
/// Takes the place of a condition.
const NO_EVENT: &str = "false";

/// Whether this is a `DELETE` that may have landed, and has yet to be purged.
pub(crate) fn is_pending(job: &Job) -> bool {
    job.is_finished() && job.commit.is_some() && matches!(&job.task, Task::Erase(erase) if !erase.purged)
}

/// Purges after each `DELETE` that ended at least `grace` ago, as soon as nothing can bring its events back.
pub(crate) fn purge(storage: &Storage, grace: Duration) -> Result<()> {
    storage.jobs.refresh()?;
    let catalog = storage.manifests.latest().catalog.clone();
    for pending in storage.jobs.list().iter().filter(|job| is_pending(job)) {
        let (Task::Erase(erase), Some(ended)) = (&pending.task, pending.finished_at) else { continue };
        let mut earlier = storage.jobs.list();
        earlier.retain(|job| job.started_at.is_some_and(|started| started <= ended));
        let purge = Purge { erase, catalog: &catalog };
        let arrival = erase.arrival.unwrap_or(ended.timestamp_micros());
        if (Utc::now() - ended).abs().to_std().is_ok_and(|age| age < grace)
            || !earlier.iter().all(is_final)
            || !storage.log.edit_replies(arrival, &|stream, reply| purge.reply(stream, reply))?
        {
            continue;
        }
        for mut job in earlier.into_iter().filter(|job| job.id != pending.id) {
            if purge.record(&mut job) {
                storage.jobs.update(&job.id, |job| _ = purge.record(job))?;
            }
        }
        storage.jobs.update(&pending.id, |job| {
            purge.record(job);
            if let Task::Erase(erase) = &mut job.task {
                erase.purged = true;
            }
        })?;
    }
    Ok(())
}

/// Whether nothing more will be written to the record.
fn is_final(job: &Job) -> bool {
    job.is_finished() && !matches!(&job.task, Task::Run(run) if job.manifest.is_some() && !run.reconciled)
}

struct Purge<'a> {
    erase: &'a Erase,
    catalog: &'a Catalog,
}

impl Purge<'_> {
    /// `system.rejects` holds input of every stream.
    fn concerns(&self, stream: StreamId) -> bool {
        [stream, StreamId::REJECTS].contains(&self.erase.stream)
    }

    /// Any other name of a field is the sender's text.
    fn is_column(&self, stream: StreamId, name: &str) -> bool {
        self.catalog
            .stream(stream)
            .is_some_and(|stream| stream.columns.iter().any(|column| column.name == name))
    }

    /// Edits the reply to a request of events.
    fn reply(&self, stream: StreamId, reply: &mut Value) {
        let rejected =
            reply.get_mut("rejected").and_then(Value::as_array_mut).filter(|_| self.concerns(stream));
        for reject in rejected.into_iter().flatten().filter_map(Value::as_object_mut) {
            reject.insert("message".into(), REMOVED.into());
            if reject.get("column").and_then(Value::as_str).is_some_and(|name| !self.is_column(stream, name))
            {
                reject.insert("column".into(), Value::Null);
            }
        }
    }

    /// Says whether it has changed the record.
    fn record(&self, job: &mut Job) -> bool {
        let (mut texts, mut columns, mut changed) = (Vec::new(), Vec::new(), false);
        let mut loaded = None;
        match &mut job.task {
            Task::Load(load) if !self.concerns(load.stream) => return false,
            Task::Load(load) => {
                loaded = Some(load.stream);
                for reject in &mut load.rejects {
                    texts.push(&mut reject.message);
                    columns.push(&mut reject.column);
                }
            }
            Task::Run(run) => {
                for view in &mut run.views {
                    texts.extend(&mut view.error);
                    changed |= !std::mem::take(&mut view.drift_samples).is_empty();
                }
            }
            Task::Erase(erase) => {
                changed = erase.predicate.replace(NO_EVENT.into()).as_deref() != Some(NO_EVENT)
            }
            Task::Backfill(_) => {}
        }
        // Other errors speak of storage or of the job itself. A function that panics in a view may quote its input.
        let may_quote = |kind| kind == ErrorKind::Invalid || kind == ErrorKind::Internal && loaded.is_none();
        if let Some(error) = job.error.as_mut().filter(|error| may_quote(error.kind)) {
            texts.push(&mut error.message);
            columns.push(&mut error.column);
        }
        for text in texts {
            changed |= std::mem::replace(text, REMOVED.into()) != REMOVED;
        }
        for column in columns {
            changed |=
                column.take_if(|name| !loaded.is_some_and(|stream| self.is_column(stream, name))).is_some();
        }
        changed
    }
}
