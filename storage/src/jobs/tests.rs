use std::time::Duration;

use dovetail_shared_logic::ErrorKind;
use tempfile::TempDir;

use super::*;
use crate::manifest::sharing::tests::process;
use crate::manifest::tests::{count, store};
use crate::store::LocalStore;

fn open() -> (TempDir, Jobs) {
    let folder = tempfile::tempdir().unwrap();
    let jobs = Jobs::open(Arc::new(LocalStore::open(folder.path()).unwrap()), &Manifest::default()).unwrap();
    (folder, jobs)
}

fn run(jobs: &Jobs) -> JobId {
    jobs.submit(Task::Run(Run::new(Trigger::Request, false))).unwrap().id
}

fn erase(jobs: &Jobs) -> JobId {
    jobs.submit(Task::Erase(Erase::new(StreamId(1), None))).unwrap().id
}

fn land(jobs: &Jobs, id: &JobId) -> Job {
    jobs.update(id, |job| job.state = JobState::Landed).unwrap()
}

#[test]
fn the_oldest_wanted_job_is_claimed_once() {
    let (_folder, jobs) = open();
    let [_, first, second] = [erase(&jobs), run(&jobs), run(&jobs)];
    let claim = || jobs.claim(|job| matches!(job.task, Task::Run(_))).unwrap().map(|job| job.id);
    assert_eq!([claim(), claim(), claim()], [Some(first), Some(second), None]);
}

#[test]
fn a_restart_settles_interrupted_jobs_by_the_manifest() {
    let (_folder, jobs) = open();
    for commit in ["landed", "lost", "reported"] {
        let id = run(&jobs);
        jobs.claim(|_| true).unwrap();
        jobs.update(&id, |job| job.commit = Some(commit.into())).unwrap();
    }
    land(&jobs, &jobs.list()[2].id);

    // The second restart comes when the manifest no longer lists the commit.
    for manifest in
        [Manifest { number: 7, commits: vec!["landed".into()], ..Manifest::default() }, Manifest::default()]
    {
        let summary =
            |job: Job| (job.state, job.manifest, matches!(job.task, Task::Run(run) if run.reconciled));
        let settled = Jobs::open(jobs.store.clone(), &manifest).unwrap().list();
        assert_eq!(
            settled.into_iter().map(summary).collect::<Vec<_>>(),
            [
                (JobState::Landed, Some(7), true),
                (JobState::Queued, None, false),
                (JobState::Landed, None, true)
            ]
        );
    }
}

#[tokio::test]
async fn waiting_ends_when_the_job_is_ready_or_unknown() {
    let (_folder, jobs) = open();
    let id = run(&jobs);
    let (waited, _) = tokio::join!(biased; jobs.wait(&id, Job::is_finished), async { land(&jobs, &id) });
    assert!(waited.unwrap().finished_at.is_some());
    assert_eq!(jobs.wait(&JobId::fresh(), |_| true).await.unwrap_err().kind, ErrorKind::NotFound);
}

#[test]
fn pruning_spares_unfinished_needed_and_recent_jobs_of_each_kind() {
    let (_folder, jobs) = open();
    let [queued, erasure, needed, old, recent] =
        [run(&jobs), erase(&jobs), run(&jobs), run(&jobs), run(&jobs)];
    for id in [&erasure, &needed, &old, &recent] {
        land(&jobs, id);
    }
    jobs.prune(1, |job| job.id == needed).unwrap();
    let left = Jobs::open(jobs.store.clone(), &Manifest::default()).unwrap().list();
    assert_eq!(left.into_iter().map(|job| job.id).collect::<Vec<_>>(), [queued, erasure, needed, recent]);
    assert!(jobs.get(&old).is_none());
}

/// The records as two processes see them, with one job that the first has claimed.
fn shared(store: &Arc<dyn Store>) -> (Jobs, Jobs, JobId) {
    let open = || Jobs::open_shared(store.clone(), Bell::new().0).unwrap();
    let first = open();
    let id = run(&first);
    first.claim(|_| true).unwrap().unwrap();
    (first, open(), id)
}

#[test]
fn another_process_sees_a_running_job_with_its_progress_and_cannot_claim_it() {
    let (_folder, store) = store();
    let (worker, other, id) = shared(&store);
    let (queued, progress) = (run(&worker), Progress { done: 1, total: 2 });
    worker.report(&id, progress);
    worker.store_progress().unwrap();
    other.refresh().unwrap();
    assert_eq!(other.get(&id).map(|job| (job.state, job.progress)), Some((JobState::Running, progress)));
    assert_eq!(worker.claim(|_| true).unwrap().unwrap().id, queued);
    assert!(other.claim(|_| true).unwrap().is_none());
}

#[test]
fn a_change_that_another_process_interrupts_is_made_again() {
    let (_folder, store) = store();
    let (worker, other, id) = shared(&store);
    let job = worker.update_claimed(&id, |job| {
        other.update(&id, |job| job.cancelled = true).unwrap();
        job.commit = Some("commit".into());
    });
    assert!(job.is_ok_and(|job| job.cancelled && job.commit.is_some()));
}

#[test]
fn a_stalled_worker_cannot_land_a_job_that_was_queued_again() {
    let (_folder, store) = store();
    let (stalled, successor, id) = shared(&store);
    let writer = process(&store, "a", Duration::MAX).writer().unwrap();
    stalled.update_claimed(&id, |job| job.commit = Some(writer.id())).unwrap();
    successor.settle_orphans(&process(&store, "b", Duration::MAX)).unwrap();
    assert!(successor.claim(|_| true).unwrap().is_some());
    assert!(writer.land(count).unwrap_err().message.contains("revoked"));
    assert!(stalled.update_claimed(&id, |job| job.state = JobState::Failed).is_err());
}

#[test]
fn a_job_that_landed_many_commits_ago_is_not_done_again() {
    let (_folder, store) = store();
    let (dead, successor, id) = shared(&store);
    let manifests = process(&store, "a", Duration::MAX);
    let writer = manifests.writer().unwrap();
    dead.update_claimed(&id, |job| job.commit = Some(writer.id())).unwrap();
    writer.land(count).unwrap();
    let forget = |manifest: &mut Manifest| {
        manifest.commits.clear();
        Ok(())
    };
    manifests.commit(forget).unwrap();
    successor.settle_orphans(&manifests).unwrap();
    assert_eq!(successor.get(&id).unwrap().state, JobState::Landed);
}
