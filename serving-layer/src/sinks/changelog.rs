//! A view's rows in a compacted Kafka topic, by key.

use std::sync::Arc;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use dovetail_formats::results::objects;
use dovetail_query::changes::Change;
use dovetail_shared_logic::{Error, Result};
use dovetail_storage::log::Changelog;
use dovetail_storage::snapshot::Snapshot;
use parking_lot::Mutex;

use super::Target;
use crate::host::{Host, blocking};

pub(super) struct Topic {
    changelog: Arc<Mutex<Box<dyn Changelog>>>,
    key: Vec<usize>,
}

impl Topic {
    pub(super) async fn open(host: Arc<Host>, topic: String, key: Vec<usize>) -> Result<Self> {
        let changelog = blocking(&host, move |host| host.storage.log.changelog(&topic)).await?;
        Ok(Self { changelog: Arc::new(Mutex::new(changelog)), key })
    }

    /// Without `removed`, `added` is the whole view.
    async fn write(&self, removed: Option<RecordBatch>, added: RecordBatch) -> Result<()> {
        let key = self.key.clone();
        blocking(&self.changelog, move |changelog| {
            let texts = |rows: &RecordBatch| {
                Ok::<Vec<_>, Error>(objects(rows)?.into_iter().map(String::into_bytes).collect())
            };
            let mut changelog = changelog.lock();
            let removed = removed.map_or_else(|| Ok(changelog.keys()), |rows| texts(&rows.project(&key)?))?;
            changelog
                .publish(removed, texts(&added.project(&key)?)?.into_iter().zip(texts(&added)?).collect())
        })
        .await
    }
}

#[async_trait]
impl Target for Topic {
    async fn replace(&mut self, rows: RecordBatch, _: &Snapshot) -> Result<()> {
        self.write(None, rows).await
    }

    async fn change(&mut self, change: Change, _: &Snapshot) -> Result<bool> {
        match change.whole {
            Some(rows) => self.write(None, rows).await?,
            None => self.write(Some(change.removed), change.added).await?,
        }
        Ok(true)
    }
}
