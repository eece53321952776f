//! `WITH`, and `WITH RECURSIVE`.

use std::cell::Cell;
use std::sync::Arc;

use datafusion::catalog::cte_worktable::CteWorkTable;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, RecursiveQuery};
use datafusion::sql::sqlparser::ast::{self, SetExpr, SetOperator, SetQuantifier};
use itertools::Itertools;

use super::folded;
use super::relation::Relation;
use super::scope::Scope;
use super::sets::schema_of;
use super::tables::named;
use crate::Result;
use crate::meaning::types::Class;
use crate::meaning::{Type, refuse};

struct Definition {
    name: String,
    rows: Relation,
    uses: Cell<usize>,
}

/// The queries of one `WITH`, and of those around it.
pub(super) struct Definitions<'a> {
    own: &'a [Definition],
    outer: Option<&'a Definitions<'a>>,
}

impl Scope<'_> {
    pub fn with_definitions<T>(
        &self,
        with: Option<&ast::With>,
        body: impl FnOnce(&Scope) -> Result<T>,
    ) -> Result<T> {
        let mut own = Vec::<Definition>::new();
        for query in with.iter().flat_map(|with| &with.cte_tables) {
            let name = folded(&query.alias.name);
            if own.iter().any(|known| known.name == name) {
                refuse!("WITH defines \"{name}\" twice");
            }
            let rows = self.seeing(&own, |scope| match with.is_some_and(|with| with.recursive) {
                true => scope.recursive(&name, query),
                false => scope.query(&query.query),
            })?;
            own.push(Definition {
                name,
                rows: named(self.close(rows)?, None, Some(&query.alias))?,
                uses: Cell::new(0),
            });
        }
        self.seeing(&own, body)
    }

    fn seeing<T>(&self, own: &[Definition], body: impl FnOnce(&Scope) -> Result<T>) -> Result<T> {
        body(&Scope { with: Some(&Definitions { own, outer: self.with }), ..*self })
    }

    /// The rows of the `WITH` query of this name, if there is one.
    pub fn defined(&self, name: &str) -> Result<Option<Relation>> {
        let mut known = std::iter::successors(self.with, |with| with.outer).flat_map(|with| with.own);
        let Some(definition) = known.find(|known| known.name == name) else { return Ok(None) };
        definition.uses.set(definition.uses.get() + 1);
        let mut rows = definition.rows.clone();
        if definition.uses.get() > 1 {
            rows.plan = self.repeatable(rows.plan)?;
        }
        self.copy(rows).map(Some)
    }

    fn recursive(&self, name: &str, definition: &ast::Cte) -> Result<Relation> {
        let query = &*definition.query;
        let SetExpr::SetOperation { left, op: SetOperator::Union, set_quantifier, right } = &*query.body
        else {
            return self.query(query);
        };
        let found = self.with_definitions(query.with.as_ref(), |scope| {
            let start = named(scope.body(left)?, None, Some(&definition.alias))?;
            scope.iterated(name, scope.settle(start)?, right, *set_quantifier != SetQuantifier::All)
        })?;
        match found {
            Some(_) if query.order_by.is_some() || query.limit_clause.is_some() || query.fetch.is_some() => {
                refuse!("the recursive query \"{name}\" cannot have ORDER BY or LIMIT")
            }
            Some(rows) => Ok(rows),
            None => self.query(query),
        }
    }

    /// Repeats `step` on its own rows, unless it does not read them.
    fn iterated(
        &self,
        name: &str,
        start: Relation,
        step: &SetExpr,
        is_distinct: bool,
    ) -> Result<Option<Relation>> {
        let mut kinds = start.columns.iter().map(|column| column.value.kind.clone()).collect_vec();
        // A step may need wider types than the start has, and is then resolved again with those.
        loop {
            let (table, columns) = (self.resolver.fresh(name), self.shaped(&start.columns, kinds.clone()));
            let source =
                provider_as_source(Arc::new(CteWorkTable::new(&table, schema_of(&columns)?.inner().clone())));
            let mut last = Relation::new(
                LogicalPlanBuilder::scan(datafusion::common::TableReference::bare(&*table), source, None)?
                    .build()?,
                columns.clone(),
            );
            for (column, scanned) in last.columns.iter_mut().zip(last.plan.schema().columns()) {
                column.value.expr = Expr::Column(scanned);
            }
            let own = [Definition { name: name.into(), rows: last, uses: Cell::new(0) }];
            let next = self.seeing(&own, |scope| scope.body(step))?;
            match own[0].uses.get() {
                0 => return Ok(None),
                1 => {}
                _ => refuse!("the recursive query \"{name}\" may read itself only once"),
            }
            let common = self.common_types(&[own[0].rows.values(), next.values()], "UNION")?;
            let widened = common.into_iter().zip(&kinds).map(|(common, kind)| match common.class() {
                Class::Numeric if common.data != kind.data => Type::NUMERIC,
                _ if common.data == kind.data => kind.clone(),
                _ => common,
            });
            let widened = widened.collect_vec();
            if widened != kinds {
                self.context.spend(1000)?;
                kinds = widened;
                continue;
            }
            let (start, next) = (self.fitted(start, &columns)?, self.fitted(next, &columns)?);
            let plan = LogicalPlan::RecursiveQuery(RecursiveQuery::try_new(
                table,
                Arc::new(start),
                Arc::new(next),
                is_distinct,
            )?);
            return Ok(Some(Relation::new(plan, columns)));
        }
    }
}
