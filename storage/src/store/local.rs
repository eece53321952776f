//! The store in a local folder.
//!
//! Files are written under `tmp/`, synced, and renamed into place. The folder is locked while it is open,
//! so whatever `tmp/` holds at that moment was left by a crash and is removed.

use std::fs::{self, File, TryLockError};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use dovetail_shared_logic::{Error, Result};
use parking_lot::{Mutex, RwLock};
use tempfile::NamedTempFile;

use super::{Store, Upload, Version};

const SCRATCH: &str = "tmp";

#[derive(Clone)]
pub struct LocalStore(Arc<Folder>);

struct Folder {
    root: PathBuf,
    /// Keeps an empty folder from being removed just as a file moves into it.
    shape: RwLock<()>,
    /// Makes comparing a version and replacing the file one step.
    replacing: Mutex<()>,
    _lock: File,
}

impl LocalStore {
    /// Creates the folder if need be, and holds it against other servers until the last clone is dropped.
    pub fn open(root: &Path) -> Result<Self> {
        let unusable = |error| failure("use the data folder", root, error);
        let root = std::path::absolute(root).map_err(unusable)?;
        let existing = root.ancestors().position(Path::exists).unwrap_or(0);
        fs::create_dir_all(&root).map_err(unusable)?;
        root.ancestors().skip(1).take(existing).try_for_each(sync_folder).map_err(unusable)?;

        let lock = File::create(root.join("lock")).map_err(unusable)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Error::conflict(format!(
                "another Dovetail server is using the data folder {}; stop it, or choose another folder",
                root.display()
            )),
            TryLockError::Error(error) => unusable(error),
        })?;

        fs::create_dir_all(root.join(SCRATCH)).map_err(unusable)?;
        for entry in fs::read_dir(root.join(SCRATCH)).map_err(unusable)? {
            let path = entry.map_err(unusable)?.path();
            // The folder may have been somebody's before it was ours: take only what we name.
            if path.extension().is_some_and(|extension| extension == "unfinished") {
                fs::remove_file(path).map_err(unusable)?;
            }
        }
        Ok(Self(Arc::new(Folder { root, shape: RwLock::new(()), replacing: Mutex::new(()), _lock: lock })))
    }

    /// Where `path` lies on disk.
    pub(crate) fn locate(&self, path: &str) -> Result<PathBuf> {
        if path.is_empty() || !Path::new(path).components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(Error::internal(format!("{path:?} is not a path inside the data folder")));
        }
        Ok(self.0.root.join(path))
    }

    fn start(&self, path: &str) -> Result<LocalUpload> {
        let target = self.locate(path)?;
        let file = tempfile::Builder::new()
            .suffix(".unfinished")
            // The umask decides, as for any file, so that other tools can read the master dataset.
            .permissions(fs::Permissions::from_mode(0o666))
            .tempfile_in(self.0.root.join(SCRATCH))
            .map_err(|error| failure("write", &target, error))?;
        Ok(LocalUpload { folder: self.0.clone(), target, file: BufWriter::with_capacity(64 << 10, file) })
    }

    fn write(&self, path: &str, bytes: &[u8], replace: bool) -> Result<bool> {
        let mut upload = self.start(path)?;
        upload.write_all(bytes)?;
        let target = upload.target.clone();
        match upload.publish(replace) {
            Ok(_) => Ok(true),
            Err(error) if !replace && error.kind() == ErrorKind::AlreadyExists && target.exists() => {
                Ok(false)
            }
            Err(error) => Err(failure("write", &target, error)),
        }
    }
}

impl Store for LocalStore {
    fn create(&self, path: &str) -> Result<Box<dyn Upload>> {
        Ok(Box::new(self.start(path)?))
    }

    fn open(&self, path: &str) -> Result<File> {
        let target = self.locate(path)?;
        File::open(&target).map_err(|error| match error.kind() {
            ErrorKind::NotFound => crate::damage(target.display(), "the file is missing"),
            _ => failure("read", &target, error),
        })
    }

    fn put(&self, path: &str, bytes: &[u8]) -> Result<()> {
        self.write(path, bytes, true).map(drop)
    }

    fn put_new(&self, path: &str, bytes: &[u8]) -> Result<bool> {
        self.write(path, bytes, false)
    }

    fn get(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let target = self.locate(path)?;
        if_present(fs::read(&target)).map_err(|error| failure("read", &target, error))
    }

    fn replace(&self, path: &str, bytes: &[u8], expected: &Version) -> Result<Option<Version>> {
        let _turn = self.0.replacing.lock();
        if self.get_versioned(path)?.is_none_or(|(_, found)| found != *expected) {
            return Ok(None);
        }
        self.put(path, bytes).map(|()| Some(version(bytes)))
    }

    fn get_versioned(&self, path: &str) -> Result<Option<(Vec<u8>, Version)>> {
        Ok(self.get(path)?.map(|bytes| {
            let version = version(&bytes);
            (bytes, version)
        }))
    }

