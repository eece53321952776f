//! Ingest: decode a request once, append it to the log, and wait until queries see it.
//!
//! A request is one log record, so it is stored whole or not at all, whenever its client leaves.

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::Arc;

use bytes::Bytes;
use bytesize::ByteSize;
use dovetail_formats::{Decoded, Decoder, EventLimits, Format, OnError, Reject};
use dovetail_shared_logic::catalog::{Catalog, Stream, StreamId};
use dovetail_shared_logic::{Error, ErrorKind, Position, Result};
use dovetail_storage::log::Append;
use dovetail_storage::snapshot::Snapshot;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use utoipa::ToSchema;

use crate::host::backlog::backlogs;
use crate::host::limits::Share;
use crate::host::names::find_open_stream;
use crate::host::position::ReplyPosition;
use crate::host::stopping;
use crate::host::{Host, blocking};
use dovetail_formats::Compression;

/// A reply lists this many rejects at most. `system.rejects` has them all.
const MAX_LISTED_REJECTS: usize = 1000;
const MAX_KEY_BYTES: usize = 256;

/// One request's events, as they were sent.
pub struct Events {
    pub body: Bytes,
    pub format: Format,
    pub compression: Option<Compression>,
    pub on_error: OnError,
    /// A second request with this key gets the first one's reply and adds nothing.
    pub key: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Wait {
    /// Until queries see the events.
    #[default]
    Visible,
    /// Until the log holds them.
    Durable,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Ingested {
    #[serde(flatten)]
    tally: Tally,
    pub position: ReplyPosition,
    /// Whether queries see the events yet. They are durable either way.
    pub visible: bool,
}

impl Ingested {
    pub fn accepted(&self) -> u64 {
        self.tally.accepted
    }

    pub fn rejected(&self) -> u64 {
        self.tally.rejected_count
    }
}

/// The part of a reply that the log keeps with an idempotency key. After a `DELETE`, clean-up edits `rejected`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(super) struct Tally {
    accepted: u64,
    rejected: Vec<Rejected>,
    rejected_count: u64,
    /// For CSV and TSV, the length of the text up to the end of its header.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    header_bytes: Option<usize>,
}

/// A reject without its event, which may be large or personal.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Rejected {
    line: u64,
    column: Option<String>,
    message: String,
}

impl From<&Reject> for Rejected {
    fn from(reject: &Reject) -> Self {
        Self { line: reject.line, column: reject.column.clone(), message: reject.message.clone() }
    }
}

pub struct Ingest {
    pub(crate) host: Arc<Host>,
    pub(crate) decoders: Decoders,
}

