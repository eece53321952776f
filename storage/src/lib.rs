//! Everything that Dovetail stores, and through which its layers meet: the [`log`], the [`master`] dataset,
//! the [`manifest`], the [`deltas`] and the [`jobs`].
//!
//! Calls are synchronous and belong on blocking threads; `watch` channels announce changes. Stored data
//! carries a format version and checksums. Damage is reported with the file's name, and never skipped.

mod backends;
pub mod backup;
mod bell;
mod chunks;
pub mod clock;
pub mod deltas;
pub mod disk;
mod job_id;
pub mod jobs;
mod leases;
pub mod log;
pub mod manifest;
pub mod master;
mod peers;
mod placement;
pub mod runs;
mod shared;
pub mod snapshot;
pub mod store;
pub mod tls;
mod trail;

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

pub use backends::{Backends, KafkaSettings, Roles, S3Settings};
use clock::Clock;
use deltas::{DeltaStore, MemoryDeltas};
use disk::{Disk, RealDisk};
use dovetail_shared_logic::{Environment, Error, Position, Result};
use jobs::Jobs;
use log::{EmbeddedLog, Log};
use manifest::{Manifest, Manifests};
pub use peers::Peers;
use runs::RunFiles;
use store::{LocalStore, Store};
pub use trail::Trail;

/// The version of the formats of all that is stored, but for batch views. Every earlier one is read too.
const FORMAT: u32 = 2;

#[derive(Clone)]
pub struct Storage {
    pub environment: Environment,
    pub log: Arc<dyn Log>,
    pub store: Arc<dyn Store>,
    pub manifests: Arc<Manifests>,
    pub jobs: Arc<Jobs>,
    pub deltas: Arc<dyn DeltaStore>,
    pub run_files: Arc<RunFiles>,
    /// Names this process to others. It is kept in the locked data folder, so a lease under the same
    /// identity is that of a dead predecessor, and may be taken over at once.
    pub identity: Arc<str>,
    /// Set if the store is one that processes can share.
    pub peers: Option<Arc<Peers>>,
}

impl Storage {
    /// Opens the embedded backends in `folder`, recovering from any crash. The folder stays locked until
    /// everything that came from this storage is dropped.
    pub fn open(folder: &Path, cache_bytes: u64) -> Result<Self> {
        Self::connect(&Backends::embedded(folder, cache_bytes))
    }

    /// For a process that only reads and writes the files that it is told of. The store is that of
    /// `backends`. All else is empty, and private to its folder.
    pub fn files_only(backends: &Backends) -> Result<Self> {
        let settings = backends.store.as_ref().ok_or_else(|| Error::invalid("an executor needs --store"))?;
        let store = shared::store(settings, backends)?;
        let run_files = Arc::new(RunFiles::new(store.clone(), backends.cache_bytes));
        Ok(Self {
            environment: backends.environment.clone(),
            store,
            run_files,
            ..Self::open(&backends.folder.join("private"), 0)?
        })
    }

    /// As [`Storage::open`], on any backends.
    pub fn connect(backends: &Backends) -> Result<Self> {
        Self::connect_on(Arc::new(RealDisk), backends)
    }

    /// As [`Storage::connect`], with the data folder on `disk`.
    pub fn connect_on(disk: Arc<dyn Disk>, backends: &Backends) -> Result<Self> {
        backends.check_roles()?;
        let files = LocalStore::open_on(disk, &backends.folder)?;
        placement::check_folder(&files, backends)?;
        let identity: Arc<str> = placement::identity(&files)?.into();
        let clock = Arc::new(Clock::default());
        let (store, manifests, peers): (Arc<dyn Store>, _, _) = match &backends.store {
            Some(settings) => {
                let store = shared::store(settings, backends)?;
                placement::enter_namespace(&*store, backends, &identity)?;
                let peers = Peers::join(store.clone(), files.clone(), &identity, clock.clone(), backends)?;
                (store, peers.manifests.clone(), Some(peers))
            }
            None => (Arc::new(files.clone()), Manifests::open(Arc::new(files.clone()), clock.clone())?, None),
        };
        check_manifests(&*store, &manifests)?;
        let run_files =
            Arc::new(RunFiles::new(store.clone(), backends.cache_bytes).spilling_in(&backends.folder));
        let log: Arc<dyn Log> = match &backends.kafka {
            Some(kafka) => shared::log(kafka, backends, &identity, &manifests, clock)?,
            None => Arc::new(EmbeddedLog::open(files.clone(), clock)?),
        };
        if backends.kafka.is_none() {
            check_log(&manifests.latest(), &*log)?;
        }
        let jobs = match &peers {
            Some(peers) => peers.jobs.clone(),
            None => Arc::new(Jobs::open(store.clone(), &manifests.latest())?),
        };
        let deltas: Arc<dyn DeltaStore> = match &backends.redis {
            Some(url) => shared::deltas(url, backends, &identity, &manifests, &run_files)?,
            None => Arc::new(MemoryDeltas::default()),
        };
        placement::record_in_folder(&files, backends)?;
        Ok(Self {
            environment: backends.environment.clone(),
            log,
            store,
            manifests,
            jobs,
            deltas,
            run_files,
            identity,
            peers,
        })
    }
}

/// Refuses a store that has lost its manifests, since clean-up would take all its data for garbage.
fn check_manifests(store: &dyn Store, manifests: &Manifests) -> Result<()> {
    if manifests.latest().number == 0
        && !store.list(master::FOLDER)?.is_empty()
        && manifests.refresh()?.number == 0
    {
        return Err(damage("manifests/", "it is empty, though the master dataset holds events"));
    }
    Ok(())
}

/// Refuses an embedded log that has lost its manifests, or its end: new events would take offsets that count
/// as archived. Refuses one that has lost its beginning too.
fn check_log(manifest: &Manifest, log: &dyn Log) -> Result<()> {
    let (archived, end) = (manifest.archived(), log.end().borrow().clone());
    if manifest.number == 0 && end != Position::default() {
        return Err(damage("manifests/", "it is empty, though the data folder holds events"));
    }
    if archived.since(&end) > 0 {
        return Err(damage("log/", "it ends before events that were archived from it"));
    }
    for (stream, partition, end) in end.only(|stream| manifest.catalog.stream(stream).is_some()).iter() {
        if log.read(manifest, stream, partition, archived.offset(stream, partition)..end).is_err() {
            return Err(damage(
                "log/",
                "a segment before its first is missing, with events that are not archived",
            ));
        }
    }
    Ok(())
}

fn damage(path: impl Display, fault: impl Display) -> Error {
    Error::damaged(format!("{path} is damaged: {fault}; restore the data folder from a backup"))
}

fn check_format(path: &str, format: u32) -> Result<()> {
    match format {
        1..=FORMAT => Ok(()),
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
    fn a_log_that_lost_its_first_segment_before_it_was_archived_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let storage = Storage::open(folder.path(), 0).unwrap();
        drop(storage.manifests.writer().unwrap());
        storage.log.append(log::conformance::numbers(StreamId::REJECTS, 0..2)).unwrap();
        storage.log.seal().unwrap();
        storage.store.delete(&storage.store.list("log").unwrap()[0]).unwrap();
        drop(storage);
        let error = Storage::open(folder.path(), 0).err().unwrap();
        assert!(error.kind == ErrorKind::Damaged && error.message.contains("not archived"), "{error}");
    }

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
