//! The one entry for SQL, whatever the transport: parse, check the role, and answer with rows.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use datafusion::common::ScalarValue;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use dovetail_shared_logic::meaning::{Audience, Parameters, Zone};
use dovetail_shared_logic::sql::Planner;
use dovetail_shared_logic::statement::{self, Definition, Statement};
use dovetail_shared_logic::{Error, ErrorKind, Place, Result};
use dovetail_storage::deltas::Snapshot;
use dovetail_tables::{Layer, Request};
use futures::{StreamExt, stream};
use tokio::time::{Instant, timeout};

use crate::{ReplyPosition, Role, Service, describe};

pub struct SqlRequest {
    pub sql: String,
    /// The values of `$1` and so on. Text is cast to the type that its place needs.
    pub params: Vec<ScalarValue>,
    /// A position that the answer must include.
    pub after: Option<ReplyPosition>,
    pub layer: Layer,
    /// Whether an aggregate on a stream may be answered from a view that the query does not name.
    pub routing: bool,
    /// The session's time zone.
    pub zone: Zone,
    /// Who reads the rows.
    pub audience: Audience,
    /// The most events a second that a backfill started by this statement may read.
    pub backfill_rate: Option<u64>,
}

pub struct Outcome {
    pub rows: SendableRecordBatchStream,
    /// The rows are those of all events up to here.
    pub position: ReplyPosition,
    /// The materialized views that were read.
    pub views: Vec<String>,
}

impl Outcome {
    fn of(batch: RecordBatch, position: ReplyPosition) -> Self {
        let rows = RecordBatchStreamAdapter::new(batch.schema(), stream::iter([Ok(batch)]));
        Self { rows: Box::pin(rows), position, views: Vec::new() }
    }
}

impl Service {
    /// Runs one statement. Call it, and read its rows, within [`Service::on_query_runtime`].
    ///
    /// A change returns once queries see it. It goes on if the caller leaves, while a query ends.
    pub async fn execute(self: &Arc<Self>, request: SqlRequest, role: Role) -> Result<Outcome> {
        role.require(&[Role::Read])?;
        self.options.limits.sql.admit(&request.sql)?;
        let statement = statement::parse(&request.sql)?;
        if matches!(statement, Statement::Define(_) | Statement::Delete { .. }) {
            role.require(&[])?;
            if !request.params.is_empty() {
                return Err(Error::invalid("only queries take params; write the values into the statement"));
            }
        }
        let snapshot = match &request.after {
            Some(position) => self.snapshot_after(position).await?,
            None => self.snapshot()?,
        };
        let catalog = &snapshot.manifest.catalog;
        let batch = match statement {
            Statement::Query(_) | Statement::Explain { .. } => {
                let SqlRequest { params, layer, routing, zone, audience, .. } = request;
                return self
                    .query(&snapshot, Request { statement, params, layer, routing, zone, audience })
                    .await;
            }
            Statement::Define(definition) => {
                drop(snapshot);
                let query = match &definition {
                    Definition::CreateView { query, .. } => Some(query.clone()),
                    _ => None,
                };
                let placed =
                    |error: Error| error.at(query.and_then(|query| self.fault_in(&request.sql, &query)));
                let (altered, position) =
                    self.define(definition, request.backfill_rate).await.map_err(placed)?;
                return Ok(Outcome::of(describe::alterations(&altered)?, position));
            }
            Statement::Delete { stream, predicate } => {
                drop(snapshot);
                let (deleted, position) = self.erase(&stream, predicate).await?;
                let count: ArrayRef = Arc::new(Int64Array::from(vec![deleted as i64]));
                return Ok(Outcome::of(RecordBatch::try_from_iter([("count", count)])?, position));
            }
            Statement::ShowStreams => describe::streams(catalog)?,
            Statement::ShowViews => describe::views(catalog)?,
            Statement::Describe(name) => describe::columns(catalog, &name)?,
            Statement::ExplainView(name) => describe::upkeep(catalog, &name)?,
        };
        Ok(Outcome::of(batch, ReplyPosition::of(&snapshot)))
    }

    /// Where in `sql` the `query` of its view fails to plan. A definition's own error cannot tell: its place
    /// counts from the query's start, and may lie in another view that the change would break.
    fn fault_in(&self, sql: &str, query: &str) -> Option<Place> {
        let before = sql[..sql.rfind(query)?].chars().map(|c| if c == '\n' { c } else { ' ' });
        let query = statement::parse_query(&before.chain(query.chars()).collect::<String>()).ok()?;
        Planner::inlining(&*self.catalog().ok()?).query(&query, Parameters::Refused, Zone::UTC).err()?.place
    }

    /// Runs a query on `snapshot`, within the query timeout.
    pub(crate) async fn query(&self, snapshot: &Arc<Snapshot>, request: Request) -> Result<Outcome> {
        let started = Instant::now();
        let answer = self.within_timeout(self.engine.query(snapshot, request)).await?;
        Ok(Outcome {
            rows: self.rows_within_timeout(answer.rows, started),
            position: ReplyPosition { manifest: snapshot.manifest.number, position: answer.position },
            views: answer.views,
        })
    }

    pub(crate) async fn within_timeout<T>(&self, planning: impl Future<Output = Result<T>>) -> Result<T> {
        let limit = self.options.query_timeout;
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
        let (limit, schema) = (self.options.query_timeout, rows.schema());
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
