//! What every job does alike: archive, compute views, and land.

use std::sync::Arc;

use dovetail_shared_logic::{Error, Partition, Result};
use dovetail_storage::jobs::{JobId, Task};
use dovetail_storage::manifest::{Manifest, Writer};
use tokio::runtime::Handle;

use super::Worker;
use crate::compute::{Computed, Context, Target, compute};
use crate::tracker::Tracker;

pub(crate) struct Work<'a> {
    pub worker: &'a Worker,
    pub tracker: Tracker<'a>,
    /// The job's runtime, for plans.
    pub plans: Handle,
}

impl<'a> Work<'a> {
    pub fn new(worker: &'a Worker, id: JobId, runtime: Handle, plans: Handle) -> Self {
        Self { worker, tracker: Tracker::new(&worker.storage, &worker.stop, id, runtime), plans }
    }

    /// Computes views of `manifest` over everything that it has archived, here or on the cluster.
    pub fn compute(
        &self,
        manifest: &Arc<Manifest>,
        writer: &Writer,
        targets: Vec<Target>,
    ) -> Result<Vec<Computed>> {
        #[cfg(feature = "ballista")]
        if let Some(cluster) = &self.worker.cluster {
            return crate::cluster::compute(cluster, &self.tracker, manifest, writer, targets);
        }
        compute(&self.context(manifest, writer), targets)
    }

    /// For work in this process.
    pub fn context<'c>(&'c self, manifest: &'c Arc<Manifest>, writer: &'c Writer) -> Context<'c> {
        let worker = self.worker;
        Context {
            storage: &worker.storage,
            engine: &worker.engine,
            runtime: &self.plans,
            stop: &worker.stop,
            pace: &self.tracker,
            manifest,
            writer,
            thread_bytes: worker.memory_bytes / rayon::current_num_threads(),
        }
    }

    /// Archives everything acknowledged so far, and returns a manifest that has it.
    pub fn archive(&self) -> Result<Arc<Manifest>> {
        self.worker.archiver.archive(&self.worker.storage.log.acknowledged()?)
    }

    /// Stores the job's results in its record, then commits. After a crash in between, the manifest tells
    /// whether the job landed.
    pub fn land(
        &self,
        writer: Writer,
        mut results: impl FnMut(&mut Task),
        edit: impl FnMut(&mut Manifest) -> Result<()>,
    ) -> Result<u64> {
        self.tracker.advance(0)?;
        self.worker.storage.jobs.update_claimed(&self.tracker.id, |job| {
            job.commit = Some(writer.id());
            results(&mut job.task);
        })?;
        Ok(writer.land(edit)?.number)
    }
}

/// Commits that find their work outdated by another job's say so with this, and start again.
pub(super) fn outdated() -> Error {
    Error::new(dovetail_shared_logic::ErrorKind::Busy, "other jobs kept changing the same data; try again")
}

/// Refuses a commit if a load, an erasure or an expiry has landed since its work began. One worker does all such jobs, so
/// that takes a second batch process, as when one wakes from a stall.
pub(super) fn check_no_landing(begun: &Manifest, manifest: &Manifest) -> Result<()> {
    let landings = |manifest: &Manifest, stream| {
        let archive = manifest.archives.get(stream);
        let loads = archive.and_then(|archive| archive.offsets.get(&Partition::LOADS));
        (loads.copied().unwrap_or(0), manifest.removals(*stream))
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
