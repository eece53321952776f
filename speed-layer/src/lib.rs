//! The speed layer: it follows the log, keeps each view's delta current, and publishes snapshots.
//!
//! One thread owns the snapshot. It adds new events to the deltas, and takes up each new manifest. Whatever
//! takes long happens beside it while the old snapshot stays current: building deltas from new cuts, merging
//! large tiers, and looking for drift. A restart, a new view and a batch landing are all that one handoff.
//!
//! Several processes may run it at once, each on its own. The delta store picks the one that replicas follow.

mod budget;
mod catch_up;
mod compaction;
mod drift;
mod handoff;
mod repair;
mod spill;
#[cfg(feature = "simulation")]
mod steps;

use std::sync::Arc;
use std::time::Duration;

use budget::Budget;
use catch_up::Updater;
use compaction::Compactions;
use dovetail_query::Priority;
use dovetail_storage::Storage;
use dovetail_storage::snapshot::Snapshot;
use handoff::Handoff;
use spill::MemoryLimit;
#[cfg(feature = "simulation")]
pub use steps::SpeedSteps;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

/// How long a view that is due for repair waits for its next try.
const RETRY_PAUSE: Duration = Duration::from_secs(2);

pub struct Options {
    /// What the deltas may hold. Near it an incremental run is requested, and past it they spill to files.
    pub memory_bytes: usize,
}

pub struct SpeedLayer {
    updater: Updater,
    runtime: Handle,
    /// What is served. There is none until the first handoff.
    current: Option<Arc<Snapshot>>,
    /// The deltas being built for a newer manifest.
    building: Option<JoinHandle<Handoff>>,
    /// When to hand off again though no manifest has come.
    retry: Option<Instant>,
    compactions: Compactions,
    budget: Budget,
    landings: mpsc::UnboundedSender<drift::Landing>,
}

impl SpeedLayer {
    /// Runs until `stop`. The first snapshot is published once every view has caught up with the log.
    pub fn start(storage: Storage, options: Options, stop: CancellationToken) -> JoinHandle<()> {
        let (layer, landed) = Self::new(storage.clone(), options, stop);
        tokio::spawn(drift::reconcile(storage, landed));
        // Rayon's global pool is the host program's, and its stacks may be too small.
        tokio::task::spawn_blocking(|| apart("worker", Priority::Normal, None, || layer.run()))
    }

    fn new(
        storage: Storage,
        options: Options,
        stop: CancellationToken,
    ) -> (Self, mpsc::UnboundedReceiver<drift::Landing>) {
        let (landings, landed) = mpsc::unbounded_channel();
        let layer = Self {
            updater: Updater { storage, memory: MemoryLimit::new(options.memory_bytes), stop },
            runtime: Handle::current(),
            current: None,
            building: None,
            retry: None,
            compactions: Compactions::new(options.memory_bytes),
            budget: Budget::new(options.memory_bytes),
            landings,
        };
        (layer, landed)
    }

    fn run(mut self) {
        let (mut log_end, mut manifests) =
            (self.updater.storage.log.end(), self.updater.storage.manifests.subscribe());
        let mut damage = self.updater.storage.run_files.damage.subscribe();
        let mut ready = None;
        loop {
            log_end.mark_unchanged();
            manifests.mark_unchanged();
            let was_building = ready.is_some();
            self.step(ready.take());
            // Manifests that came during the building have yet to be looked at.
            if was_building {
                manifests.mark_changed();
            }
            let retry = self.retry.filter(|_| self.building.is_none());
            let building = async {
                match &mut self.building {
                    Some(building) => building.await,
                    None => std::future::pending().await,
                }
            };
            let mut merged = None;
            self.runtime.block_on(async {
                tokio::select! {
                    _ = self.updater.stop.cancelled() => {}
                    _ = log_end.changed() => {}
                    _ = manifests.changed() => {}
                    _ = damage.changed() => {}
                    () = self.budget.retry() => {}
                    () = tokio::time::sleep_until(retry.unwrap_or_else(Instant::now)), if retry.is_some() => {}
                    done = self.compactions.next(self.current.as_deref()) => merged = Some(done),
                    built = building => ready = Some(built.expect("a view's failure is kept in its state")),
                }
            });
            if self.updater.stop.is_cancelled() {
                return self.updater.storage.deltas.resign();
            }
            if ready.is_some() {
                self.building = None;
            }
            if let Some((merged, current)) = merged.zip(self.current.as_mut()) {
                merged.apply(Arc::make_mut(current));
            }
        }
    }

