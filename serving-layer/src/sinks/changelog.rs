//! Publishes the changes of each view that has a `changelog` to its Kafka topic.
//!
//! It runs beside the leading speed layer. Each view has a task, which compares one snapshot with the next.
//! After a start, a redefinition or any failure, it compares the whole view with the topic instead.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use dovetail_formats::results::Cells;
use dovetail_query::Engine;
use dovetail_query::changes::{self, Change, Step};
use dovetail_shared_logic::catalog::{View, ViewId};
use dovetail_shared_logic::{Error, Result, view};
use dovetail_storage::Storage;
use dovetail_storage::log::Changelog;
use dovetail_storage::snapshot::Snapshot;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::host::position::ReplyPosition;
use crate::host::stopping;

/// The rest between two comparisons, which merges a burst of snapshots into one change.
const PAUSE: Duration = Duration::from_millis(100);
/// How often the views and the leadership are looked at.
const ROUND: Duration = Duration::from_millis(250);
const RETRY_PAUSE: Duration = Duration::from_secs(2);

/// Runs until `stop`. It belongs on the query runtime.
pub async fn publish_changelogs(storage: Storage, engine: Arc<Engine>, stop: CancellationToken) {
    let (snapshots, mut tasks) = (storage.deltas.subscribe(), BTreeMap::<(ViewId, String), _>::new());
    while !stop.is_cancelled() {
        let views = snapshots.borrow().as_deref().filter(|_| !storage.deltas.is_standby()).map(recovered);
        let mut earlier = std::mem::take(&mut tasks);
        for view in views.iter().flatten() {
            let Some(topic) = view.changelog.clone() else { continue };
            let start = || {
                let publisher =
                    Publisher { storage: storage.clone(), engine: engine.clone(), view: view.clone(), topic };
                AbortOnDropHandle::new(tokio::spawn(publisher.run()))
            };
            // A new name leaves the id as it is.
            let key = (view.id, view.name.clone());
            tasks.insert(key.clone(), earlier.remove(&key).unwrap_or_else(start));
        }
        drop(earlier);
        stop.run_until_cancelled(sleep(ROUND)).await;
    }
}

fn recovered(snapshot: &Snapshot) -> Vec<Arc<View>> {
    let has_recovered =
        |view: &&Arc<View>| snapshot.views.get(&view.id).is_some_and(|state| !state.is_recovering());
    snapshot.manifest.catalog.materialized().filter(has_recovered).cloned().collect()
}

struct Publisher {
    storage: Storage,
    engine: Arc<Engine>,
    view: Arc<View>,
    topic: String,
}

impl Publisher {
    async fn run(self) {
        let mut reported = None;
        while let Err(error) = self.publish().await {
            if reported.as_ref() != Some(&error) {
                tracing::error!("the changelog of {} is held up: {error}", self.view.name);
            }
            reported = Some(error);
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Returns `Ok` once the view is replaced or dropped.
    async fn publish(&self) -> Result<()> {
        let mut snapshots = self.storage.deltas.subscribe();
        let mut last: Option<(Arc<Snapshot>, Box<dyn Changelog>)> = None;
        let mut key = Vec::new();
        let mut opened = Some(self.take_over().await?);
        loop {
            let snapshot = snapshots.borrow_and_update().clone().ok_or_else(stopping)?;
            if snapshot.manifest.catalog.views.get(&self.view.name).is_none_or(|now| now.id != self.view.id) {
                return Ok(());
            }
            let (changelog, removed, added) = match last {
                Some((old, changelog)) => {
                    match changes::between(&self.engine, &old, &snapshot, &self.view.name).await? {
                        Step::Redefined => return Ok(()),
                        Step::Unchanged => (changelog, Some(Vec::new()), Vec::new()),
                        Step::Changed(Change { whole: Some(rows), .. }) => (changelog, None, vec![rows]),
                        Step::Changed(change) => (changelog, Some(vec![change.removed]), vec![change.added]),
                    }
                }
                None => {
                    let catalog = &snapshot.manifest.catalog;
                    key = view::key_columns(
                        self.engine.environment(),
                        catalog,
                        &catalog.views[&self.view.name],
                    )?;
                    let rows = changes::whole(&self.engine, &snapshot, &self.view).await?;
                    (opened.take().ok_or_else(stopping)?, None, vec![rows])
                }
            };
            let key = key.clone();
            let changelog = blocking(move || write(changelog, &key, removed.as_deref(), &added)).await?;
            last = Some((snapshot, changelog));
            sleep(PAUSE).await;
            snapshots.changed().await.map_err(|_| stopping())?;
        }
    }

    /// Fences any earlier publisher, and returns once the snapshot is past all that it can have published.
    async fn take_over(&self) -> Result<Box<dyn Changelog>> {
        let mut snapshots = self.storage.deltas.subscribe();
        let snapshot = snapshots.borrow().clone().ok_or_else(stopping)?;
        let streams: Vec<_> = snapshot.kept(&self.view)?.compiled.inputs.keys().copied().collect();
        drop(snapshot);
        let (storage, topic) = (self.storage.clone(), self.topic.clone());
        let open = move || {
            if !storage.deltas.holds_lease() {
                return Err(Error::unavailable(
                    "this process has no lease in Redis, and another may be leading",
                ));
            }
            let changelog = storage.log.changelog(&topic)?;
            let position = storage.log.acknowledged_in_full(&streams)?.only(|id| streams.contains(&id));
            Ok((changelog, ReplyPosition { manifest: storage.manifests.refresh()?.number, position }))
        };
        let (changelog, published) = blocking(open).await?;
        let is_past = |now: &Option<Arc<Snapshot>>| now.as_deref().is_some_and(|now| published.is_in(now));
        snapshots.wait_for(is_past).await.map_err(|_| stopping())?;
        Ok(changelog)
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::internal(error.to_string()))?
}

/// Without `removed`, `added` is the whole view.
fn write(
    mut changelog: Box<dyn Changelog>,
    key: &[usize],
    removed: Option<&[RecordBatch]>,
    added: &[RecordBatch],
) -> Result<Box<dyn Changelog>> {
    let keys = |batches: &[RecordBatch]| {
        objects(&batches.iter().map(|batch| batch.project(key)).collect::<Result<Vec<_>, _>>()?)
    };
    let removed = removed.map_or_else(|| Ok(changelog.keys()), keys)?;
    changelog.publish(removed, keys(added)?.into_iter().zip(objects(added)?).collect())?;
    Ok(changelog)
}

/// Each row as a JSON object, with its values as a query's reply writes them.
fn objects(batches: &[RecordBatch]) -> Result<Vec<Vec<u8>>> {
    let mut objects = Vec::new();
    for batch in batches {
        let mut columns = Vec::new();
        for (field, values) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            let comma = if columns.is_empty() { "" } else { "," };
            let lead = format!("{comma}{}:", serde_json::Value::from(field.name().as_str()));
            columns.push((lead, Cells::new(field, values)?));
        }
        objects.extend((0..batch.num_rows()).map(|row| {
            let mut object = vec![b'{'];
            for (lead, cells) in &mut columns {
                object.extend_from_slice(lead.as_bytes());
                cells.write(row, &mut object);
            }
            object.push(b'}');
            object
        }));
    }
    Ok(objects)
}
