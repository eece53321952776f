//! The delta store on Redis: a changelog that one speed process writes, and that replicas follow into their
//! own memory.
//!
//! Every speed process keeps its own deltas current, and serves from them. The one that holds the lease also
//! writes the changelog. An *epoch* starts with a *reset*, which holds every delta whole, and goes on with
//! *increments*. Whatever goes wrong, the writer's answer is a new epoch, and a follower's is to read the
//! changelog again from its start. Redis holds nothing that cannot be rebuilt, so it needs no persistence.

mod changelog;
mod follower;
mod message;
mod replica;
#[cfg(test)]
mod tests;
mod writer;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use changelog::Address;
use dovetail_shared_logic::statement::limits::STACK_BYTES;
use dovetail_shared_logic::{Environment, Error, Result};
use parking_lot::Mutex;
use tokio::sync::watch;
use writer::Outbox;

use super::DeltaStore;
use crate::manifest::Manifests;
use crate::runs::RunFiles;
use crate::snapshot::Snapshot;
use crate::{Backends, Roles};

/// How long a writer may be silent before a standby takes over.
const LEASE: Duration = Duration::from_secs(5);
/// How often an idle writer, standby or follower looks at Redis, and how long it rests after a failure.
const BEAT: Duration = Duration::from_millis(500);

pub struct RedisDeltas {
    snapshots: watch::Sender<Option<Arc<Snapshot>>>,
    outbox: Arc<Outbox>,
    writer: Mutex<Option<JoinHandle<()>>>,
    /// The follower runs until this is dropped.
    alive: Arc<()>,
}

impl RedisDeltas {
    /// The store that the process's roles call for.
    pub(crate) fn connect(
        url: &str,
        backends: &Backends,
        process: &str,
        manifests: &Arc<Manifests>,
        run_files: &Arc<RunFiles>,
    ) -> Result<Self> {
        match backends.roles {
            Roles { speed: true, .. } => Self::writing(url, &backends.namespace, process),
            Roles { serving: true, .. } => Self::following(
                url,
                &backends.namespace,
                backends.environment.clone(),
                manifests.clone(),
                run_files.clone(),
            ),
            _ => Ok(Self::idle()),
        }
    }

    /// The store of a process that runs the speed layer. A lease in the name of `process` is taken back at once.
    fn writing(url: &str, namespace: &str, process: &str) -> Result<Self> {
        let (address, process) = (Address::reach(url, namespace)?, process.to_owned());
        let deltas = Self::idle();
        let outbox = deltas.outbox.clone();
        *deltas.writer.lock() =
            Some(spawn("redis-writer", move || writer::run(&address, &process, &outbox))?);
        Ok(deltas)
    }

    /// The store of a process that serves what another's speed layer publishes.
    fn following(
        url: &str,
        namespace: &str,
        environment: Environment,
        manifests: Arc<Manifests>,
        run_files: Arc<RunFiles>,
    ) -> Result<Self> {
        let (address, deltas) = (Address::reach(url, namespace)?, Self::idle());
        let follower = follower::Follower {
            address,
            environment,
            manifests,
            run_files,
            snapshots: deltas.snapshots.clone(),
            alive: Arc::downgrade(&deltas.alive),
        };
        spawn("redis-follower", move || follower.run())?;
        Ok(deltas)
    }

    /// The store of a process that neither publishes nor serves.
    fn idle() -> Self {
        Self {
            snapshots: watch::Sender::default(),
            outbox: Arc::default(),
            writer: Mutex::default(),
            alive: Arc::default(),
        }
    }
}

impl DeltaStore for RedisDeltas {
    fn publish(&self, snapshot: Arc<Snapshot>) {
        // The writer competes for the lease from the first offer on, so another process leads until then.
        if snapshot.recovering() == 0 {
            self.outbox.offer(snapshot.clone());
        }
        self.snapshots.send_replace(Some(snapshot));
    }

    fn subscribe(&self) -> watch::Receiver<Option<Arc<Snapshot>>> {
        self.snapshots.subscribe()
    }

    fn is_standby(&self) -> bool {
        self.outbox.is_standby()
    }

    fn holds_lease(&self) -> bool {
        self.outbox.holds_lease()
    }

    fn resign(&self) {
        self.outbox.close();
        if let Some(writer) = self.writer.lock().take() {
            // The panic of a writer has been reported, and its lease lapses.
            let _ = writer.join();
        }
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
