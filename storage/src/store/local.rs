//! The store in a local folder.
//!
//! Files are written under `tmp/`, synced, and renamed into place. The folder is locked while it is open,
//! so whatever `tmp/` holds at that moment was left by a crash and is removed. A name that has
//! appeared but is not yet synced is never relied on: whoever finds one syncs it first.

use std::fs::{self, File, TryLockError};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufWriter, ErrorKind, IoSlice, Write};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use dovetail_shared_logic::{Error, Result};
use parking_lot::{Mutex, RwLock};
use tempfile::NamedTempFile;

use super::{Store, Upload, Version};
use crate::disk::{Disk, RealDisk, UNFINISHED};

const SCRATCH: &str = "tmp";
/// A file goes to the disk in steps of this size. All at once, it would hold up the log's syncs, and so every write.
const WRITE_BACK_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub struct LocalStore(Arc<Folder>);

struct Folder {
    root: PathBuf,
    disk: Arc<dyn Disk>,
    /// Keeps an empty folder from being removed just as a file moves into it.
    shape: RwLock<()>,
    /// Makes comparing a version and replacing the file one step.
    replacing: Mutex<()>,
    _lock: Lock,
}

/// A locked file. Closing it would not do: a child process shares the lock from its fork until its exec.
struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        self.0.unlock().ok();
    }
}

impl Folder {
    fn sync_name(&self, file: &Path) -> io::Result<()> {
        let mut parents = file.ancestors().skip(1).take_while(|parent| parent.starts_with(&self.root));
        parents.try_for_each(|parent| self.disk.sync_folder(parent))
    }
}

impl LocalStore {
    /// Creates the folder if need be, and holds it against other servers until the last clone is dropped.
    pub fn open(root: &Path) -> Result<Self> {
        Self::open_on(Arc::new(RealDisk), root)
    }

    pub(crate) fn open_on(disk: Arc<dyn Disk>, root: &Path) -> Result<Self> {
        let unusable = |error| failure("use the data folder", root, error);
        let root = std::path::absolute(root).map_err(unusable)?;
        let existing = root.ancestors().position(Path::exists).unwrap_or(0);
        fs::create_dir_all(&root).map_err(unusable)?;
        root.ancestors()
            .skip(1)
            .take(existing)
            .try_for_each(|above| disk.sync_folder(above))
            .map_err(unusable)?;

        let lock = File::create(root.join("lock")).map_err(unusable)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Error::conflict(format!(
                "another Dovetail server is using the data folder {}; stop it, or choose another folder",
                root.display()
            )),
            TryLockError::Error(error) => unusable(error),
        })?;
        let lock = Lock(lock);

        fs::create_dir_all(root.join(SCRATCH)).map_err(unusable)?;
        for entry in fs::read_dir(root.join(SCRATCH)).map_err(unusable)? {
            let path = entry.map_err(unusable)?.path();
            // The folder may have been somebody's before it was ours: take only what we name.
            if path.to_string_lossy().ends_with(UNFINISHED) {
                fs::remove_file(path).map_err(unusable)?;
            }
        }
        sync_inherited(&*disk, &root).map_err(unusable)?;
        let (shape, replacing) = (RwLock::new(()), Mutex::new(()));
        Ok(Self(Arc::new(Folder { root, disk, shape, replacing, _lock: lock })))
    }

    /// Whether a store in any process has the folder open.
    pub fn is_locked(root: &Path) -> bool {
        let attempt = File::open(root.join("lock")).map(|file| file.try_lock_shared().map(|()| Lock(file)));
        matches!(attempt, Ok(Err(TryLockError::WouldBlock)))
    }

    pub(crate) fn disk(&self) -> &Arc<dyn Disk> {
        &self.0.disk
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
        let file = self
            .0
            .disk
            .create(&self.0.root.join(SCRATCH))
            .map_err(|error| failure("write", &target, error))?;
        let file = Unfinished { disk: self.0.disk.clone(), file, length: 0 };
        Ok(LocalUpload { folder: self.0.clone(), target, file: BufWriter::with_capacity(64 << 10, file) })
    }

    fn write(&self, path: &str, bytes: &[u8], replace: bool) -> Result<bool> {
        let mut upload = self.start(path)?;
        upload.write_all(bytes)?;
        let target = upload.target.clone();
        let is_written = match upload.publish(replace) {
            Ok(_) => true,
            Err(error) if !replace && error.kind() == ErrorKind::AlreadyExists && target.exists() => false,
            Err(error) => return Err(failure("write", &target, error)),
        };
        // The file is in place by now, and a restart may find it there.
        self.0.sync_name(&target).map_err(|error| failure("sync", &target, error).in_doubt())?;
        Ok(is_written)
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
        if_present(self.0.disk.remove(&target)).map_err(failed)?;
        // The log counts on deletions reaching the disk in order.
        if_present(target.parent().map_or(Ok(()), |parent| self.0.disk.sync_folder(parent)))
            .map_err(failed)?;

        let _shape = self.0.shape.write();
        let nested = Path::new(path).components().count().saturating_sub(2);
        for folder in target.ancestors().skip(1).take(nested) {
            if self.0.disk.remove_folder(folder).is_err() {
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
    file: BufWriter<Unfinished>,
}

struct Unfinished {
    disk: Arc<dyn Disk>,
    file: NamedTempFile,
    length: u64,
}

impl Write for Unfinished {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.disk.write(self.file.as_file(), self.length, &mut [IoSlice::new(bytes)])?;
        let whole_steps = |length: u64| length - length % WRITE_BACK_BYTES;
        let due = whole_steps(self.length)..whole_steps(self.length + bytes.len() as u64);
        if !due.is_empty() {
            self.disk.write_back(self.file.as_file(), due);
        }
        self.length += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl LocalUpload {
    /// Moves the synced file into place. Its name has yet to be synced.
    fn publish(self, replace: bool) -> io::Result<u64> {
        let Self { folder, target, file } = self;
        let Unfinished { disk, file, length } = file.into_inner()?;
        disk.sync(file.as_file())?;
        let _shape = folder.shape.read();
        disk.rename(file, &target, replace)?;
        Ok(length)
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
        let (folder, target) = (self.folder.clone(), self.target.clone());
        let length = self.publish(false).and_then(|length| folder.sync_name(&target).map(|()| length));
        length.map_err(|error| failure("write", &target, error))
    }
}

fn version(bytes: &[u8]) -> Version {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    Version(format!("{:x}", hasher.finish()))
}

/// A killed process may have left a segment or a manifest whose name is not durable. Its successor builds on
/// them. Deeper files count only once a manifest names them, which is after their sync.
fn sync_inherited(disk: &dyn Disk, root: &Path) -> io::Result<()> {
    use ErrorKind::{InvalidInput, PermissionDenied, ReadOnlyFilesystem};
    let mut folders = fs::read_dir(root)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    folders.retain(|path| path.is_dir());
    folders.sort_unstable();
    for folder in folders.iter().map(PathBuf::as_path).chain(root.ancestors().take(2)) {
        match disk.sync_folder(folder) {
            // Such as lost+found, or a parent that is not ours to write.
            Err(error) if matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem | InvalidInput) => {}
            outcome => outcome?,
        }
    }
    Ok(())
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
