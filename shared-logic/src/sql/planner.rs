//! Planning a query or a view against a catalog.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::sql::sqlparser::ast;

use super::Shape;
use crate::catalog::{Catalog, Claims, Function, Mode, StreamId, View};
use crate::meaning::query::{Mentions, Resolver};
use crate::meaning::{
    Audience, Context, Filterable, Output, Parameters, Presenter, Resolved, Served, Zone, compile,
};
use crate::{Environment, Result, statement};

#[derive(Clone, Copy)]
pub struct Planner<'a> {
    environment: &'a Environment,
    catalog: &'a Catalog,
    served: Option<Served<'a>>,
    reads_whole_views: bool,
    claims: Option<&'a Claims>,
}

/// A view's query.
pub(crate) struct Definition {
    pub resolved: Resolved,
    pub mentions: Mentions,
    /// A function in it whose value depends on when it is computed.
    pub unstable: Option<String>,
    /// The registered functions that it calls, with their versions.
    pub versions: BTreeMap<String, String>,
}

impl<'a> Planner<'a> {
    /// A planner that replaces every view by its definition, so that plans read only streams.
    pub fn inlining(environment: &'a Environment, catalog: &'a Catalog) -> Self {
        Self { environment, catalog, served: None, reads_whole_views: false, claims: None }
    }

    /// A planner that reads materialized views from their state.
    pub fn serving(environment: &'a Environment, catalog: &'a Catalog, served: Served<'a>) -> Self {
        Self { environment, catalog, served: Some(served), reads_whole_views: false, claims: None }
    }

    /// With claims, its queries read only what policies let a token with those see.
    pub fn for_tenant(self, claims: Option<&'a Claims>) -> Self {
        Self { claims, ..self }
    }

    fn resolver<'r>(&self, parameters: Parameters<'r>) -> Resolver<'r>
    where
        'a: 'r,
    {
        let mut resolver =
            Resolver::new(Some(self.environment.callable()), self.catalog, self.served, parameters);
        resolver.reads_whole_views.set(self.reads_whole_views);
        resolver.claims = self.claims;
        resolver
    }

    /// For the plan of `view` that is compiled into operators.
    pub(crate) fn compiling(self, view: &View) -> Self {
        Self { reads_whole_views: view.reads_whole_views && view.mode != Some(Mode::Batch), ..self }
    }

    /// Plans a query in a session's time zone.
    pub fn query(&self, query: &ast::Query, parameters: Parameters, zone: Zone) -> Result<Resolved> {
        Ok(self.resolver(parameters).query(&Context::new(zone), query, &BTreeMap::new())?.0)
    }

    /// Plans a shape, with the rows that its condition is to filter. `None` if the plan holds only for this moment, or
    /// if the view does more than filter and project one part.
    pub fn shape(&self, shape: &Shape, zone: Zone) -> Result<Option<(Resolved, Filterable)>> {
        let Some(from) = shape.select().and_then(|select| select.from.first()) else { return Ok(None) };
        let context = Context::new(zone);
        let Some(rows) = self.resolver(Parameters::Refused).filterable(&context, from)? else {
            return Ok(None);
        };
        let (resolved, _) =
            self.resolver(Parameters::Refused).query(&context, shape.query(), &BTreeMap::new())?;
        Ok(context.unstable.take().is_none().then_some((resolved, rows)))
    }

    /// What the rows of a shape must meet, by its condition and by any policies, over the columns of their part. A test
    /// that reads a computed column is `None`.
    pub fn conjuncts(
        &self,
        shape: &Shape,
        rows: &Filterable,
        parameters: Parameters,
        zone: Zone,
    ) -> Result<Vec<Option<Expr>>> {
        self.resolver(parameters).conjuncts(&Context::new(zone), (&shape.view.name, rows), shape.condition())
    }

    /// The type that each parameter's place calls for, by its number.
    pub fn parameter_types(&self, query: &ast::Query) -> Result<BTreeMap<usize, DataType>> {
        let context = Context::new(Zone::UTC);
        self.resolver(Parameters::Open).query(&context, query, &BTreeMap::new())?;
        Ok(context.parameters.take())
    }

    /// Checks a function in SQL, and returns the others that it names.
    pub(crate) fn function(&self, function: &Function) -> Result<BTreeSet<String>> {
        self.resolver(Parameters::Refused).function(&Context::new(Zone::UTC), function)
    }

    pub(crate) fn check_policies(&self, on: &str) -> Result<()> {
        let (query, claims) = (statement::parse_query(&format!("SELECT * FROM \"{on}\""))?, Claims::new());
        Planner { claims: Some(&claims), ..*self }.query(&query, Parameters::Refused, Zone::UTC).map(drop)
    }

    /// The tenant's test of the rows of `view`, which has these columns, as JSON shows them.
    pub fn policy_test(&self, view: &View, columns: &[Output]) -> Result<Arc<dyn PhysicalExpr>> {
        let (shown, context) =
            (Presenter::new(columns, Audience::Text, Zone::UTC)?.schema, Context::new(Zone::UTC));
        let test =
            self.resolver(Parameters::Refused).policy_test(&context, &view.policies, columns, &shown)?;
        compile(&test, &DFSchema::try_from(shown)?)
    }

    pub fn view(&self, view: &View) -> Result<Resolved> {
        Ok(self.definition(&view.query, &view.streams)?.resolved)
    }

    /// Plans a definition in UTC, showing it only the first `pinned` columns of each stream.
    pub(crate) fn definition(&self, query: &str, pinned: &BTreeMap<StreamId, usize>) -> Result<Definition> {
        let (context, resolver) = (Context::new(Zone::UTC), self.resolver(Parameters::Refused));
        let (resolved, mentions) = resolver.query(&context, &statement::parse_query(query)?, pinned)?;
        Ok(Definition {
            resolved,
            mentions,
            unstable: context.unstable.take(),
            versions: resolver.versions.take(),
        })
    }
}
