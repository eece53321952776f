//! How far a stream has followed its table, kept in the store. The slot is never told of more.
//!
//! It cannot be written in one step with the events. So before each append it says where the log ended, and a restart
//! looks there for whether the append took place.

use std::sync::Arc;

use dovetail_shared_logic::catalog::{Secret, StreamId};
use dovetail_shared_logic::{Position, Result};
use dovetail_storage::jobs::{Job, Task};
use dovetail_storage::store::{Store, document};
use pgwire_replication::Lsn;
use serde::{Deserialize, Serialize};

use super::{Source, free_slot};
use crate::host::{Host, blocking};
use crate::remote::failure;

const FOLDER: &str = "sources";

/// Where a slot that can still be read stands, if its publication is there too.
const SLOT: &str = "
    SELECT confirmed_flush_lsn::text FROM pg_replication_slots JOIN pg_publication ON pubname = slot_name
    WHERE slot_name = $1 AND database = current_database() AND wal_status <> 'lost' AND confirmed_flush_lsn IS NOT NULL";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Progress {
    /// For dropping the slot once the stream is gone.
    pub url: Secret,
    /// Also the name of the publication. It is random, so that a restored backup gets its own.
    pub slot: String,
    /// The [shape](crate::remote::Table::shape) of the table at its last copy.
    pub shape: String,
    /// The place in the source's log up to which its changes are stored. `None` calls for a copy.
    pub stored: Option<u64>,
    /// The place that an append under way will reach, and where our own log ended before it.
    pub appending: Option<(u64, Position)>,
}

fn path(stream: StreamId) -> String {
    format!("{FOLDER}/{stream}.json")
}

pub(crate) fn with_slots(store: &dyn Store) -> Result<Vec<StreamId>> {
    let id = |path: &String| path.rsplit('/').next()?.strip_suffix(".json")?.parse().ok().map(StreamId);
    Ok(store.list(FOLDER)?.iter().filter_map(id).collect())
}

impl Progress {
    pub(super) async fn read(host: &Arc<Host>, stream: StreamId) -> Result<Option<Self>> {
        blocking(host, move |host| document::read(&*host.storage.store, &path(stream))).await
    }

    pub(super) async fn delete(host: &Arc<Host>, stream: StreamId) -> Result<()> {
        blocking(host, move |host| host.storage.store.delete(&path(stream))).await
    }

    pub(super) async fn save(&self, source: &Source) -> Result<()> {
        let (progress, stream) = (self.clone(), source.stream.id);
        source.host().require_lead()?;
        blocking(source.host(), move |host| document::write(&*host.storage.store, &path(stream), &progress))
            .await
    }

    /// Takes over from whoever followed the table last.
    pub(super) async fn recover(source: &Source, url: &Secret) -> Result<Self> {
        let (host, stream) = (source.host(), source.stream.id);
        blocking(host, |host| host.storage.jobs.refresh()).await?;
        let is_copying =
            |job: &Job| !job.is_finished() && matches!(&job.task, Task::Load(load) if load.stream == stream);
        while let Some(job) = host.storage.jobs.newest(is_copying) {
            source.service.jobs.finished(&job.id).await?;
        }
        let Some(mut progress) = Self::read(host, stream).await? else {
            let slot = format!("dovetail_{}", uuid::Uuid::new_v4().simple());
            return Ok(Self { url: url.clone(), slot, shape: String::new(), stored: None, appending: None });
        };
        free_slot(&source.client, &progress.slot).await?;
        if let Some((end, before)) = progress.appending.take() {
            progress.stored = match blocking(host, move |host| has_grown(host, stream, &before)).await? {
                Some(true) => Some(end),
                Some(false) => progress.stored,
                None => None,
            };
        }
        let slot = source.client.query_opt(SLOT, &[&progress.slot]).await.map_err(failure)?;
        let confirmed = slot.and_then(|slot| Lsn::parse(slot.get(0)).ok());
        progress.stored = progress.stored.filter(|&stored| {
            confirmed.is_some_and(|it| it.0 <= stored) && progress.shape == source.table.shape
        });
        progress.url = url.clone();
        Ok(progress)
    }
}

/// Whether the log has events of the stream after `before`. In Kafka, a write that was aborted takes offsets too.
fn has_grown(host: &Host, stream: StreamId, before: &Position) -> Result<Option<bool>> {
    let (log, manifest) = (&host.storage.log, host.storage.manifests.refresh()?);
    for (_, partition, end) in log.acknowledged_in_full(&[stream])?.only(|id| id == stream).logged().iter() {
        let offsets = before.offset(stream, partition)..end;
        let first = (!offsets.is_empty())
            .then(|| log.read(&manifest, stream, partition, offsets)?.next().transpose());
        match first.transpose() {
            Ok(Some(Some(_))) => return Ok(Some(true)),
            Ok(_) => {}
            Err(_) => return Ok(None),
        }
    }
    Ok(Some(false))
}
