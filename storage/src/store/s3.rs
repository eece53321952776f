//! The store in an S3 bucket, which must support conditional writes.
//!
//! Large files never change, so they are read through local copies: [by range](super::ranges), or whole for
//! [`Store::open`]. A new file is written as a whole copy, and sent when it is finished. Small files are never cached.
//!
//! A write that gets no answer may have been applied, or may yet be, so finding nothing would prove nothing. It is
//! sent again under the same condition: either that succeeds, or the file shows whose write came first.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use dovetail_shared_logic::{Error, Result};
use futures::{StreamExt, TryFutureExt, TryStreamExt, future, stream};
use object_store::aws::AmazonS3Builder;
use object_store::{ObjectStore, ObjectStoreExt, PutMode, UpdateVersion};
use parking_lot::Mutex;
use tempfile::NamedTempFile;

use super::bucket::Bucket;
use super::cache::FileCache;
use super::ranges::RemoteBlob;
use super::versions::Listing;
use super::{Blob, IsObsolete, Store, Upload, Version};
use crate::S3Settings;

/// Larger files travel in parts of this size, a few at a time.
const PART_BYTES: u64 = 8 << 20;
const PARALLEL_PARTS: usize = 4;
/// The limit of S3.
const MOST_PARTS: u64 = 10_000;
/// A write in doubt is sent this often, unless this much time has passed.
const WRITE_ATTEMPTS: usize = 3;
const WRITE_TIME: Duration = Duration::from_secs(45);

#[derive(Clone)]
pub struct S3Store {
    bucket: Arc<Bucket>,
    cache: Arc<FileCache>,
    is_obsolete: Arc<OnceLock<IsObsolete>>,
    /// The folders that have been searched for old versions.
    searched: Arc<Mutex<HashSet<String>>>,
}

impl S3Store {
    /// Takes the endpoint and the credentials from the `AWS_*` variables. `cache` is a folder of its own.
    pub fn connect(settings: &S3Settings, namespace: &str, cache: &Path) -> Result<Self> {
        let store = Self {
            bucket: Arc::new(Bucket::new(AmazonS3Builder::from_env(), settings, namespace)?),
            cache: Arc::new(FileCache::new(cache, settings.cache_bytes)?),
            is_obsolete: Arc::default(),
            searched: Arc::default(),
        };
        // Reading a file would not tell a missing bucket from an empty one.
        store.list("leases").map_err(|error| {
            error.within("check that the bucket of --store exists, and that the AWS_* variables are right")
        })?;
        Ok(store)
    }

    /// `None` if the condition of `mode` does not hold.
    fn write(&self, path: &str, bytes: Bytes, mode: PutMode) -> Result<Option<Version>> {
        use object_store::Error::{AlreadyExists, Precondition};
        let (outcome, in_doubt) = insist(|| {
            let (bytes, mode) = (bytes.clone(), mode.clone());
            self.bucket.attempt("write", path, |client, location| async move {
                match client.put_opts(&location, bytes.into(), mode.into()).await {
                    Ok(written) => Ok(Some(version(written.e_tag))),
                    Err(AlreadyExists { .. } | Precondition { .. }) => Ok(None),
                    Err(error) => Err(error),
                }
            })
        });
        if !in_doubt || !matches!(outcome, Ok(None)) {
            return outcome;
        }
        match self.get_versioned(path).map_err(Error::in_doubt)? {
            Some((found, version)) if found == bytes => Ok(Some(version)),
            Some(_) if mode == PutMode::Create => Ok(None),
            _ => {
                let url = self.bucket.url(path);
                Err(Error::unavailable(format!("a write of {url} got no answer, and met another")).in_doubt())
            }
        }
    }

    fn download(&self, path: &str, file: &mut File) -> Result<()> {
        let found = self.bucket.call("read", path, |client, location| async move {
            let Some(found) = if_present(client.get(&location).await)? else { return Ok(None) };
            let size = found.meta.size;
            Ok(Some((size, if size <= PART_BYTES { Some(found.bytes().await?) } else { None })))
        })?;
        let (size, whole) = found.ok_or_else(|| self.missing(path))?;
        if let Some(bytes) = whole {
            return Ok(file.write_all(&bytes)?);
        }
        for ranges in parts(size).chunks(PARALLEL_PARTS).map(<[_]>::to_vec) {
            let fetched = self.bucket.call("read", path, |client, location| async move {
                future::try_join_all(ranges.into_iter().map(|range| client.get_range(&location, range))).await
            })?;
            fetched.iter().try_for_each(|bytes| file.write_all(bytes))?;
        }
        Ok(())
    }

