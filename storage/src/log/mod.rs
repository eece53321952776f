//! The log: the offset-addressed record of events, durable before any acknowledgement.
//!
//! Only durable records are readable, and offsets only rise, though not every offset need hold an event.
//! Every backend passes the suite in `conformance.rs`.

#[cfg(test)]
pub(crate) mod conformance;
mod embedded;
#[cfg(feature = "kafka")]
mod kafka;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use bytes::Bytes;
pub use dovetail_formats::records::Stretch;
use dovetail_shared_logic::catalog::{Share, Slots, StreamId};
use dovetail_shared_logic::{Error, Partition, Position, Result};
pub use embedded::EmbeddedLog;
#[cfg(feature = "kafka")]
pub use kafka::KafkaLog;
use serde_json::Value;
use tokio::sync::watch;

use crate::manifest::{Checkpoint, Manifest};

/// One request's events, which are stored together or not at all.
#[derive(Clone, Debug)]
pub struct Append {
    pub stream: StreamId,
    /// Batches of one schema.
    pub events: Vec<RecordBatch>,
    /// The skipped events, for [`StreamId::REJECTS`].
    pub rejects: Option<RecordBatch>,
    /// For 24 hours, an append to the same stream with the same key adds nothing. A backend that cannot
    /// promise that refuses the append.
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
pub type Stretches = Box<dyn Iterator<Item = Result<Stretch>> + Send>;

/// The log as it stood at one moment, for a backup.
pub struct LogCopy {
    pub end: Position,
    /// The path and the content of each file, which is read and verified when it is asked for.
    pub files: Box<dyn Iterator<Item = Result<(String, Bytes)>> + Send>,
}

/// The rows of a view in a topic, by key.
pub trait Changelog: Send {
    /// The keys that have a row in the topic.
    fn keys(&self) -> Vec<Vec<u8>>;

    /// Publishes the `rows` that differ from the topic's, and a tombstone for each key of `removed` without one.
    fn publish(&mut self, removed: Vec<Vec<u8>>, rows: Vec<(Vec<u8>, Vec<u8>)>) -> Result<()>;
}

/// A place in the group of speed workers. Dropping it leaves the group.
pub trait Membership {
    /// Waits a moment, and returns the slots that were last dealt to this worker.
    fn poll(&mut self) -> Result<Option<Slots>>;
}

fn needs_kafka(what: &str) -> Error {
    Error::invalid(format!("{what} needs Kafka as the log: start the server with --kafka"))
}

pub trait Log: Send + Sync {
    /// When this returns, the events are durable and [`Log::end`] covers them, unless a stranger's open
    /// transaction in Kafka stands before them.
    fn append(&self, append: Append) -> Result<Receipt>;

    /// The position after the last durable record that this process knows of. It covers what the latest
    /// manifest has archived, and keeps the offsets of dropped streams.
    fn end(&self) -> watch::Receiver<Position>;

    /// A position that covers everything that any process has acknowledged so far, but for streams that cannot
    /// be read to their end now.
    fn acknowledged(&self) -> Result<Position> {
        self.acknowledged_in_full(&[])
    }

    /// As [`Log::acknowledged`], but fails if one of `streams` is among those.
    fn acknowledged_in_full(&self, _streams: &[StreamId]) -> Result<Position> {
        Ok(self.end().borrow().clone())
    }

    /// The events at `offsets`, in order: their columns as appended, then `_ingested_at`, `_partition` and
    /// `_offset`. Offsets that are trimmed or past the end are an error. Trimming does not disturb a read
    /// that has begun. Where records are not checked before they are stored, `manifest` says which are
    /// events.
    fn read(
        &self,
        manifest: &Manifest,
        stream: StreamId,
        partition: Partition,
        offsets: Range<u64>,
    ) -> Result<Stretches>;

    /// The number of events between two positions, or more where that is not known without reading them.
    fn count(&self, from: &Position, to: &Position) -> u64 {
        to.since(from)
    }

    /// Fails if the log has lost events of the stream that `manifest` has not archived.
    fn check(&self, _manifest: &Manifest, _stream: StreamId) -> Result<()> {
        Ok(())
    }

    /// What the stream's next records are waiting for, if they cannot be read yet.
    fn delay(&self, _stream: StreamId) -> Option<Error> {
        None
    }

    /// As much of `wanted` as can be archived. A stream that fails [`Log::check`] ends before its gap.
    fn within_reach(&self, wanted: &Position) -> Position {
        wanted.clone()
    }

    /// Frees the space of events before `unneeded`, as far as whole segments allow.
    fn trim(&self, unneeded: &Position) -> Result<()>;

    /// Ends the current segment, so that everything so far can be trimmed.
    fn seal(&self) -> Result<()>;

    /// Edits, wherever they are stored, the replies kept with the idempotency keys that arrived up to `time`. If some
    /// are still in segments, it ends those instead and returns false: ask again once they are trimmed.
    fn edit_replies(&self, _time: i64, _edit: &dyn Fn(StreamId, &mut Value)) -> Result<bool> {
        Ok(true)
    }

    /// Covers every append that has returned. Later appends and trimming do not disturb it.
    fn copy(&self) -> Result<LogCopy> {
        Err(Error::conflict(
            "a backup cannot hold a log that is in Kafka: replicate the topics and the store with their own \
             tools, or export each stream with `dovetail sql --format parquet`",
        ))
    }

    /// The strictly rising arrival clock, in microseconds.
    fn now(&self) -> i64;

    /// Prepares for the new streams and columns of `manifest`. It belongs in the commit that changes the catalog.
    fn attach(&self, manifest: &mut Manifest) -> Result<()> {
        match manifest.catalog.streams.values().any(|stream| stream.options.topic.is_some()) {
            true => Err(needs_kafka("the option topic")),
            false => Ok(()),
        }
    }

    /// Removes what was made for the streams that `earlier` has and `later` has not.
    fn delete_dropped(&self, _earlier: &Manifest, _later: &Manifest) {}

    /// Lets a stream that fails [`Log::check`] go on with what is left. Returns the manifest that says so.
    fn accept_gap(&self, _stream: StreamId) -> Result<Arc<Manifest>> {
        Err(needs_kafka("ACCEPT GAP"))
    }

    /// What an archive must remember of a partition that it holds up to `offset`, to notice if that is rewritten.
    fn checkpoint(
        &self,
        _manifest: &Manifest,
        _stream: StreamId,
        _partition: Partition,
        _offset: u64,
    ) -> Option<Checkpoint> {
        None
    }

    /// Makes the topic of a view's changelog, unless it exists.
    fn create_changelog(&self, _topic: &str) -> Result<()> {
        Err(needs_kafka("the option changelog"))
    }

    /// Becomes the one publisher of a changelog.
    fn changelog(&self, _topic: &str) -> Result<Box<dyn Changelog>> {
        Err(needs_kafka("the option changelog"))
    }

    fn join_workers(&self) -> Result<Box<dyn Membership>> {
        Err(needs_kafka("a second speed worker"))
    }

    /// Says what the speed layer reads. In a process with no other role, the end may lag on all other partitions.
    fn confine(&self, _share: &Arc<Share>) {}

    /// The backend's name, for status reports.
    fn name(&self) -> &'static str;
}
