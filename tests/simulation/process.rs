//! One life of the server: the real layers on the simulated disk, none of which moves unless it is told to.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use arrow::array::RecordBatch;
use dovetail_batch_layer::BatchSteps;
use dovetail_query::Engine;
use dovetail_serving_layer::{Caller, Limits, Options, Outcome, Resources, Service, SqlRequest, Tokens};
use dovetail_shared_logic::meaning::Audience;
use dovetail_shared_logic::statement::limits::{MAX_BYTES, MAX_NESTING, STACK_BYTES, SqlLimits};
use dovetail_shared_logic::{Partition, Result};
use dovetail_speed_layer::SpeedSteps;
use dovetail_storage::{Backends, Storage};
use futures::TryStreamExt;
use futures::future::LocalBoxFuture;
use itertools::Itertools;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio_util::sync::CancellationToken;

use super::disk::SimulatedDisk;
use super::model::{Answers, DEFINITIONS, Event, Row, STREAMS, VIEWS};
use crate::harness::rows_of;

const PATIENCE: Duration = Duration::from_secs(600);
const MEMORY_BYTES: usize = 64 << 20;

/// It has one blocking thread, so that blocking work is done in the order in which it was asked for.
pub fn runtime() -> Runtime {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(1).max_blocking_threads(1).thread_stack_size(STACK_BYTES);
    builder.enable_time().build().unwrap()
}

pub struct Process {
    pub storage: Storage,
    pub service: Arc<Service>,
    pub batch: BatchSteps,
    pub speed: SpeedSteps,
}

impl Process {
    /// Recovers from whatever `folder` holds. Jobs and deltas put their state in files at once if they are to `spill`.
    pub fn start(disk: &Arc<SimulatedDisk>, folder: &Path, spill: bool) -> Result<Self> {
        // A query's last task may outlive the process before, and with it the lock.
        std::fs::remove_file(folder.join("lock")).ok();
        let storage = Storage::connect_on(disk.clone(), &Backends::embedded(folder, 1 << 20))?;
        let engine = Engine::new(storage.clone(), MEMORY_BYTES)?;
        let options = Options {
            tokens: Tokens::default(),
            query_timeout: PATIENCE,
            slow_query: PATIENCE,
            batch_engine: "embedded",
            schedule: String::new(),
            run_after: Arc::new(|_| None),
            batch_deadline: PATIENCE,
            limits: no_limits(),
            resources: Resources { folder: folder.to_owned(), memory_limit: MEMORY_BYTES as u64 },
            queries: Handle::current(),
        };
        let state_bytes = if spill { 0 } else { MEMORY_BYTES };
        let speed = dovetail_speed_layer::Options { memory_bytes: state_bytes, is_queried: true };
        let mut process = Self {
            service: Service::new(storage.clone(), engine.clone(), options, CancellationToken::new()),
            batch: BatchSteps::new(storage.clone(), engine, state_bytes, Handle::current()),
            speed: SpeedSteps::new(storage.clone(), speed),
            storage,
        };
        process.catch_up();
        Ok(process)
    }

    /// Two turns finish a handoff that was built, and two more the next.
    pub fn catch_up(&mut self) {
        // Only the record of a run's drift can fail here, and a later turn stores it.
        (0..4).for_each(|_| drop(self.speed.turn()));
    }

    /// Names the snapshot that queries read.
    pub fn served(&self) -> String {
        let snapshot = self.storage.deltas.subscribe().borrow().clone().unwrap();
        format!("{}/{}", snapshot.manifest.number, snapshot.position)
    }

    /// Queries every stream and view.
    pub fn answers(&self) -> Answers {
        let (catalog, mut positions) = (self.service.host.catalog().unwrap(), Vec::new());
        let mut select = |columns: &str, name: &str| -> Vec<Row> {
            let query = async {
                let outcome = execute(self.service.clone(), format!("SELECT {columns} FROM {name}")).await?;
                positions.push(outcome.position);
                Result::<Vec<RecordBatch>>::Ok(outcome.rows.try_collect().await?)
            };
            rows_of(&Handle::current().block_on(query).unwrap_or_else(|error| panic!("{name}: {error}")))
        };
        let events = STREAMS.map(|name| {
            let event = |row: Row| {
                let [id, item, units] = [0, 1, 2].map(|column| row[column].as_i64().unwrap());
                Event { id, item, units }
            };
            select("id, item, units", name).into_iter().map(event).sorted().collect()
        });
        let views = VIEWS.map(|name| {
            let query = &catalog.views.get(name)?.query;
            Some((DEFINITIONS.iter().position(|known| known.query == query).unwrap(), select("*", name)))
        });
        let position = positions.into_iter().all_equal_value().unwrap();
        let offsets =
            STREAMS.map(|name| position.position.offset(catalog.streams[name].id, Partition::FIRST));
        Answers { position, offsets, events, views }
    }
}

pub async fn execute(service: Arc<Service>, sql: String) -> Result<Outcome> {
    let request = SqlRequest { routing: false, ..SqlRequest::new(sql, Audience::Columns) };
    service.statements.execute(request, Caller::ADMIN).await
}

/// Takes a request as far as it gets without another layer.
pub fn drive<T>(request: &mut LocalBoxFuture<'static, T>) -> Option<T> {
    struct Woken(AtomicBool);
    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::SeqCst);
        }
    }

    let (runtime, woken) = (Handle::current(), Arc::new(Woken(true.into())));
    let waker = Waker::from(woken.clone());
    while woken.0.swap(false, Ordering::SeqCst) {
        if let Poll::Ready(reply) = request.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(reply);
        }
        // Whatever the request gave the blocking thread is done once this is.
        runtime.block_on(runtime.spawn_blocking(|| ())).unwrap();
    }
    None
}

fn no_limits() -> Limits {
    Limits {
        request_bytes: usize::MAX,
        event: Default::default(),
        sql: SqlLimits { bytes: MAX_BYTES, nesting: MAX_NESTING },
        result_rows: usize::MAX,
        result_bytes: usize::MAX,
        queries: usize::MAX,
        feeds: usize::MAX,
        connections: usize::MAX,
        ingest_memory: usize::MAX,
        json_memory: usize::MAX,
        backlog: u64::MAX,
        idle_timeout: PATIENCE,
    }
}
