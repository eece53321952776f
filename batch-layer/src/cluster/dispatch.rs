//! Seeing a job's tasks through on the cluster.
//!
//! Ballista moves the tasks of a lost executor to others. Here the rest is made good: a scheduler that
//! restarts, a message that is lost, a store that fails an executor. However often a task runs, one reply is
//! taken, and it names only the files of the attempt that gave it.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use dovetail_shared_logic::{Error, ErrorKind, Result};
use dovetail_storage::manifest::Writer;
use dovetail_storage::runs;
use dovetail_storage::store::{Store, document};
use futures::FutureExt;
use tokio_util::task::AbortOnDropHandle;

use super::task::{Order, Pulse, Reply, Ticket};
use super::{Cluster, plan};
use crate::tracker::Tracker;

const TICK: Duration = Duration::from_millis(20);
/// How often a task's pulse is read.
const LOOK: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// A task that fails or loses its executor this often is taken to be the cause.
const MOST_FAILURES: usize = 5;

pub struct Task {
    pub order: Order,
    /// The events that it will read.
    pub events: u64,
}

/// Returns a reply for each task, in their order. Whenever it returns, no task is left on the cluster.
pub fn run(cluster: &Cluster, tracker: &Tracker, writer: &Writer, tasks: Vec<Task>) -> Result<Vec<Reply>> {
    tracker.expect(tasks.iter().map(|task| task.events).sum());
    // Each task keeps to the whole limit, so they must take turns.
    let width = if tracker.events_per_second().is_some() { 1 } else { tasks.len() };
    let mut dispatch = Dispatch { cluster, tracker, writer, last_life: Instant::now(), trouble: None };
    let mut tracks: Vec<_> = tasks.into_iter().map(|task| Track::new(task, cluster.timeout / 2)).collect();
    while tracks.iter().any(|track| track.reply.is_none()) {
        for track in tracks.iter_mut().filter(|track| track.reply.is_none()).take(width) {
            tracker.advance(0)?;
            dispatch.tend(track)?;
        }
        if dispatch.last_life.elapsed() > cluster.timeout {
            return Err(dispatch.failure(&format!("ran no task for {:?}", cluster.timeout)));
        }
        std::thread::sleep(TICK);
    }
    Ok(tracks.into_iter().filter_map(|track| track.reply).collect())
}

struct Dispatch<'a> {
    cluster: &'a Cluster,
    tracker: &'a Tracker<'a>,
    writer: &'a Writer,
    /// When any task was last seen to run.
    last_life: Instant,
    /// What last went wrong.
    trouble: Option<String>,
}

/// One task's course.
struct Track<'a> {
    task: Task,
    flight: Option<Flight<'a>>,
    reply: Option<Reply>,
    /// The earliest time to submit it.
    due: Instant,
    /// How long it may be silent. It doubles, since the task may only be waiting for its turn.
    patience: Duration,
    /// The attempts whose pulse was seen, and the failures that were reported.
    attempts: HashSet<String>,
    failures: usize,
    /// The events that count as done.
    counted: u64,
}

/// A submitted task. Dropping it withdraws the task.
struct Flight<'a> {
    store: &'a dyn Store,
    ticket: Ticket,
    outcome: AbortOnDropHandle<datafusion::error::Result<Result<Reply>>>,
    pulse: Pulse,
    looked: Instant,
    heard: Instant,
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        // What stays behind is named after the job's writer, so clean-up removes it.
        for path in [&self.ticket.order, &self.ticket.pulse()] {
            self.store.delete(path).ok();
        }
    }
}

impl Track<'_> {
    fn new(task: Task, patience: Duration) -> Self {
        let (due, attempts) = (Instant::now(), HashSet::new());
        Self { task, flight: None, reply: None, due, patience, attempts, failures: 0, counted: 0 }
    }
}

impl<'a> Dispatch<'a> {
    fn tend(&mut self, track: &mut Track<'a>) -> Result<()> {
        let Some(flight) = &mut track.flight else {
            if track.due <= Instant::now() {
                track.flight = Some(self.submit(&track.task.order)?);
            }
            return Ok(());
        };
        match (&mut flight.outcome).now_or_never() {
            None => self.listen(track),
            Some(Ok(Ok(Ok(reply)))) => {
                self.count(track, track.task.events);
                (track.flight, track.reply) = (None, Some(reply));
            }
            Some(Ok(Ok(Err(error)))) if error.kind != ErrorKind::Unavailable => return Err(error),
            Some(Ok(Ok(Err(error)))) => {
                track.failures += 1;
                self.retry(track, error.message);
            }
            Some(Ok(Err(error))) => self.retry(track, error.message().into_owned()),
            Some(Err(panic)) => self.retry(track, panic.to_string()),
        }
        if track.failures >= MOST_FAILURES || track.attempts.len() > MOST_FAILURES {
            return Err(self.failure(&format!("failed one task {MOST_FAILURES} times")));
        }
        Ok(())
    }

    fn submit(&self, order: &Order) -> Result<Flight<'a>> {
        let store = &*self.tracker.storage.store;
        let path = self.writer.path(&format!("{}/tasks", runs::FOLDER), "json");
        document::write(store, &path, order)?;
        let ticket = Ticket::new(&self.cluster.namespace, path);
        let outcome =
            self.tracker.runtime.spawn(plan::submit(self.cluster.scheduler.clone(), ticket.clone()));
        let (outcome, now) = (AbortOnDropHandle::new(outcome), Instant::now());
        Ok(Flight { store, ticket, outcome, pulse: Pulse::default(), looked: now, heard: now })
    }

    /// Reads a task's pulse if it is time to. A task that has none for long is submitted anew.
    fn listen(&mut self, track: &mut Track) {
        let Some(flight) = track.flight.as_mut().filter(|flight| flight.looked.elapsed() >= LOOK) else {
            return;
        };
        flight.looked = Instant::now();
        match document::read::<Pulse>(flight.store, &flight.ticket.pulse()) {
            Ok(Some(pulse)) if pulse != flight.pulse => {
                let events = pulse.events.min(track.task.events);
                track.attempts.insert(pulse.attempt.clone());
                (flight.pulse, flight.heard) = (pulse, Instant::now());
                self.count(track, events);
            }
            _ if flight.heard.elapsed() > track.patience => {
                track.patience = track.patience.saturating_mul(2);
                track.flight = None;
            }
            _ => {}
        }
    }

    /// Notes that a task has got to `events`. What a later attempt reads again is not counted again.
    fn count(&mut self, track: &mut Track, events: u64) {
        self.last_life = Instant::now();
        self.tracker.count(events.saturating_sub(track.counted));
        track.counted = track.counted.max(events);
    }

    fn retry(&mut self, track: &mut Track, trouble: String) {
        if self.trouble.as_ref() != Some(&trouble) {
            tracing::warn!("job {}: a task will be submitted again: {trouble}", self.tracker.id);
        }
        self.trouble = Some(trouble);
        (track.flight, track.due) = (None, Instant::now() + RETRY_PAUSE);
    }

    fn failure(&self, what: &str) -> Error {
        let trouble = self.trouble.as_ref().map(|trouble| format!(" The last error: {trouble}"));
        Error::unavailable(format!(
            "the Ballista cluster at {} {what}; check that its scheduler and an executor run, and read their \
             logs.{}",
            self.cluster.scheduler,
            trouble.unwrap_or_default()
        ))
    }
}
