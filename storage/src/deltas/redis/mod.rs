//! The delta store on Redis: a changelog for each speed worker, which replicas follow into their own memory.
//!
//! An *epoch* of a changelog starts with a *reset*, which holds the worker's deltas whole, and goes on with
//! *increments*. Whatever goes wrong, the writer's answer is a new epoch, and a follower's is to read the
//! changelog again from its start. Redis holds nothing that cannot be rebuilt, so it needs no persistence.
//!
//! A process that keeps all the deltas serves from them. Any other [joins the pieces](super::pieces) of all workers.

mod address;
mod changelog;
mod follower;
mod landings;
mod lead;
mod message;
mod replica;
mod screen;
#[cfg(test)]
mod tests;
mod writer;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use address::Address;
use dovetail_shared_logic::statement::limits::STACK_BYTES;
use dovetail_shared_logic::{Error, Result};
use lead::Standing;
use parking_lot::Mutex;
use replica::Context;
use screen::Screen;
use tokio::sync::watch;
use writer::Outbox;

use super::{DeltaStore, Piece};
use crate::Backends;
use crate::jobs::JobId;
use crate::manifest::Manifests;
use crate::runs::RunFiles;
use crate::snapshot::Snapshot;

/// How long a worker may be silent before it counts as gone.
const LEASE: Duration = Duration::from_secs(5);
/// How often an idle writer, standby or follower looks at Redis, and how long it rests after a failure.
const BEAT: Duration = Duration::from_millis(500);

pub struct RedisDeltas {
    process: Arc<str>,
    /// A process that neither publishes nor serves has none.
    link: Option<(Address, Context)>,
    /// The follower runs until this is dropped.
    screen: Arc<Screen>,
    outbox: Arc<Outbox>,
    standing: Arc<Standing>,
    writers: Mutex<Vec<JoinHandle<()>>>,
}

impl RedisDeltas {
    /// The store that the process's roles call for. What is in the name of `process` is taken back at once.
    pub(crate) fn connect(
        url: &str,
        backends: &Backends,
        process: &str,
        manifests: &Arc<Manifests>,
        run_files: &Arc<RunFiles>,
    ) -> Result<Self> {
        let mut deltas = Self {
            process: process.into(),
            link: None,
            screen: Arc::new(Screen::new(backends.roles)),
            outbox: Arc::default(),
            standing: Arc::default(),
            writers: Mutex::default(),
        };
        if !backends.roles.speed && !backends.roles.serving {
            return Ok(deltas);
        }
        let address = Address::reach(url, &backends.namespace)?;
        let context = Context {
            environment: backends.environment.clone(),
            manifests: manifests.clone(),
            run_files: run_files.clone(),
            memory_bytes: backends.replica_bytes,
        };
        if backends.roles.speed {
            for (name, run) in [("redis-writer", writer::run as Task), ("redis-lease", lead::run)] {
                let (address, process) = (address.clone(), deltas.process.clone());
                let (outbox, standing) = (deltas.outbox.clone(), deltas.standing.clone());
                deltas
                    .writers
                    .get_mut()
                    .push(spawn(name, move || run(&address, &process, &outbox, &standing))?);
            }
        }
        let (link, screen) = ((address.clone(), context.clone()), Arc::downgrade(&deltas.screen));
        spawn("redis-follower", move || follower::run(&link.0, &link.1, &screen))?;
        deltas.link = Some((address, context));
        Ok(deltas)
    }
}

/// Runs until the outbox is closed.
type Task = fn(&Address, &str, &Outbox, &Standing);

impl DeltaStore for RedisDeltas {
    fn publish(&self, snapshot: Arc<Snapshot>) {
        // A worker competes for the lead from its first offer on, so another leads until then.
        if snapshot.recovering() == 0 {
            self.outbox.offer(snapshot.clone());
        }
        self.screen.show_own(Piece { worker: self.process.clone(), snapshot });
    }

    fn subscribe(&self) -> watch::Receiver<Option<Arc<Snapshot>>> {
        self.screen.subscribe()
    }

    fn is_standby(&self) -> bool {
        !self.standing.is_leading()
    }

    fn holds_lease(&self) -> bool {
        self.standing.holds_lease()
    }

    fn has_company(&self) -> bool {
        self.standing.has_company()
    }

    fn note_assignment(&self, is_assigned: bool) {
        self.standing.note_assignment(is_assigned);
    }

    fn want_whole(&self, is_wanted: bool) {
        self.screen.want_whole(is_wanted);
    }

    fn pieces(&self) -> Vec<Piece> {
        self.screen.pieces()
    }

    fn hand_in(&self, run: &JobId, sides: Option<[&Snapshot; 2]>) -> Result<()> {
        let link = self.link.as_ref().filter(|_| self.standing.has_company());
        link.map_or(Ok(()), |(address, _)| landings::hand_in(address, run, &self.process, sides))
    }

    fn gather(&self, run: &JobId, own: [&Snapshot; 2]) -> Result<Option<[Snapshot; 2]>> {
        let Some((address, context)) = &self.link else { return Ok(None) };
        landings::gather(address, context, run, own, || self.outbox.is_open())
    }

    fn resign(&self) {
        self.outbox.close();
        // The panic of a writer has been reported, and its lease lapses.
        self.writers.lock().drain(..).for_each(|writer| _ = writer.join());
    }

    fn name(&self) -> &'static str {
        "redis"
    }
}

impl Drop for RedisDeltas {
    fn drop(&mut self) {
        self.outbox.close();
    }
}

fn spawn<T: Send + 'static>(name: &str, work: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>> {
    Ok(std::thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(work)?)
}

/// Runs `session` again after each failure, until it ends well. A failure that persists is logged once, and
/// tried ever less often, since a session may move every delta.
fn persist(task: &str, is_wanted: impl Fn() -> bool, mut session: impl FnMut(&mut bool) -> Result<()>) {
    const MOST_BEATS: usize = 8;
    let (mut last, mut beats) = (None, 1);
    while is_wanted() {
        let mut has_worked = false;
        let outcome = catch_unwind(AssertUnwindSafe(|| session(&mut has_worked)));
        let Err(error) = outcome.unwrap_or_else(|_| Err(Error::internal("it panicked"))) else { return };
        if has_worked || last.as_ref() != Some(&error) {
            tracing::warn!("{task} failed, and will be tried again: {error}");
            (last, beats) = (Some(error), 1);
        } else {
            beats = MOST_BEATS.min(2 * beats);
        }
        (0..beats).take_while(|_| is_wanted()).for_each(|_| std::thread::sleep(BEAT));
    }
}
