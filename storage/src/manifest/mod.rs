//! The manifest: the one record of definitions, master files, batch views and their cuts.
//!
//! Manifests are numbered and never changed. Creating the next one is the only commit point in Dovetail:
//! files that no manifest names are garbage. See [`Manifests`] for commits and leases, and [`Writer`] for
//! how files are kept safe until their commit.

mod archive;
mod delegate;
mod entries;
mod history;
mod sequence;
pub(crate) mod sharing;
mod stored;
#[cfg(test)]
pub(crate) mod tests;
mod topic;
mod writer;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

pub use archive::{Archive, Expired, MasterFile, MasterFiles};
pub use delegate::{Delegate, FreshPaths};
use dovetail_shared_logic::catalog::{Catalog, StreamId, View, ViewId};
use dovetail_shared_logic::{Partition, Position};
pub use history::{History, Share};
use imbl::OrdMap;
use itertools::Itertools;
pub use sequence::Manifests;
use serde::{Deserialize, Serialize};
use stored::Stored;
pub use stored::{FOLDER, LISTS};
pub(crate) use stored::{path, self_contained};
pub use topic::{Checkpoint, Topic};
pub use writer::Writer;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// Rises by one with each commit. The empty manifest of a new store is number 0.
    pub number: u64,
    /// The arrival clock's last reading, which is no earlier than any that it gave to an event in `archives`.
    pub committed_at: i64,
    pub catalog: Arc<Catalog>,
    /// A stream has an entry once something of it is archived.
    pub archives: BTreeMap<StreamId, Arc<Archive>>,
    pub batch_views: OrdMap<ViewId, Arc<BatchView>>,
    /// A view has an entry once it holds anything of events that have expired.
    #[serde(default)]
    pub histories: OrdMap<ViewId, Arc<History>>,
    /// The files that await their deletion, each with the number of the first manifest that did not name it.
    #[serde(skip)]
    pub freed: OrdMap<String, u64>,
    /// The ids of the writers that may still commit.
    pub writers: BTreeSet<String>,
    /// The ids of recent commits, oldest first.
    pub commits: Vec<Arc<str>>,
    /// The ids of the recent commits that landed jobs. While no batch process is up to settle a job's record,
    /// other processes may push its commit out of `commits`.
    #[serde(default)]
    pub landings: Vec<Arc<str>>,
    /// Only commits set it.
    #[serde(skip)]
    pub stored: Stored,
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

    pub fn files(&self, stream: StreamId) -> impl Iterator<Item = &MasterFile> {
        self.archives.get(&stream).into_iter().flat_map(|archive| archive.files.iter())
    }

    pub fn expired(&self, stream: StreamId) -> Expired {
        self.archives.get(&stream).map(|archive| archive.expired).unwrap_or_default()
    }

    /// Changes whenever events of `stream` are erased or expire.
    pub fn removals(&self, stream: StreamId) -> (u64, u64) {
        self.archives.get(&stream).map_or((0, 0), |archive| (archive.erasures, archive.expired.events))
    }

    /// Whether a view that has the same id in `earlier` must be compiled again, since names have changed.
    pub fn redefines(&self, earlier: &Self, view: &View) -> bool {
        let (old, new) = (&earlier.catalog, &self.catalog);
        let named = |catalog: &Catalog, id| catalog.stream(id).map(|it| (it.name.clone(), it.revision()));
        !Arc::ptr_eq(old, new)
            && (old.views.get(&view.name).is_none_or(|before| **before != *view)
                || new.read_by(view).into_iter().any(|stream| named(old, stream) != named(new, stream)))
    }

    /// Whether `stream` has events here that following the log from `earlier` would not give, or lacks some
    /// that it would: its topic is read by other rules, or the archiver has added rejects.
    pub fn restates(&self, earlier: &Self, stream: StreamId) -> bool {
        let skipped =
            |manifest: &Self| manifest.archives.get(&stream)?.offsets.get(&Partition::SKIPPED).copied();
        self.topic(stream) != earlier.topic(stream) || skipped(self) != skipped(earlier)
    }

    /// Whether nothing but archiving lies between the two, so that the same deltas belong to both.
    pub fn is_like(&self, other: &Self) -> bool {
        let unlogged = |manifest: &Self, stream| {
            (
                manifest
                    .archives
                    .get(&stream)
                    .and_then(|archive| archive.offsets.get(&Partition::LOADS))
                    .copied(),
                manifest.removals(stream),
            )
        };
        let is_unchanged =
            |stream| !self.restates(other, stream) && unlogged(self, stream) == unlogged(other, stream);
        self.number == other.number
            || self.catalog == other.catalog
                && self.batch_views == other.batch_views
                && self.catalog.all_streams().all(|stream| is_unchanged(stream.id))
    }

    /// The paths of all master files, and of the files of batch views and histories.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        let master = self.archives.values().flat_map(|archive| archive.files.iter());
        master.map(|file| file.path.as_str()).chain(self.view_paths())
    }

    fn view_paths(&self) -> impl Iterator<Item = &str> {
        let runs = self.batch_views.values().flat_map(|view| view.parts.iter().flatten());
        runs.chain(self.histories.values().flat_map(|history| history.files())).map(|file| file.path.as_str())
    }

    /// Whether the writer of this id has committed, if that was recent or landed a job.
    pub fn has_commit(&self, id: &str) -> bool {
        self.commits.iter().chain(&self.landings).any(|commit| **commit == *id)
    }

    /// Whether `path` belongs to a writer that may still commit it.
    pub fn is_being_written(&self, path: &str) -> bool {
        Writer::id_in(path).is_some_and(|id| self.writers.contains(id))
    }
}

/// Tells whether any of some manifests names a path, without going through their master files.
pub struct Named<'a> {
    manifests: &'a [Arc<Manifest>],
    of_views: HashSet<&'a str>,
}

impl<'a> Named<'a> {
    pub fn by(manifests: &'a [Arc<Manifest>]) -> Self {
        let is_alike = |a: &&Arc<Manifest>, b: &&Arc<Manifest>| {
            a.batch_views.ptr_eq(&b.batch_views) && a.histories.ptr_eq(&b.histories)
        };
        Self {
            manifests,
            of_views: manifests.iter().dedup_by(is_alike).flat_map(|it| it.view_paths()).collect(),
        }
    }

    pub fn contains(&self, path: &str) -> bool {
        let mut archives = self.manifests.iter().rev().flat_map(|manifest| manifest.archives.values());
        self.of_views.contains(path) || archives.any(|archive| archive.files.contains(path))
    }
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
    /// The files of the runs of each part of the state, oldest first.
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
    /// Whether it goes on with the run of the file before it, from a later key.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub continues: bool,
}

impl RunFile {
    /// The files of each run.
    pub fn runs(files: &[Self]) -> impl Iterator<Item = &[Self]> {
        files.chunk_by(|_, next| next.continues)
    }
}
