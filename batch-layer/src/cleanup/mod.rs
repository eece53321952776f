//! Clean-up: deletes what no held manifest, registered writer or unfinished job needs, in any process.
//!
//! Commits queue the files that they free. Files that no commit ever took are found by listing, but for those of the
//! master dataset, which is too large for that: their writers leave a note of them.
//!
//! It always looks at what exists first, and at what is needed second. A file or an event is needed from
//! before it exists, so whatever the second look does not claim is garbage for good.

mod rests;

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dovetail_shared_logic::catalog::{StreamId, ViewId};
use dovetail_shared_logic::{ErrorKind, Partition, Position, Result};
use dovetail_storage::jobs::{Job, JobId, Task, ViewReport};
use dovetail_storage::manifest::{Manifest, Named, Writer};
use dovetail_storage::store::document;
use dovetail_storage::{Storage, jobs, manifest, master, runs};
use itertools::Itertools;
use tokio::sync::watch;

use self::rests::Rests;
use crate::purge;

const UPLOADS: &str = "uploads";
/// The finished jobs of each kind whose records are kept.
const KEPT_JOBS: usize = 200;
/// How often everything is looked at though nothing seems to have changed. Idempotency keys expire by time.
const FULL_PASS: Duration = Duration::from_secs(600);

pub(crate) struct Cleaner {
    storage: Storage,
    grace: Duration,
    /// How many manifests had been released at the last sweep. Only a release makes garbage.
    released: u64,
    /// The removals of events for which the log has been sealed.
    removals: Vec<(StreamId, (u64, u64))>,
    /// The last `DELETE` for which the master dataset has been rid of old versions.
    versions_gone: Option<JobId>,
    job_changes: watch::Receiver<()>,
    last_full_pass: Option<Instant>,
}

impl Cleaner {
    /// A superseded manifest, with all that it needs, is kept for `grace`.
    pub(crate) fn new(storage: Storage, grace: Duration) -> Self {
        let job_changes = storage.jobs.subscribe();
        Self {
            storage,
            grace,
            released: 0,
            removals: Vec::new(),
            versions_gone: None,
            job_changes,
            last_full_pass: None,
        }
    }

    /// Touches a local disk only if something has changed since the last pass.
    pub(crate) fn pass(&mut self) -> Result<()> {
        // Taken, so that the pass after a failed one is full.
        let last_full_pass = self.last_full_pass.take().filter(|time| time.elapsed() < FULL_PASS);
        let (manifests, rests) = (&self.storage.manifests, &mut Rests::new(self.storage.log.end()));
        manifests.release(self.grace);
        // Revoking takes a commit, and so disk space, which the sweep may first have to free.
        let revoked = manifests.revoke_abandoned_writers();

        let released = released(&manifests.held_anywhere()?);
        let mut swept = BTreeSet::new();
        if last_full_pass.is_none() || released != self.released {
            let freed = self.delete_freed(rests);
            self.sweep(&[runs::FOLDER, runs::history::FOLDER, UPLOADS], rests)?;
            self.follow_notes(rests)?;
            self.storage.manifests.delete_released()?;
            self.trim_log()?;
            freed?;
            swept.extend([runs::FOLDER, runs::history::FOLDER, UPLOADS, manifest::FOLDER]);
            self.released = released;
        }
        if last_full_pass.is_none() || self.job_changes.has_changed().unwrap_or(false) {
            self.job_changes.mark_unchanged();
            self.sweep(&[UPLOADS], rests)?;
            self.prune_jobs()?;
            swept.extend([UPLOADS, jobs::FOLDER]);
        }
        if let Some(erasure) = self.storage.jobs.newest(purge::is_pending).map(|job| job.id) {
            // Files that were deleted before the first erasure have kept their versions.
            if self.versions_gone.as_ref() != Some(&erasure) {
                self.delete_old_versions([master::FOLDER])?;
                self.versions_gone = Some(erasure);
            }
            self.trim_log()?;
            purge::purge(&self.storage, self.grace)?;
        }
        self.delete_old_versions(swept)?;
        self.last_full_pass = last_full_pass.or_else(|| Some(Instant::now()));
        revoked
    }

