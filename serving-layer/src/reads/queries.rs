//! Running a query on a snapshot, within the query timeout.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use dovetail_query::Request;
use dovetail_shared_logic::{Error, ErrorKind, Result};
use dovetail_storage::snapshot::Snapshot;
use futures::{StreamExt, stream};
use tokio::time::{Instant, timeout};

use crate::host::Host;
use crate::host::position::ReplyPosition;

pub struct Outcome {
    pub rows: SendableRecordBatchStream,
    /// The rows are those of all events up to here.
    pub position: ReplyPosition,
    /// The materialized views that were read.
    pub views: Vec<String>,
    /// What the user of a statement should know.
    pub notices: Vec<String>,
}

impl Outcome {
    pub(crate) fn of(batch: RecordBatch, position: ReplyPosition) -> Self {
        let rows = RecordBatchStreamAdapter::new(batch.schema(), stream::iter([Ok(batch)]));
        Self { rows: Box::pin(rows), position, views: Vec::new(), notices: Vec::new() }
    }
}

pub(crate) struct Queries {
    pub(crate) host: Arc<Host>,
}

impl Queries {
    /// Runs a query on `snapshot`, within the query timeout.
    pub(crate) async fn query(&self, snapshot: &Arc<Snapshot>, request: Request) -> Result<Outcome> {
        let started = Instant::now();
        let answer = self.within_timeout(self.host.engine.query(snapshot, request)).await?;
        Ok(Outcome {
            rows: self.rows_within_timeout(answer.rows, started),
            position: ReplyPosition { manifest: snapshot.manifest.number, position: answer.position },
            views: answer.views,
            notices: Vec::new(),
        })
    }

    pub(crate) async fn within_timeout<T>(&self, planning: impl Future<Output = Result<T>>) -> Result<T> {
        let limit = self.host.options.query_timeout;
        timeout(limit, planning).await.map_err(|_| too_slow(limit))?
    }

    /// Ends the rows of a query that began at `started` with an error once its time is up.
    ///
    /// Only the time spent making rows counts, so that a long export to a slow reader can finish.
    pub(crate) fn rows_within_timeout(
        &self,
        rows: SendableRecordBatchStream,
        started: Instant,
    ) -> SendableRecordBatchStream {
        let (limit, schema) = (self.host.options.query_timeout, rows.schema());
        let left = limit.saturating_sub(started.elapsed());
        let rows = stream::try_unfold((rows, left), move |(mut rows, left)| async move {
            let started = Instant::now();
            // A stream that is always ready never lets the timer fire, hence the check on `left`.
            let next = timeout(left, rows.next()).await.ok().filter(|_| !left.is_zero());
            let batch = next.ok_or_else(|| too_slow(limit))?.transpose()?;
            Ok(batch.map(|batch| (batch, (rows, left.saturating_sub(started.elapsed())))))
        });
        Box::pin(RecordBatchStreamAdapter::new(schema, rows))
    }
}

/// A query for all rows of a view, with its name quoted.
pub(crate) fn select_all(view: &str) -> String {
    format!("SELECT * FROM {}", quoted(view))
}

pub(crate) fn quoted(identifier: &str) -> String {
    format!("\"{}\"", identifier.replace('"', "\"\""))
}

fn too_slow(limit: Duration) -> Error {
    let message = format!(
        "the query ran past the timeout of {limit:?}; narrow it, keep it as a materialized view, \
         or raise --query-timeout"
    );
    Error::new(ErrorKind::TooLarge, message)
}
