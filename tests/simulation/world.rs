//! A server, its disk and its clients, moved one step at a time and checked against the model after each.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use dovetail_serving_layer::{ReplyPosition, Service};
use dovetail_shared_logic::{Error, ErrorKind, Result};
use dovetail_storage::jobs::Task;
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use rand::prelude::*;
use tempfile::TempDir;

use super::disk::{Fault, SimulatedDisk};
use super::model::{Answers, Change, DEFINITIONS, Effect, Event, Fate, Model, STREAMS, VIEWS};
use super::process::{Process, drive};
use super::requests;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Ingest,
    /// Sends the latest ingest request again, with its idempotency key.
    Resend,
    Load,
    Erase,
    /// Creates, replaces or drops a view.
    Define,
    /// Gives the streams a retention, once the views are defined.
    Retain,
    FullRun,
    IncrementalRun,
    /// The batch layer does its oldest job.
    Job,
    Archive,
    /// Archives one event at a time, until there are files enough to compact.
    Fragment,
    Compact,
    CleanUp,
    /// The speed layer takes one turn: it catches up, builds new deltas, or switches to them.
    Speed,
    Restart,
    /// Space is freed, and every layer works until nothing is left to do.
    Settle,
}

/// What becomes of the disk's cache when the process dies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crash {
    Kill,
    PowerLoss,
}

struct Request {
    reply: LocalBoxFuture<'static, Result<ReplyPosition>>,
    /// Its place in the model, if it changes what queries show.
    change: Option<usize>,
    is_repeat: bool,
    /// How many calls had failed when it was sent.
    failures: usize,
}

pub struct World {
    pub disk: Arc<SimulatedDisk>,
    pub rng: StdRng,
    process: Option<Process>,
    /// How many processes have been started.
    lives: usize,
    spill: bool,
    requests: Vec<Request>,
    model: Model,
    next_id: i64,
    /// The last answers, with the process, the snapshot and the count of removed files that they were for.
    answers: Option<((usize, String, usize), Answers)>,
    folder: TempDir,
}

impl World {
    /// An empty disk, and no process yet.
    pub fn new(seed: u64) -> Self {
        let folder = tempfile::Builder::new().prefix("dovetail-simulation-").tempdir().unwrap();
        let mut rng = StdRng::seed_from_u64(seed);
        Self {
            disk: Arc::new(SimulatedDisk::new(folder.path(), rng.random())),
            spill: rng.random_bool(0.2),
            rng,
            process: None,
            lives: 0,
            requests: Vec::new(),
            model: Model::default(),
            next_id: 0,
            answers: None,
            folder,
        }
    }

    pub fn has_queued_job(&self) -> bool {
        self.process
            .as_ref()
            .is_some_and(|process| process.storage.jobs.newest(|job| !job.is_finished()).is_some())
    }

    /// Takes a step, in which `fault` strikes after its number of calls to the disk. Says whether it did.
    pub fn step(&mut self, step: Step, fault: Option<(Fault, usize)>, crash: Crash) -> bool {
        self.disk.note(format!("{step:?}"));
        if step == Step::Restart {
            self.stop(crash);
        }
        fault.inspect(|&(fault, calls)| self.disk.arm(fault, calls));
        self.take(step);
        self.collect_replies();
        let has_struck = !self.disk.disarm() && fault.is_some();
        if self.disk.is_dead() || self.process.is_none() {
            self.stop(crash);
            if self.answers.is_none() {
                // A new data folder needs some space.
                self.disk.free_space();
            }
            self.start().unwrap_or_else(|error| panic!("the server does not start: {error}"));
        }
        self.check();
        has_struck
    }

    /// Checks that the server recovers in full, and that it leaves no garbage.
    pub fn finish(&mut self) {
        self.step(Step::Restart, None, Crash::PowerLoss);
        self.step(Step::Settle, None, Crash::PowerLoss);
        if self.model.has_retention {
            [Step::FullRun, Step::Settle].into_iter().for_each(|step| _ = self.step(step, None, Crash::Kill));
            self.model.check_expired();
        }
        let process = self.process();
        process.batch.clean_up().unwrap();
        let (store, manifest) = (&process.storage.store, process.storage.manifests.latest());
        let stored = ["master", "views", "history", "uploads", "pending"]
            .into_iter()
            .flat_map(|folder| store.list(folder).unwrap());
        assert_eq!(
            stored.collect::<BTreeSet<_>>(),
            manifest.paths().map(String::from).collect(),
            "the files"
        );
    }

