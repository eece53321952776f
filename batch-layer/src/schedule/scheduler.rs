//! Submits the scheduled runs.
//!
//! One rule covers the ordinary case, downtime and slow runs alike: a run is due when a scheduled time has
//! passed since the last one was submitted, and that one has ended. However many have passed, it is one run.

use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use dovetail_shared_logic::{ErrorKind, Result};
use dovetail_storage::Storage;
use dovetail_storage::jobs::{Job, JobState, Run, Task, Trigger};
use dovetail_storage::store::document;
use serde::{Deserialize, Serialize};

use super::Schedule;

const PATH: &str = "schedule.json";
const FIRST_BACKOFF: TimeDelta = TimeDelta::seconds(30);
const LONGEST_BACKOFF: TimeDelta = TimeDelta::hours(1);
/// A view whose own SQL fails will most likely fail again, and each attempt recomputes everything.
const RETRIES_OF_INVALID: u32 = 2;

/// What survives a restart.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Record {
    schedule: String,
    /// Scheduled times up to this one have had their run.
    handled: DateTime<Utc>,
    /// How often that run has been tried again.
    retries: u32,
}

/// What became of the latest scheduled run.
#[derive(Clone, Copy, Debug)]
enum LastRun {
    Unfinished,
    Failed {
        at: DateTime<Utc>,
        kind: ErrorKind,
    },
    /// It landed, or there is none.
    Done,
}

#[derive(Debug, PartialEq, Eq)]
enum Decision {
    Submit {
        retries: u32,
    },
    /// Until this time, or until something changes.
    Wait(Option<DateTime<Utc>>),
}

fn decide(due: Option<DateTime<Utc>>, retries: u32, last: LastRun, now: DateTime<Utc>) -> Decision {
    let retry = match last {
        LastRun::Unfinished => return Decision::Wait(None),
        LastRun::Failed { at, kind } if kind != ErrorKind::Invalid || retries < RETRIES_OF_INVALID => {
            Some(at + (FIRST_BACKOFF * (1 << retries.min(16))).min(LONGEST_BACKOFF))
        }
        LastRun::Failed { .. } | LastRun::Done => None,
    };
    if due.is_some_and(|due| due <= now) {
        Decision::Submit { retries: 0 }
    } else if retry.is_some_and(|retry| retry <= now) {
        Decision::Submit { retries: retries + 1 }
    } else {
        Decision::Wait(due.into_iter().chain(retry).min())
    }
}

pub(crate) struct Scheduler {
    storage: Storage,
    schedule: Schedule,
    /// The record, once read, and the first scheduled time after it.
    state: Option<(Record, Option<DateTime<Utc>>)>,
}

impl Scheduler {
    pub(crate) fn new(storage: Storage, schedule: Schedule) -> Self {
        Self { storage, schedule, state: None }
    }

    /// Submits a run if one is due. Returns how long it is until the next, if that is known.
    pub(crate) fn tick(&mut self, now: DateTime<Utc>) -> Result<Option<Duration>> {
        let Some((record, due)) = &self.state else {
            self.start(now)?;
            return self.tick(now);
        };
        let is_scheduled =
            |job: &Job| matches!(&job.task, Task::Run(run) if run.trigger == Trigger::Schedule);
        let last = match self.storage.jobs.newest(is_scheduled) {
            Some(job) if !job.is_finished() => LastRun::Unfinished,
            Some(Job { state: JobState::Failed, cancelled: false, finished_at: Some(at), error, .. }) => {
                LastRun::Failed { at, kind: error.map_or(ErrorKind::Internal, |error| error.kind) }
            }
            _ => LastRun::Done,
        };
        match decide(*due, record.retries, last, now) {
            Decision::Wait(until) => Ok(until.and_then(|until| (until - now).to_std().ok())),
            Decision::Submit { retries } => {
                // The job comes first: a crash between the two then repeats a run instead of losing one.
                self.storage.jobs.submit(Task::Run(Run::new(Trigger::Schedule, false)))?;
                self.save(now.max(record.handled), retries).map(|()| None)
            }
        }
    }

