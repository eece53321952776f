//! Everything that Dovetail stores, and through which its layers meet: the [`log`], the [`master`] dataset,
//! the [`manifest`], the [`deltas`] and the [`jobs`].
//!
//! Calls are synchronous and belong on blocking threads; `watch` channels announce changes. Stored data
//! carries a format version and checksums. Damage is reported with the file's name, and never skipped.

mod chunks;
pub mod clock;
pub mod deltas;
pub mod jobs;
pub mod log;
pub mod manifest;
pub mod master;
pub mod runs;
pub mod store;

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use clock::Clock;
use deltas::{DeltaStore, MemoryDeltas};
use dovetail_shared_logic::{Error, Position, Result};
use jobs::Jobs;
use log::{EmbeddedLog, Log};
use manifest::{Manifest, Manifests};
use runs::RunFiles;
use store::{LocalStore, Store};

/// The version of the formats of the log, master files, manifests and job records.
const FORMAT: u32 = 1;

#[derive(Clone)]
pub struct Storage {
    pub log: Arc<dyn Log>,
    pub store: Arc<dyn Store>,
    pub manifests: Arc<Manifests>,
    pub jobs: Arc<Jobs>,
    pub deltas: Arc<dyn DeltaStore>,
    pub run_files: Arc<RunFiles>,
}

impl Storage {
    /// Opens the embedded backends in `folder`, recovering from any crash. The folder stays locked until
    /// everything that came from this storage is dropped.
    pub fn open(folder: &Path, cache_bytes: u64) -> Result<Self> {
        let files = LocalStore::open(folder)?;
        let store: Arc<dyn Store> = Arc::new(files.clone());
        let clock = Arc::new(Clock::default());
        let manifests = Manifests::open(store.clone(), clock.clone())?;
        let log = Arc::new(EmbeddedLog::open(files, clock)?);
        check_whole(&*store, &manifests.latest(), &log.end().borrow())?;
        Ok(Self {
            log,
            jobs: Arc::new(Jobs::open(store.clone(), &manifests.latest())?),
            deltas: Arc::new(MemoryDeltas::default()),
            run_files: Arc::new(RunFiles::new(store.clone(), cache_bytes)),
            manifests,
            store,
        })
    }
}

/// Refuses a folder that has lost its manifests, since clean-up would take all its data for garbage, or the
/// end of its log, since new events would take offsets that count as archived.
fn check_whole(store: &dyn Store, manifest: &Manifest, end: &Position) -> Result<()> {
    if manifest.number == 0 && (*end != Position::default() || !store.list(master::FOLDER)?.is_empty()) {
        return Err(damage("manifests/", "it is empty, though the data folder holds events"));
    }
    if manifest.archived().since(end) > 0 {
        return Err(damage("log/", "it ends before events that were archived from it"));
    }
    Ok(())
}

fn damage(path: impl Display, fault: impl Display) -> Error {
    Error::damaged(format!("{path} is damaged: {fault}; restore the data folder from a backup"))
}

fn check_format(path: &str, format: u32) -> Result<()> {
    match format {
        FORMAT => Ok(()),
        0 => Err(damage(path, "it has no format version")),
        _ => Err(Error::damaged(format!(
            "{path} has format version {format}, and this release reads up to {FORMAT}: upgrade Dovetail"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use dovetail_shared_logic::catalog::StreamId;
    use dovetail_shared_logic::{ErrorKind, Partition};

    use super::*;

    #[test]
    fn a_folder_that_lost_its_manifests_or_its_log_is_refused() {
        for lost in ["manifests", "log"] {
            let folder = tempfile::tempdir().unwrap();
            let storage = Storage::open(folder.path(), 0).unwrap();
            storage.log.append(log::conformance::numbers(StreamId::REJECTS, 0..2)).unwrap();
            let archive = |manifest: &mut Manifest| {
                manifest.archive_mut(StreamId::REJECTS).offsets.insert(Partition::FIRST, 2);
                Ok(())
            };
            storage.manifests.commit(archive).unwrap();
            drop(storage);
            assert!(Storage::open(folder.path(), 0).is_ok());

            std::fs::remove_dir_all(folder.path().join(lost)).unwrap();
            let error = Storage::open(folder.path(), 0).err().unwrap();
            assert!(error.kind == ErrorKind::Damaged && error.message.starts_with(lost), "{error}");
        }
    }
}
