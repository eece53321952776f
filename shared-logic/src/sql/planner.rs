//! Resolves a query's names against the catalog.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, SchemaRef};
use datafusion::catalog::TableFunctionArgs;
use datafusion::common::{DFSchema, ScalarValue, TableReference};
use datafusion::config::ConfigOptions;
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::{ViewTable, provider_as_source};
use datafusion::error::Result as DfResult;
use datafusion::logical_expr::planner::{ContextProvider, ExprPlanner, TypePlanner};
use datafusion::logical_expr::{
    AggregateUDF, Expr, HigherOrderUDF, LogicalPlan, ScalarUDF, TableSource, WindowUDF,
};
use datafusion::sql::planner::{PlannerContext, SqlToRel};
use datafusion::sql::sqlparser::ast;

use super::{Source, Table, hidden, order, session, simplify, templates};
use crate::catalog::{Catalog, Stream, StreamId, View, rejects, timestamp_type};
use crate::{Error, Place, Result, statement};

/// Views may stand on views this deep.
const MAX_VIEW_DEPTH: usize = 32;

/// Gives the plan that reads a materialized view's state.
type Served<'a> = &'a dyn Fn(&View) -> Result<LogicalPlan>;

pub struct Planner<'a> {
    catalog: &'a Catalog,
    served: Option<Served<'a>>,
}

/// A view's plan, with the streams and views that its own text names.
pub(crate) struct Planned {
    pub plan: LogicalPlan,
    pub streams: BTreeMap<StreamId, usize>,
    pub views: BTreeSet<String>,
}

impl<'a> Planner<'a> {
    /// A planner that replaces every view by its definition, so that plans read only streams.
    pub fn inlining(catalog: &'a Catalog) -> Self {
        Self { catalog, served: None }
    }

    /// A planner that reads materialized views from their state.
    pub fn serving(catalog: &'a Catalog, served: Served<'a>) -> Self {
        Self { catalog, served: Some(served) }
    }

    pub fn query(&self, query: ast::Query) -> Result<LogicalPlan> {
        order::break_ties(self.plan(query, &BTreeMap::new(), 0)?.plan)
    }

    pub fn view(&self, view: &View) -> Result<LogicalPlan> {
        Ok(self.definition(&view.query, &view.streams)?.plan)
    }

    /// Plans a definition, showing it only the first `pinned` columns of each stream.
    pub(crate) fn definition(&self, query: &str, pinned: &BTreeMap<StreamId, usize>) -> Result<Planned> {
        let planned = self.plan(statement::parse_query(query)?, pinned, 0)?;
        Ok(Planned { plan: order::break_ties(planned.plan)?, ..planned })
    }

    pub fn expression(&self, expr: ast::Expr, schema: &DFSchema) -> Result<Expr> {
        let pinned = BTreeMap::new();
        let scope = Scope::new(self, Vec::new(), &pinned, 0);
        Ok(SqlToRel::new(&scope).sql_to_expr(expr, schema, &mut PlannerContext::new())?)
    }

    fn plan(
        &self,
        mut query: ast::Query,
        pinned: &BTreeMap<StreamId, usize>,
        depth: usize,
    ) -> Result<Planned> {
        if depth > MAX_VIEW_DEPTH {
            return Err(Error::invalid(format!("views may stand on views at most {MAX_VIEW_DEPTH} deep")));
        }
        templates::translate(&mut query);
        let scope = Scope::new(self, hidden::reveal(&mut query, self.catalog)?, pinned, depth);
        let plan = SqlToRel::new(&scope).sql_statement_to_plan(ast::Statement::Query(Box::new(query)));
        let plan = plan.map_err(|error| {
            // The outermost span is in this query's text, even where a view that it names is at fault.
            let start = error.diagnostic().and_then(|diagnostic| diagnostic.span).map(|span| span.start);
            Error::from(error).at(start.map(|start| Place { line: start.line, column: start.column }))
        })?;
        Ok(Planned { plan, streams: scope.streams.take(), views: scope.views.take() })
    }
}

/// What the text of one query can see.
struct Scope<'a> {
    planner: &'a Planner<'a>,
    hidden: Vec<&'static str>,
    pinned: &'a BTreeMap<StreamId, usize>,
    depth: usize,
    streams: RefCell<BTreeMap<StreamId, usize>>,
    views: RefCell<BTreeSet<String>>,
}

impl<'a> Scope<'a> {
    fn new(
        planner: &'a Planner<'a>,
        hidden: Vec<&'static str>,
        pinned: &'a BTreeMap<StreamId, usize>,
        depth: usize,
    ) -> Self {
        Self { planner, hidden, pinned, depth, streams: RefCell::default(), views: RefCell::default() }
    }

