//! The `WHERE` of a query on one view, resolved apart from the rest, over the columns of the view's state:
//!
//! ```text
//! FROM users u WHERE u.id = 2 + 3 AND n + 1 > 9   ►   c0 = 5, add(c1, 1) > 9
//! ```

use std::collections::{BTreeMap, HashMap};

use datafusion::common::Column;
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{Expr, LogicalPlan, ident, lit};
use datafusion::sql::sqlparser::ast;

use super::Resolver;
use super::relation::{Relation, replace};
use super::scope::{Clause, Scope, Text};
use crate::Result;
use crate::catalog::Policy;
use crate::meaning::Context;

/// The rows of a `FROM` that only filters and projects one table.
pub struct Filterable {
    rows: Relation,
    /// The table's columns, by the names that they have in `rows`. Computed ones are left out.
    stored: HashMap<Column, Expr>,
}

impl Resolver<'_> {
    pub fn filterable(&self, context: &Context, from: &ast::TableWithJoins) -> Result<Option<Filterable>> {
        let (pinned, nothing) = (BTreeMap::new(), Relation::one_row());
        let text = Text::new(from, &pinned, 0);
        let rows = Scope::new(self, context, &text, &nothing).sources(std::slice::from_ref(from))?;
        Ok(stored_columns(&rows.plan).map(|stored| Filterable { rows, stored }))
    }

    /// The conjuncts of `condition`, and for a tenant those of the policies on `view`. One that reads a computed column is `None`.
    pub fn conjuncts(
        &self,
        context: &Context,
        (view, from): (&str, &Filterable),
        condition: Option<&ast::Expr>,
    ) -> Result<Vec<Option<Expr>>> {
        let mut tests = Vec::new();
        match (self.claims, self.catalog.policies_on(view)) {
            (None, _) => {}
            (Some(_), []) => return Err(Policy::refusal(view)),
            (Some(_), policies) => tests.push(self.any_of(context, policies, from.rows.clone())?),
        }
        if let Some(condition) = condition {
            let pinned = BTreeMap::new();
            let text = Text::new(condition, &pinned, 0);
            let clause = Clause { subqueries: false, ..Clause::row_wise("WHERE") };
            let scope = Scope::new(self, context, &text, &from.rows).at(clause);
            tests.push(scope.condition(condition, clause.name)?.expr);
        }
        let over_table = |mut test: Expr| {
            let mut is_stored = true;
            replace(&mut test, |part| {
                let Expr::Column(column) = part else { return Ok(None) };
                is_stored &= from.stored.contains_key(column);
                Ok(from.stored.get(column).cloned())
            })?;
            Ok(is_stored.then_some(test))
        };
        tests
            .into_iter()
            .flat_map(split_conjunction_owned)
            .filter(|test| *test != lit(true))
            .map(over_table)
            .collect()
    }
}

fn stored_columns(plan: &LogicalPlan) -> Option<HashMap<Column, Expr>> {
    let columns = plan.schema().columns().into_iter();
    match plan {
        LogicalPlan::TableScan(_) => {
            Some(columns.map(|column| (column.clone(), ident(column.name))).collect())
        }
        LogicalPlan::Filter(filter) => stored_columns(&filter.input),
        LogicalPlan::Projection(projection) => {
            let below = stored_columns(&projection.input)?;
            let picked = |(column, expr): (Column, &Expr)| {
                Some((column, below.get(expr.clone().unalias().try_as_col()?)?.clone()))
            };
            Some(columns.zip(&projection.expr).filter_map(picked).collect())
        }
        _ => None,
    }
}
