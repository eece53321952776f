//! Statements in SQL: where each is answered, its types, and its run on the query runtime.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::SchemaRef;
use datafusion::common::ScalarValue;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::sql::sqlparser::ast::{self, Expr, SetExpr, Value, visit_expressions};
use datafusion_postgres::pgwire::api::Type;
use datafusion_postgres::pgwire::messages::data::DataRow;
use dovetail_query::Description;
use dovetail_shared_logic::meaning::{Audience, Zone};
use dovetail_shared_logic::statement::{self, Statement};
use dovetail_shared_logic::{Error, Result};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::error::Reply;
use super::rows::{self, Columns, Formats};
use super::settings::Settings;
use super::wire::Wire;
use super::{catalog, parameters};
use crate::access::Caller;
use crate::host::counters::Transport;
use crate::host::stopping;
use crate::service::Service;
use crate::statements::SqlRequest;

pub(super) struct Query {
    source: Source,
    /// The highest number of a parameter.
    parameters: usize,
    /// The parameters that stand in `ANY` or `ALL`, and so are arrays, each with its type if no other can be inferred.
    arrays: BTreeMap<usize, Type>,
}

enum Source {
    /// Dovetail's SQL, as text and as parsed.
    Data(String, Statement),
    Catalog(Box<ast::Query>),
    /// One setting, or all.
    Settings(Option<String>),
}

/// A query at work. Dropping it cancels the query.
pub(super) struct Running {
    pub columns: Arc<Columns>,
    formats: Formats,
    /// Those in which its rows are made.
    first_formats: Formats,
    zone: Zone,
    /// The batch that was taken last, and the rest of its rows.
    batch: RecordBatch,
    unsent: std::vec::IntoIter<DataRow>,
    /// Ends with an error unless the result is whole.
    batches: BoxStream<'static, Result<(RecordBatch, Vec<DataRow>)>>,
}

impl Running {
    pub(super) async fn next(&mut self, wire: &mut Wire) -> Reply<Option<DataRow>> {
        while self.unsent.len() == 0 {
            let Some((batch, rows)) = wire.wait(self.batches.try_next()).await? else { break };
            let rows = if self.formats == self.first_formats {
                rows
            } else {
                self.columns.encode(&batch, self.zone)?
            };
            (self.batch, self.unsent) = (batch, rows.into_iter());
        }
        Ok(self.unsent.next())
    }

    /// Gives the rows from here on other formats.
    pub(super) fn reformat(&mut self, formats: &Formats) -> Result<()> {
        if self.formats != *formats {
            (self.columns, self.formats) =
                (Arc::new(Columns::new(self.batch.schema_ref(), formats)?), formats.clone());
            let rest = self.batch.slice(self.batch.num_rows() - self.unsent.len(), self.unsent.len());
            self.unsent = self.columns.encode(&rest, self.zone)?.into_iter();
        }
        Ok(())
    }
}

impl Query {
    pub(super) fn show(setting: Option<String>) -> Self {
        Self { source: Source::Settings(setting), parameters: 0, arrays: BTreeMap::new() }
    }

    /// Its text and its syntax, if it changes something.
    pub(super) fn change(&self) -> Option<(&str, &Statement)> {
        match &self.source {
            Source::Data(sql, statement) if statement.writes() => Some((sql, statement)),
            _ => None,
        }
    }

    pub(super) async fn parse(service: &Service, text: String) -> Result<Self> {
        let catalog = service.host.catalog()?;
        let parsing = async move {
            let statement = statement::parse(&text)?;
            let (mut parameters, mut arrays) = (0, BTreeMap::new());
            if let Statement::Query(query)
            | Statement::Explain { query, .. }
            | Statement::Insert { query, .. } = &statement
            {
                let _ = visit_expressions(query, |expr| {
                    parameters = parameters.max(parameter_number(expr).unwrap_or(0));
                    if let Expr::AnyOp { right, .. } | Expr::AllOp { right, .. } = expr {
                        arrays.extend(array_parameter(right));
                    }
                    ControlFlow::<()>::Continue(())
                });
            }
            let source = match statement {
                Statement::Query(query) if catalog::answers(&query, &catalog)? => Source::Catalog(query),
                statement => Source::Data(text, statement),
            };
            Ok(Self { source, parameters, arrays })
        };
        service.host.on_query_runtime(parsing).await
    }

