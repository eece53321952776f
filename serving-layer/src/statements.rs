//! The one entry for SQL, whatever the transport: parse, check the role, and pass the statement to its concern.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use chrono::Utc;
use datafusion::common::ScalarValue;
use datafusion::sql::sqlparser::ast::{Query, SetExpr};
use dovetail_query::{Answer, AsOf, Layer, Request, Tenant};
use dovetail_shared_logic::catalog::{Mode, timestamp_type};
use dovetail_shared_logic::meaning::{Audience, Parameters, Zone, read_value};
use dovetail_shared_logic::sql::Planner;
use dovetail_shared_logic::statement::{self, Definition, Statement};
use dovetail_shared_logic::{Error, Place, Result};
use dovetail_storage::snapshot::Snapshot;

use crate::access::Caller;
use crate::host::names::find_materialized;
use crate::host::position::ReplyPosition;
use crate::host::{Host, blocking};
use crate::monitoring::journal::Journal;
use crate::monitoring::{tables, workers};
use crate::reads::describe;
use crate::reads::queries::{Outcome, Queries};
use crate::writes::copies::{Copies, Destination};
use crate::writes::definitions::Definitions;
use crate::writes::jobs::RunRequest;
use crate::writes::staging::{Staged, Staging};

/// The longest text of a lookup that is answered at once, with its parameters.
const LOOKUP_BYTES: usize = 512;

pub struct SqlRequest {
    pub sql: String,
    /// The values of `$1` and so on. Text is cast to the type that its place needs.
    pub params: Vec<ScalarValue>,
    /// A position that the answer must include.
    pub after: Option<ReplyPosition>,
    /// A position or a time of arrival, from whose events a query is to be answered.
    pub as_of: Option<String>,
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

impl SqlRequest {
    /// With no parameters, in UTC, for the newest answer.
    pub fn new(sql: impl Into<String>, audience: Audience) -> Self {
        Self {
            sql: sql.into(),
            params: Vec::new(),
            after: None,
            as_of: None,
            layer: Layer::Merged,
            routing: true,
            zone: Zone::UTC,
            audience,
            backfill_rate: None,
        }
    }
}

pub struct Statements {
    pub(crate) host: Arc<Host>,
    pub(crate) queries: Arc<Queries>,
    pub(crate) definitions: Arc<Definitions>,
    pub(crate) copies: Copies,
    pub(crate) journal: Arc<Journal>,
}

/// A statement that may run, and what its query is to read.
struct Admitted {
    request: SqlRequest,
    caller: Caller,
    tenant: Option<Tenant>,
    as_of: Option<AsOf>,
}

impl Statements {
    /// Runs one statement. Call it, and read its rows, within [`Host::on_query_runtime`].
    ///
    /// A change returns once queries see it. It goes on if the caller leaves, while a query ends.
    pub async fn execute(&self, request: SqlRequest, caller: Caller) -> Result<Outcome> {
        self.host.options.limits.sql.admit(&request.sql)?;
        let running = self.journal.begin(&request.sql);
        running.follow(self.dispatch(request, caller).await)
    }

    /// Answers a key lookup on the caller's own thread, if the plan and the state that it needs are at hand. Waking another
    /// thread would take longer than the lookup.
    pub(crate) fn at_once(&self, request: &SqlRequest, caller: &Caller) -> Option<Outcome> {
        let SqlRequest { sql, params, after, as_of: None, layer: Layer::Merged, zone, audience, .. } =
            request
        else {
            return None;
        };
        // Such text is parsed in a moment, on any stack.
        if sql.len() + params.iter().map(ScalarValue::size).sum::<usize>() > LOOKUP_BYTES
            || sql.contains(['(', '[', '{'])
        {
            return None;
        }
        self.host.options.limits.sql.admit(sql).ok()?;
        let statement =
            statement::parse(sql).ok().filter(|statement| caller.role.allow(statement).is_ok())?;
        let snapshot =
            self.host.snapshot().ok().filter(|now| after.as_ref().is_none_or(|after| after.is_in(now)))?;
        let tenant = self.host.tenant(caller).ok()?;
        let request = Request {
            params: params.clone(),
            zone: *zone,
            audience: *audience,
            tenant,
            ..Request::new(statement)
        };
        let Answer { rows, views, .. } = self.host.engine.at_once(&snapshot, request)?;
        let outcome = Outcome { rows, position: ReplyPosition::of(&snapshot), views, notices: Vec::new() };
        self.journal.begin(sql).follow(Ok(outcome)).ok()
    }