impl Ingest {
    /// Stores `events`. They are durable when this returns `Ok`.
    pub async fn append(self: &Arc<Self>, stream: &str, events: Events, wait: Wait) -> Result<Ingested> {
        events.key.as_deref().map(check_key).transpose()?;
        let limit = self.host.options.limits.request_bytes;
        if events.body.len() > limit {
            let limit = ByteSize::b(limit as u64);
            let message = format!("the events take over {limit} (--max-request-size); send fewer at a time");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        let memory = self.host.allowances.ingest_memory.take(events.body.len())?;
        self.append_within(memory, stream, events, wait).await
    }

    /// As [`Self::append`], for a body that took its share of `--max-ingest-memory` as it arrived.
    pub(crate) async fn append_within(
        self: &Arc<Self>,
        memory: Share,
        stream: &str,
        events: Events,
        wait: Wait,
    ) -> Result<Ingested> {
        let stream = find_open_stream(&*self.host.catalog()?, stream)?.clone();
        self.append_to(memory, stream, events, wait).await
    }

    /// Also for a stream that takes events only from its source.
    pub(crate) async fn append_to(
        self: &Arc<Self>,
        mut memory: Share,
        stream: Arc<Stream>,
        events: Events,
        wait: Wait,
    ) -> Result<Ingested> {
        let (manifest, catalog) = {
            let snapshot = self.host.snapshot()?;
            self.check_backlog(&snapshot, &stream)?;
            (snapshot.manifest.number, snapshot.manifest.catalog.clone())
        };
        let turn = self.decoders.turns.clone().acquire_owned().await.map_err(|_| stopping())?;
        let (tally, position) = blocking(self, move |this| {
            let limits = &this.host.options.limits;
            let body = match events.compression {
                Some(compression) => compression.decompress(&events.body, limits.request_bytes)?,
                None => events.body,
            };
            memory.grow_to(body.len())?;
            let decoder = this.decoders.get(&catalog, &stream, limits.event)?;
            let decoded = decoder.decode(events.format, body.clone(), events.on_error)?;
            let header_bytes = decoder.header_length(events.format, &body);
            drop(body);
            // Waiting for the disk needs no core, and many waiters make a group commit.
            drop(turn);
            this.write(&stream, decoded, header_bytes, events.key)
        })
        .await?;
        let position = ReplyPosition { manifest, position };
        let visible = match wait {
            Wait::Visible => self.host.snapshot_after(&position).await.is_ok(),
            Wait::Durable => self.host.snapshot().is_ok_and(|snapshot| position.is_in(&snapshot)),
        };
        Ok(Ingested { tally, position, visible })
    }

    pub(super) fn check_backlog(&self, snapshot: &Snapshot, stream: &Stream) -> Result<()> {
        let catalog = &snapshot.manifest.catalog;
        let end = self.host.storage.log.end().borrow().only(|stream| catalog.stream(stream).is_some());
        let limit = self.host.options.limits.backlog;
        // Finding the lanes is left to the rare time when one can be too far behind.
        if end.since(&snapshot.position) <= limit {
            return Ok(());
        }
        let backlog =
            backlogs(catalog, |id| end.only(|other| other == id).since(&snapshot.position))(stream.id);
        if backlog > limit {
            self.host.counters.count_backlog_refusal();
            let message = format!(
                "the speed layer is {backlog} events behind on {} and the streams that views tie to it, and the \
                 limit is {limit} (--max-backlog); nothing was stored, try again",
                stream.name
            );
            return Err(Error::new(ErrorKind::Busy, message));
        }
        Ok(())
    }

    pub(super) fn write(
        &self,
        stream: &Stream,
        decoded: Decoded,
        header_bytes: Option<usize>,
        key: Option<String>,
    ) -> Result<(Tally, Position)> {
        let Decoded { events, rejects } = decoded;
        let tally = Tally {
            accepted: events.iter().map(|batch| batch.num_rows() as u64).sum(),
            rejected: rejects.iter().take(MAX_LISTED_REJECTS).map(Rejected::from).collect(),
            rejected_count: rejects.len() as u64,
            header_bytes,
        };
        let unreadable = |error| Error::internal(format!("the reply kept with an idempotency key: {error}"));
        let receipt = self.host.storage.log.append(Append {
            stream: stream.id,
            events,
            rejects: (!rejects.is_empty())
                .then(|| dovetail_formats::rejects_batch(&stream.name, &rejects))
                .transpose()?,
            reply: key.as_ref().map(|_| serde_json::to_value(&tally)).transpose().map_err(unreadable)?.into(),
            key,
        })?;
        if receipt.repeated {
            return Ok((serde_json::from_value(receipt.reply).map_err(unreadable)?, receipt.position));
        }
        self.host.counters.count_events(&stream.name, tally.accepted, tally.rejected_count);
        Ok((tally, receipt.position))
    }
}

pub(crate) fn check_key(key: &str) -> Result<()> {
    if key.is_empty() || key.len() > MAX_KEY_BYTES {
        return Err(Error::invalid(format!("an Idempotency-Key has 1 to {MAX_KEY_BYTES} bytes")));
    }
    Ok(())
}

/// One compiled decoder per stream definition.
pub(crate) struct Decoders {
    compiled: Mutex<HashMap<StreamId, Compiled>>,
    /// Bounds the requests that are being decompressed and decoded, and so their memory.
    turns: Arc<Semaphore>,
}

struct Compiled {
    stream: Arc<Stream>,
    decoder: Arc<Decoder>,
}

impl Default for Decoders {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self { compiled: Mutex::default(), turns: Arc::new(Semaphore::new(2 * cores)) }
    }
}

impl Decoders {
    pub(super) fn get(
        &self,
        catalog: &Catalog,
        stream: &Arc<Stream>,
        limits: EventLimits,
    ) -> Result<Arc<Decoder>> {
        if let Some(compiled) = self.compiled.lock().get(&stream.id)
            && compiled.stream == *stream
        {
            return Ok(compiled.decoder.clone());
        }
        let decoder = Arc::new(Decoder::new(stream.clone())?.within(limits));
        let mut compiled = self.compiled.lock();
        compiled.retain(|&id, _| catalog.stream(id).is_some());
        compiled.insert(stream.id, Compiled { stream: stream.clone(), decoder: decoder.clone() });
        Ok(decoder)
    }
}
