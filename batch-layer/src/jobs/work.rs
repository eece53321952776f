//! What every job does alike: report progress, heed its throttle, stop when told to, and land.

use std::sync::Arc;

use dovetail_shared_logic::{Error, Partition, Result};
use dovetail_storage::jobs::{JobId, Progress, Task};
use dovetail_storage::manifest::{Manifest, Writer};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::Worker;
use crate::compute::{Pace, Throttle};

pub(crate) struct Work<'a> {
    pub worker: &'a Worker,
    pub id: JobId,
    /// The process's runtime, for connections.
    pub runtime: Handle,
    /// The job's runtime, for plans.
    pub plans: Handle,
    progress: Mutex<Progress>,
    throttle: Throttle,
}

impl<'a> Work<'a> {
    pub fn new(worker: &'a Worker, id: JobId, runtime: Handle, plans: Handle) -> Self {
        Self { worker, id, runtime, plans, progress: Mutex::default(), throttle: Throttle::default() }
    }

    pub fn throttle(&self, events_per_second: Option<u64>) {
        self.throttle.limit(events_per_second);
    }

    pub fn events_per_second(&self) -> Option<u64> {
        self.throttle.events_per_second()
    }

    /// Archives everything acknowledged so far, and returns a manifest that has it.
    pub fn archive(&self) -> Result<Arc<Manifest>> {
        self.worker.archiver.archive(&self.worker.storage.log.acknowledged()?)
    }

    /// Adds to the work to be done.
    pub fn expect(&self, units: u64) {
        self.report(|progress| progress.total += units);
    }

    /// Counts work as done, and waits if it came too fast. Fails if the job must stop.
    pub fn advance(&self, units: u64) -> Result<()> {
        self.throttle.pay(units, || self.check())?;
        self.count(units);
        Ok(())
    }

    /// Counts work that has kept to the throttle elsewhere.
    pub fn count(&self, units: u64) {
        self.report(|progress| progress.done = progress.total.min(progress.done + units));
    }

    fn check(&self) -> Result<()> {
        if self.worker.stop.is_cancelled() {
            return Err(Error::unavailable("the server is stopping"));
        }
        if self.worker.storage.jobs.get(&self.id).is_some_and(|job| job.cancelled) {
            return Err(Error::conflict("the job was cancelled"));
        }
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
        mut results: impl FnMut(&mut Task),
        edit: impl FnMut(&mut Manifest) -> Result<()>,
    ) -> Result<u64> {
        self.advance(0)?;
        self.worker.storage.jobs.update_claimed(&self.id, |job| {
            job.commit = Some(writer.id());
            results(&mut job.task);
        })?;
        Ok(writer.land(edit)?.number)
    }
}

impl Pace for Work<'_> {
    fn expect(&self, events: u64) {
        Work::expect(self, events);
    }

    fn advance(&self, events: u64) -> Result<()> {
        Work::advance(self, events)
    }
}

/// Commits that find their work outdated by another job's say so with this, and start again.
pub(super) fn outdated() -> Error {
    Error::new(dovetail_shared_logic::ErrorKind::Busy, "other jobs kept changing the same data; try again")
}

/// Refuses a commit if a load or an erasure has landed since its work began. One worker does all such jobs, so
/// that takes a second batch process, as when one wakes from a stall.
pub(super) fn check_no_landing(begun: &Manifest, manifest: &Manifest) -> Result<()> {
    let landings = |manifest: &Manifest, stream| {
        let archive = manifest.archives.get(stream);
        let loads = archive.and_then(|archive| archive.offsets.get(&Partition::LOADS));
        (loads.copied().unwrap_or(0), archive.map_or(0, |archive| archive.erasures))
    };
    let is_same =
        manifest.archives.keys().all(|stream| landings(begun, stream) == landings(manifest, stream));
    if is_same { Ok(()) } else { Err(outdated()) }
}

/// Repeats `attempt` while it ends as [`outdated`].
pub(super) fn until_current<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    const ATTEMPTS: usize = 8;
    std::iter::repeat_with(&mut attempt)
        .take(ATTEMPTS)
        .find(|outcome| outcome.as_ref().err() != Some(&outdated()))
        .unwrap_or_else(|| Err(outdated()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::STREAM;

    #[test]
    fn a_load_or_an_erasure_outdates_work_and_archiving_does_not() {
        let after = |change: fn(&mut Manifest)| {
            let mut manifest = Manifest::default();
            change(&mut manifest);
            check_no_landing(&Manifest::default(), &manifest)
        };
        assert_eq!(
            after(|manifest| _ = manifest.archive_mut(STREAM).offsets.insert(Partition::FIRST, 9)),
            Ok(())
        );
        assert_eq!(
            after(|manifest| _ = manifest.archive_mut(STREAM).offsets.insert(Partition::LOADS, 1)),
            Err(outdated())
        );
        assert_eq!(after(|manifest| manifest.archive_mut(STREAM).erasures = 1), Err(outdated()));
    }
}
