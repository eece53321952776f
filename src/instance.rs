//! The life of an embedded Dovetail: one thread starts the layers, watches them, and takes them down. Each call
//! moves to their runtime.
//!
//! Handles reach the serving layer only through [`Instance::serving`], which that thread empties as it stops. So a
//! handle, a feed or a router that outlives the shutdown holds no storage, and the data folder is free.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use axum::Router;
use dovetail_serving_layer::Service;
use dovetail_shared_logic::statement::limits::STACK_BYTES;
use dovetail_shared_logic::{Error, Result};
use dovetail_storage::store::LocalStore;
use parking_lot::RwLock;
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinError, JoinHandle};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::wiring::{Layers, Runtimes, Settings};

/// How long threads get to let go of the data folder, once the layers have stopped.
const RELEASE_TIME: Duration = Duration::from_secs(30);
const RELEASE_POLL: Duration = Duration::from_millis(10);

pub(crate) struct Serving {
    pub service: Arc<Service>,
    pub routes: Router,
    pub runtime: Handle,
    /// The calls in flight, which a shutdown waits for.
    pub calls: TaskTracker,
}

/// What calls work with, or why none can be made.
type Slot = Arc<RwLock<Result<Arc<Serving>>>>;

/// Dropping it starts the shutdown.
pub(crate) struct Instance {
    slot: Slot,
    stop: DropGuard,
    ended: watch::Receiver<Option<Result<()>>>,
}

impl Instance {
    /// Returns once requests can be served.
    pub async fn start(settings: Settings) -> Result<Self> {
        let no_role =
            "this Dovetail does not have the serving role; add it to its roles, or ask one that has";
        let slot = Arc::new(RwLock::new(Err(Error::invalid(no_role))));
        let (stop, (ready, started), (end, ended)) =
            (CancellationToken::new(), oneshot::channel(), watch::channel(None));
        let life = Life { settings, slot: slot.clone(), stop: stop.clone() };
        let thread = thread::Builder::new().name("dovetail".into()).stack_size(STACK_BYTES);
        thread.spawn(move || end.send_replace(Some(life.run(ready))))?;
        let instance = Self { slot, stop: stop.drop_guard(), ended };
        match started.await {
            Ok(()) => Ok(instance),
            Err(_) => Err(instance.ended().await.err().unwrap_or_else(shut_down)),
        }
    }

    pub fn serving(&self) -> Result<Arc<Serving>> {
        self.slot.read().clone()
    }

    /// For work that changes nothing. It ends if the caller leaves.
    pub async fn read<T, F>(&self, work: impl FnOnce(Arc<Serving>) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        AbortOnDropHandle::new(self.spawn(work)?).await.map_err(lost)?
    }

    /// For a change. It goes on if the caller leaves, and its outcome is unknown if a shutdown cuts it off.
    pub async fn write<T, F>(&self, work: impl FnOnce(Arc<Serving>) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.spawn(work)?.await.map_err(|error| lost(error).in_doubt())?
    }

    pub fn spawn<F>(&self, work: impl FnOnce(Arc<Serving>) -> F) -> Result<JoinHandle<F::Output>>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let serving = self.serving()?;
        Ok(serving.calls.spawn_on(work(serving.clone()), &serving.runtime))
    }

    pub fn stop(&self) {
        self.stop.token().cancel();
    }

    pub async fn ended(&self) -> Result<()> {
        let outcome = self.ended.clone().wait_for(Option::is_some).await.ok().and_then(|end| end.clone());
        outcome.unwrap_or_else(|| Err(Error::internal("Dovetail's own thread panicked; open it again")))
    }
}

struct Life {
    settings: Settings,
    slot: Slot,
    stop: CancellationToken,
}

impl Life {
    fn run(self, ready: oneshot::Sender<()>) -> Result<()> {
        let Runtimes { main, queries } = Runtimes::new()?;
        let layers = main.block_on(async { Layers::start(&self.settings, queries.handle()) })?;
        let ended = main.block_on(self.supervise(layers, ready));

        let deadline = Instant::now() + RELEASE_TIME;
        for runtime in [queries, main] {
            runtime.shutdown_timeout(deadline.saturating_duration_since(Instant::now()));
        }
        // The threads of shared backends end by themselves, soon after their storage is dropped.
        let folder = &self.settings.backends.folder;
        while LocalStore::is_locked(folder) {
            if Instant::now() >= deadline {
                return ended.and(Err(Error::unavailable(format!(
                    "Dovetail has stopped, but unfinished work or an unread HTTP reply still holds {}; \
                     wait before opening it again",
                    folder.display()
                ))));
            }
            thread::sleep(RELEASE_POLL);
        }
        ended
    }

    async fn supervise(&self, mut layers: Layers, ready: oneshot::Sender<()>) -> Result<()> {
        let (service, calls) = (layers.service.clone(), TaskTracker::new());
        let serve = async {
            if let Some(service) = service {
                service.host.ready().await?;
                let routes = dovetail_serving_layer::router(service.clone());
                let serving = Serving { service, routes, runtime: Handle::current(), calls: calls.clone() };
                *self.slot.write() = Ok(Arc::new(serving));
            }
            // A caller who has left has also cancelled `stop`.
            let _ = ready.send(());
            std::future::pending().await
        };
        let ended = tokio::select! {
            biased;
            () = self.stop.cancelled() => Ok(()),
            death = layers.death() => Err(death),
            ended = serve => ended,
        };
        *self.slot.write() = Err(match &ended {
            Ok(()) => shut_down(),
            Err(cause) => Error::unavailable(format!("Dovetail has stopped, since {cause}; open it again")),
        });
        calls.close();
        layers.stop(calls.wait()).await;
        ended
    }
}

pub(crate) fn lost(error: JoinError) -> Error {
    if error.is_cancelled() { shut_down() } else { Error::internal(error.to_string()) }
}

fn shut_down() -> Error {
    Error::unavailable("Dovetail has been shut down; open it again")
}