    fn upload(&self, path: &str, file: &File, size: u64) -> Result<()> {
        if size <= PART_BYTES {
            return self
                .write(path, read(file, 0..size)?, PutMode::Overwrite)
                .map(drop)
                .map_err(Error::harmless);
        }
        let file = file.try_clone()?;
        self.bucket.call("write", path, |client, location| async move {
            let mut upload = client.put_multipart(&location).await?;
            let send = |range| match read(&file, range) {
                Ok(bytes) => upload.put_part(bytes.into()),
                Err(error) => Box::pin(future::err(object_store::Error::Generic {
                    store: "cache",
                    source: error.into(),
                })),
            };
            let sent =
                stream::iter(parts(size)).map(send).buffer_unordered(PARALLEL_PARTS).try_collect().await;
            let completed = match sent {
                Ok(()) => upload.complete().map_ok(drop).await,
                Err(error) => Err(error),
            };
            if completed.is_err()
                && let Err(error) = upload.abort().await
            {
                tracing::warn!("the parts of {location} are left in the bucket: {error}");
            }
            completed
        })
    }

    fn missing(&self, path: &str) -> Error {
        let url = self.bucket.url(path);
        if self.is_obsolete.get().is_some_and(|is_obsolete| is_obsolete(path)) {
            return Error::unavailable(format!(
                "{url} was cleaned up while this process was stalled; try again"
            ));
        }
        Error::damaged(format!("{url} is missing; restore it from a backup"))
    }
}

impl Store for S3Store {
    fn create(&self, path: &str) -> Result<Box<dyn Upload>> {
        let file = BufWriter::with_capacity(64 << 10, self.cache.scratch()?);
        Ok(Box::new(S3Upload { store: self.clone(), path: path.to_owned(), file }))
    }

    fn open(&self, path: &str) -> Result<File> {
        self.cache.open(path, |file| self.download(path, file))
    }

    fn blob(&self, path: &str, size: u64) -> Result<Box<dyn Blob>> {
        let (store, own) = (self.clone(), path.to_owned());
        Ok(Box::new(RemoteBlob::new(path, size, self.cache.clone(), move |range: Range<u64>| {
            let found = store.bucket.call("read", &own, |client, location| async move {
                match if_present(client.get_range(&location, range.clone()).await) {
                    // A range that starts past the end is refused, with no error of its own kind.
                    Err(_) if client.head(&location).await.is_ok_and(|now| now.size < range.end) => {
                        Ok(Some(Bytes::new()))
                    }
                    outcome => outcome,
                }
            })?;
            found.ok_or_else(|| store.missing(&own))
        })))
    }

    fn put(&self, path: &str, bytes: &[u8]) -> Result<()> {
        self.cache.remove(path);
        self.write(path, Bytes::copy_from_slice(bytes), PutMode::Overwrite).map(drop)
    }

    fn put_new(&self, path: &str, bytes: &[u8]) -> Result<bool> {
        Ok(self.write(path, Bytes::copy_from_slice(bytes), PutMode::Create)?.is_some())
    }

    fn replace(&self, path: &str, bytes: &[u8], expected: &Version) -> Result<Option<Version>> {
        let mode =
            PutMode::Update(UpdateVersion { e_tag: Some(format!("\"{}\"", expected.0)), version: None });
        self.write(path, Bytes::copy_from_slice(bytes), mode)
    }

    fn get_versioned(&self, path: &str) -> Result<Option<(Vec<u8>, Version)>> {
        self.bucket.call("read", path, |client, location| async move {
            let Some(found) = if_present(client.get(&location).await)? else { return Ok(None) };
            let version = version(found.meta.e_tag.clone());
            Ok(Some((found.bytes().await?.into(), version)))
        })
    }

    fn list(&self, prefix: &str) -> Result<Vec<String>> {
        Ok(self.list_versioned(prefix)?.into_iter().map(|(path, _)| path).collect())
    }

    fn list_versioned(&self, prefix: &str) -> Result<Vec<(String, Version)>> {
        let objects: Vec<_> = self
            .bucket
            .call("list", prefix, |client, location| client.list(Some(&location)).try_collect())?;
        let mut files: Vec<_> = (objects.into_iter())
            .filter_map(|object| Some((self.bucket.relative(&object.location)?, version(object.e_tag))))
            .collect();
        files.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
        Ok(files)
    }

    fn delete(&self, path: &str) -> Result<()> {
        self.cache.remove(path);
        let delete = || {
            self.bucket.attempt("delete", path, |client, location| async move {
                if_present(client.delete(&location).await).map(drop)
            })
        };
        insist(delete).0
    }