    /// Brings the snapshot to the end of the log, and to a newer manifest if its deltas are `ready` or need
    /// no building.
    fn step(&mut self, mut ready: Option<Handoff>) {
        if ready.is_none() && self.building.is_none() {
            ready = self.begin_handoff();
        }
        let priority = self.priority();
        // Read after the manifest, so that it covers every cut.
        let mut end = self.updater.storage.log.end().borrow().clone();
        let mut old = self.current.take();
        if let Some(snapshot) = &mut old {
            // Whatever the log says, moving back would count events twice.
            end = end.latest(&snapshot.position);
            catch_up::advance(&self.updater, snapshot, &end);
        }
        let (current, is_switch) = match (ready, old.clone()) {
            (Some(handoff), _) => (Arc::new(handoff.finish(&self.updater, old.as_deref(), &end)), true),
            (None, Some(old)) => (old, false),
            (None, None) => return,
        };
        // A catch-up that was cut short has not reached its position.
        if self.updater.stop.is_cancelled() {
            return;
        }
        self.updater.storage.deltas.publish(current.clone());
        self.compactions.start(&current, &self.runtime);
        self.current = Some(current.clone());
        let needs_repair = current.views.values().any(|state| repair::is_due(&self.updater.storage, state));
        let pending = self.retry.filter(|_| !is_switch);
        self.retry = needs_repair.then(|| pending.unwrap_or_else(|| Instant::now() + RETRY_PAUSE));
        if is_switch {
            // Nobody listens only when the runtime is shutting down.
            let _ = self.landings.send(drift::Landing::new(old.as_deref(), &current, priority));
        }
        self.budget.check(&self.updater.storage, &current);
    }

    /// That of the work around a handoff, which can take its time while every view is served within budget.
    fn priority(&self) -> Priority {
        let is_sound = |current: &Snapshot| current.views.values().all(|state| state.kept.is_ok());
        Priority::low_unless(self.budget.is_over() || !self.current.as_deref().is_some_and(is_sound))
    }

    /// Starts on the newest manifest, if it is new or a retry is due. Returns the handoff if there is nothing
    /// to build.
    fn begin_handoff(&mut self) -> Option<Handoff> {
        let manifest = self.updater.storage.manifests.latest();
        let is_served =
            self.current.as_ref().is_some_and(|current| current.manifest.number == manifest.number);
        if is_served && self.retry.is_none_or(|time| time > Instant::now()) {
            return None;
        }
        let stale = handoff::stale_views(&self.updater.storage, self.current.as_deref(), &manifest);
        if stale.is_empty() {
            return Some(Handoff::unchanged(manifest));
        }
        // Beside the served deltas, the new ones work in half of the memory that their run has just left.
        let mut updater = self.updater.clone();
        updater.memory.bytes /= if self.current.is_some() { 2 } else { 1 };
        let priority = self.priority();
        self.building =
            Some(self.runtime.spawn_blocking(move || Handoff::build(&updater, manifest, &stale, priority)));
        None
    }
}

/// Runs `work` on threads of its own, or here if there are none to be had. In the pool of the served snapshot, each
/// small update would queue behind it.
fn apart<T: Send>(
    name: &'static str,
    priority: Priority,
    threads: Option<usize>,
    work: impl FnOnce() -> T + Send,
) -> T {
    match priority.pool(name, threads) {
        Ok(pool) => pool.install(work),
        Err(_) => work(),
    }
}
