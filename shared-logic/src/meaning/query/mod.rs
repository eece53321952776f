//! From a query's syntax to a typed plan, by Postgres's rules for names and types.
//!
//! Every column that is made gets a name of its own, such as `sum#3`, so a plan needs no aliases and no scopes:
//!
//! ```text
//! SELECT k, sum(v) FROM s GROUP BY k
//!
//! Projection: k#1 AS k, sum#2 AS sum(s.v)
//!   Aggregate: groupBy=[s.k AS k#1], aggr=[sum(s.v) AS sum#2]
//!     TableScan: s
//! ```
//!
//! Subqueries, `DISTINCT`, `INTERSECT` and `EXCEPT` leave here as joins and groups.

mod as_of;
mod conditions;
mod constructs;
mod decorrelate;
mod defined;
mod functions;
mod grouping;
mod joins;
mod names;
mod policies;
mod predicates;
mod relation;
mod rows;
mod scope;
mod select;
mod sets;
mod sorting;
mod subqueries;
mod tables;
mod values;
mod windows;
mod with;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, HashSet};

use arrow::datatypes::SchemaRef;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{EmptyRelation, LogicalPlan, ident};
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::tokenizer::Location;

pub use self::conditions::Filterable;
pub(crate) use self::names::{folded, parts};
pub(crate) use self::policies::claimed;
use self::relation::{Named, Relation, project};
use self::scope::{Scope, Text};
use super::casts::adopt;
use super::{Context, Output, Type, Typed};
use crate::Result;
use crate::catalog::{Catalog, Claims, Stream, StreamId, View};
use crate::meaning::functions::{Function, Functions};

/// A query's plan, and what is known of its rows.
#[derive(Clone, Debug)]
pub struct Resolved {
    pub plan: LogicalPlan,
    pub columns: Vec<Output>,
    /// Whether its rows have the order in which their events arrived.
    pub keeps_arrival: bool,
}

/// What the text of a query names.
#[derive(Debug, Default)]
pub(crate) struct Mentions {
    /// With how many columns each has.
    pub streams: BTreeMap<StreamId, usize>,
    pub views: BTreeSet<String>,
    pub functions: BTreeSet<String>,
    /// Where it names a stream or a view, and not a `WITH` query of the same name.
    pub places: BTreeSet<Location>,
}

/// Gives the plan that reads a materialized view's state.
pub type Served<'a> = &'a dyn Fn(&View) -> Result<Resolved>;

#[derive(Clone, Copy, Debug)]
pub enum Parameters<'a> {
    /// A definition has none.
    Refused,
    /// They have no values yet, and their places give them types.
    Open,
    Given(&'a [ScalarValue]),
}

/// What a query may call besides the built-in scalars and aggregates.
#[derive(Clone, Copy)]
pub(crate) struct Callable<'a> {
    pub registered: &'a Functions,
    /// It has the functions that give rows.
    pub session: &'a SessionState,
}

pub(crate) struct Resolver<'a> {
    /// An expression over one event has none.
    callable: Option<Callable<'a>>,
    catalog: &'a Catalog,
    served: Option<Served<'a>>,
    parameters: Parameters<'a>,
    /// Whether rows carry their order of arrival. Few queries need it, so they are resolved again once one asks.
    carries_arrival: Cell<bool>,
    wants_arrival: Cell<bool>,
    names_made: Cell<usize>,
    scanned: RefCell<HashSet<String>>,
    subqueries: RefCell<Vec<subqueries::Subquery>>,
    /// The registered functions that were called, with their versions.
    pub versions: RefCell<BTreeMap<String, String>>,
    /// See [`View::reads_whole_views`].
    pub reads_whole_views: Cell<bool>,
    /// If set, [policies] apply.
    pub claims: Option<&'a Claims>,
    /// No policy applies there.
    is_below_state: Cell<bool>,
}

impl<'a> Resolver<'a> {
    pub fn new(
        callable: Option<Callable<'a>>,
        catalog: &'a Catalog,
        served: Option<Served<'a>>,
        parameters: Parameters<'a>,
    ) -> Self {
        let (carries_arrival, wants_arrival, names_made, scanned, subqueries, versions) = Default::default();
        Self {
            callable,
            catalog,
            served,
            parameters,
            carries_arrival,
            wants_arrival,
            names_made,
            scanned,
            subqueries,
            versions,
            reads_whole_views: Cell::new(false),
            claims: None,
            is_below_state: Cell::new(false),
        }
    }

    /// Shows the query only the first `pinned` columns of each stream.
    pub fn query(
        &self,
        context: &Context,
        query: &ast::Query,
        pinned: &BTreeMap<StreamId, usize>,
    ) -> Result<(Resolved, Mentions)> {
        let (text, nothing) = (Text::new(query, pinned, 0), Relation::one_row());
        let scope = Scope::new(self, context, &text, &nothing);
        let mut rows = scope.query(query)?;
        if self.wants_arrival.get() {
            self.carries_arrival.set(true);
            self.scanned.take();
            rows = scope.query(query)?;
        }
        let rows = scope.sorted(scope.settle(rows)?)?;
        let mut taken = HashSet::new();
        let exprs = rows.columns.iter().map(|column| {
            let is_first = taken.insert(&column.label);
            column.value.expr.clone().alias(if is_first {
                column.label.clone()
            } else {
                self.fresh(&column.label)
            })
        });
        let mut plan = project(rows.plan, exprs)?;
        if self.claims.is_some() {
            plan = policies::without_idle_barriers(plan)?;
        }
        let output = |Named { name, label, value, .. }| Output { name, label, kind: value.kind };
        let columns = rows.columns.into_iter().map(output).collect();
        Ok((Resolved { plan, columns, keeps_arrival: rows.order.is_complete }, text.mentions.take()))
    }

    /// An expression over the columns of one event.
    pub fn expression(
        &self,
        context: &Context,
        expr: &ast::Expr,
        stream: &Stream,
        schema: &SchemaRef,
    ) -> Result<Typed> {
        let columns = schema.fields().iter().map(|field| {
            Named::new(field.name(), adopt(Typed::new(ident(field.name()), Type::of(stream, field))))
        });
        let schema = DFSchema::try_from(schema.clone())?.into();
        let plan = LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: true, schema });
        let (event, pinned) = (Relation::new(plan, columns.collect()), BTreeMap::new());
        let text = Text::new(expr, &pinned, 0);
        Scope::new(self, context, &text, &event).of_one_event().value(expr)
    }

    fn registered(&self, name: &str) -> Option<&'a Function> {
        let registered = self.callable?.registered.get(name)?;
        self.versions.borrow_mut().insert(name.into(), registered.version.clone());
        Some(&registered.function)
    }

    /// A name that no other column of the plan has.
    fn fresh(&self, hint: &str) -> String {
        self.names_made.set(self.names_made.get() + 1);
        let hint: String = hint.chars().take_while(|c| c.is_alphanumeric() || *c == '_').take(30).collect();
        format!("{hint}#{}", self.names_made.get())
    }
}