    fn process(&mut self) -> &mut Process {
        self.process.as_mut().unwrap()
    }

    fn service(&mut self) -> Arc<Service> {
        self.process().service.clone()
    }

    fn take(&mut self, step: Step) {
        let failures = self.disk.failures();
        let stream = usize::from(self.rng.random_bool(0.25));
        let outcome = match step {
            Step::Ingest | Step::Load => {
                let count = self.rng.random_range(1..5);
                let events = self.events(count);
                return self.ask(match step {
                    Step::Ingest => Effect::Ingest { stream, events },
                    _ => Effect::Load { stream, events },
                });
            }
            Step::Resend => return self.resend(),
            Step::Erase => return self.erase(stream),
            Step::Define if self.model.has_retention => return,
            Step::Define => return self.define(),
            Step::Retain => {
                self.model.has_retention = true;
                for name in STREAMS {
                    let reply = requests::retain(self.service(), name).boxed_local();
                    self.requests.push(Request { reply, change: None, is_repeat: false, failures });
                }
                return;
            }
            Step::FullRun | Step::IncrementalRun => {
                let reply = requests::run(self.service(), step == Step::IncrementalRun).boxed_local();
                return self.requests.push(Request { reply, change: None, is_repeat: false, failures });
            }
            Step::Job => self.process().batch.do_job().map(drop),
            Step::Archive => self.process().batch.archive(),
            Step::Fragment => (0..9).try_for_each(|_| {
                let events = self.events(1);
                self.ask(Effect::Ingest { stream: 0, events });
                self.collect_replies();
                self.process().batch.archive()
            }),
            Step::Compact => self.process().batch.compact().map(drop),
            Step::CleanUp => self.process().batch.clean_up(),
            Step::Speed => self.process().speed.turn(),
            Step::Restart => self.start().inspect_err(|error| {
                let needs_space = error.message.contains(&io::ErrorKind::StorageFull.to_string());
                assert!(!needs_space || self.answers.is_none(), "no start on a full disk: {error}");
            }),
            Step::Settle => return self.settle(),
        };
        if let Err(error) = outcome {
            self.excuse(&error, failures);
        }
    }

    /// Only a fault of the disk is a reason to fail.
    fn excuse(&self, error: &Error, failures_before: usize) {
        self.disk.note(format!("  failed: {:?}", error.kind));
        let is_log_stopped = error.message.contains("restart the server");
        assert!(self.disk.failures() > failures_before || is_log_stopped, "failed for no reason: {error}");
        assert!(error.kind == ErrorKind::Unavailable || is_doubt(error), "a misleading error: {error:?}");
    }

    fn events(&mut self, count: i64) -> Vec<Event> {
        self.next_id += count;
        let event = |id| Event {
            id,
            item: self.rng.random_range(0..4),
            units: self.rng.random_range(1..Event::OLD_UNITS),
        };
        let mut events: Vec<_> = (self.next_id - count..self.next_id).map(event).collect();
        // The model knows a request by its first event, so that one stays.
        if let [_, .., last] = &mut events[..] {
            last.units = Event::OLD_UNITS;
        }
        events
    }

    fn ask(&mut self, effect: Effect) {
        self.model.changes.push(Change { effect, fate: Fate::Open });
        self.send(self.model.changes.len() - 1, false);
    }

    fn send(&mut self, change: usize, is_repeat: bool) {
        let effect = self.model.changes[change].effect.clone();
        self.disk.note(format!("  request {change}: {effect:?}"));
        let reply = requests::change(self.service(), self.process().storage.clone(), effect).boxed_local();
        self.requests.push(Request {
            reply,
            change: Some(change),
            is_repeat,
            failures: self.disk.failures(),
        });
    }

    fn resend(&mut self) {
        let is_ingest = |change: &Change| matches!(change.effect, Effect::Ingest { .. });
        let Some(change) = self.model.changes.iter().rposition(is_ingest) else { return };
        let fate = &mut self.model.changes[change].fate;
        let is_repeat = *fate != Fate::Void;
        if !is_repeat {
            *fate = Fate::Open;
        }
        self.send(change, is_repeat);
    }