    /// Deletes the files that were freed and that no held manifest names, and takes them off the queue.
    fn delete_freed(&self, rests: &mut Rests) -> Result<()> {
        let held = self.storage.manifests.held_anywhere()?;
        let Some((oldest, latest)) = held.first().zip(held.last()) else { return Ok(()) };
        // The manifest before the one that freed a file names it. While that is held, there is no need to look.
        let follows_held = |number: u64| held.binary_search_by_key(&number, |it| it.number + 1).is_ok();
        let mut due = latest.freed.iter().filter(|&(_, &number)| !follows_held(number)).collect_vec();
        if due.is_empty() {
            return Ok(());
        }
        let named = Named::by(&held);
        due.retain(|&(path, &number)| number <= oldest.number || !named.contains(path));
        if due.is_empty() {
            return Ok(());
        }
        self.delete(due.iter().map(|(path, _)| path.as_str()).filter(|path| !named.contains(path)), rests)?;
        let dequeue = |manifest: &mut Manifest| {
            for &(path, number) in &due {
                if manifest.freed.get(path) == Some(number) {
                    manifest.freed.remove(path);
                }
            }
            Ok(())
        };
        self.storage.manifests.commit(dequeue).map(drop)
    }

    /// Deletes the master files that their writers have left without a commit.
    fn follow_notes(&self, rests: &mut Rests) -> Result<()> {
        let Storage { store, manifests, .. } = &self.storage;
        let notes = store.list(master::PENDING)?;
        let latest = [manifests.refresh()?];
        let is_claimed = claims(&latest);
        for note in notes.iter().filter(|note| Writer::id_in(note).is_some() && !is_claimed(note)) {
            // A damaged note must not hold up the others. Its files, if no commit took them, only waste space.
            let paths: Vec<String> = match document::read(&**store, note) {
                Err(error) if error.kind == ErrorKind::Damaged => Vec::new(),
                paths => paths?.unwrap_or_default(),
            };
            self.delete(paths.iter().map(String::as_str).filter(|path| !is_claimed(path)), rests)?;
            store.delete(note)?;
        }
        Ok(())
    }

    /// A file that no writer named is not ours to delete.
    fn delete<'a>(&self, paths: impl Iterator<Item = &'a str>, rests: &mut Rests) -> Result<()> {
        let mut folders = BTreeSet::new();
        for path in paths.filter(|path| Writer::id_in(path).is_some()) {
            rests.step(|| self.storage.store.delete(path))?;
            folders.extend(path.rsplit_once('/').map(|(folder, _)| folder));
        }
        self.delete_old_versions(folders)
    }

    fn sweep(&self, folders: &[&str], rests: &mut Rests) -> Result<()> {
        let Storage { store, manifests, jobs, .. } = &self.storage;
        let paths: Vec<String> =
            folders.iter().map(|folder| store.list(folder)).flatten_ok().try_collect()?;
        let latest = [manifests.refresh()?];
        jobs.refresh()?;
        let is_claimed = claims(&latest);
        // An upload passes from its writer to its job, so jobs are looked at last.
        let is_being_loaded = |path: &str| {
            let loads = |task: &Task| matches!(task, Task::Load(load) if load.upload == path);
            jobs.newest(|job| !job.is_finished() && loads(&job.task)).is_some()
        };
        self.delete(
            paths.iter().map(String::as_str).filter(|path| !is_claimed(path) && !is_being_loaded(path)),
            rests,
        )
    }

    /// A versioned bucket would keep erased events. Until the first erasure, its old versions are left alone.
    fn delete_old_versions<'a>(&self, folders: impl IntoIterator<Item = &'a str>) -> Result<()> {
        let is_erasure = |job: &Job| matches!(job.task, Task::Erase(_)) && job.commit.is_some();
        if self.storage.jobs.newest(is_erasure).is_none() {
            return Ok(());
        }
        folders.into_iter().try_for_each(|folder| self.storage.store.delete_old_versions(folder))
    }

    fn trim_log(&mut self) -> Result<()> {
        let Storage { log, manifests, .. } = &self.storage;
        let end = log.end().borrow().clone();
        let held = manifests.held_anywhere()?;
        let unneeded = unneeded(&end, &held);
        log.trim(&unneeded)?;

        // The open segment cannot be trimmed. End it if nothing in it is needed, or if it may hold erased
        // or expired events, which must not wait for it to fill.
        let removals =
            held.last().into_iter().flat_map(|it| it.archives.keys().map(|&id| (id, it.removals(id))));
        let removals = removals.filter(|&(_, removals)| removals != (0, 0)).collect_vec();
        if unneeded == end || removals != self.removals {
            log.seal()?;
            self.removals = removals;
            log.trim(&unneeded)?;
        }
        Ok(())
    }

    fn prune_jobs(&self) -> Result<()> {
        // A repeated load is answered with the first one's record, for as long as its stream lasts.
        let manifest = self.storage.manifests.latest();
        let keyed: HashSet<_> =
            manifest.archives.values().flat_map(|archive| archive.load_keys.values()).collect();
        // A view's last drift figure stands until another takes its place, however many runs only extend the view.
        let jobs = self.storage.jobs.list();
        let last_figure = |view: &ViewId| {
            let has_figure = |report: &ViewReport| report.id == *view && report.drifted_rows.is_some();
            jobs.iter().rfind(|job| matches!(&job.task, Task::Run(run) if run.views.iter().any(has_figure)))
        };
        let compared: HashSet<_> =
            manifest.batch_views.keys().filter_map(last_figure).map(|job| &job.id).collect();
        self.storage.jobs.prune(KEPT_JOBS, |job| {
            keyed.contains(&job.id) || compared.contains(&job.id) || purge::is_pending(job)
        })
    }
}

