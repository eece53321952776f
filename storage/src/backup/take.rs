//! Taking a backup of a running server.

use std::io::Write;
use std::sync::Arc;

use chrono::Utc;
use dovetail_shared_logic::{Error, ErrorKind, Result};

use itertools::Itertools;

use super::format::Encoder;
use super::{DASHBOARDS, Summary};
use crate::Storage;
use crate::jobs::{self, Job, JobState, Task};
use crate::log::LogCopy;
use crate::manifest::{self, Manifest, MasterFile};
use crate::master::MasterReader;
use crate::runs::history;
use crate::store::{Store, document};

pub struct Backup {
    pub summary: Summary,
    store: Arc<dyn Store>,
    /// Also the lease on its files.
    manifest: Arc<Manifest>,
    log: LogCopy,
    jobs: Vec<Job>,
}

impl Backup {
    /// Covers everything that was acknowledged before the call.
    pub fn take(storage: &Storage) -> Result<Self> {
        // An edit that changes nothing still takes its turn, so no commit comes between the three parts. The log
        // thus reaches what the manifest has archived, and holds no stream or column that the manifest lacks.
        let mut parts = None;
        let manifest = storage.manifests.commit(|_| {
            parts = Some((storage.log.copy()?, storage.jobs.list()));
            Ok(())
        })?;
        let (log, jobs) = parts.ok_or_else(|| Error::internal("a commit skipped its edit"))?;
        let position = log.end.latest(&manifest.archived()).only(|id| manifest.catalog.stream(id).is_some());
        Ok(Self {
            summary: Summary { taken_at: Utc::now(), manifest: manifest.number, position },
            store: storage.store.clone(),
            jobs: jobs.into_iter().filter_map(|job| at_rest(job, &manifest)).collect(),
            manifest,
            log,
        })
    }

    /// Fails on damage to the log, the master dataset or expired history, which a backup must not pass on as sound.
    pub fn write(self, output: impl Write) -> Result<()> {
        let mut encoder = Encoder::new(output, &self.summary)?;
        let outcome = self.write_files(&mut encoder);
        encoder.finish(outcome)
    }

    fn write_files(self, encoder: &mut Encoder<impl Write>) -> Result<()> {
        let Self { store, manifest, log, jobs, .. } = self;
        for path in store.list(DASHBOARDS)? {
            if let Some(content) = store.get(&path)? {
                encoder.bytes(&path, &content)?;
            }
        }
        if manifest.number > 0 {
            encoder.bytes(&manifest::path(manifest.number), &manifest::self_contained(&manifest)?)?;
        }
        for job in jobs {
            encoder.bytes(&jobs::path(&job.id), &document::encode(&job)?)?;
        }
        for file in log.files {
            let (path, content) = file?;
            encoder.bytes(&path, &content)?;
        }
        for file in manifest.archives.values().flat_map(|archive| archive.files.iter()) {
            verify(&store, file)?;
            encoder.file(&file.path, file.bytes, store.open(&file.path)?)?;
        }
        for file in
            manifest.histories.values().flat_map(|history| history.files()).unique_by(|file| &file.path)
        {
            encoder.file(&file.path, file.bytes, history::open_checked(&*store, file)?)?;
        }
        // A batch view that is missing or damaged will be rebuilt from the rest.
        for file in manifest.batch_views.values().flat_map(|view| view.parts.iter().flatten()) {
            match store.open(&file.path) {
                Err(error) if error.kind == ErrorKind::Damaged => {}
                Err(error) => return Err(error),
                Ok(content) => encoder.file(&file.path, content.metadata()?.len(), content)?,
            }
        }
        Ok(())
    }
}

/// A job's record as a restored server should find it. Work that has not landed must not go on there, or the
/// answers would move away from the backup's position.
fn at_rest(mut job: Job, manifest: &Manifest) -> Option<Job> {
    if job.is_finished() || job.commit.as_ref().is_some_and(|commit| manifest.has_commit(commit)) {
        return Some(job);
    }
    if matches!(job.task, Task::Run(_)) {
        return None;
    }
    let reason = "it had not landed when the backup was taken that this data comes from; start it again";
    (job.state, job.finished_at) = (JobState::Failed, Some(Utc::now()));
    job.error = Some(Error::conflict(reason));
    Some(job)
}

/// Starting a read checks its chunks against their checksums, and decodes nothing yet.
fn verify(store: &Arc<dyn Store>, file: &MasterFile) -> Result<()> {
    let reader = MasterReader::open(store, file)?;
    let schema = reader.schema();
    let columns: Vec<&str> = schema.fields().iter().map(|field| field.name().as_str()).collect();
    (0..reader.row_groups()).try_for_each(|group| reader.read(group, &columns).map(drop))
}
