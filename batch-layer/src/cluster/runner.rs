//! Running one task on an executor.
//!
//! A task's copies of files go with it. So an idle executor holds no events, and none that were since erased.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fmt, fs};

use dovetail_query::update::isolated;
use dovetail_query::{Engine, Priority};
use dovetail_shared_logic::{Error, Result};
use dovetail_storage::manifest::Delegate;
use dovetail_storage::store::{Store, document};
use dovetail_storage::{Backends, Storage};
use tempfile::TempDir;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::steps::perform;
use super::task::{Order, Pulse, Reply, Ticket};
use crate::compute::{Context, Pace, Throttle};

/// How often a task writes its pulse, and looks whether it has been withdrawn.
const BEAT: Duration = Duration::from_secs(1);

pub struct Runner {
    /// Its folder and its sizes are those for one task.
    backends: Backends,
    task_bytes: usize,
    queries: Handle,
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Runner")
    }
}

impl Runner {
    /// Fails if the store cannot be reached. `slots` tasks share the memory and the disk space.
    pub fn new(mut backends: Backends, memory_bytes: usize, slots: usize, queries: Handle) -> Result<Self> {
        let task_bytes = memory_bytes / slots;
        backends.cache_bytes = task_bytes as u64 / 8;
        backends.store.iter_mut().for_each(|store| store.cache_bytes /= slots as u64);
        backends.folder.push("tasks");
        // A killed predecessor may have left its tasks' folders.
        fs::remove_dir_all(&backends.folder).ok();
        fs::create_dir_all(&backends.folder)
            .map_err(|error| Error::from(error).within(backends.folder.display()))?;
        let runner = Self { backends, task_bytes, queries };
        runner.connect(&runner.backends.namespace)?;
        Ok(runner)
    }

    /// An error of the kind `Unavailable` asks for another attempt.
    pub fn run(&self, ticket: &Ticket) -> Result<Reply> {
        ticket.check_release()?;
        let (_folder, storage) = self.connect(&ticket.namespace)?;
        let engine = Engine::new(storage.clone(), self.task_bytes / 8 * 3)?;
        let order: Order = document::read(&*storage.store, &ticket.order)?.ok_or_else(|| {
            Error::unavailable("an executor does not find its task; give it the same --store as the servers")
        })?;
        let writer = Delegate::new(&order.writer);
        let attempt = Attempt::default();
        attempt.throttle.limit(order.events_per_second);
        let context = Context {
            storage: &storage,
            engine: &engine,
            runtime: &self.queries,
            stop: &attempt.withdrawn,
            pace: &attempt,
            manifest: &order.manifest,
            writer: &writer,
            thread_bytes: self.task_bytes / 2,
        };
        let pool = Priority::Normal.pool("task", Some(1))?;
        let reply = std::thread::scope(|scope| {
            let (_running, ended) = mpsc::channel::<()>();
            let (attempt, store, name) = (&attempt, &*storage.store, writer.attempt());
            scope.spawn(move || attempt.beat(store, ticket, name, &ended));
            pool.install(|| isolated(|| perform(&context, &order)))
        });
        // Work that was cut short must not pass for a result.
        attempt.advance(0).and(reply)
    }

    fn connect(&self, namespace: &str) -> Result<(TempDir, Storage)> {
        let folder = tempfile::tempdir_in(&self.backends.folder)?;
        let (path, namespace) = (folder.path().to_owned(), namespace.to_owned());
        let storage = Storage::files_only(&Backends { folder: path, namespace, ..self.backends.clone() })?;
        Ok((folder, storage))
    }
}

#[derive(Default)]
struct Attempt {
    withdrawn: CancellationToken,
    events: AtomicU64,
    throttle: Throttle,
}

impl Attempt {
    /// Keeps in touch with the job until `ended` is closed. A beat that fails is made up for by the next.
    fn beat(&self, store: &dyn Store, ticket: &Ticket, attempt: &str, ended: &mpsc::Receiver<()>) {
        let mut pulse = Pulse { attempt: attempt.to_owned(), ..Pulse::default() };
        while ended.recv_timeout(BEAT) == Err(RecvTimeoutError::Timeout) {
            if matches!(store.get(&ticket.order), Ok(None)) {
                return self.withdrawn.cancel();
            }
            (pulse.beat, pulse.events) = (pulse.beat + 1, self.events.load(Ordering::Relaxed));
            if let Err(error) = document::write(store, &ticket.pulse(), &pulse) {
                tracing::warn!("cannot report a task's progress: {error}");
            }
        }
    }
}

impl Pace for Attempt {
    /// The job has counted its tasks' events already.
    fn expect(&self, _: u64) {}

    fn advance(&self, events: u64) -> Result<()> {
        self.throttle.pay(events, || match self.withdrawn.is_cancelled() {
            true => Err(Error::unavailable("the task was withdrawn")),
            false => Ok(()),
        })?;
        self.events.fetch_add(events, Ordering::Relaxed);
        Ok(())
    }
}
