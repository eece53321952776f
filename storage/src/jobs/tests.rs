use dovetail_shared_logic::ErrorKind;
use dovetail_shared_logic::catalog::StreamId;
use tempfile::TempDir;

use super::*;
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
    jobs.submit(Task::Erase(Erase { stream: StreamId(1), predicate: None, deleted: 0 })).unwrap().id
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
