//! Planning a query or a view against a catalog.

use std::collections::{BTreeMap, BTreeSet};

use arrow::datatypes::DataType;
use datafusion::sql::sqlparser::ast;

use crate::catalog::{Catalog, Function, Mode, StreamId, View};
use crate::meaning::query::{Mentions, Resolver};
use crate::meaning::{Context, Parameters, Resolved, Served, Zone};
use crate::{Environment, Result, statement};

#[derive(Clone, Copy)]
pub struct Planner<'a> {
    environment: &'a Environment,
    catalog: &'a Catalog,
    served: Option<Served<'a>>,
    reads_whole_views: bool,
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
        Self { environment, catalog, served: None, reads_whole_views: false }
    }

    /// A planner that reads materialized views from their state.
    pub fn serving(environment: &'a Environment, catalog: &'a Catalog, served: Served<'a>) -> Self {
        Self { environment, catalog, served: Some(served), reads_whole_views: false }
    }

    /// For the plan of `view` that is compiled into operators.
    pub(crate) fn compiling(self, view: &View) -> Self {
        Self { reads_whole_views: view.reads_whole_views && view.mode != Some(Mode::Batch), ..self }
    }

    /// Plans a query in a session's time zone.
    pub fn query(&self, query: &ast::Query, parameters: Parameters, zone: Zone) -> Result<Resolved> {
        Ok(Resolver::new(Some(self.environment.callable()), self.catalog, self.served, parameters)
            .query(&Context::new(zone), query, &BTreeMap::new())?
            .0)
    }

    /// The type that each parameter's place calls for, by its number.
    pub fn parameter_types(&self, query: &ast::Query) -> Result<BTreeMap<usize, DataType>> {
        let context = Context::new(Zone::UTC);
        Resolver::new(Some(self.environment.callable()), self.catalog, self.served, Parameters::Open).query(
            &context,
            query,
            &BTreeMap::new(),
        )?;
        Ok(context.parameters.take())
    }

    /// Checks a function in SQL, and returns the others that it names.
    pub(crate) fn function(&self, function: &Function) -> Result<BTreeSet<String>> {
        Resolver::new(Some(self.environment.callable()), self.catalog, None, Parameters::Refused)
            .function(&Context::new(Zone::UTC), function)
    }

    pub fn view(&self, view: &View) -> Result<Resolved> {
        Ok(self.definition(&view.query, &view.streams)?.resolved)
    }

    /// Plans a definition in UTC, showing it only the first `pinned` columns of each stream.
    pub(crate) fn definition(&self, query: &str, pinned: &BTreeMap<StreamId, usize>) -> Result<Definition> {
        let (context, resolver) = (
            Context::new(Zone::UTC),
            Resolver::new(Some(self.environment.callable()), self.catalog, self.served, Parameters::Refused),
        );
        resolver.reads_whole_views.set(self.reads_whole_views);
        let (resolved, mentions) = resolver.query(&context, &statement::parse_query(query)?, pinned)?;
        Ok(Definition {
            resolved,
            mentions,
            unstable: context.unstable.take(),
            versions: resolver.versions.take(),
        })
    }
}
