//! Local copies of stored files, and of pieces of them, within a bound.
//!
//! Eviction only unlinks a copy, so whoever has it open reads on. Copies are not synced, and so are not
//! trusted after a restart. Readers check them against the same checksums as any other file.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dovetail_shared_logic::{Error, Result};
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{DefaultHashBuilder, OptionsBuilder, Weighter};
use tempfile::{NamedTempFile, TempPath};

const EXTENSION: &str = "copy";
/// The least that a file takes on disk.
const BLOCK_BYTES: u64 = 4096;

pub struct FileCache {
    folder: PathBuf,
    copies: Cache<Key, Arc<Copy>, BySize>,
}

/// A file's path, and the number of a piece unless the copy is whole.
type Key = (String, Option<u64>);

/// Its file is removed on drop.
struct Copy {
    path: TempPath,
    bytes: u64,
}

#[derive(Clone)]
struct BySize;

impl Weighter<Key, Arc<Copy>> for BySize {
    fn weight(&self, _: &Key, copy: &Arc<Copy>) -> u64 {
        copy.bytes.max(BLOCK_BYTES)
    }
}

impl FileCache {
    /// No other process may be using `folder`.
    pub fn new(folder: &Path, bytes: u64) -> Result<Self> {
        let failed = |error| failure(folder, error);
        fs::create_dir_all(folder).map_err(failed)?;
        for entry in fs::read_dir(folder).map_err(failed)? {
            let path = entry.map_err(failed)?.path();
            if path.extension().is_some_and(|extension| extension == EXTENSION) {
                fs::remove_file(path).map_err(failed)?;
            }
        }
        // One shard, since a file must fit in its shard's share of the bound.
        let options =
            OptionsBuilder::new().shards(1).estimated_items_capacity(10_000).weight_capacity(bytes).build();
        let options = options.map_err(|error| Error::internal(error.to_string()))?;
        let copies =
            Cache::with_options(options, BySize, DefaultHashBuilder::default(), DefaultLifecycle::default());
        Ok(Self { folder: folder.to_owned(), copies })
    }

    /// An empty file, to be filled and then given to [`Self::insert`].
    pub fn scratch(&self) -> Result<NamedTempFile> {
        NamedTempFile::with_suffix_in(format!(".{EXTENSION}"), &self.folder)
            .map_err(|error| failure(&self.folder, error))
    }

    pub fn insert(&self, path: &str, file: NamedTempFile) -> Result<()> {
        self.copies.insert((path.to_owned(), None), Copy::of(file)?);
        Ok(())
    }

    pub fn insert_piece(&self, path: &str, piece: u64, bytes: &[u8]) -> Result<()> {
        let mut file = self.scratch()?;
        file.write_all(bytes)?;
        self.copies.insert((path.to_owned(), Some(piece)), Copy::of(file)?);
        Ok(())
    }

    pub fn has_piece(&self, path: &str, piece: u64) -> bool {
        self.copies.contains_key(&(path.to_owned(), Some(piece)))
    }

    /// Fills `bytes` from the copy of a piece or of the whole file, if there is one. One that fails is dropped.
    pub fn read(&self, path: &str, piece: Option<u64>, start: u64, bytes: &mut [u8]) -> bool {
        let key = (path.to_owned(), piece);
        let read = |copy: Arc<Copy>| {
            let outcome = File::open(&copy.path).and_then(|file| file.read_exact_at(bytes, start));
            outcome.inspect_err(|_| _ = self.copies.remove(&key)).is_ok()
        };
        self.copies.get(&key).is_some_and(read)
    }

    /// Opens the copy of `path`. If there is none, one of the callers makes it with `fetch`.
    pub fn open(&self, path: &str, fetch: impl FnOnce(&mut File) -> Result<()>) -> Result<File> {
        let copy = self.copies.get_or_insert_with(&(path.to_owned(), None), || {
            let mut file = self.scratch()?;
            fetch(file.as_file_mut())?;
            Copy::of(file)
        })?;
        File::open(&copy.path).map_err(|error| {
            self.remove(path);
            failure(&self.folder, error)
        })
    }

    /// Drops the whole copy.
    pub fn remove(&self, path: &str) {
        self.copies.remove(&(path.to_owned(), None));
    }

    pub fn retain(&self, wanted: impl Fn(&str) -> bool) {
        self.copies.retain(|(path, _), _| wanted(path));
    }
}

impl Copy {
    fn of(file: NamedTempFile) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { bytes: file.as_file().metadata()?.len(), path: file.into_temp_path() }))
    }
}

fn failure(folder: &Path, error: std::io::Error) -> Error {
    Error::unavailable(format!("cannot use the cache in {}: {error}", folder.display()))
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    const FILE_BYTES: usize = 10_000;

    fn open(cache: &FileCache, n: u8) -> File {
        cache.open(&n.to_string(), |file| Ok(file.write_all(&[n; FILE_BYTES])?)).unwrap()
    }

    #[test]
    fn the_bound_holds_and_evicted_files_stay_readable() {
        for room in [0, 3] {
            let folder = tempfile::tempdir().unwrap();
            let cache = FileCache::new(folder.path(), (room * FILE_BYTES) as u64).unwrap();
            let files: Vec<File> = (0..10).map(|n| open(&cache, n)).collect();
            assert!(fs::read_dir(folder.path()).unwrap().count() <= room);
            for (n, mut file) in (0..).zip(files) {
                let mut bytes = Vec::new();
                file.read_to_end(&mut bytes).unwrap();
                assert_eq!(bytes, [n; FILE_BYTES]);
            }
        }
    }

    #[test]
    fn a_file_is_fetched_once_and_a_failed_fetch_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let cache = FileCache::new(folder.path(), 1 << 20).unwrap();
        let fail = |_: &mut File| Err(Error::unavailable("no"));
        assert!(cache.open("1", fail).is_err());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
        open(&cache, 1);
        assert!(cache.open("1", fail).is_ok());
    }
}
