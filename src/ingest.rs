//! Sending events. They take the path of an HTTP request's body, so one set of rules reads every value.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::ipc::writer::StreamWriter;
use dovetail_formats::{Format, OnError};
use dovetail_serving_layer::{Events, Wait};
use serde::Serialize;

use crate::instance::Instance;
use crate::{Error, Position, Result};

/// Made by [`crate::Dovetail::ingest`]. The events of one call are stored together or not at all, and are durable when it
/// returns. Fields go to the columns of their names.
#[must_use = "nothing is sent until `values` or `batches`"]
pub struct Ingest {
    instance: Arc<Instance>,
    stream: String,
    on_error: OnError,
    key: Option<String>,
    wait: Wait,
}

/// What became of the events of one call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Receipt {
    /// The number of events that were stored.
    pub accepted: u64,
    /// The number that [`Ingest::skip_errors`] has put in `system.rejects`.
    pub rejected: u64,
    /// A query [after](crate::Query::after) this position sees the events, in any process.
    pub position: Position,
    /// Whether queries here see them yet. They do, unless the call did not wait or reached the query timeout.
    pub visible: bool,
}

impl Ingest {
    pub(crate) fn new(instance: Arc<Instance>, stream: &str) -> Self {
        Self { instance, stream: stream.into(), on_error: OnError::Refuse, key: None, wait: Wait::Visible }
    }

    /// Stores the good events among bad ones, in place of refusing all.
    pub fn skip_errors(self) -> Self {
        Self { on_error: OnError::Skip, ..self }
    }

    /// For 24 hours, another call for this stream with this key adds nothing. A log in Kafka refuses it.
    pub fn idempotency_key(self, key: &str) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Returns once the events are durable, without waiting until queries see them.
    pub fn without_waiting(self) -> Self {
        Self { wait: Wait::Durable, ..self }
    }

    /// Sends each value as the JSON object that it serializes to. In an error, `line` counts the values from 1.
    ///
    /// `serde_json` writes a float that is not finite as null. [`Self::batches`] keeps it.
    pub async fn values<T: Serialize>(self, events: &[T]) -> Result<Receipt> {
        let mut lines = Vec::new();
        for (event, line) in events.iter().zip(1..) {
            serde_json::to_writer(&mut lines, event).map_err(|error| Error {
                line: Some(line),
                ..Error::invalid(format!("line {line}: the event cannot be written as JSON: {error}"))
            })?;
            lines.push(b'\n');
        }
        self.send(Format::Json, lines).await
    }

    /// Sends the rows of batches that have the same columns.
    pub async fn batches(self, events: &[RecordBatch]) -> Result<Receipt> {
        let Some(first) = events.first() else { return self.send(Format::Json, Vec::new()).await };
        if events.iter().any(|batch| batch.schema_ref().fields() != first.schema_ref().fields()) {
            return Err(Error::invalid(
                "the batches have different columns; send each kind in a call of its own",
            ));
        }
        let body = {
            let mut writer = StreamWriter::try_new(Vec::new(), first.schema_ref())?;
            events.iter().try_for_each(|batch| writer.write(batch))?;
            writer.into_inner()?
        };
        self.send(Format::Arrow, body).await
    }

    async fn send(self, format: Format, body: Vec<u8>) -> Result<Receipt> {
        let Self { instance, stream, on_error, key, wait } = self;
        let events = Events { body: body.into(), format, compression: None, on_error, key };
        let ingested = instance
            .write(|serving| async move { serving.service.ingest.append(&stream, events, wait).await })
            .await?;
        Ok(Receipt {
            accepted: ingested.accepted(),
            rejected: ingested.rejected(),
            position: ingested.position,
            visible: ingested.visible,
        })
    }
}
