//! Batch runs on request, beside those of the schedule.

use std::sync::Arc;

use dovetail_serving_layer::RunRequest;
use dovetail_storage::jobs::{JobId, Task};

use crate::instance::Instance;
use crate::{Error, Position, Result};

/// Made by [`crate::Dovetail::batch_run`].
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> dovetail::Result<()> {
/// # let folder = tempfile::tempdir()?;
/// # let dovetail = dovetail::Dovetail::builder(&folder).open().await?;
/// # dovetail.apply("CREATE STREAM s (n INT); CREATE MATERIALIZED VIEW totals AS SELECT sum(n) FROM s").await?;
/// let report = dovetail.batch_run().view("totals").start().await?.wait().await?;
/// assert_eq!(report.views[0].drifted_rows, Some(0));
/// # dovetail.shutdown().await
/// # }
/// ```
#[must_use = "nothing runs until `start`"]
pub struct BatchRun {
    instance: Arc<Instance>,
    request: RunRequest,
}

/// A batch run that is recorded. It goes on if this is dropped, and after a restart.
pub struct Running {
    instance: Arc<Instance>,
    id: JobId,
}

/// A batch run that has landed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunReport {
    /// One for each view of the run.
    pub views: Vec<ViewReport>,
    /// A query [after](crate::Query::after) this position reads the new batch views.
    pub position: Position,
}

/// How one view fared in a batch run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ViewReport {
    /// The view's name.
    pub name: String,
    /// The rows of its new batch view.
    pub rows: u64,
    /// The served rows that differed from the recomputed ones. `None` if they were not compared.
    pub drifted_rows: Option<u64>,
}

impl BatchRun {
    pub(crate) fn new(instance: Arc<Instance>) -> Self {
        Self { instance, request: RunRequest::default() }
    }

    /// Merges the new events into the batch views, in place of recomputing them.
    pub fn incremental(mut self) -> Self {
        self.request.incremental = true;
        self
    }

    /// Computes only the views that are named in this way.
    pub fn view(mut self, name: &str) -> Self {
        self.request.views.get_or_insert_default().push(name.into());
        self
    }

    /// Returns once the run is recorded.
    pub async fn start(self) -> Result<Running> {
        let Self { instance, request } = self;
        let job =
            instance.write(|serving| async move { serving.service.jobs.start_run(request).await }).await?;
        Ok(Running { instance, id: job.id })
    }
}

impl Running {
    /// The run's id in the HTTP API and the console.
    pub fn id(&self) -> &str {
        &self.id.0
    }

    /// Waits until queries read the new batch views. If the run fails on a view, this gives that error, and the other
    /// views have landed.
    pub async fn wait(&self) -> Result<RunReport> {
        let id = self.id.clone();
        let (job, position) =
            self.instance.read(|serving| async move { serving.service.jobs.landed(&id).await }).await?;
        let Task::Run(run) = job.task else {
            return Err(Error::internal(format!("job {} is not a batch run", job.id)));
        };
        let views = run.views.into_iter();
        let views = views.map(|view| ViewReport {
            name: view.name,
            rows: view.rows,
            drifted_rows: view.drifted_rows,
        });
        Ok(RunReport { views: views.collect(), position })
    }
}
