//! Writers: how new files are kept from clean-up until a manifest names them.
//!
//! A writer's id is in the manifest and in the name of each of its files. Clean-up spares the files of
//! registered writers, and revokes a registration before it deletes any. A writer commits only while
//! registered, so no commit can name a deleted file.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use dovetail_shared_logic::{Error, Result};

use super::{Manifest, Manifests};

const RECENT_LANDINGS: usize = 64;

/// Dropping a writer without committing makes its files garbage.
pub struct Writer {
    manifests: Arc<Manifests>,
    id: String,
    files: AtomicU64,
}

impl Writer {
    pub(super) fn register(manifests: Arc<Manifests>, id: String) -> Result<Self> {
        manifests.live_writers.lock().insert(id.clone());
        let writer = Self { manifests, id, files: AtomicU64::new(0) };
        // Other processes must find it live from the moment that they find it registered.
        writer.manifests.renew_lease()?;
        writer.manifests.commit(|manifest| {
            manifest.writers.insert(writer.id());
            Ok(())
        })?;
        Ok(writer)
    }

    /// Also the id of its commit in [`Manifest::commits`].
    pub fn id(&self) -> String {
        self.id.clone()
    }

    /// A path that has never been used.
    pub fn path(&self, folder: &str, extension: &str) -> String {
        format!("{folder}/{}-{}.{extension}", self.id, self.files.fetch_add(1, Ordering::Relaxed))
    }

    /// The id of the writer that made `path`, if a writer did.
    pub fn id_in(path: &str) -> Option<&str> {
        let (id, _) = path.rsplit('/').next()?.split_once('-')?;
        (id.len() == 32 && id.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(id)
    }

    /// As [`Manifests::commit`], and ends the registration in the same step.
    pub fn commit(self, mut edit: impl FnMut(&mut Manifest) -> Result<()>) -> Result<Arc<Manifest>> {
        self.manifests.commit_as(&self.id, |manifest| {
            if !manifest.writers.remove(&self.id) {
                return Err(Error::unavailable("clean-up revoked this work before its commit; try again"));
            }
            edit(manifest)
        })
    }

    /// As [`Writer::commit`], for the commit that lands a job.
    pub fn land(self, mut edit: impl FnMut(&mut Manifest) -> Result<()>) -> Result<Arc<Manifest>> {
        let id = self.id();
        self.commit(|manifest| {
            manifest.landings.push(id.as_str().into());
            manifest.landings.drain(..manifest.landings.len().saturating_sub(RECENT_LANDINGS));
            edit(manifest)
        })
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.manifests.live_writers.lock().remove(&self.id);
    }
}
