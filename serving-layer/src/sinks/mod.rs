//! Tells the outside of a view's changes: its sinks, and its changelog in Kafka.
//!
//! Each has a task, which compares one snapshot with the next. Nothing queues: a target that is slow gets fewer and larger
//! changes. After a start, a redefinition or any failure, it gets the whole view, and works out what it lacks.

mod changelog;
mod journal;
mod postgres;
#[cfg(feature = "redis")]
mod redis;
mod webhook;

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use dovetail_query::changes::{self, Change, Step};
use dovetail_shared_logic::catalog::{self, Sink, View};
use dovetail_shared_logic::{Result, view};
use dovetail_storage::snapshot::Snapshot;
use tokio::time::{Instant, sleep, timeout};

pub(crate) use self::journal::forget_all_but;
use crate::host::Host;
use crate::host::retry::Pauses;

/// The rest between two comparisons, which merges a burst of snapshots into one change.
const PAUSE: Duration = Duration::from_millis(100);
/// How often a target is looked at while its view is still.
const CHECK_EVERY: Duration = Duration::from_secs(5);
/// How many rows go into one request.
const CHUNK_ROWS: usize = 1000;

#[async_trait]
trait Target: Send {
    /// Makes the target hold `rows`, and nothing else.
    async fn replace(&mut self, rows: RecordBatch, at: &Snapshot) -> Result<()>;

    /// Returns false if the change does not fit what the target holds. Where rounding may differ from one reading to the
    /// next, the rows that it removes need not be quite those that were added.
    async fn change(&mut self, change: Change, at: &Snapshot) -> Result<bool>;

    /// Fails if the target may have lost what it was given.
    async fn check(&mut self) -> Result<()> {
        Ok(())
    }
}

/// A view, and one of its sinks or else its changelog.
pub(crate) struct Outlet {
    host: Arc<Host>,
    pub view: Arc<View>,
    pub sink: Option<Sink>,
}

impl Outlet {
    pub(crate) fn all_of(host: &Arc<Host>, view: &Arc<View>) -> impl Iterator<Item = Self> {
        let sinks = view.sinks.iter().cloned().map(Some).chain(view.changelog.as_ref().map(|_| None));
        sinks.map(|sink| Self { host: host.clone(), view: view.clone(), sink })
    }

    pub(crate) async fn run(self) {
        let what = match &self.sink {
            Some(sink) => format!("the sink {}", sink.name),
            None => format!("the changelog of {}", self.view.name),
        };
        let mut pauses = Pauses::default();
        while let Err(error) = self.deliver().await {
            sleep(pauses.next(self.host.reports.fail(self.id(), &what, &error))).await;
        }
    }

    fn id(&self) -> u64 {
        self.sink.as_ref().map_or(self.view.id.0, |sink| sink.id)
    }

    /// Returns `Ok` once the view is replaced, renamed or dropped.
    async fn deliver(&self) -> Result<()> {
        let (host, view) = (&self.host, &self.view);
        let is_gone = |snapshot: &Snapshot| {
            snapshot.manifest.catalog.views.get(&view.name).is_none_or(|now| now.id != view.id)
        };
        host.snapshot_when(|now| now.views.get(&view.id).is_none_or(|state| !state.is_recovering())).await?;
        host.require_lead()?;
        let mut target = self.open().await?;
        // A predecessor may have delivered anything up to here.
        let mut last = host.caught_up(host.catalog()?.read_by(view).into_iter().collect()).await?;
        if is_gone(&last) {
            return Ok(());
        }
        target.replace(changes::whole(&host.engine, &last, view).await?, &last).await?;
        let mut checked = Instant::now();
        loop {
            let streams = &last.kept(view)?.compiled.inputs;
            let delivered = last.position.only(|stream| streams.contains_key(&stream));
            host.reports.note(self.id(), |report| (report.delivered, report.error) = (delivered, None));
            sleep(PAUSE).await;
            let newer = timeout(CHECK_EVERY, host.snapshot_when(|now| !std::ptr::eq(now, &*last))).await;
            if checked.elapsed() >= CHECK_EVERY {
                target.check().await?;
                checked = Instant::now();
            }
            let Ok(newer) = newer else { continue };
            let older = std::mem::replace(&mut last, newer?);
            let step = changes::between(&host.engine, &older, &last, &view.name).await?;
            drop(older);
            let fits = match step {
                Step::Redefined => return Ok(()),
                Step::Changed(change) if change.removed.num_rows() + change.added.num_rows() > 0 => {
                    target.change(change, &last).await?
                }
                _ => true,
            };
            if !fits {
                target.replace(changes::whole(&host.engine, &last, view).await?, &last).await?;
            }
        }
    }

    /// Takes the target over from any earlier writer.
    async fn open(&self) -> Result<Box<dyn Target>> {
        let host = self.host.clone();
        let key = || view::key_columns(self.host.environment(), &*self.host.catalog()?, &self.view);
        let Some(Sink { id, target, .. }) = &self.sink else {
            let topic = self.view.changelog.clone().unwrap_or_default();
            return Ok(Box::new(changelog::Topic::open(host, topic, key()?).await?));
        };
        Ok(match target {
            catalog::Target::Webhook { url, secret } => {
                Box::new(webhook::Webhook::open(host, *id, url, secret.as_ref()).await?)
            }
            catalog::Target::Postgres { url, table } => {
                Box::new(postgres::Mirror::open(url, table, key()?).await?)
            }
            #[cfg(feature = "redis")]
            catalog::Target::Redis { url, prefix } => {
                Box::new(redis::Mirror::open(host, url, prefix, key()?).await?)
            }
            #[cfg(not(feature = "redis"))]
            catalog::Target::Redis { url, .. } => match crate::remote::redis(url)? {},
        })
    }
}

fn chunks(rows: &RecordBatch) -> impl Iterator<Item = RecordBatch> {
    (0..rows.num_rows())
        .step_by(CHUNK_ROWS)
        .map(|start| rows.slice(start, CHUNK_ROWS.min(rows.num_rows() - start)))
}
