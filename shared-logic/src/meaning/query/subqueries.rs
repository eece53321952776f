//! Subqueries in expressions. Each is a marker at first, and a join once the rows that it is for are known.
//!
//! ```text
//! (SELECT v FROM …)           a left join, and an error for a row that finds two
//! EXISTS (…)                  in WHERE a semi-join, and elsewhere (SELECT count(*) …) > 0
//! x IN (SELECT v FROM …)      EXISTS (… x = v), or else NULL if x or some v is NULL
//! ```

use std::sync::Arc;

use arrow::datatypes::Field;
use datafusion::common::{Column, JoinType};
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{BinaryExpr, Expr, Join, LogicalPlan, Operator};
use datafusion::sql::sqlparser::ast::{self, BinaryOperator, Expr as Sql};
use itertools::Itertools;

use super::decorrelate::{Binding, outer_columns};
use super::grouping::Grouping;
use super::relation::{Named, Relation, arguments, filter, has, join};
use super::scope::{Clause, Scope};
use super::sorting::limit_of;
use super::values::{chain, comparison};
use crate::Result;
use crate::meaning::aggregates::{self, Clauses};
use crate::meaning::calls::Call;
use crate::meaning::casts::{cast, settled};
use crate::meaning::kernel::{columnar, marker};
use crate::meaning::logic::{self, not};
use crate::meaning::{Type, Typed, refuse};

const SUBQUERY: &str = "subquery";
const ONLY_ROW: &str = "only_row";

#[derive(Clone)]
pub(super) struct Subquery {
    plan: LogicalPlan,
    /// The outer columns that it reads. The marker's further arguments are their values.
    reads: Vec<Column>,
    /// Its one value, from at most one row. Without it, the question is whether it has a row.
    value: Option<Expr>,
}

/// The values of a query that its subquery sees under names of their own.
type Operands = Vec<(Column, Typed)>;

pub(super) fn is_marker(expr: &Expr) -> bool {
    arguments(expr, SUBQUERY).is_some()
}

