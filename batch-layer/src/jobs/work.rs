//! What every job does alike: report progress, heed its throttle, stop when told to, and land.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dovetail_shared_logic::{Error, Result};
use dovetail_storage::jobs::{JobId, Progress, Task};
use dovetail_storage::manifest::{Manifest, Writer};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::Worker;

/// How soon a throttled job notices that it must stop.
const NAP: Duration = Duration::from_millis(50);

pub(crate) struct Work<'a> {
    pub worker: &'a Worker,
    pub id: JobId,
    pub runtime: Handle,
    progress: Mutex<Progress>,
    /// The limit in events a second, and the time at which the events so far are paid for.
    throttle: Mutex<Option<(u64, Instant)>>,
}

impl<'a> Work<'a> {
    pub fn new(worker: &'a Worker, id: JobId, runtime: Handle) -> Self {
        Self { worker, id, runtime, progress: Mutex::default(), throttle: Mutex::default() }
    }

    pub fn throttle(&self, events_per_second: Option<u64>) {
        *self.throttle.lock() = events_per_second.map(|rate| (rate.max(1), Instant::now()));
    }

    /// Archives everything acknowledged so far, and returns a manifest that has it.
    pub fn archive(&self) -> Result<Arc<Manifest>> {
        let end = self.worker.storage.log.end().borrow().clone();
        self.worker.archiver.archive(&end)
    }

    /// Adds to the work to be done.
    pub fn expect(&self, units: u64) {
        self.report(|progress| progress.total += units);
    }

    /// Counts work as done, and waits if it came too fast. Fails if the job must stop.
    pub fn advance(&self, units: u64) -> Result<()> {
        let due = self.throttle.lock().as_mut().map(|(rate, due)| {
            *due += Duration::from_secs_f64(units as f64 / *rate as f64);
            *due
        });
        loop {
            if self.worker.stop.is_cancelled() {
                return Err(Error::unavailable("the server is stopping"));
            }
            if self.worker.storage.jobs.get(&self.id).is_some_and(|job| job.cancelled) {
                return Err(Error::conflict("the job was cancelled"));
            }
            match due.and_then(|due| due.checked_duration_since(Instant::now())) {
                Some(wait) => std::thread::sleep(wait.min(NAP)),
                None => break,
            }
        }
        self.report(|progress| progress.done = progress.total.min(progress.done + units));
        Ok(())
    }

    fn report(&self, change: impl FnOnce(&mut Progress)) {
        let mut progress = self.progress.lock();
        change(&mut progress);
        self.worker.storage.jobs.report(&self.id, *progress);
    }

    /// Stores the job's results in its record, then commits. After a crash in between, the manifest tells
    /// whether the job landed.
    pub fn land(
        &self,
        writer: Writer,
        results: impl FnOnce(&mut Task),
        edit: impl FnMut(&mut Manifest) -> Result<()>,
    ) -> Result<u64> {
        self.advance(0)?;
        self.worker.storage.jobs.update(&self.id, |job| {
            job.commit = Some(writer.id());
            results(&mut job.task);
        })?;
        Ok(writer.commit(edit)?.number)
    }
}

/// Commits that find their work outdated by another job's say so with this, and start again.
pub(super) fn outdated() -> Error {
    Error::new(dovetail_shared_logic::ErrorKind::Busy, "other jobs kept changing the same data; try again")
}

/// Repeats `attempt` while it ends as [`outdated`].
pub(super) fn until_current<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    const ATTEMPTS: usize = 8;
    std::iter::repeat_with(&mut attempt)
        .take(ATTEMPTS)
        .find(|outcome| outcome.as_ref().err() != Some(&outdated()))
        .unwrap_or_else(|| Err(outdated()))
}
