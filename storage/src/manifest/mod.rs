//! The manifest: the one record of definitions, master files, batch views and their cuts.
//!
//! Manifests are numbered and never changed. Creating the next one is the only commit point in Dovetail:
//! files that no manifest names are garbage. See [`Manifests`] for commits and leases, and [`Writer`] for
//! how files are kept safe until their commit.

mod delegate;
mod history;
pub(crate) mod sharing;
#[cfg(test)]
pub(crate) mod tests;
mod topic;
mod writer;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use chrono::NaiveDate;
pub use delegate::{Delegate, FreshPaths};
use dovetail_shared_logic::catalog::{Catalog, StreamId, ViewId};
use dovetail_shared_logic::{Partition, Position};
pub(crate) use history::path;
pub use history::{FOLDER, Manifests};
use serde::{Deserialize, Serialize};
pub use topic::{Checkpoint, Topic};
pub use writer::Writer;

use crate::job_id::JobId;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// Rises by one with each commit. The empty manifest of a new store is number 0.
    pub number: u64,
    /// The arrival clock's last reading, which is no earlier than any that it gave to an event in `archives`.
    pub committed_at: i64,
    pub catalog: Arc<Catalog>,
    /// A stream has an entry once something of it is archived.
    pub archives: BTreeMap<StreamId, Arc<Archive>>,
    pub batch_views: BTreeMap<ViewId, Arc<BatchView>>,
    /// The ids of the writers that may still commit.
    pub writers: BTreeSet<String>,
    /// The ids of recent commits, oldest first.
    pub commits: Vec<String>,
    /// The ids of the recent commits that landed jobs. While no batch process is up to settle a job's record,
    /// other processes may push its commit out of `commits`.
    #[serde(default)]
    pub landings: Vec<String>,
}

impl Manifest {
    /// The position up to which the master dataset holds every event, loads included.
    pub fn archived(&self) -> Position {
        self.archives
            .iter()
            .flat_map(|(&stream, archive)| archive.offsets.iter().map(move |(&p, &next)| (stream, p, next)))
            .collect()
    }

    /// The archive of `stream`, for changing within a commit.
    pub fn archive_mut(&mut self, stream: StreamId) -> &mut Archive {
        Arc::make_mut(self.archives.entry(stream).or_default())
    }

    pub fn topic(&self, stream: StreamId) -> Option<&Arc<Topic>> {
        self.archives.get(&stream)?.topic.as_ref()
    }

    /// Whether `stream` has events here that following the log from `earlier` would not give, or lacks some
    /// that it would: its topic is read by other rules, or the archiver has added rejects.
    pub fn restates(&self, earlier: &Self, stream: StreamId) -> bool {
        let skipped =
            |manifest: &Self| manifest.archives.get(&stream)?.offsets.get(&Partition::SKIPPED).copied();
        self.topic(stream) != earlier.topic(stream) || skipped(self) != skipped(earlier)
    }

    /// The paths of all master files and batch view files.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        let master = self.archives.values().flat_map(|archive| &archive.files);
        let runs = self.batch_views.values().flat_map(|view| view.parts.iter().flatten());
        master.map(|file| file.path.as_str()).chain(runs.map(|file| file.path.as_str()))
    }

    /// Whether the writer of this id has committed, if that was recent or landed a job.
    pub fn has_commit(&self, id: &str) -> bool {
        self.commits.iter().chain(&self.landings).any(|commit| commit == id)
    }

    /// Whether `path` belongs to a writer that may still commit it.
    pub fn is_being_written(&self, path: &str) -> bool {
        Writer::id_in(path).is_some_and(|id| self.writers.contains(id))
    }
}

/// One stream's share of the master dataset.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Archive {
    /// The next offset to archive, for each partition.
    pub offsets: BTreeMap<Partition, u64>,
    pub files: Vec<MasterFile>,
    /// How often `DELETE` has rewritten the files. Work begun at an earlier count is out of date.
    pub erasures: u64,
    /// The load that each idempotency key brought.
    pub load_keys: BTreeMap<String, JobId>,
    /// Set if the log is Kafka.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub topic: Option<Arc<Topic>>,
    /// What the topic's partitions must still hold, for `offsets` to mean what they did.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub checkpoints: BTreeMap<Partition, Checkpoint>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MasterFile {
    pub path: String,
    pub partition: Partition,
    /// Encloses the offsets of the file's events; other files may hold some of them.
    /// For a load, it is the load's one entry.
    pub offsets: Range<u64>,
    pub rows: u64,
    pub bytes: u64,
    /// The CRC-32 of the Parquet footer, which holds those of the column chunks.
    pub checksum: u32,
    /// The earliest event time, in microseconds.
    pub min_time: i64,
    /// The latest event time, in microseconds.
    pub max_time: i64,
    /// The UTC date of all its events, or `None` for a file of mixed dates.
    pub date: Option<NaiveDate>,
}

/// A view's partial state for the events before `cut`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BatchView {
    /// The version of the state layout. A batch view of another version is rebuilt.
    pub layout: u32,
    /// That of the compiled view whose state this is. A batch view with another is rebuilt.
    #[serde(default)]
    pub fingerprint: u64,
    pub cut: Position,
    /// The runs of each part of the state, oldest first.
    pub parts: Vec<Vec<RunFile>>,
    /// Why the view could not be computed.
    pub error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunFile {
    pub path: String,
    pub rows: u64,
    pub bytes: u64,
    /// A CRC-32, of the bytes that the file's format names.
    pub checksum: u32,
}