    fn stream(&self, stream: &Arc<Stream>) -> Source {
        let mut stream = stream.clone();
        if let Some(&columns) = self.pinned.get(&stream.id).filter(|&&n| n < stream.columns.len()) {
            Arc::make_mut(&mut stream).columns.truncate(columns);
        }
        self.streams.borrow_mut().insert(stream.id, stream.columns.len());
        Source::stream(stream, &self.hidden)
    }

    fn view(&self, view: &View) -> Result<LogicalPlan> {
        self.views.borrow_mut().insert(view.name.clone());
        match self.planner.served {
            Some(served) if view.mode.is_some() => served(view),
            _ => Ok(self
                .planner
                .plan(statement::parse_query(&view.query)?, &view.streams, self.depth + 1)?
                .plan),
        }
    }

    fn history(&self, args: &[Expr]) -> Result<Source> {
        let [Expr::Literal(ScalarValue::Utf8(Some(name)), _)] = args else {
            return Err(Error::invalid("history takes the name of a stream, as in history('orders')"));
        };
        let streams = &self.planner.catalog.streams;
        let stream = streams.get(name).or_else(|| streams.get(&name.to_lowercase()));
        let mut source =
            self.stream(stream.ok_or_else(|| Error::invalid(format!("there is no stream {name:?}")))?);
        if let Table::Current(stream) = source.table {
            source.table = Table::Events(stream);
        }
        Ok(source)
    }
}

impl ContextProvider for Scope<'_> {
    fn get_table_source(&self, name: TableReference) -> DfResult<Arc<dyn TableSource>> {
        let catalog = self.planner.catalog;
        match (name.schema(), name.table()) {
            (Some("system"), "rejects") => return Ok(Arc::new(self.stream(rejects()))),
            (None | Some("public"), table) => {
                if let Some(stream) = catalog.streams.get(table) {
                    return Ok(Arc::new(self.stream(stream)));
                }
                if let Some(view) = catalog.views.get(table) {
                    return Ok(provider_as_source(Arc::new(ViewTable::new(self.view(view)?, None))));
                }
            }
            _ => {}
        }
        let message = format!("there is no stream or view \"{name}\"; see SHOW STREAMS and SHOW VIEWS");
        Err(Error::invalid(message).into())
    }

    fn get_table_function_source(&self, name: &str, args: Vec<Expr>) -> DfResult<Arc<dyn TableSource>> {
        if name.eq_ignore_ascii_case("history") {
            return Ok(Arc::new(self.history(&args)?));
        }
        let function = session().table_functions().get(&name.to_lowercase());
        let function =
            function.ok_or_else(|| Error::invalid(format!("there is no table function {name}()")))?;
        let args =
            args.iter().map(|arg| simplify(arg, &Arc::new(DFSchema::empty()))).collect::<Result<Vec<_>>>()?;
        Ok(provider_as_source(
            function.create_table_provider_with_args(TableFunctionArgs::new(&args, session()))?,
        ))
    }

    fn create_cte_work_table(&self, name: &str, schema: SchemaRef) -> DfResult<Arc<dyn TableSource>> {
        Ok(provider_as_source(Arc::new(CteWorkTable::new(name, schema))))
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        session().expr_planners()
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        Some(Arc::new(StoredTypes))
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        session().scalar_functions().get(name).cloned()
    }

    fn get_higher_order_meta(&self, name: &str) -> Option<Arc<HigherOrderUDF>> {
        session().higher_order_functions().get(name).cloned()
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        session().aggregate_functions().get(name).cloned()
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        session().window_functions().get(name).cloned()
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        session().config_options()
    }

    fn udf_names(&self) -> Vec<String> {
        session().scalar_functions().keys().cloned().collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        session().higher_order_functions().keys().cloned().collect()
    }

    fn udaf_names(&self) -> Vec<String> {
        session().aggregate_functions().keys().cloned().collect()
    }

    fn udwf_names(&self) -> Vec<String> {
        session().window_functions().keys().cloned().collect()
    }
}

/// Makes type names mean in a query what they mean in `CREATE STREAM`.
#[derive(Debug)]
struct StoredTypes;

impl TypePlanner for StoredTypes {
    fn plan_type_field(&self, sql_type: &ast::DataType) -> DfResult<Option<FieldRef>> {
        let data_type = match sql_type {
            ast::DataType::Timestamp(None, _) | ast::DataType::Datetime(None) => timestamp_type(),
            ast::DataType::JSON | ast::DataType::JSONB => DataType::Utf8,
            _ => return Ok(None),
        };
        Ok(Some(Arc::new(Field::new("", data_type, true))))
    }
}
