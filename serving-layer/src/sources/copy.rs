//! Makes a stream equal to its table as that stood when a new slot began.
//!
//! The rows that differ, and a deletion for each that the table no longer has, are one load. Memory holds two digests for
//! each of the stream's rows.

use std::collections::HashMap;

use arrow::array::Array;
use bytes::Bytes;
use chrono::Utc;
use dovetail_formats::Format;
use dovetail_formats::results::Text;
use dovetail_shared_logic::{Error, Result};
use futures::channel::mpsc;
use futures::{SinkExt, StreamExt, TryStreamExt};
use itertools::{Itertools, izip};
use pgwire_replication::Lsn;
use tokio_postgres::SimpleQueryMessage;

use super::progress::Progress;
use super::{Source, drop_slot};
use crate::host::stopping;
use crate::reads::queries::quoted;
use crate::remote::failure;

/// How many bytes of rows are compared at a time.
const CHUNK_BYTES: usize = 1 << 20;

impl Source {
    pub(super) async fn copy(&self, progress: &mut Progress) -> Result<()> {
        // Saved first, so that no slot is ever made that a restart would not know of.
        progress.save(self).await?;
        let start = self.begin(&progress.slot).await?;
        let (mut sender, mut body) = mpsc::channel(1);
        let comparing = async move {
            // The load must fail, and not take a part for the whole.
            if let Err(error) = self.differences(&mut sender).await {
                let _ = sender.send(Err(error)).await;
            }
        };
        let loads = &self.service.loads;
        let landing = async move { loads.land(loads.load(&self.stream, Format::Json), &mut body).await };
        tokio::join!(comparing, landing).1?;
        self.client.batch_execute("COMMIT").await.map_err(failure)?;
        (progress.stored, progress.shape) = (Some(start.0), self.table.shape.clone());
        progress.save(self).await
    }

    /// Makes the slot, and begins a transaction that sees the database as it was then.
    async fn begin(&self, slot: &str) -> Result<Lsn> {
        drop_slot(&self.client, slot).await?;
        let publish = format!(
            "CREATE PUBLICATION {slot} FOR TABLE {} WITH (publish_via_partition_root)",
            self.table.sql_name
        );
        self.client.batch_execute(&publish).await.map_err(failure)?;
        let (mut replication, create) = (
            self.database.replicate(slot, Lsn::ZERO).await?,
            format!("CREATE_REPLICATION_SLOT {slot} LOGICAL pgoutput EXPORT_SNAPSHOT"),
        );
        let reply = replication.simple_query(&create).await.map_err(failure)?;
        let text = |column: usize| std::str::from_utf8(reply.first()?.get(column)?.as_deref()?).ok();
        let (start, snapshot) = text(1)
            .zip(text(2))
            .ok_or_else(|| Error::unavailable("Postgres made a slot with no snapshot"))?;
        let begin = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT '{}'",
            snapshot.replace('\'', "''")
        );
        self.client.batch_execute(&begin).await.map_err(failure)?;
        Lsn::parse(start).map_err(failure)
    }

    async fn differences(&self, out: &mut mpsc::Sender<Result<Bytes>>) -> Result<()> {
        let (key, all) = (self.key(), (0..self.table.columns.len()).collect_vec());
        let snapshot = self.host().caught_up(vec![self.stream.id]).await?;
        let (mut unseen, mut current) = (HashMap::new(), self.current(&snapshot, None).await?);
        while let Some(rows) = current.try_next().await? {
            unseen.extend(self.digests(&rows, &key)?.into_iter().zip(self.digests(&rows, &all)?));
        }

        let select = format!(
            "SELECT {} FROM {}",
            self.table.columns.iter().map(|name| quoted(name)).join(", "),
            self.table.sql_name
        );
        let mut messages =
            std::pin::pin!(self.client.simple_query_raw(&select).await.map_err(failure)?.fuse());
        while !messages.is_done() {
            let mut records = Vec::new();
            while records.len() < CHUNK_BYTES
                && let Some(message) = messages.try_next().await.map_err(failure)?
            {
                if let SimpleQueryMessage::Row(row) = message {
                    self.record(all.iter().map(|&column| row.get(column)), None, &mut records);
                }
            }
            let rows = self.decode(&records)?;
            let lines = izip!(
                records.split_inclusive(|&byte| byte == b'\n'),
                self.digests(&rows, &key)?,
                self.digests(&rows, &all)?
            );
            let changed =
                lines.filter(|(_, key, row)| unseen.remove(key) != Some(*row)).flat_map(|(line, ..)| line);
            let changed: Vec<u8> = changed.copied().collect();
            out.send(Ok(changed.into())).await.map_err(|_| stopping())?;
            if self.is_outdated() {
                return Err(Error::conflict(
                    "the stream was altered during its copy, or another process has taken over",
                ));
            }
        }

        let (mut current, now) = (self.current(&snapshot, None).await?, Some(Utc::now().timestamp_millis()));
        while !unseen.is_empty()
            && let Some(rows) = current.try_next().await?
        {
            let mut records = Vec::new();
            for row in self.digests(&rows, &key)?.iter().positions(|key| unseen.remove(key).is_some()) {
                let text = |column: &usize| {
                    key.contains(column).then(|| text(rows.column(*column), row)).transpose()
                };
                let values: Vec<_> = all.iter().map(text).try_collect()?;
                self.record(values.iter().map(Option::as_deref), now, &mut records);
            }
            out.send(Ok(records.into())).await.map_err(|_| stopping())?;
        }
        self.host().require_lead()
    }
}

pub(super) fn text(values: &dyn Array, row: usize) -> Result<String> {
    Ok(Text::new(values)?.of(row).to_owned())
}