impl Scope<'_> {
    fn subquery(&self, query: &ast::Query) -> Result<Relation> {
        self.clause.require(self.clause.subqueries, "a subquery")?;
        self.close(self.inside(&Relation::one_row()).query(query)?)
    }

    fn mark(&self, plan: LogicalPlan, value: Option<Typed>, operands: &Operands) -> Result<Typed> {
        let mut subqueries = self.resolver.subqueries.borrow_mut();
        let (mut reads, mut args) = (Vec::new(), vec![Typed::literal(subqueries.len() as i64).expr]);
        for column in outer_columns(&plan) {
            args.push(match operands.iter().find(|(name, _)| *name == column) {
                Some((_, operand)) => self.context.repeat(operand)?.expr,
                None if self.from.plan.schema().has_column(&column) => Expr::Column(column.clone()),
                None => continue,
            });
            reads.push(column);
        }
        let kind = value.as_ref().map_or(Type::BOOLEAN, |value| value.kind.clone());
        subqueries.push(Subquery { plan, reads, value: value.map(|value| value.expr) });
        Ok(marker(SUBQUERY, args, kind))
    }

    fn total(&self, name: &str, args: &[Typed], rows: &Relation) -> Result<Typed> {
        let clauses = Clauses {
            order: rows.order.keys.clone(),
            has_ties: !rows.order.is_complete,
            ..Clauses::default()
        };
        aggregates::call(&Call { context: self.context, name, args }, &clauses)
    }

    /// The one row of `totals` over `rows`.
    fn totals(&self, rows: Relation, mut totals: Vec<Typed>) -> Result<Relation> {
        let row = self.group(
            rows,
            Grouping::default(),
            &mut totals.iter_mut().map(|total| &mut total.expr).collect_vec(),
        )?;
        self.close(Relation::new(
            row.plan,
            totals.into_iter().map(|total| Named::new("total", total)).collect(),
        ))
    }

    pub fn scalar_subquery(&self, query: &ast::Query) -> Result<Typed> {
        match self.row_subquery(query)?.into_iter().exactly_one() {
            Ok(value) => Ok(value),
            Err(_) => refuse!("a subquery that stands for a value must have one column"),
        }
    }

    pub fn row_subquery(&self, query: &ast::Query) -> Result<Vec<Typed>> {
        let mut rows = self.subquery(query)?;
        let mut values = rows.values();
        if rows.plan.max_rows().is_none_or(|rows| rows > 1) {
            let first = |value| self.total("first_value", &[value], &Relation::one_row());
            let totals =
                values.into_iter().map(first).chain([self.total("count", &[], &rows)]).try_collect()?;
            rows = self.totals(rows, totals)?;
            values = rows.values();
            let count = values.remove(values.len() - 1);
            values = values.into_iter().map(|value| only(value, count.clone())).collect();
        }
        values.into_iter().map(|value| self.mark(rows.plan.clone(), Some(value), &Vec::new())).collect()
    }

    pub fn array_subquery(&self, query: &ast::Query) -> Result<Typed> {
        self.resolver.wants_arrival.set(true);
        let rows = self.subquery(query)?;
        if rows.columns.len() != 1 {
            refuse!("the subquery of ARRAY must have one column");
        }
        let array = self.total("array_agg", &rows.values(), &rows)?;
        let empty = cast(self.context, Typed::unknown(Some("{}".into())), &array.kind)?;
        let row = self.totals(rows, vec![logic::coalesce(self.context, vec![array, empty])?])?;
        self.mark(row.plan.clone(), row.values().pop(), &Vec::new())
    }

    pub fn exists(&self, query: &ast::Query) -> Result<Typed> {
        self.mark(self.subquery(query)?.plan, None, &Vec::new())
    }

    /// The subquery of `left op ANY (query)`, its operands, and the comparison within it.
    fn comparing(&self, left: &Sql, op: Operator, query: &ast::Query) -> Result<(Relation, Operands, Typed)> {
        let (rows, mut operands, mut inside) = (self.subquery(query)?, Vec::new(), Vec::new());
        for value in self.row(left)? {
            if value.constant().is_some() || matches!(value.expr, Expr::Placeholder(_)) {
                inside.push(value);
                continue;
            }
            let (value, name) =
                (settled(self.context, value)?, Column::new_unqualified(self.resolver.fresh("operand")));
            let field = Arc::new(Field::new(&name.name, value.kind.data.clone(), true));
            inside.push(Typed::new(Expr::OuterReferenceColumn(field, name.clone()), value.kind.clone()));
            operands.push((name, value));
        }
        if inside.len() != rows.columns.len() {
            refuse!("the subquery has {} columns, and is compared with {}", rows.columns.len(), inside.len());
        }
        let test = logic::compare_rows(self.context, op, inside, rows.values())?;
        Ok((rows, operands, test))
    }

    /// `left op ANY (query)`, or its opposite.
    pub fn any_row(&self, left: &Sql, op: Operator, query: &ast::Query, is_negated: bool) -> Result<Typed> {
        let context = self.context;
        let (mut rows, operands, test) = self.comparing(left, op, query)?;
        rows.plan = self.repeatable(rows.plan)?;
        let found = self.mark(filter(rows.plan.clone(), test.expr.clone())?, None, &operands)?;
        let is_open = match (&rows.values()[..], &operands[..]) {
            // One pass over the subquery settles it for every operand.
            ([value], [(_, operand)]) => {
                let has_null = logic::is_null(context, value.clone())?;
                let has_null = self.total("bool_or", &[has_null], &rows)?;
                let row = self.totals(rows, vec![has_null])?;
                let has_null = self.mark(row.plan.clone(), row.values().pop(), &Vec::new())?;
                let has_rows = not(logic::is_null(context, has_null.clone())?);
                logic::and(has_rows, logic::or(has_null, logic::is_null(context, context.repeat(operand)?)?))
            }
            _ => self.mark(filter(rows.plan, logic::is_null(context, test)?.expr)?, None, &operands)?,
        };
        let unknown = Typed::null(&Type::BOOLEAN)?;
        Ok(match is_negated {
            true => logic::and(not(found), logic::or(not(is_open), unknown)),
            false => logic::or(found, logic::and(is_open, unknown)),
        })
    }

    /// `WHERE`. There NULL is as good as false, so `IN` needs no more than `EXISTS`.
    pub fn restrict(&self, rows: Relation, condition: &Sql) -> Result<Relation> {
        let scope = self.over(&rows).at(Clause::row_wise("WHERE"));
        let found = |left, op, query| {
            let (rows, operands, test) = scope.comparing(left, op, query)?;
            scope.mark(filter(rows.plan, test.expr)?, None, &operands)
        };
        let conditions =
            chain(condition, &BinaryOperator::And).into_iter().map(|condition| match condition {
                Sql::InSubquery { expr, subquery, negated: false } => found(expr, Operator::Eq, subquery),
                Sql::AnyOp { left, compare_op, right, .. }
                    if let (Some(op), Sql::Subquery(query)) = (comparison(compare_op), &**right) =>
                {
                    found(left, op, query)
                }
                _ => scope.condition(condition, "WHERE"),
            });
        let condition = logic::all(conditions.collect::<Result<Vec<_>>>()?);
        self.keep(rows, condition.expr)
    }

    /// Keeps the rows for which a condition holds. Its subqueries see only those that pass the rest of it.
    pub fn keep(&self, mut rows: Relation, condition: Expr) -> Result<Relation> {
        if !has(&condition, is_marker) {
            return Ok(Relation { plan: filter(rows.plan, condition)?, ..rows });
        }
        let (nested, plain): (Vec<_>, Vec<_>) =
            split_conjunction_owned(condition).into_iter().partition(|part| has(part, is_marker));
        rows.plan = filter(
            rows.plan,
            logic::all(plain.into_iter().map(|part| Typed::new(part, Type::BOOLEAN))).expr,
        )?;
        for mut part in nested {
            let (kind, test) = match &part {
                Expr::Not(test) => (JoinType::LeftAnti, &**test),
                test => (JoinType::LeftSemi, test),
            };
            let is_innermost = |args: &&[Expr]| !args.iter().any(|arg| has(arg, is_marker));
            match arguments(test, SUBQUERY).filter(is_innermost).map(|args| self.marked(args)) {
                Some((Subquery { mut plan, value: None, .. }, bindings)) => {
                    let on = match self.pull_up(&plan, &bindings)? {
                        Some((pulled, on)) => {
                            plan = pulled;
                            Some(on)
                        }
                        None => self.tie(&mut rows.plan, &mut plan, &bindings)?,
                    };
                    rows.plan = join(rows.plan, kind, plan, on)?;
                }
                _ => {
                    let width = rows.plan.schema().fields().len();
                    self.lower(&mut rows, &mut [&mut part])?;
                    let is_definition = matches!(self.resolver.parameters, super::Parameters::Refused);
                    rows.plan = match rows.plan {
                        // A view then restates only the rows between the old total and the new.
                        LogicalPlan::Join(step)
                            if is_definition && compares_with_total(&step, width, &part) =>
                        {
                            let [left, right] = [step.left, step.right].map(Arc::unwrap_or_clone);
                            join(left, JoinType::LeftSemi, right, Some(part))?
                        }
                        plan => filter(plan, part)?,
                    };
                }
            }
        }
        Ok(rows)
    }

    fn marked(&self, args: &[Expr]) -> (Subquery, Vec<Binding>) {
        let number = Typed::new(args[0].clone(), Type::BIGINT).constant_integer().unwrap_or_default();
        let subquery = self.resolver.subqueries.borrow()[number as usize].clone();
        let bindings = subquery.reads.iter().cloned().zip(args[1..].iter().cloned()).collect();
        (subquery, bindings)
    }

    /// Joins a marker's subquery to a plan, and gives its value.
    pub fn add_subquery(&self, outer: &mut LogicalPlan, marker: &Expr) -> Result<Expr> {
        let (Subquery { mut plan, value, .. }, bindings) =
            self.marked(arguments(marker, SUBQUERY).unwrap_or_default());
        let mut value = match value {
            Some(value) => value,
            None => {
                let rows = Relation::new(
                    if outer_columns(&plan).is_empty() { limit_of(plan, None, Some(1)) } else { plan },
                    Vec::new(),
                );
                let is_found = logic::compare(
                    self.context,
                    Operator::Gt,
                    self.total("count", &[], &rows)?,
                    Typed::literal(0),
                )?;
                let mut row = self.totals(rows, vec![is_found])?;
                plan = row.plan;
                row.columns.remove(0).value.expr
            }
        };
        // One subquery may be joined twice: for two of its columns, or below and above GROUP BY.
        let mut renamed = Vec::new();
        super::relation::replace(&mut value, |part| {
            let Expr::Column(column) = part else { return Ok(None) };
            let name = self.resolver.fresh(&column.name);
            renamed.push(part.clone().alias(&name));
            Ok(Some(datafusion::logical_expr::ident(name)))
        })?;
        plan = super::relation::project(plan, renamed)?;
        let on = self.tie(outer, &mut plan, &bindings)?;
        *outer = join(std::mem::take(outer), JoinType::Left, plan, on)?;
        Ok(value)
    }
}

