//! A whole query: its body, then `ORDER BY`, `LIMIT` and the pipe operators.

use std::sync::Arc;

use datafusion::logical_expr::{Expr, Limit, LogicalPlan, lit};
use datafusion::sql::sqlparser::ast::{self, Expr as Sql, PipeOperator, SelectItem, SetExpr, SetOperator};

use super::relation::{Relation, filter, sort};
use super::scope::{Clause, Scope};
use super::select::{Selection, star};
use super::values::unsupported;
use crate::Result;
use crate::meaning::casts::cast;
use crate::meaning::kernel::evaluate;
use crate::meaning::{Type, Typed, refuse};

impl Scope<'_> {
    #[recursive::recursive]
    pub fn query(&self, query: &ast::Query) -> Result<Relation> {
        if !query.locks.is_empty()
            || query.for_clause.is_some()
            || query.settings.is_some()
            || query.format_clause.is_some()
        {
            refuse!("a query cannot end with FOR, SETTINGS or FORMAT");
        }
        self.with_definitions(query.with.as_ref(), |scope| {
            let rows = match (&*query.body, &query.order_by) {
                (SetExpr::Select(select), order_by) => scope.select(select, order_by.as_ref())?,
                (body, None) => scope.body(body)?,
                (body, Some(order_by)) => scope.ordered(scope.body(body)?, order_by)?,
            };
            query
                .pipe_operators
                .iter()
                .try_fold(scope.limited(rows, query)?, |rows, step| scope.piped(rows, step))
        })
    }

    fn ordered(&self, rows: Relation, order_by: &ast::OrderBy) -> Result<Relation> {
        self.selected(
            self.close(rows)?,
            &Selection { items: &[star()], order_by: Some(order_by), ..Selection::default() },
        )
    }

    /// Puts the rows in the order that was asked for, here or in a subquery that they come from.
    pub fn sorted(&self, rows: Relation) -> Result<Relation> {
        if rows.order.asked == 0 {
            return Ok(rows);
        }
        let rows = self.close(rows)?;
        Ok(Relation { plan: sort(rows.plan, rows.order.keys[..rows.order.asked].to_vec()), ..rows })
    }

    /// A constant number of rows, or none for NULL.
    pub fn count(&self, expr: &Sql, clause: &'static str) -> Result<Option<i64>> {
        let count = cast(self.context, self.at(Clause::row_wise(clause)).value(expr)?, &Type::BIGINT)?;
        if count.expr.any_column_refs()
            || count.expr.contains_outer()
            || super::relation::has(&count.expr, super::subqueries::is_marker)
        {
            refuse!("the number of rows in {clause} must be a constant");
        }
        match Typed::literal(evaluate(&count.expr)?).constant_integer() {
            Some(..0) => refuse!("the number of rows in {clause} must not be negative"),
            count => Ok(count),
        }
    }

    fn limited(&self, rows: Relation, query: &ast::Query) -> Result<Relation> {
        let (limit, offset) = match &query.limit_clause {
            None => (None, None),
            Some(ast::LimitClause::OffsetCommaLimit { offset, limit }) => (Some(limit), Some(offset)),
            Some(ast::LimitClause::LimitOffset { limit, offset, limit_by }) if limit_by.is_empty() => {
                (limit.as_ref(), offset.as_ref().map(|offset| &offset.value))
            }
            Some(other) => return Err(unsupported(other)),
        };
        let Some(fetch) = &query.fetch else { return self.slice(rows, limit, offset) };
        if fetch.percent || limit.is_some() {
            refuse!("FETCH takes a number of rows, and no LIMIT beside it");
        }
        let one = Sql::value(ast::Value::Number("1".into(), false));
        let limit = fetch.quantity.as_ref().unwrap_or(&one);
        if !fetch.with_ties {
            return self.slice(rows, Some(limit), offset);
        }
        let (Some(limit), Some(_)) = (self.count(limit, "FETCH")?, &query.order_by) else {
            refuse!("WITH TIES needs ORDER BY and a number of rows");
        };
        let skipped = offset.map(|offset| self.count(offset, "OFFSET")).transpose()?.flatten().unwrap_or(0);
        let mut rows = self.close(rows)?;
        let rank = self.number_rows(
            &mut rows.plan,
            "rank",
            Vec::new(),
            rows.order.keys[..rows.order.asked].to_vec(),
        )?;
        let last = if limit == 0 { 0 } else { limit as u64 + skipped as u64 };
        rows.plan = filter(rows.plan, rank.lt_eq(lit(last)))?;
        self.slice(rows, None, offset)
    }

    fn slice(&self, rows: Relation, limit: Option<&Sql>, offset: Option<&Sql>) -> Result<Relation> {
        let count = |expr: Option<&Sql>, clause| {
            Ok::<_, crate::Error>(expr.map(|expr| self.count(expr, clause)).transpose()?.flatten())
        };
        let (fetch, skip) = (count(limit, "LIMIT")?, count(offset, "OFFSET")?.filter(|skip| *skip > 0));
        if fetch.is_none() && skip.is_none() {
            return Ok(rows);
        }
        let rows = self.sorted(rows)?;
        Ok(Relation { plan: limit_of(rows.plan, skip, fetch), ..rows })
    }

    fn piped(&self, rows: Relation, step: &PipeOperator) -> Result<Relation> {
        let rows = self.close(rows)?;
        let select = |rows, items: &[SelectItem], group_by| {
            self.selected(rows, &Selection { items, group_by, ..Selection::default() })
        };
        let combine = |rows, op, quantifier, queries: &[ast::Query]| {
            queries
                .iter()
                .try_fold(rows, |rows, query| self.combine(op, quantifier, vec![rows, self.query(query)?]))
        };
        match step {
            PipeOperator::Where { expr } => self.restrict(rows, expr),
            PipeOperator::Limit { expr, offset } => self.slice(rows, Some(expr), offset.as_ref()),
            PipeOperator::OrderBy { exprs } => self.ordered(
                rows,
                &ast::OrderBy { kind: ast::OrderByKind::Expressions(exprs.clone()), interpolate: None },
            ),
            PipeOperator::Select { exprs } => select(rows, exprs, None),
            PipeOperator::Extend { exprs } => select(rows, &[&[star()], &exprs[..]].concat(), None),
            PipeOperator::As { alias } => super::tables::named(rows, Some(super::folded(alias)), None),
            PipeOperator::Aggregate { full_table_exprs, group_by_expr } => {
                let items =
                    group_by_expr.iter().chain(full_table_exprs).map(|item| match item.expr.clone() {
                        ast::ExprWithAlias { expr, alias: Some(alias) } => {
                            SelectItem::ExprWithAlias { expr, alias }
                        }
                        ast::ExprWithAlias { expr, alias: None } => SelectItem::UnnamedExpr(expr),
                    });
                let keys = group_by_expr.iter().map(|key| key.expr.expr.clone()).collect();
                select(
                    rows,
                    &items.collect::<Vec<_>>(),
                    Some(&ast::GroupByExpr::Expressions(keys, Vec::new())),
                )
            }
            PipeOperator::Union { set_quantifier, queries } => {
                combine(rows, SetOperator::Union, *set_quantifier, queries)
            }
            PipeOperator::Intersect { set_quantifier, queries } => {
                combine(rows, SetOperator::Intersect, *set_quantifier, queries)
            }
            PipeOperator::Except { set_quantifier, queries } => {
                combine(rows, SetOperator::Except, *set_quantifier, queries)
            }
            PipeOperator::Join(join) => self.joined(rows, join, self),
            _ => Err(unsupported(step)),
        }
    }
}

pub(super) fn limit_of(input: LogicalPlan, skip: Option<i64>, fetch: Option<i64>) -> LogicalPlan {
    let boxed = |count: i64| Box::<Expr>::new(lit(count));
    LogicalPlan::Limit(Limit { skip: skip.map(boxed), fetch: fetch.map(boxed), input: Arc::new(input) })
}