    /// The type of each parameter: as the client declared it, or as its place calls for, or else text.
    pub(super) async fn parameter_types(
        self: &Arc<Self>,
        service: &Arc<Service>,
        settings: &Settings,
        mut declared: Vec<Option<Type>>,
    ) -> Result<Vec<Type>> {
        declared.resize(declared.len().max(self.parameters), None);
        if let Source::Data(_, statement) = &self.source {
            settings.caller.role.allow(statement).or_else(|refusal| {
                if statement.writes() && settings.is_read_only() { Ok(()) } else { Err(refusal) }
            })?;
        }
        if let Source::Data(_, Statement::Insert { stream, columns, query }) = &self.source
            && let SetExpr::Values(values) = &*query.body
            && !settings.is_read_only()
        {
            let to = service.statements.copies.destination(stream, columns, None, settings.zone())?;
            for (value, column) in values.rows.iter().flat_map(|row| row.iter().zip(&to.columns)) {
                if let Some(open) =
                    parameter_number(value).and_then(|number| declared.get_mut(number.checked_sub(1)?))
                {
                    open.get_or_insert_with(|| rows::wire_type(&column.kind.data_type()));
                }
            }
        }
        if declared.iter().all(Option::is_some) {
            return Ok(declared.into_iter().flatten().collect());
        }
        let (query, runner, caller) = (self.clone(), service.clone(), settings.caller.clone());
        let inferring = async move {
            let inferred = query.describe(&runner, &caller, |query| query.parameters()).await?;
            let types = declared.into_iter().zip(1..).map(|(declared, number)| {
                let inferred = inferred.as_ref().and_then(|types| parameters::inferred(types.get(&number)?));
                declared.or(inferred).or_else(|| query.arrays.get(&number).cloned()).unwrap_or(Type::TEXT)
            });
            Ok(types.collect())
        };
        service.host.on_query_runtime(inferring).await
    }

    /// The columns of the result, for parameters of the types of `values`. No event is read.
    pub(super) async fn schema(
        self: &Arc<Self>,
        service: &Arc<Service>,
        settings: &Settings,
        values: Vec<ScalarValue>,
    ) -> Reply<SchemaRef> {
        self.check_setting(settings)?;
        let (query, runner, settings) = (self.clone(), service.clone(), settings.clone());
        let describing = async move {
            match query
                .describe(&runner, &settings.caller, |query| query.columns(&values, settings.zone()))
                .await?
            {
                Some(columns) => Ok(columns),
                None => Ok(query.rows(&runner, &settings, values).await?.schema()),
            }
        };
        Ok(service.host.on_query_runtime(describing).await?)
    }

    /// Starts the query on the newest snapshot, and returns once its columns are known.
    pub(super) async fn start(
        self: &Arc<Self>,
        service: &Arc<Service>,
        settings: &Settings,
        values: Vec<ScalarValue>,
        formats: Formats,
    ) -> Reply<Running> {
        self.check_setting(settings)?;
        let (query, runner, settings) = (self.clone(), service.clone(), settings.clone());
        let (zone, first_formats, (begin, begun)) = (settings.zone(), formats.clone(), oneshot::channel());
        let (sender, mut batches) = mpsc::channel(1);
        let working =
            service.host.run_statement(Transport::Postgres, &settings.caller.clone(), async move {
                let mut rows = query.rows(&runner, &settings, values).await?;
                let columns = Arc::new(Columns::new(&rows.schema(), &formats)?);
                begin
                    .send((columns.clone(), RecordBatch::new_empty(rows.schema())))
                    .map_err(|_| stopping())?;
                while let Some(batch) = rows.try_next().await? {
                    // A client that stops reading must not hold the query's files and memory for ever.
                    let limit = runner.host.options.query_timeout;
                    let encoded = columns.encode(&batch, zone)?;
                    sender.send_timeout((batch, encoded), limit).await.map_err(|_| {
                        Error::unavailable(format!(
                            "no rows were fetched for {limit:?}, so the query was ended"
                        ))
                    })?;
                }
                Ok(None)
            })?;
        let Ok((columns, batch)) = begun.await else {
            return Err(working.await.err().unwrap_or_else(stopping).into());
        };
        let batches = stream::poll_fn(move |context| batches.poll_recv(context)).map(Ok);
        let batches =
            batches.chain(stream::once(working).try_filter_map(async |nothing| Ok(nothing))).fuse().boxed();
        Ok(Running {
            columns,
            formats: first_formats.clone(),
            first_formats,
            zone,
            batch,
            unsent: Vec::new().into_iter(),
            batches,
        })
    }