    /// Computes and checks the rows of an `INSERT`, and leaves storing them to its transaction.
    pub(crate) async fn stage(&self, request: SqlRequest, caller: Caller) -> Result<Staged> {
        let running = self.journal.begin(&request.sql);
        let staging = async {
            let statement = statement::parse(&request.sql)?;
            caller.role.allow(&statement)?;
            let Statement::Insert { stream, columns, query } = statement else {
                return Err(Error::internal("only an INSERT can wait for its transaction"));
            };
            let admitted = Admitted { request, caller, tenant: None, as_of: None };
            let (to, answer) =
                self.inserted(&admitted, self.host.snapshot()?, &stream, &columns, query).await?;
            self.copies.stage_all(&to, answer).await
        };
        running.end(staging.await)
    }

    async fn inserted(
        &self,
        admitted: &Admitted,
        snapshot: Arc<Snapshot>,
        stream: &str,
        columns: &[String],
        query: Box<Query>,
    ) -> Result<(Destination, Answer)> {
        let (_, answer) = self.answer(admitted, snapshot, Statement::Query(query)).await?;
        Ok((
            self.copies.destination(stream, columns, Some(answer.columns.len()), admitted.request.zone)?,
            answer,
        ))
    }

    async fn dispatch(&self, request: SqlRequest, caller: Caller) -> Result<Outcome> {
        let statement = statement::parse(&request.sql)?;
        caller.role.allow(&statement)?;
        let is_change = matches!(statement, Statement::Define(_) | Statement::Delete { .. });
        if is_change && (!request.params.is_empty() || request.as_of.is_some()) {
            return Err(Error::invalid(
                "only queries take params and as_of; write the values into the statement",
            ));
        }
        let mut snapshot = match &request.after {
            Some(position) => self.host.snapshot_after(position).await?,
            None => self.host.snapshot()?,
        };
        let mut as_of = None;
        if let Some(point) = &request.as_of {
            let (point, needed) = self.look_back(point, request.zone).await?;
            (as_of, snapshot) = (Some(point), self.host.snapshot_after(&needed).await?);
        }
        let (tenant, manifest) = (self.host.tenant(&caller)?, &snapshot.manifest);
        let admitted = Admitted { request, caller, tenant, as_of };
        let batch = match statement {
            Statement::Query(_) | Statement::Explain { .. } => {
                let mut parsed = Some(statement);
                let query = |snapshot| {
                    // Parsing again after a wait spares every other query a copy of its statement.
                    let statement = parsed.take().map_or_else(|| statement::parse(&admitted.request.sql), Ok);
                    let request = statement.map(|statement| self.request(&admitted, &snapshot, statement));
                    async move { self.queries.query(&snapshot, request?).await }
                };
                return self.host.once_recovered(snapshot, query).await;
            }
            Statement::Insert { stream, columns, query } => {
                let is_listed = matches!(*query.body, SetExpr::Values(_));
                let (to, answer) = self.inserted(&admitted, snapshot, &stream, &columns, query).await?;
                if !is_listed {
                    return counted(self.copies.load(to, answer).await?);
                }
                let (rows, mut staging) = (self.copies.stage_all(&to, answer).await?, Staging::default());
                let count = rows.rows() as u64;
                staging.add(rows, self.host.options.limits.request_bytes)?;
                return counted((count, self.copies.ingest.commit(staging).await?));
            }
            Statement::Refresh(name) => {
                let is_stale = find_materialized(&manifest.catalog, &name)?.mode == Some(Mode::Batch);
                drop(snapshot);
                if is_stale {
                    let (jobs, views) = (&self.definitions.jobs, Some(vec![name]));
                    jobs.landed(&jobs.start_run(RunRequest { views, ..RunRequest::default() }).await?.id)
                        .await?;
                }
                return Ok(Outcome::of(
                    describe::alterations(&[])?,
                    ReplyPosition::of(&*self.host.snapshot()?),
                ));
            }
            Statement::ShowFunctions => describe::functions(&manifest.catalog)?,
            Statement::ShowPolicies => describe::policies(&manifest.catalog)?,
            Statement::ShowSinks => describe::sinks(&self.host.connectors().await?.sinks)?,
            Statement::Freeze { name, if_not_exists: true, .. }
                if manifest.catalog.streams.get(&name).is_some_and(|table| table.frozen.is_some()) =>
            {
                return counted((0, ReplyPosition::of(&snapshot)));
            }
            Statement::Freeze { name, query, .. } => {
                let parsed = Statement::Query(Box::new(statement::parse_query(&query)?));
                let answered = self.answer(&admitted, snapshot, parsed).await;
                let (manifest, answer) =
                    answered.map_err(|error| error.at(self.fault_in(&admitted.request.sql, &query)))?;
                return counted(self.copies.freeze(&name, &query, manifest, answer).await?);
            }
            Statement::Define(definition) => {
                drop(snapshot);
                return self.define(&admitted.request, definition).await;
            }
            Statement::Delete { stream, predicate } => {
                drop(snapshot);
                let (deleted, position, notice) = self.definitions.erase(&stream, predicate).await?;
                self.journal.forget_before(Utc::now());
                return Ok(Outcome { notices: Vec::from_iter(notice), ..counted((deleted, position))? });
            }
            Statement::ShowStreams => describe::streams(&manifest.catalog, &admitted.caller)?,
            Statement::ShowTables => describe::tables(&manifest.catalog, &admitted.caller)?,
            Statement::ShowViews => describe::views(&manifest.catalog, &admitted.caller)?,
            Statement::Describe(name) => {
                admitted.caller.require_known(&manifest.catalog, &name)?;
                describe::columns(self.host.environment(), &manifest.catalog, &name)?
            }
            Statement::ExplainView(name) => {
                let view = find_materialized(&manifest.catalog, &name)?;
                let sharing = workers::explain(&snapshot, &self.host.storage.deltas.pieces(), view);
                describe::upkeep(self.host.environment(), manifest, view, sharing)?
            }
        };
        Ok(Outcome::of(batch, ReplyPosition::of(&snapshot)))
    }

