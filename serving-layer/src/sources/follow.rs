//! Follows a slot. Whole transactions are gathered for as long as more are at hand, and are then one append to the log.

use std::collections::HashMap;
use std::time::Duration;

use dovetail_formats::{Format, OnError};
use dovetail_shared_logic::{Error, ErrorKind, Result};
use pgwire_replication::{Lsn, ReplicationEvent};
use tokio::time::{Instant, timeout};

use super::changes::Changes;
use super::pgoutput::{self, Message, Tuple};
use super::progress::Progress;
use super::{Source, TICK};
use crate::remote::{TIMEOUT, Table, failure};
use crate::writes::ingest::{Events, Wait};

/// How long the next transaction is waited for, before those at hand are stored.
const LINGER: Duration = Duration::from_millis(2);
/// They are stored at once when they take this much, or when the first has waited for a tick.
const BATCH_BYTES: usize = 4 << 20;
/// A transaction that takes more is not held in memory: the table is copied instead.
const MOST_BYTES: usize = 32 << 20;
/// How often the table's shape and the lag are looked at, and a slot with no changes moves on.
const REVIEW_EVERY: Duration = Duration::from_secs(2);
/// Postgres counts from the year 2000.
const EPOCH_MILLIS: i64 = 946_684_800_000;

/// What has been read of the slot, and is not yet stored.
#[derive(Default)]
struct Reading {
    changes: Changes,
    /// When the first of them was complete.
    since: Option<Instant>,
    /// Everything before this place is stored, or among `changes`.
    reached: u64,
    /// The time of the transaction that is being read.
    open: Option<i64>,
    /// For each table's id, where its tuples have the sent columns.
    layouts: HashMap<u32, Vec<usize>>,
}

impl Source {
    /// Returns when the stream has been altered, or the table must be copied again.
    pub(super) async fn follow(&self, progress: &mut Progress) -> Result<()> {
        let start = progress.stored.unwrap_or_default();
        let mut slot = self.database.replicate(&progress.slot, Lsn(start)).await?;
        slot.start().await.map_err(failure)?;
        let (mut reading, mut review, key) =
            (Reading { reached: start, ..Reading::default() }, Instant::now() + 2 * TICK, self.key());
        loop {
            let event = timeout(if reading.since.is_some() { LINGER } else { TICK }, slot.recv()).await.ok();
            let is_quiet = event.is_none();
            if let Some(event) = event {
                let event = event
                    .map_err(failure)?
                    .ok_or_else(|| Error::unavailable("Postgres has ended the replication"))?;
                if !reading.take(event, &self.table, &key)? {
                    break;
                }
            }
            let is_due =
                |since: Instant| is_quiet || reading.changes.bytes >= BATCH_BYTES || since.elapsed() >= TICK;
            if reading.open.is_none() && reading.since.is_some_and(is_due) {
                let Some(records) = std::mem::take(&mut reading.changes).into_records(self).await? else {
                    break;
                };
                // A value that does not fit may have been mended in the table since, which only a copy can find.
                match self.append(progress, records, reading.reached).await {
                    Err(error) if error.kind == ErrorKind::Invalid => break,
                    appended => appended?,
                }
                reading.since = None;
            }
            if Instant::now() >= review {
                if self.is_outdated() {
                    return Ok(());
                }
                let stored =
                    if reading.since.is_none() { reading.reached } else { progress.stored.unwrap_or(start) };
                if progress.appending.take().is_some() || progress.stored != Some(stored) {
                    progress.stored = Some(stored);
                    progress.save(self).await?;
                }
                slot.update_applied_lsn(Lsn(stored));
                if !timeout(TIMEOUT, self.review(stored)).await.map_err(failure)?? {
                    break;
                }
                review = Instant::now() + REVIEW_EVERY;
            }
        }
        (progress.stored, progress.appending) = (None, None);
        progress.save(self).await
    }

    async fn append(&self, progress: &mut Progress, records: Vec<u8>, end: u64) -> Result<()> {
        let host = self.host();
        progress.appending =
            Some((end, host.storage.log.end().borrow().only(|stream| stream == self.stream.id)));
        progress.save(self).await?;
        let memory = host.allowances.ingest_memory.take(records.len())?;
        let events = Events {
            body: records.into(),
            format: Format::Json,
            compression: None,
            on_error: OnError::Refuse,
            key: None,
        };
        host.require_lead()?;
        self.service.ingest.append_to(memory, self.stream.clone(), events, Wait::Durable).await?;
        progress.stored = Some(end);
        Ok(())
    }

    /// Reports the lag. Returns whether the table is still as it was copied.
    async fn review(&self, stored: u64) -> Result<bool> {
        let end =
            self.client.query_one("SELECT pg_current_wal_flush_lsn()::text", &[]).await.map_err(failure)?;
        let lag = Lsn::parse(end.get(0)).map_err(failure)?.0.saturating_sub(stored);
        self.host()
            .reports
            .note(self.stream.id.0, |report| (report.lag_bytes, report.error) = (Some(lag), None));
        Ok(Table::inspect(&self.client, &self.stream).await? == self.table)
    }
}

impl Reading {
    /// Returns false for what only a new copy can follow.
    fn take(&mut self, event: ReplicationEvent, table: &Table, key: &[usize]) -> Result<bool> {
        match event {
            ReplicationEvent::Begin { commit_time_micros, .. } => {
                self.open = Some(commit_time_micros / 1000 + EPOCH_MILLIS)
            }
            ReplicationEvent::Commit { end_lsn, .. } => {
                (self.open, self.reached) = (None, end_lsn.0);
                self.since = self.since.or_else(|| (!self.changes.is_empty()).then(Instant::now));
            }
            ReplicationEvent::KeepAlive { wal_end, .. } if self.open.is_none() => {
                self.reached = self.reached.max(wal_end.0)
            }
            ReplicationEvent::XLogData { data, .. } => match pgoutput::parse(&data)? {
                (id, Message::Relation(names)) => {
                    let layout =
                        table.columns.iter().map(|wanted| names.iter().position(|name| name == wanted));
                    let Some(layout) = layout.collect() else { return Ok(false) };
                    self.layouts.insert(id, layout);
                }
                (id, Message::Row { old, new }) => {
                    let sent = |tuple: Tuple| {
                        self.layouts
                            .get(&id)?
                            .iter()
                            .map(|&index| tuple.get(index).cloned())
                            .collect::<Option<Tuple>>()
                    };
                    let sent = |tuple: Option<Tuple>| tuple.map_or(Some(None), |tuple| sent(tuple).map(Some));
                    let Some((old, new)) = sent(old).zip(sent(new)) else { return Ok(false) };
                    self.changes.add(key, old, new, self.open.unwrap_or_default());
                }
                (_, Message::Truncate) => return Ok(false),
                (_, Message::Other) => {}
            },
            _ => {}
        }
        Ok(self.changes.bytes <= MOST_BYTES)
    }
}
