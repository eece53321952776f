//! What every concern of the serving layer stands on: storage, the engine, the options and their limits, and the ways
//! in which a request waits: for a snapshot, for a blocking thread, for the query runtime.

pub(crate) mod backlog;
pub(crate) mod connectors;
pub(crate) mod counters;
pub(crate) mod limits;
pub(crate) mod names;
pub(crate) mod position;
pub(crate) mod quotas;
pub(crate) mod resources;
pub(crate) mod retry;

use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use dovetail_query::Engine;
use dovetail_shared_logic::catalog::{Catalog, StreamId, View};
use dovetail_shared_logic::{Environment, Error, ErrorKind, Result};
use dovetail_storage::Storage;
use dovetail_storage::snapshot::Snapshot;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinError;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use self::connectors::Reports;
use self::counters::{Counters, Transport};
use self::limits::{Allowances, Limits};
use self::position::ReplyPosition;
use self::quotas::Quotas;
use self::resources::Resources;
use crate::access::{Caller, Tokens};

const RECOVERY_GRACE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Options {
    pub tokens: Tokens,
    pub limits: Limits,
    pub resources: Resources,
    /// The longest that a query may work, and that a request waits for a position.
    pub query_timeout: Duration,
    /// A statement that takes this long is logged.
    pub slow_query: Duration,
    /// The name of what computes batch views, for status reports.
    pub batch_engine: &'static str,
    /// The batch schedule as the user wrote it, its first time after a given one, and how long after
    /// that a run may end: all only for the status.
    pub schedule: String,
    pub run_after: Arc<dyn Fn(DateTime<Utc>) -> Option<DateTime<Utc>> + Send + Sync>,
    pub batch_deadline: Duration,
    /// Where queries run, so that none can stall the threads that serve connections.
    pub queries: Handle,
}

pub struct Host {
    pub(crate) storage: Storage,
    pub(crate) engine: Arc<Engine>,
    pub(crate) options: Options,
    pub(crate) stop: CancellationToken,
    pub(crate) snapshots: watch::Receiver<Option<Arc<Snapshot>>>,
    pub(crate) counters: Counters,
    pub(crate) reports: Reports,
    quotas: Quotas,
    pub(crate) allowances: Allowances,
    pub(crate) started: DateTime<Utc>,
}

impl Host {
    pub(crate) fn new(
        storage: Storage,
        engine: Arc<Engine>,
        options: Options,
        stop: CancellationToken,
    ) -> Arc<Self> {
        Arc::new(Self {
            snapshots: storage.deltas.subscribe(),
            allowances: Allowances::new(&options.limits),
            quotas: Quotas::new(&options.limits),
            started: Utc::now(),
            storage,
            engine,
            options,
            stop,
            counters: Counters::default(),
            reports: Reports::default(),
        })
    }

    /// Returns once requests can be served. Views that are recovering get a moment more, so that a server with
    /// little to replay is whole from its first request on.
    pub async fn ready(&self) -> Result<()> {
        self.snapshot_when(|_| true).await?;
        let recovered = self.snapshot_when(|snapshot| snapshot.recovering() == 0);
        tokio::time::timeout(RECOVERY_GRACE, recovered).await.map_or(Ok(()), |found| found.map(drop))
    }

    pub(crate) fn environment(&self) -> &Environment {
        &self.storage.environment
    }

    /// The definitions that queries see now.
    pub fn catalog(&self) -> Result<Arc<Catalog>> {
        Ok(self.snapshot()?.manifest.catalog.clone())
    }

    /// The newest snapshot. Holding it keeps its files from clean-up, so drop it before any long wait.
    pub(crate) fn snapshot(&self) -> Result<Arc<Snapshot>> {
        let snapshot = self.snapshots.borrow().clone();
        snapshot.ok_or_else(|| Error::unavailable("the server is still recovering; try again"))
    }

    /// Waits, with no time limit, for a snapshot that passes `test`.
    pub(crate) async fn snapshot_when(&self, test: impl Fn(&Snapshot) -> bool) -> Result<Arc<Snapshot>> {
        let mut snapshots = self.snapshots.clone();
        self.until_stopped(async {
            let found = snapshots.wait_for(|snapshot| snapshot.as_deref().is_some_and(&test)).await;
            found.ok().and_then(|snapshot| snapshot.clone()).ok_or_else(stopping)
        })
        .await
    }

    /// Waits, within the query timeout, for a snapshot that shows everything up to `position`.
    pub(crate) async fn snapshot_after(&self, position: &ReplyPosition) -> Result<Arc<Snapshot>> {
        let limit = self.options.query_timeout;
        let waiting = self.snapshot_when(|snapshot| position.is_in(snapshot));
        tokio::time::timeout(limit, waiting).await.map_err(|_| {
            Error::unavailable(format!("position {position} was not reached within {limit:?}; try again"))
        })?
    }