    /// Reads an `as_of`. Also returns a position that has all events up to it.
    async fn look_back(&self, point: &str, zone: Zone) -> Result<(AsOf, ReplyPosition)> {
        if let Ok(position) = point.parse::<ReplyPosition>() {
            return Ok((AsOf::Position(position.position.clone()), position));
        }
        let Ok(ScalarValue::TimestampMicrosecond(Some(time), _)) = read_value(point, &timestamp_type(), zone)
        else {
            return Err(Error::invalid(format!(
                "as_of is a position from a reply, or a time such as 2026-04-01T00:00:00Z, and not {point:?}"
            )));
        };
        let end = move |host: &Host| {
            if time > host.storage.log.now() {
                return Err(Error::invalid(
                    "as_of lies in the future, so more events may yet arrive before it",
                ));
            }
            Ok(ReplyPosition {
                position: host.storage.log.acknowledged()?,
                manifest: host.storage.manifests.refresh()?.number,
            })
        };
        Ok((AsOf::Time(time), blocking(&self.host, end).await?))
    }

    fn request(&self, admitted: &Admitted, snapshot: &Arc<Snapshot>, statement: Statement) -> Request {
        let SqlRequest { ref params, layer, routing, zone, audience, .. } = admitted.request;
        let (host, journal, snapshot, role) =
            (self.host.clone(), self.journal.clone(), snapshot.clone(), admitted.caller.role);
        let system = Arc::new(move |table| tables::rows(&host, &journal, &snapshot, role, table));
        let (params, as_of) = (params.clone(), admitted.as_of.clone());
        Request {
            statement,
            params,
            layer,
            as_of,
            system: Some(system),
            routing,
            zone,
            audience,
            tenant: admitted.tenant.clone(),
        }
    }

    /// The rows of a query that are to be stored, with the number of its manifest. They may be all of a stream, so the
    /// query timeout does not apply.
    async fn answer(
        &self,
        admitted: &Admitted,
        snapshot: Arc<Snapshot>,
        query: Statement,
    ) -> Result<(u64, Answer)> {
        let answer = |snapshot: Arc<Snapshot>| {
            let request =
                Request { audience: Audience::Columns, ..self.request(admitted, &snapshot, query.clone()) };
            async move { Ok((snapshot.manifest.number, self.host.engine.query(&snapshot, request).await?)) }
        };
        self.host.once_recovered(snapshot, answer).await
    }

    async fn define(&self, request: &SqlRequest, definition: Definition) -> Result<Outcome> {
        let query = match &definition {
            Definition::CreateView { query, .. } => Some(query.clone()),
            _ => None,
        };
        let placed = |error: Error| error.at(query.and_then(|query| self.fault_in(&request.sql, &query)));
        let (altered, position) =
            self.definitions.define(definition, request.backfill_rate).await.map_err(placed)?;
        let notices = altered.iter().filter_map(|altered| altered.notice.clone()).collect();
        Ok(Outcome { notices, ..Outcome::of(describe::alterations(&altered)?, position) })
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

fn counted((count, position): (u64, ReplyPosition)) -> Result<Outcome> {
    let count: ArrayRef = Arc::new(Int64Array::from(vec![count.cast_signed()]));
    Ok(Outcome::of(RecordBatch::try_from_iter([("count", count)])?, position))
}
