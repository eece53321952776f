//! Rows from `INSERT` and `COPY` that have been checked, and wait for the end of their transaction. They are then one
//! record of the log, like the events of one request.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use bytesize::ByteSize;
use dovetail_formats::results::{Export, ExportFormat};
use dovetail_formats::{Decoded, Format, OnError};
use dovetail_shared_logic::catalog::Stream;
use dovetail_shared_logic::{Error, ErrorKind, Result};
use itertools::Itertools;

use super::ingest::Ingest;
use crate::host::blocking;
use crate::host::limits::Share;
use crate::host::position::ReplyPosition;

/// Smaller batches are joined before they are stored.
const SMALL_ROWS: usize = 1024;

/// Some rows for one stream.
pub(crate) struct Staged {
    stream: Arc<Stream>,
    events: Vec<RecordBatch>,
    bytes: usize,
    _memory: Share,
}

/// The rows of one transaction.
#[derive(Default)]
pub(crate) struct Staging {
    parts: Vec<Staged>,
    bytes: usize,
}

impl Staged {
    pub(crate) fn rows(&self) -> usize {
        self.events.iter().map(RecordBatch::num_rows).sum()
    }
}

impl Staging {
    /// How far it has got, for [`Self::go_back`].
    pub(crate) fn mark(&self) -> usize {
        self.parts.len()
    }

    pub(crate) fn go_back(&mut self, mark: usize) {
        self.bytes -= self.parts.drain(mark.min(self.parts.len())..).map(|part| part.bytes).sum::<usize>();
    }

    /// `limit` is in bytes.
    pub(crate) fn add(&mut self, more: Staged, limit: usize) -> Result<()> {
        match self.parts.first().map(|first| &first.stream) {
            Some(first) if first.id != more.stream.id => Err(Error::invalid(format!(
                "a transaction is stored whole only within one stream: commit the rows for {} before those for {}",
                first.name, more.stream.name
            ))),
            Some(first) if first.decoded_schema() != more.stream.decoded_schema() => Err(Error::conflict(
                format!("{} was altered during the transaction: run it again", first.name),
            )),
            _ if self.bytes + more.bytes > limit => Err(too_large(limit)),
            _ => {
                self.bytes += more.bytes;
                self.parts.push(more);
                Ok(())
            }
        }
    }
}

pub(crate) fn too_large(limit: usize) -> Error {
    let message = format!(
        "the rows of one transaction take over {} (--max-request-size): commit more often, or use `dovetail load`",
        ByteSize::b(limit as u64)
    );
    Error::new(ErrorKind::TooLarge, message)
}

impl Ingest {
    /// Checks `rows`, whose columns are named as the stream's.
    pub(crate) async fn stage(self: &Arc<Self>, stream: Arc<Stream>, rows: RecordBatch) -> Result<Staged> {
        blocking(self, move |this| {
            let mut export = Export::new(ExportFormat::Arrow, rows.schema_ref())?;
            let body = [export.write(&rows)?, export.finish()?].concat();
            let decoder =
                this.decoders.get(&*this.host.catalog()?, &stream, this.host.options.limits.event)?;
            let Decoded { events, .. } = decoder.decode(Format::Arrow, body.into(), OnError::Refuse)?;
            let bytes = events.iter().flat_map(RecordBatch::columns);
            let bytes =
                bytes.map(|column| column.to_data().get_slice_memory_size()).sum::<Result<usize, _>>()?;
            Ok(Staged { stream, events, bytes, _memory: this.host.allowances.ingest_memory.take(bytes)? })
        })
        .await
    }

    /// Stores all or nothing, and waits as a request of events does until queries see it.
    pub(crate) async fn commit(self: &Arc<Self>, staging: Staging) -> Result<ReplyPosition> {
        let snapshot = self.host.snapshot()?;
        let Some(stream) = staging.parts.first().map(|first| first.stream.clone()) else {
            return Ok(ReplyPosition::of(&snapshot));
        };
        if snapshot.manifest.catalog.stream(stream.id).is_none() {
            return Err(Error::conflict(format!("{} was dropped during the transaction", stream.name)));
        }
        self.check_backlog(&snapshot, &stream)?;
        let manifest = snapshot.manifest.number;
        drop(snapshot);
        let write = move |this: &Self| {
            let batches = staging.parts.iter().flat_map(|part| &part.events).collect_vec();
            let alike = batches.chunk_by(|a, b| a.num_rows().max(b.num_rows()) < SMALL_ROWS);
            let events =
                alike.map(|some| concat_batches(some[0].schema_ref(), some.iter().copied())).try_collect()?;
            Ok(this.write(&stream, Decoded { events, rejects: Vec::new() }, None, None)?.1)
        };
        let position = ReplyPosition { manifest, position: blocking(self, write).await? };
        // The rows are durable, so a slow view must not make this an error.
        let _ = self.host.snapshot_after(&position).await;
        Ok(position)
    }
}