    fn list_versioned(&self, prefix: &str) -> Result<Vec<(String, Version)>> {
        let versioned = |path: String| Ok(self.get(&path)?.map(|bytes| (path, version(&bytes))));
        self.list(prefix)?.into_iter().map(versioned).filter_map(Result::transpose).collect()
    }

    fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let mut paths = Vec::new();
        let mut folders = vec![prefix.trim_end_matches('/').to_owned()];
        while let Some(folder) = folders.pop() {
            let target = self.locate(&folder)?;
            let failed = |error| failure("list", &target, error);
            for entry in if_present(fs::read_dir(&target)).map_err(failed)?.into_iter().flatten() {
                let entry = entry.map_err(failed)?;
                let path = format!("{folder}/{}", entry.file_name().to_string_lossy());
                match if_present(entry.file_type()).map_err(failed)? {
                    Some(kind) if kind.is_dir() => folders.push(path),
                    Some(_) => paths.push(path),
                    None => {}
                }
            }
        }
        paths.sort_unstable();
        Ok(paths)
    }

    fn delete(&self, path: &str) -> Result<()> {
        let target = self.locate(path)?;
        let failed = |error| failure("delete", &target, error);
        if_present(fs::remove_file(&target)).map_err(failed)?;
        // The log counts on deletions reaching the disk in order.
        if_present(target.parent().map_or(Ok(()), sync_folder)).map_err(failed)?;

        let _shape = self.0.shape.write();
        let nested = Path::new(path).components().count().saturating_sub(2);
        for folder in target.ancestors().skip(1).take(nested) {
            if fs::remove_dir(folder).is_err() {
                break;
            }
        }
        Ok(())
    }

    fn name(&self) -> &'static str {
        "embedded"
    }
}

struct LocalUpload {
    folder: Arc<Folder>,
    target: PathBuf,
    file: BufWriter<NamedTempFile>,
}

impl LocalUpload {
    fn publish(self, replace: bool) -> io::Result<u64> {
        let Self { folder, target, file } = self;
        let file = file.into_inner()?;
        file.as_file().sync_all()?;
        let size = file.as_file().metadata()?.len();
        {
            let _shape = folder.shape.read();
            target.parent().map_or(Ok(()), fs::create_dir_all)?;
            if replace { file.persist(&target) } else { file.persist_noclobber(&target) }?;
        }
        let mut parents = target.ancestors().skip(1).take_while(|parent| parent.starts_with(&folder.root));
        parents.try_for_each(sync_folder)?;
        Ok(size)
    }

    fn named(&self, error: io::Error) -> io::Error {
        io::Error::new(error.kind(), failure("write", &self.target, error))
    }
}

impl Write for LocalUpload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes).map_err(|error| self.named(error))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush().map_err(|error| self.named(error))
    }
}

impl Upload for LocalUpload {
    fn finish(self: Box<Self>) -> Result<u64> {
        let target = self.target.clone();
        self.publish(false).map_err(|error| failure("write", &target, error))
    }
}

fn version(bytes: &[u8]) -> Version {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    Version(format!("{:x}", hasher.finish()))
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn failure(action: &str, path: &Path, error: io::Error) -> Error {
    Error::unavailable(format!("cannot {action} {}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    crate::store::conformance::suite!(|folder| LocalStore::open(folder).unwrap());

    #[test]
    fn a_second_server_is_refused_until_the_first_lets_go() {
        let folder = tempfile::tempdir().unwrap();
        let first = LocalStore::open(folder.path()).unwrap();
        let error = LocalStore::open(folder.path()).err().unwrap();
        assert!(error.message.contains("another Dovetail server"), "{error}");
        drop(first);
        assert!(LocalStore::open(folder.path()).is_ok());
    }

    #[test]
    fn opening_removes_what_a_crash_left_half_written() {
        let folder = tempfile::tempdir().unwrap();
        let LocalUpload { file, .. } = LocalStore::open(folder.path()).unwrap().start("a/b").unwrap();
        std::mem::forget(file);
        fs::write(folder.path().join("tmp/notes.txt"), "not ours").unwrap();
        assert_eq!(fs::read_dir(folder.path().join(SCRATCH)).unwrap().count(), 2);
        assert_eq!(LocalStore::open(folder.path()).unwrap().list(SCRATCH).unwrap(), ["tmp/notes.txt"]);
    }

    #[test]
    fn emptied_folders_are_removed() {
        let folder = tempfile::tempdir().unwrap();
        let store = LocalStore::open(folder.path()).unwrap();
        store.put("a/b/c/d", b"").unwrap();
        store.delete("a/b/c/d").unwrap();
        assert_eq!(fs::read_dir(folder.path().join("a")).unwrap().count(), 0);
    }

    #[test]
    fn a_path_cannot_leave_the_folder() {
        let folder = tempfile::tempdir().unwrap();
        let store = LocalStore::open(&folder.path().join("data")).unwrap();
        assert!(store.put("../outside", b"").is_err());
        assert!(store.put(folder.path().join("outside").to_str().unwrap(), b"").is_err());
    }
}