    fn erase(&mut self, wanted: usize) {
        let stream = if self.model.erasable(wanted).is_empty() { 1 - wanted } else { wanted };
        let ids: Vec<i64> = self.model.erasable(stream).choose_multiple(&mut self.rng, 3).copied().collect();
        if !ids.is_empty() {
            self.ask(Effect::Erase { stream, ids });
        }
    }

    fn define(&mut self) {
        let free = (0..VIEWS.len()).filter(|&view| !self.model.is_changing(view));
        let Some(view) = free.choose(&mut self.rng) else { return };
        let others = (0..DEFINITIONS.len()).map(Some).chain([None]);
        let definition =
            others.filter(|other| *other != self.model.views[view]).choose(&mut self.rng).unwrap();
        self.ask(Effect::Define { view, definition });
    }

    fn collect_replies(&mut self) {
        for mut request in std::mem::take(&mut self.requests) {
            let Some(reply) = drive(&mut request.reply) else {
                self.requests.push(request);
                continue;
            };
            if let Err(error) = &reply {
                self.excuse(error, request.failures);
            }
            let Some(number) = request.change else { continue };
            let fate = &mut self.model.changes[number].fate;
            match (reply, fate.clone()) {
                (Ok(_), Fate::Shown) => {}
                (Ok(position), _) => *fate = Fate::Promised(position),
                (Err(_), Fate::Doubtful(_)) => *fate = Fate::Doubtful(self.lives),
                (Err(_), _) if request.is_repeat => {}
                // A dead process tells nobody.
                (Err(error), _) if is_doubt(&error) || self.disk.is_dead() => doubt(fate, self.lives),
                (Err(error), Fate::Shown) => panic!("request {number} has shown, yet is refused: {error}"),
                (Err(_), _) => *fate = Fate::Void,
            }
            self.disk.note(format!("  request {number} is {fate:?}"));
        }
    }

    fn stop(&mut self, crash: Crash) {
        self.disk.note(format!("  {crash:?}"));
        self.disk.kill();
        self.requests.clear();
        self.process = None;
        self.model.changes.iter_mut().for_each(|change| doubt(&mut change.fate, self.lives));
        if crash == Crash::PowerLoss {
            self.disk.lose_power();
        }
        self.disk.revive();
    }

    fn start(&mut self) -> Result<()> {
        self.lives += 1;
        let mut process = Process::start(&self.disk, &self.folder.path().join("data"), self.spill)?;
        for name in STREAMS.into_iter().filter(|_| self.answers.is_none()) {
            let mut reply = requests::create_stream(process.service.clone(), name).boxed_local();
            let early = drive(&mut reply);
            process.catch_up();
            early.or_else(|| drive(&mut reply)).unwrap()?;
        }
        self.process = Some(process);
        self.check();
        self.model.check_promises_kept();
        Ok(())
    }

    fn settle(&mut self) {
        self.disk.free_space();
        let process = self.process();
        while process.batch.do_job().unwrap() {}
        let cleaned = process.batch.clean_up();
        process.catch_up();
        for job in process.storage.jobs.list() {
            let Task::Run(run) = &job.task else { continue };
            assert!(run.views.iter().all(|view| view.drifted_rows.unwrap_or(0) == 0), "drift: {run:?}");
        }
        self.collect_replies();
        assert!(self.requests.is_empty(), "a request gets no reply");
        self.check();
        self.model.check_promises_kept();
        if let Err(error) = cleaned {
            return self.excuse(&error, self.disk.failures());
        }
        // What has not come of an earlier process's work by now never may.
        for change in &mut self.model.changes {
            if matches!(change.fate, Fate::Doubtful(life) if life < self.lives) {
                change.fate = Fate::Void;
            }
        }
    }

    /// A snapshot never changes, so queries are run again only for a new one, or when files have been removed.
    fn check(&mut self) {
        let state = (self.lives, self.process().served(), self.disk.removals());
        let answers = match self.answers.take() {
            Some((known, answers)) if known == state => answers,
            _ => self.process().answers(),
        };
        self.model.check(&answers);
        self.answers = Some((state, answers));
    }
}

fn is_doubt(error: &Error) -> bool {
    error.kind == ErrorKind::Internal && error.message.contains("may or may not")
}

fn doubt(fate: &mut Fate, life: usize) {
    if *fate == Fate::Open {
        *fate = Fate::Doubtful(life);
    }
}