    fn delete_old_versions(&self, prefix: &str) -> Result<()> {
        let Bucket { transport, versions, .. } = &*self.bucket;
        // One search finds what is left from before versioning was suspended.
        let is_versioned = transport.has_versions();
        if !is_versioned && self.searched.lock().contains(prefix) {
            return Ok(());
        }
        let advice = |error: Error| {
            error.within(
                "to erase events, a versioned bucket must allow s3:ListBucketVersions and \
                 s3:DeleteObjectVersion, and lock no objects",
            )
        };
        let listed = self.bucket.call("list the versions in", prefix, |_, folder| {
            versions.clone().list(folder).or_else(move |error| {
                // Without versioning, neither the right nor the call is needed.
                use object_store::Error::{NotFound, NotSupported};
                let is_needless = !is_versioned && matches!(error, NotSupported { .. } | NotFound { .. });
                future::ready(if is_needless { Ok(Listing::default()) } else { Err(error) })
            })
        });
        let listing = listed.map_err(advice)?;
        if listing.has_versions() {
            transport.note_versions();
        }
        let delete = |_, _| versions.clone().delete_old(listing);
        self.bucket.call("delete the old versions in", prefix, delete).map_err(advice)?;
        self.searched.lock().insert(prefix.into());
        Ok(())
    }

    fn explain_missing(&self, is_obsolete: IsObsolete) {
        self.is_obsolete.get_or_init(|| is_obsolete);
    }

    fn keep_copies(&self, wanted: &dyn Fn(&str) -> bool) {
        self.cache.retain(wanted);
    }

    fn name(&self) -> &'static str {
        "s3"
    }
}

struct S3Upload {
    store: S3Store,
    path: String,
    file: BufWriter<NamedTempFile>,
}

impl Write for S3Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Upload for S3Upload {
    fn finish(self: Box<Self>) -> Result<u64> {
        let Self { store, path, file } = *self;
        let file = file.into_inner().map_err(io::Error::from)?;
        let size = file.as_file().metadata()?.len();
        store.upload(&path, file.as_file(), size)?;
        store.cache.insert(&path, file)?;
        Ok(size)
    }
}

/// Repeats an attempt that fails in doubt. Also says whether any attempt was.
fn insist<T>(attempt: impl Fn() -> (Result<T>, bool)) -> (Result<T>, bool) {
    let (started, mut attempts, mut in_doubt) = (Instant::now(), 0, false);
    loop {
        let (outcome, is_unanswered) = attempt();
        (attempts, in_doubt) = (attempts + 1, in_doubt || is_unanswered);
        match outcome {
            Err(_) if in_doubt && attempts < WRITE_ATTEMPTS && started.elapsed() < WRITE_TIME => {}
            Err(error) if in_doubt => return (Err(error.in_doubt()), true),
            outcome => return (outcome, in_doubt),
        }
    }
}

/// Some servers quote an entity tag in a header and not in a listing.
fn version(e_tag: Option<String>) -> Version {
    Version(e_tag.unwrap_or_default().trim_matches('"').to_owned())
}

fn parts(size: u64) -> Vec<Range<u64>> {
    let length = PART_BYTES.max(size.div_ceil(MOST_PARTS));
    (0..size.div_ceil(length)).map(|n| n * length..size.min((n + 1) * length)).collect()
}

fn read(file: &File, range: Range<u64>) -> io::Result<Bytes> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    file.read_exact_at(&mut bytes, range.start)?;
    Ok(bytes.into())
}

fn if_present<T>(result: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match result {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use dovetail_shared_logic::ErrorKind;

    use super::*;

    /// With no room for copies, every read comes from the bucket.
    fn connect(cache: &Path) -> S3Store {
        let variable = |name| std::env::var(name).expect("run `eval \"$(deploy/services.sh start)\"` first");
        // Without an endpoint, the client would turn to Amazon.
        variable("AWS_ENDPOINT_URL");
        let settings =
            S3Settings { url: variable("DOVETAIL_STORE"), instance_credentials: false, cache_bytes: 0 };
        S3Store::connect(&settings, &format!("test-{}", uuid::Uuid::new_v4()), cache).unwrap()
    }

    crate::store::conformance::suite!(
        #[ignore = "needs MinIO"]
        connect
    );

    #[tokio::test]
    #[ignore = "needs MinIO"]
    async fn a_cleaned_up_file_is_no_damage_and_any_thread_may_ask() {
        let folder = tempfile::tempdir().unwrap();
        let store = connect(folder.path());
        store.explain_missing(Box::new(|path| path == "old"));
        let kinds = ["old", "lost"].map(|path| store.open(path).unwrap_err().kind);
        assert_eq!(kinds, [ErrorKind::Unavailable, ErrorKind::Damaged]);
    }
}