    /// Gives an unknown setting its own error code, which the query runtime could not carry.
    fn check_setting(&self, settings: &Settings) -> Reply {
        match &self.source {
            Source::Settings(Some(name)) => settings.get(name).map(drop),
            _ => Ok(()),
        }
    }

    /// Asks about a query on data, once the views that it reads have recovered. `None` for any other statement.
    async fn describe<T>(
        &self,
        service: &Service,
        caller: &Caller,
        ask: impl Fn(Description) -> Result<T>,
    ) -> Result<Option<T>> {
        let (Source::Data(_, statement), host) = (&self.source, &service.host) else { return Ok(None) };
        let describe = |snapshot| {
            let description =
                Description::of(host.environment().clone(), snapshot, statement, caller.claims());
            std::future::ready(description.map(&ask).transpose())
        };
        host.once_recovered(host.snapshot()?, describe).await
    }

    async fn rows(
        &self,
        service: &Arc<Service>,
        settings: &Settings,
        params: Vec<ScalarValue>,
    ) -> Result<SendableRecordBatchStream> {
        match &self.source {
            Source::Data(sql, _) => {
                let request =
                    SqlRequest { params, zone: settings.zone(), ..SqlRequest::new(sql, Audience::Postgres) };
                Ok(service.statements.execute(request, settings.caller.clone()).await?.rows)
            }
            Source::Catalog(query) => {
                let started = Instant::now();
                let answering = catalog::answer(
                    query.clone(),
                    service.host.environment().clone(),
                    service.host.catalog()?,
                    settings,
                    &params,
                );
                Ok(service
                    .queries
                    .rows_within_timeout(service.queries.within_timeout(answering).await?, started))
            }
            Source::Settings(name) => {
                let batch = show(settings, name.as_deref())?;
                Ok(Box::pin(RecordBatchStreamAdapter::new(batch.schema(), stream::iter([Ok(batch)]))))
            }
        }
    }
}

/// The protocol counts parameters in 16 bits. A higher number is left to fail in the planner.
pub(super) fn parameter_number(expr: &Expr) -> Option<usize> {
    let Expr::Value(value) = expr else { return None };
    let Value::Placeholder(name) = &value.value else { return None };
    name.strip_prefix('$')?.parse::<u16>().ok().map(usize::from)
}

/// No type is inferred in a query on the catalog, where drivers write `$1::oid[]`.
fn array_parameter(expr: &Expr) -> Option<(usize, Type)> {
    match expr {
        Expr::Cast { expr, data_type, .. } if data_type.to_string().eq_ignore_ascii_case("oid[]") => {
            Some((parameter_number(expr)?, Type::OID_ARRAY))
        }
        _ => Some((parameter_number(expr)?, Type::TEXT_ARRAY)),
    }
}

fn show(settings: &Settings, name: Option<&str>) -> Result<RecordBatch> {
    let column = |texts: Vec<&str>| Arc::new(StringArray::from(texts)) as ArrayRef;
    let shown = settings.all().filter(|(known, _)| name.is_none_or(|name| known.eq_ignore_ascii_case(name)));
    let (names, values): (Vec<_>, Vec<_>) = shown.unzip();
    Ok(match names[..] {
        [name] => RecordBatch::try_from_iter([(name, column(values))])?,
        _ => RecordBatch::try_from_iter([("name", column(names)), ("setting", column(values))])?,
    })
}
