//! Opening storage, and starting and stopping the layers of a process's roles.
//!
//! Nothing depends on a clean stop, since every acknowledged step is durable. So stopping only gives work in flight a
//! moment to end.

use std::sync::Arc;
use std::time::Duration;

use dovetail_batch_layer::BatchLayer;
use dovetail_query::Engine;
use dovetail_serving_layer::{Service, run_connectors};
use dovetail_shared_logic::{Error, Result};
use dovetail_speed_layer::SpeedLayer;
use dovetail_storage::{Backends, Storage};
use futures::future::{BoxFuture, join, pending};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::runtime::Handle;
use tokio::task::{JoinHandle, block_in_place, spawn_blocking};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::Settings;

/// How long the layers get to stop, and then how long the store gets to take the leases back.
const STOP_TIME: Duration = Duration::from_secs(3);

pub struct Layers {
    pub storage: Storage,
    /// There is none without the serving role.
    pub service: Option<Arc<Service>>,
    /// Cancelled as the layers begin to stop.
    pub stopping: CancellationToken,
    running: FuturesUnordered<BoxFuture<'static, Error>>,
}

impl Layers {
    /// Call it on the main one of [`super::Runtimes`]. It returns before the speed layer has recovered.
    pub fn start(settings: &Settings, queries: &Handle) -> Result<Self> {
        let schedule = settings.schedule()?;
        // Queries get three eighths of the memory, the batch and the speed layer two each, and the cache one.
        let cache_bytes = settings.memory_limit / 8;
        let eighth = usize::try_from(cache_bytes).unwrap_or(usize::MAX / 8);
        // Deltas from Redis take the speed layer's place, or lie beside its part of them.
        let replica_bytes = if settings.backends.roles.speed { eighth } else { 2 * eighth };
        let backends = Backends { cache_bytes, replica_bytes, ..settings.backends.clone() };
        let storage = block_in_place(|| Storage::connect(&backends))?;
        let engine = Engine::new(storage.clone(), 3 * eighth)?;
        engine.limit_spilling(settings.max_spill_size)?;

        let (stop, running) = (CancellationToken::new(), FuturesUnordered::new());
        if backends.roles.batch {
            let options = dovetail_batch_layer::Options {
                schedule: schedule.clone(),
                memory_bytes: 2 * eighth,
                cleanup_grace: settings.cleanup_grace,
                cluster: settings.cluster.clone(),
            };
            running.push(death(
                "batch",
                BatchLayer::start(storage.clone(), engine.clone(), options, stop.clone()),
            ));
        }
        if backends.roles.speed {
            let options = dovetail_speed_layer::Options {
                memory_bytes: 2 * eighth,
                is_queried: backends.roles.serving,
            };
            running.push(death("speed", SpeedLayer::start(storage.clone(), options, stop.clone())));
        }
        let service = (backends.roles.serving || backends.roles.speed).then(|| {
            if !backends.roles.speed {
                tracing::info!("serving begins with the first snapshot from a process with the speed role");
            }
            let options = dovetail_serving_layer::Options {
                tokens: settings.tokens.clone(),
                limits: settings.limits,
                resources: settings.resources(),
                query_timeout: settings.query_timeout,
                slow_query: settings.slow_query,
                schedule: settings.batch_schedule.clone(),
                run_after: Arc::new(move |time| schedule.next_after(time)),
                batch_deadline: settings.batch_deadline,
                queries: queries.clone(),
                batch_engine: if settings.cluster.is_some() { "ballista" } else { "embedded" },
            };
            Service::new(storage.clone(), engine, options, stop.clone())
        });
        if let Some(service) = service.clone().filter(|_| backends.roles.speed) {
            queries.spawn(run_connectors(service));
        }
        let service = service.filter(|_| backends.roles.serving);
        Ok(Self { storage, service, stopping: stop, running })
    }

    /// Waits for a layer to end. Each runs until it is stopped, so that is an error.
    pub async fn death(&mut self) -> Error {
        match self.running.next().await {
            Some(death) => death,
            None => pending().await,
        }
    }

    /// Stops the layers, and gives them and `requests` a moment to end.
    pub async fn stop(self, requests: impl Future) {
        tracing::info!("stopping");
        self.stopping.cancel();
        if timeout(STOP_TIME, join(self.running.count(), requests)).await.is_err() {
            tracing::warn!("leaving unfinished work to the next start");
        }
        if let Some(peers) = self.storage.peers.clone() {
            let leaving = spawn_blocking(move || peers.leave());
            if !matches!(timeout(STOP_TIME, leaving).await, Ok(Ok(Ok(())))) {
                tracing::warn!("the store did not answer, so this process's leases are left to lapse");
            }
        }
    }
}

fn death(name: &'static str, layer: JoinHandle<()>) -> BoxFuture<'static, Error> {
    let cause = move |ended| match ended {
        Ok(()) => format!("the {name} layer stopped; the log above says why"),
        Err(error) => format!("the {name} layer died: {error}"),
    };
    layer.map(cause).map(Error::internal).boxed()
}