/// Whether the latest manifest names a path, has it in its queue, or lets its writer commit.
fn claims(latest: &[Arc<Manifest>; 1]) -> impl Fn(&str) -> bool {
    let named = Named::by(latest);
    move |path| named.contains(path) || latest[0].freed.contains_key(path) || latest[0].is_being_written(path)
}

/// How many manifests there have been that are no longer held.
fn released(held: &[Arc<Manifest>]) -> u64 {
    held.last().map_or(0, |latest| latest.number + 1 - held.len() as u64)
}

/// The position before which no holder of a manifest reads the log. `end` must have been read before `held`:
/// a stream with events before it that none of them knows has then been dropped, not just created.
fn unneeded(end: &Position, held: &[Arc<Manifest>]) -> Position {
    let least_archived = |stream, partition: Partition| {
        let readers = held.iter().filter(|manifest| manifest.catalog.stream(stream).is_some());
        let archived =
            |manifest: &Arc<Manifest>| manifest.archives.get(&stream)?.offsets.get(&partition).copied();
        readers.map(|manifest| archived(manifest).unwrap_or(0)).min()
    };
    end.iter()
        .map(|(stream, p, end)| (stream, p, least_archived(stream, p).unwrap_or(end).min(end)))
        .collect()
}

#[cfg(test)]
mod tests {
    use dovetail_formats::{Format, OnError};
    use dovetail_storage::jobs::{JobState, Load};

    use super::*;
    use crate::fixture::{Fixture, STREAM};

    fn start(grace: Duration) -> (Fixture, Cleaner) {
        let fixture = Fixture::new();
        let cleaner = Cleaner::new(fixture.storage.clone(), grace);
        (fixture, cleaner)
    }

    fn count(fixture: &Fixture, folder: &str) -> usize {
        fixture.storage.store.list(folder).unwrap().len()
    }

    fn log_holds(fixture: &Fixture, offset: u64) -> bool {
        fixture.storage.log.read(&Manifest::default(), STREAM, Partition::FIRST, offset..offset + 1).is_ok()
    }

    fn drop_stream(manifest: &mut Manifest) {
        manifest.catalog = Arc::default();
    }

    #[test]
    fn a_lease_keeps_its_files_and_its_part_of_the_log() {
        let (fixture, mut cleaner) = start(Duration::ZERO);
        fixture.send_and_archive(0..1);
        fixture.send(1..2);
        let lease = fixture.storage.manifests.latest();
        fixture.commit(drop_stream);
        cleaner.pass().unwrap();
        assert_eq!(
            (count(&fixture, "master"), count(&fixture, "manifests"), log_holds(&fixture, 1)),
            (1, 2, true)
        );
        drop(lease);
        // The first pass commits that it has deleted the file, and so supersedes one more manifest.
        cleaner.pass().unwrap();
        cleaner.pass().unwrap();
        assert_eq!(
            (count(&fixture, "master"), count(&fixture, "manifests"), log_holds(&fixture, 1)),
            (0, 1, false)
        );
    }