    /// Tries `read` on `snapshot`. While it needs a view that is recovering, it is tried again on a newer snapshot
    /// each time that one has recovered, within the query timeout.
    pub(crate) async fn once_recovered<T, F: Future<Output = Result<T>>>(
        &self,
        mut snapshot: Arc<Snapshot>,
        mut read: impl FnMut(Arc<Snapshot>) -> F,
    ) -> Result<T> {
        let (limit, started) = (self.options.query_timeout, Instant::now());
        loop {
            let recovering = snapshot.recovering();
            let reason = match read(snapshot).await {
                Err(error) if error.kind == ErrorKind::Recovering => error,
                outcome => return outcome,
            };
            let newer = self.snapshot_when(|snapshot| snapshot.recovering() < recovering);
            snapshot = tokio::time::timeout(limit.saturating_sub(started.elapsed()), newer).await.map_err(|_| {
                Error::unavailable(format!(
                    "{reason}, and was not done within {limit:?}; try again, raise --query-timeout, or drop the view"
                ))
            })??;
        }
    }

    /// The newest snapshot, once none of the views that are `needed` is recovering in it.
    pub(crate) async fn snapshot_with(&self, needed: impl Fn(&View) -> bool) -> Result<Arc<Snapshot>> {
        let check = |snapshot: Arc<Snapshot>| {
            let views = snapshot.manifest.catalog.materialized().filter(|view| needed(view));
            let mut errors = views.filter_map(|view| snapshot.kept(view).err());
            let recovering = errors.find(|error| error.kind == ErrorKind::Recovering);
            std::future::ready(recovering.map_or_else(|| Ok(snapshot.clone()), Err))
        };
        self.once_recovered(self.snapshot()?, check).await
    }

    /// Waits until queries see what manifest `number` committed, and returns where they then stand.
    pub(crate) async fn reach_manifest(&self, number: u64) -> Result<ReplyPosition> {
        let snapshot = self.snapshot_when(|snapshot| snapshot.manifest.number >= number).await?;
        Ok(ReplyPosition::of(&snapshot))
    }

    /// Fails unless this process is sure that no other speed layer leads.
    pub(crate) fn require_lead(&self) -> Result<()> {
        match self.storage.deltas.holds_lease() {
            true => Ok(()),
            false => {
                Err(Error::unavailable("this process has no lease in Redis, and another may be leading"))
            }
        }
    }

    /// Waits for a snapshot that has all of `streams` that any process has acknowledged.
    pub(crate) async fn caught_up(self: &Arc<Self>, streams: Vec<StreamId>) -> Result<Arc<Snapshot>> {
        let acknowledged = move |host: &Self| {
            let position = host.storage.log.acknowledged_in_full(&streams)?.only(|id| streams.contains(&id));
            Ok(ReplyPosition { manifest: host.storage.manifests.refresh()?.number, position })
        };
        let acknowledged = blocking(self, acknowledged).await?;
        self.snapshot_when(|snapshot| acknowledged.is_in(snapshot)).await
    }

    pub(crate) async fn until_stopped<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            result = work => result,
            () = self.stop.cancelled() => Err(stopping()),
        }
    }

    /// Starts `work` on the query runtime. Dropping the returned future cancels it.
    pub fn on_query_runtime<T, F>(&self, work: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let task = AbortOnDropHandle::new(self.options.queries.spawn(work));
        async { task.await.map_err(lost)? }
    }

    /// Counts a statement against `--max-queries`, and times it, until the result is dropped.
    pub(crate) fn admit_statement(&self, transport: Transport, caller: &Caller) -> Result<impl Send + use<>> {
        Ok((self.hold_query(caller)?, self.counters.time_statement(transport)))
    }

    /// As [`Self::on_query_runtime`], for a client's statement, which is admitted until it has really ended. A refusal does
    /// not wait for a thread of the query runtime.
    pub(crate) fn run_statement<T, F>(
        &self,
        transport: Transport,
        caller: &Caller,
        work: F,
    ) -> Result<impl Future<Output = Result<T>> + Send + use<T, F>>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let running = self.admit_statement(transport, caller)?;
        Ok(self.on_query_runtime(async move {
            let _running = running;
            work.await
        }))
    }
}

/// Runs `work` on a blocking thread. It runs to its end even if the caller leaves, so steps that must not be parted go
/// in one call.
pub(crate) async fn blocking<S: Send + Sync + 'static, T: Send + 'static>(
    owner: &Arc<S>,
    work: impl FnOnce(&S) -> Result<T> + Send + 'static,
) -> Result<T> {
    let owner = owner.clone();
    tokio::task::spawn_blocking(move || work(&owner)).await.map_err(lost)?
}

pub(crate) fn stopping() -> Error {
    Error::unavailable("the server is stopping")
}

fn lost(error: JoinError) -> Error {
    if error.is_cancelled() { stopping() } else { Error::internal(error.to_string()) }
}
