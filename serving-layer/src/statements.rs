//! The one entry for SQL, whatever the transport: parse, check the role, and pass the statement to its concern.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use datafusion::common::ScalarValue;
use dovetail_query::{Layer, Request};
use dovetail_shared_logic::meaning::{Audience, Parameters, Zone};
use dovetail_shared_logic::sql::Planner;
use dovetail_shared_logic::statement::{self, Definition, Statement};
use dovetail_shared_logic::{Error, Place, Result};

use crate::access::Role;
use crate::host::Host;
use crate::host::position::ReplyPosition;
use crate::reads::describe;
use crate::reads::queries::{Outcome, Queries};
use crate::writes::definitions::Definitions;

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

pub struct Statements {
    pub(crate) host: Arc<Host>,
    pub(crate) queries: Arc<Queries>,
    pub(crate) definitions: Arc<Definitions>,
}

impl Statements {
    /// Runs one statement. Call it, and read its rows, within [`Host::on_query_runtime`].
    ///
    /// A change returns once queries see it. It goes on if the caller leaves, while a query ends.
    pub async fn execute(&self, request: SqlRequest, role: Role) -> Result<Outcome> {
        role.require(&[Role::Read])?;
        self.host.options.limits.sql.admit(&request.sql)?;
        let statement = statement::parse(&request.sql)?;
        if matches!(statement, Statement::Define(_) | Statement::Delete { .. }) {
            role.require(&[])?;
            if !request.params.is_empty() {
                return Err(Error::invalid("only queries take params; write the values into the statement"));
            }
        }
        let snapshot = match &request.after {
            Some(position) => self.host.snapshot_after(position).await?,
            None => self.host.snapshot()?,
        };
        let catalog = &snapshot.manifest.catalog;
        let batch = match statement {
            Statement::Query(_) | Statement::Explain { .. } => {
                let SqlRequest { ref sql, ref params, layer, routing, zone, audience, .. } = request;
                let mut parsed = Some(statement);
                let query = |snapshot| {
                    // Parsing again after a wait spares every other query a copy of its statement.
                    let statement = parsed.take().map_or_else(|| statement::parse(sql), Ok);
                    async move {
                        let (statement, params) = (statement?, params.clone());
                        let request = Request { statement, params, layer, routing, zone, audience };
                        self.queries.query(&snapshot, request).await
                    }
                };
                return self.host.once_recovered(snapshot, query).await;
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
                    self.definitions.define(definition, request.backfill_rate).await.map_err(placed)?;
                return Ok(Outcome::of(describe::alterations(&altered)?, position));
            }
            Statement::Delete { stream, predicate } => {
                drop(snapshot);
                let (deleted, position) = self.definitions.erase(&stream, predicate).await?;
                let count: ArrayRef = Arc::new(Int64Array::from(vec![deleted as i64]));
                return Ok(Outcome::of(RecordBatch::try_from_iter([("count", count)])?, position));
            }
            Statement::ShowStreams => describe::streams(catalog)?,
            Statement::ShowViews => describe::views(catalog)?,
            Statement::Describe(name) => describe::columns(self.host.environment(), catalog, &name)?,
            Statement::ExplainView(name) => describe::upkeep(self.host.environment(), catalog, &name)?,
        };
        Ok(Outcome::of(batch, ReplyPosition::of(&snapshot)))
    }

    /// Where in `sql` the `query` of its view fails to plan. A definition's own error cannot tell: its place
    /// counts from the query's start, and may lie in another view that the change would break.
    fn fault_in(&self, sql: &str, query: &str) -> Option<Place> {
        let before = sql[..sql.rfind(query)?].chars().map(|c| if c == '\n' { c } else { ' ' });
        let query = statement::parse_query(&before.chain(query.chars()).collect::<String>()).ok()?;
        Planner::inlining(self.host.environment(), &*self.host.catalog().ok()?)
            .query(&query, Parameters::Refused, Zone::UTC)
            .err()?
            .place
    }
}