    #[test]
    fn nothing_goes_within_the_grace_period() {
        let (fixture, mut cleaner) = start(Duration::from_secs(3600));
        fixture.send_and_archive(0..1);
        fixture.commit(drop_stream);
        cleaner.pass().unwrap();
        assert_eq!((count(&fixture, "master"), log_holds(&fixture, 0)), (1, true));
    }

    #[test]
    fn the_log_is_trimmed_once_archived() {
        let (fixture, mut cleaner) = start(Duration::ZERO);
        fixture.send(0..1);
        cleaner.pass().unwrap();
        assert!(log_holds(&fixture, 0));
        fixture.send_and_archive(1..2);
        cleaner.pass().unwrap();
        assert_eq!((log_holds(&fixture, 1), fixture.archived("n")), (false, vec![0, 1]));
    }

    #[test]
    fn erased_events_leave_a_log_that_is_never_idle() {
        let (fixture, mut cleaner) = start(Duration::ZERO);
        fixture.send_and_archive(0..1);
        fixture.commit(|manifest| manifest.archive_mut(STREAM).erasures += 1);
        fixture.send(1..2);
        cleaner.pass().unwrap();
        fixture.send_and_archive(2..3);
        fixture.send(3..4);
        cleaner.pass().unwrap();
        assert_eq!([log_holds(&fixture, 0), log_holds(&fixture, 3)], [false, true]);
    }

    #[test]
    fn a_writers_files_stay_until_it_is_abandoned() {
        let (fixture, mut cleaner) = start(Duration::ZERO);
        let writer = fixture.storage.manifests.writer().unwrap();
        fixture.storage.store.put(&writer.path("views/5", "run"), b"").unwrap();
        fixture.storage.store.put("views/my-notes.txt", b"").unwrap();
        cleaner.pass().unwrap();
        assert_eq!(count(&fixture, runs::FOLDER), 2);
        drop(writer);
        cleaner.pass().unwrap();
        cleaner.pass().unwrap();
        assert_eq!(fixture.storage.store.list(runs::FOLDER).unwrap(), ["views/my-notes.txt"]);
    }

    #[test]
    fn master_files_that_no_commit_took_are_found_by_their_note() {
        let (fixture, mut cleaner) = start(Duration::ZERO);
        fixture.send_and_archive(0..1);
        let Storage { store, manifests, .. } = &fixture.storage;
        let (writer, stream) = (manifests.writer().unwrap(), manifests.latest().catalog.streams["e"].clone());
        let mut copy = master::MasterWriter::new(store, &writer, &stream, Partition::FIRST);
        let original = master::MasterReader::open(store, &fixture.files()[0]).unwrap();
        let columns = ["ts", "n", "_ingested_at", "_offset"];
        original.read(0, &columns).unwrap().for_each(|events| copy.write(&events.unwrap()).unwrap());
        copy.finish().unwrap();
        cleaner.pass().unwrap();
        assert_eq!((count(&fixture, master::FOLDER), count(&fixture, master::PENDING)), (2, 1));

        drop(writer);
        cleaner.pass().unwrap();
        cleaner.pass().unwrap();
        assert_eq!((count(&fixture, master::FOLDER), count(&fixture, master::PENDING)), (1, 0));
        assert_eq!(fixture.archived("n"), [0]);
    }

    #[test]
    fn an_upload_stays_until_its_job_ends() {
        let (fixture, mut cleaner) = start(Duration::ZERO);
        let Storage { store, jobs, manifests, .. } = &fixture.storage;
        let writer = manifests.writer().unwrap();
        let upload = writer.path(UPLOADS, "upload");
        store.put(&upload, b"").unwrap();
        cleaner.pass().unwrap();
        let load = Load {
            limits: Default::default(),
            stream: STREAM,
            stream_name: "e".into(),
            table: None,
            key: None,
            format: Format::Json,
            on_error: OnError::Refuse,
            upload,
            accepted: 0,
            rejected: 0,
            rejects: Vec::new(),
        };
        let job = jobs.submit(Task::Load(load)).unwrap();
        drop(writer);
        cleaner.pass().unwrap();
        assert_eq!(count(&fixture, UPLOADS), 1);
        jobs.update(&job.id, |job| job.state = JobState::Failed).unwrap();
        cleaner.pass().unwrap();
        assert_eq!(count(&fixture, UPLOADS), 0);
    }
}