    /// A new data folder, or a changed schedule, has missed nothing.
    fn start(&mut self, now: DateTime<Utc>) -> Result<()> {
        match document::read::<Record>(&*self.storage.store, PATH) {
            Ok(Some(record)) if record.schedule == self.schedule.to_string() => {
                let due = self.schedule.next_after(record.handled);
                self.state = Some((record, due));
                return Ok(());
            }
            Err(error) if error.kind == ErrorKind::Damaged => {
                tracing::error!(
                    "{PATH} is unreadable, so a run missed during downtime is not made up: {error}"
                );
            }
            Err(error) => return Err(error),
            Ok(_) => {}
        }
        self.save(now, 0)
    }

    fn save(&mut self, handled: DateTime<Utc>, retries: u32) -> Result<()> {
        let record = Record { schedule: self.schedule.to_string(), handled, retries };
        let (record, _) = self.state.insert((record, self.schedule.next_after(handled)));
        document::write(&*self.storage.store, PATH, record)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::Fixture;

    fn at(seconds: i64) -> DateTime<Utc> {
        DateTime::UNIX_EPOCH + TimeDelta::seconds(seconds)
    }

    #[test]
    fn a_due_run_waits_for_the_one_before() {
        assert_eq!(decide(Some(at(60)), 0, LastRun::Done, at(59)), Decision::Wait(Some(at(60))));
        assert_eq!(decide(Some(at(60)), 3, LastRun::Done, at(60)), Decision::Submit { retries: 0 });
        assert_eq!(decide(Some(at(60)), 0, LastRun::Unfinished, at(900)), Decision::Wait(None));
    }

    #[test]
    fn a_failed_run_is_retried_ever_more_slowly() {
        let failed = LastRun::Failed { at: at(0), kind: ErrorKind::Unavailable };
        for (retries, pause) in [(0, 30), (1, 60), (2, 120), (7, 3600), (1000, 3600)] {
            assert_eq!(decide(Some(at(86_400)), retries, failed, at(1)), Decision::Wait(Some(at(pause))));
            assert_eq!(decide(None, retries, failed, at(pause)), Decision::Submit { retries: retries + 1 });
        }
    }

    #[test]
    fn a_failing_view_is_retried_twice_and_then_on_schedule() {
        let (due, failed) = (Some(at(9_000)), LastRun::Failed { at: at(0), kind: ErrorKind::Invalid });
        assert_eq!(decide(due, 1, failed, at(8_000)), Decision::Submit { retries: 2 });
        assert_eq!(decide(due, 2, failed, at(8_000)), Decision::Wait(due));
        assert_eq!(decide(due, 2, failed, at(9_000)), Decision::Submit { retries: 0 });
    }

    #[test]
    fn downtime_is_made_up_with_one_run_but_a_first_start_or_a_new_schedule_with_none() {
        let fixture = Fixture::new();
        let jobs = &fixture.storage.jobs;
        let runs_after_restart = |line: &str, day: i64| {
            let mut scheduler =
                Scheduler::new(fixture.storage.clone(), Schedule::parse(line, "UTC").unwrap());
            for second in 0..3 {
                scheduler.tick(at(day * 86_400 + second)).unwrap();
                if let Some(job) = jobs.claim(|_| true).unwrap() {
                    jobs.update(&job.id, |job| job.state = JobState::Landed).unwrap();
                }
            }
            jobs.list().len()
        };
        assert_eq!(runs_after_restart("0 2 * * *", 10), 0);
        assert_eq!(runs_after_restart("0 2 * * *", 15), 1);
        assert_eq!(runs_after_restart("0 2 * * *", 15), 1);
        assert_eq!(runs_after_restart("0 3 * * *", 20), 1);
    }
}
