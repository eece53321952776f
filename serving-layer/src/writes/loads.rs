//! Loads: spool a file to the store as it was sent, and leave its decoding to the batch layer.

use std::io::Write;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::execution::SendableRecordBatchStream;
use dovetail_formats::results::{Export, ExportFormat};
use dovetail_formats::{Format, OnError};
use dovetail_shared_logic::catalog;
use dovetail_shared_logic::change::Change;
use dovetail_shared_logic::{Error, Result};
use dovetail_storage::jobs::{Job, Load, Task};
use dovetail_storage::store::Upload;
use futures::{Stream, StreamExt, TryStreamExt, stream};

use super::jobs::Jobs;
use crate::host::names::find_open_stream;
use crate::host::position::ReplyPosition;
use crate::host::{Host, blocking};
use parking_lot::Mutex;

/// How much of a body goes to a blocking thread at a time.
const SPOOL_BYTES: usize = 1 << 20;

pub(crate) struct LoadRequest {
    pub(crate) format: Format,
    pub(crate) on_error: OnError,
    pub(crate) key: Option<String>,
    pub(crate) wait: bool,
}

pub(crate) struct Loaded {
    pub(crate) job: Job,
    /// Whether the key was known, so that this is the record of an earlier request.
    pub(crate) repeated: bool,
}

pub(crate) struct Loads {
    pub(crate) host: Arc<Host>,
    pub(crate) jobs: Arc<Jobs>,
    /// Makes looking up a load's key and submitting its job one step.
    pub(crate) submission: Mutex<()>,
}

impl Loads {
    /// Starts a load, unless its key is known: then `body` is left unread.
    pub(crate) async fn submit(
        self: &Arc<Self>,
        stream: &str,
        request: LoadRequest,
        body: &mut (impl Stream<Item = Result<Bytes>> + Unpin),
    ) -> Result<Loaded> {
        let stream = find_open_stream(&*self.host.catalog()?, stream)?.clone();
        let load =
            Load { key: request.key, on_error: request.on_error, ..self.load(&stream, request.format) };
        let mut loaded = match self.host.storage.jobs.with_key(stream.id, load.key.as_deref()) {
            Some(job) => Loaded { job, repeated: true },
            None => self.submit_load(load, body).await?,
        };
        if request.wait || loaded.job.is_finished() {
            loaded.job = self.jobs.finished(&loaded.job.id).await.map_err(Error::in_doubt)?;
        }
        Ok(loaded)
    }

    /// Stores a query's rows, all or none, as events of `stream` or as the new `table`. Returns how many they were once
    /// queries see them.
    pub(crate) async fn store(
        self: &Arc<Self>,
        rows: SendableRecordBatchStream,
        stream: &catalog::Stream,
        table: Option<Change>,
    ) -> Result<(u64, ReplyPosition)> {
        let export = Export::new(ExportFormat::Arrow, &rows.schema())?;
        let body = stream::try_unfold(Some((rows, export)), |unsent| async move {
            let Some((mut rows, mut export)) = unsent else { return Ok(None) };
            Ok(Some(match rows.try_next().await? {
                Some(batch) => (export.write(&batch)?.into(), Some((rows, export))),
                None => (export.finish()?.into(), None),
            }))
        });
        self.land(Load { table, ..self.load(stream, Format::Arrow) }, &mut body.boxed()).await
    }

    /// Returns how many events `body` had, once queries see them.
    pub(crate) async fn land(
        self: &Arc<Self>,
        load: Load,
        body: &mut (impl Stream<Item = Result<Bytes>> + Unpin),
    ) -> Result<(u64, ReplyPosition)> {
        let submitted = self.submit_load(load, body).await?;
        let (job, position) = self.jobs.landed(&submitted.job.id).await?;
        match job.task {
            Task::Load(load) => Ok((load.accepted, position)),
            _ => Err(Error::internal(format!("job {} is not a load", job.id))),
        }
    }

    pub(crate) fn load(&self, stream: &catalog::Stream, format: Format) -> Load {
        Load {
            stream: stream.id,
            stream_name: stream.name.clone(),
            table: None,
            key: None,
            format,
            on_error: OnError::Refuse,
            limits: self.host.options.limits.event,
            upload: String::new(),
            accepted: 0,
            rejected: 0,
            rejects: Vec::new(),
        }
    }

    async fn submit_load(
        self: &Arc<Self>,
        mut load: Load,
        body: &mut (impl Stream<Item = Result<Bytes>> + Unpin),
    ) -> Result<Loaded> {
        // Clean-up spares the file first as a live writer's, and then as an unfinished job's.
        let writer = blocking(self, |this| this.host.storage.manifests.writer()).await?;
        load.upload = writer.path("uploads", "upload");
        let upload = self.spool(load.upload.clone(), body).await?;
        blocking(self, move |this| {
            upload.finish()?;
            let _turn = this.submission.lock();
            this.host.storage.jobs.refresh()?;
            if let Some(job) = this.host.storage.jobs.with_key(load.stream, load.key.as_deref()) {
                return Ok(Loaded { job, repeated: true });
            }
            let job = this.host.storage.jobs.submit(Task::Load(load))?;
            drop(writer);
            Ok(Loaded { job, repeated: false })
        })
        .await
    }

    async fn spool(
        self: &Arc<Self>,
        path: String,
        body: &mut (impl Stream<Item = Result<Bytes>> + Unpin),
    ) -> Result<Box<dyn Upload>> {
        let _memory = self.host.allowances.ingest_memory.take(SPOOL_BYTES)?;
        let mut upload = blocking(self, move |this| this.host.storage.store.create(&path)).await?;
        loop {
            let (mut chunks, mut bytes) = (Vec::new(), 0);
            while bytes < SPOOL_BYTES
                && let Some(chunk) = body.try_next().await?
            {
                bytes += chunk.len();
                chunks.push(chunk);
            }
            let write = move |_: &Self| {
                chunks.iter().try_for_each(|chunk| upload.write_all(chunk))?;
                Ok(upload)
            };
            upload = blocking(self, write).await?;
            if bytes < SPOOL_BYTES {
                return Ok(upload);
            }
        }
    }
}