/// Whether `step` has only added a grand total to rows of `width` columns, with which `condition` compares them.
fn compares_with_total(step: &Join, width: usize, condition: &Expr) -> bool {
    let mut total = &*step.right;
    while let LogicalPlan::Projection(projection) = total {
        total = &projection.input;
    }
    let is_of = |value: &Expr, side: &LogicalPlan| {
        value.column_refs().iter().all(|column| side.schema().has_column(column))
    };
    let Expr::BinaryExpr(BinaryExpr { left: a, op, right: b }) = condition else { return false };
    matches!(total, LogicalPlan::Aggregate(total) if total.group_expr.is_empty())
        && (step.join_type, step.left.schema().fields().len()) == (JoinType::Left, width)
        && step.filter == Some(Typed::literal(true).expr)
        && matches!(op, Operator::Eq | Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq)
        && [(a, b), (b, a)].iter().any(|(row, total)| is_of(row, &step.left) && is_of(total, &step.right))
        && !has(condition, |part| arguments(part, ONLY_ROW).is_some())
}

/// `value`, or an error where there were more rows than one.
fn only(value: Typed, count: Typed) -> Typed {
    let kind = value.kind.clone();
    columnar(ONLY_ROW, [value, count], kind, |args| {
        use arrow::array::AsArray;
        if args[1].as_primitive::<arrow::datatypes::Int64Type>().iter().flatten().any(|rows| rows > 1) {
            refuse!("a subquery that stands for a value gave more than one row");
        }
        Ok(args[0].clone())
    })
}
