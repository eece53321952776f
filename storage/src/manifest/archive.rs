//! What the manifest says of one stream's events.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use chrono::NaiveDate;
use dovetail_shared_logic::Partition;
use dovetail_shared_logic::catalog::Stream;
use imbl::OrdMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Checkpoint, Topic};
use crate::job_id::JobId;

/// One stream's share of the master dataset.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Archive {
    /// The next offset to archive, for each partition.
    pub offsets: BTreeMap<Partition, u64>,
    pub files: MasterFiles,
    /// How often `DELETE` has rewritten the files. Work begun at an earlier count is out of date.
    pub erasures: u64,
    #[serde(default)]
    pub expired: Expired,
    /// The load that each idempotency key brought.
    pub load_keys: OrdMap<String, JobId>,
    /// Set if the log is Kafka.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub topic: Option<Arc<Topic>>,
    /// What the topic's partitions must still hold, for `offsets` to mean what they did.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub checkpoints: BTreeMap<Partition, Checkpoint>,
}

/// What retention has removed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Expired {
    pub events: u64,
    /// A hash of the column that dated them all, and a time that is later than any of theirs.
    before: Option<(u32, i64)>,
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

impl Expired {
    /// After `events` more, which were all before `horizon` by the stream's event time.
    pub fn and(self, stream: &Stream, events: u64, horizon: i64) -> Self {
        let before = if self.events == 0 { Some(horizon) } else { self.horizon(stream) };
        Self {
            events: self.events + events,
            before: before.map(|time| (dated_by(stream), time.max(horizon))),
        }
    }

    /// An event time that no expired event reaches. There is none once another column has come to date events.
    pub fn horizon(self, stream: &Stream) -> Option<i64> {
        self.before.filter(|&(column, _)| column == dated_by(stream)).map(|(_, time)| time)
    }
}

fn dated_by(stream: &Stream) -> u32 {
    crc32fast::hash(stream.identity(stream.event_time()).as_bytes())
}

/// Files by their paths. Copies share all that they have in common, so a commit costs what it changes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MasterFiles {
    pub(super) by_path: OrdMap<Arc<str>, Arc<MasterFile>>,
    rows: u64,
}

impl MasterFiles {
    pub fn iter(&self) -> impl Iterator<Item = &MasterFile> {
        self.by_path.values().map(Arc::as_ref)
    }

    pub fn rows(&self) -> u64 {
        self.rows
    }

    pub fn contains(&self, path: &str) -> bool {
        self.by_path.contains_key(path)
    }

    pub fn insert(&mut self, file: impl Into<Arc<MasterFile>>) {
        let file = file.into();
        self.rows += file.rows;
        self.rows -= self.by_path.insert(file.path.as_str().into(), file).map_or(0, |earlier| earlier.rows);
    }

    /// Says whether it was there.
    pub fn remove(&mut self, path: &str) -> bool {
        self.by_path.remove(path).inspect(|file| self.rows -= file.rows).is_some()
    }
}

impl Extend<MasterFile> for MasterFiles {
    fn extend<I: IntoIterator<Item = MasterFile>>(&mut self, files: I) {
        files.into_iter().for_each(|file| self.insert(file));
    }
}

impl FromIterator<MasterFile> for MasterFiles {
    fn from_iter<I: IntoIterator<Item = MasterFile>>(files: I) -> Self {
        let mut all = Self::default();
        all.extend(files);
        all
    }
}

impl Serialize for MasterFiles {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl<'de> Deserialize<'de> for MasterFiles {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::deserialize(deserializer).map(Self::from_iter)
    }
}
