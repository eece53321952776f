//! The log: the offset-addressed record of events, durable before any acknowledgement.
//!
//! Only synced records are readable. The next offsets and the idempotency keys survive trimming. Every
//! backend passes the suite in `conformance.rs`.

#[cfg(test)]
pub(crate) mod conformance;
mod embedded;

use std::ops::Range;

use arrow::array::RecordBatch;
use dovetail_shared_logic::catalog::StreamId;
use dovetail_shared_logic::{Partition, Position, Result};
pub use embedded::EmbeddedLog;
use serde_json::Value;
use tokio::sync::watch;

/// One request's events, which are stored together or not at all.
#[derive(Clone, Debug)]
pub struct Append {
    pub stream: StreamId,
    /// Batches of one schema.
    pub events: Vec<RecordBatch>,
    /// The skipped events, for [`StreamId::REJECTS`].
    pub rejects: Option<RecordBatch>,
    /// For 24 hours, an append to the same stream with the same key adds nothing.
    pub key: Option<String>,
    /// What such a repeat is answered with.
    pub reply: Value,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// The position just after the append, for its stream and, if it had any, its rejects.
    pub position: Position,
    pub reply: Value,
    /// Whether the key was known, so that the position and the reply are those of the first append.
    pub repeated: bool,
}

pub type Batches = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

pub trait Log: Send + Sync {
    /// When this returns, the events are durable and [`Log::end`] covers them.
    fn append(&self, append: Append) -> Result<Receipt>;

    /// The position after the last durable record. It keeps the offsets of dropped streams.
    fn end(&self) -> watch::Receiver<Position>;

    /// The events at `offsets`, in order: their columns as appended, then `_ingested_at`, `_partition` and
    /// `_offset`. Offsets that are trimmed or past the end are an error. Trimming does not disturb a read
    /// that has begun.
    fn read(&self, stream: StreamId, partition: Partition, offsets: Range<u64>) -> Result<Batches>;

    /// Frees the space of events before `unneeded`, as far as whole segments allow.
    fn trim(&self, unneeded: &Position) -> Result<()>;

    /// Ends the current segment, so that everything so far can be trimmed.
    fn seal(&self) -> Result<()>;

    /// The strictly rising arrival clock, in microseconds.
    fn now(&self) -> i64;

    /// The backend's name, for status reports.
    fn name(&self) -> &'static str;
}
