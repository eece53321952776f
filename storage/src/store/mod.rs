//! The store: named files that hold the master dataset, batch views, manifests and job records.
//!
//! A path is relative and joined by `/`. A file appears whole or not at all, and is durable once the call
//! that made it returns. A write of a small file that fails has changed nothing, unless its error
//! [is in doubt](dovetail_shared_logic::Error::is_in_doubt). Every backend passes the suite in `conformance.rs`.

mod blob;
#[cfg(feature = "s3")]
mod bucket;
#[cfg(feature = "s3")]
mod cache;
#[cfg(test)]
mod conformance;
pub mod document;
mod local;
#[cfg(feature = "s3")]
mod ranges;
#[cfg(feature = "s3")]
mod s3;
#[cfg(feature = "s3")]
mod transport;
#[cfg(feature = "s3")]
mod versions;

use std::fs::File;
use std::io::Write;

pub use blob::Blob;
pub(crate) use blob::{LocalBlob, read_at};
use dovetail_shared_logic::Result;
pub use local::LocalStore;
#[cfg(feature = "s3")]
pub use s3::S3Store;

/// Tells one content of a small file from any other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version(String);

/// Whether no manifest names a path any more.
pub type IsObsolete = Box<dyn Fn(&str) -> bool + Send + Sync>;

pub trait Store: Send + Sync {
    /// Starts a file at a fresh path.
    fn create(&self, path: &str) -> Result<Box<dyn Upload>>;

    /// Opens a file that must exist. The handle outlives the file's deletion.
    fn open(&self, path: &str) -> Result<File>;

    /// Opens a file of `size` bytes, of which only the stretches that are read need to be fetched. The caller must keep
    /// it from clean-up.
    fn blob(&self, path: &str, _size: u64) -> Result<Box<dyn Blob>> {
        Ok(Box::new(LocalBlob { file: self.open(path)?, path: path.to_owned() }))
    }

    /// Writes a small file, replacing any earlier one in one step.
    fn put(&self, path: &str, bytes: &[u8]) -> Result<()>;

    /// Writes a small file unless the path is taken, and says whether it did. On a network, "taken" may
    /// mean that this very write made the file, and that another has replaced it since.
    fn put_new(&self, path: &str, bytes: &[u8]) -> Result<bool>;

    /// Replaces a small file if it is still at `expected`, and then returns its new version. Finding these very
    /// bytes in its place may count as success. So may finding the file deleted, as MinIO creates it again.
    fn replace(&self, path: &str, bytes: &[u8], expected: &Version) -> Result<Option<Version>>;

    fn get(&self, path: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.get_versioned(path)?.map(|(bytes, _)| bytes))
    }

    fn get_versioned(&self, path: &str) -> Result<Option<(Vec<u8>, Version)>>;

    /// The sorted paths of all files in the folder `prefix`, at any depth.
    fn list(&self, prefix: &str) -> Result<Vec<String>>;

    /// As [`Store::list`], for a folder of small files.
    fn list_versioned(&self, prefix: &str) -> Result<Vec<(String, Version)>>;

    /// Removes a file if it exists.
    fn delete(&self, path: &str) -> Result<()>;

    /// Removes what a backend with versioning still keeps of deleted and replaced files in the folder `prefix`.
    fn delete_old_versions(&self, _prefix: &str) -> Result<()> {
        Ok(())
    }

    /// Lets a shared backend tell a file that clean-up has rightly deleted from one that is lost.
    fn explain_missing(&self, _is_obsolete: IsObsolete) {}

    /// Drops a shared backend's local copies of all other files.
    fn keep_copies(&self, _wanted: &dyn Fn(&str) -> bool) {}

    /// The backend's name, for status reports.
    fn name(&self) -> &'static str;
}

/// A file being written. Dropping it unfinished leaves nothing behind.
pub trait Upload: Write + Send {
    /// Makes the file visible and durable, and returns its size.
    fn finish(self: Box<Self>) -> Result<u64>;
}

/// The path of a numbered file. The padding makes paths sort by number.
pub(crate) fn numbered_path(folder: &str, number: u64, extension: &str) -> String {
    format!("{folder}/{number:020}.{extension}")
}

/// The numbers of the files named by [`numbered_path`], in rising order.
pub(crate) fn list_numbers(store: &dyn Store, folder: &str, extension: &str) -> Result<Vec<u64>> {
    let number = |path: &String| {
        let (stem, found) = path.strip_prefix(folder)?.strip_prefix('/')?.split_once('.')?;
        stem.parse().ok().filter(|_| found == extension)
    };
    Ok(store.list(folder)?.iter().filter_map(number).collect())
}
