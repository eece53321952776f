//! Rows while they are being resolved: a plan, the names that SQL has for its columns, and their order.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, JoinConstraint, JoinType, NullEquality};
use datafusion::logical_expr::{
    Aggregate, EmptyRelation, Expr, Filter, Join, LogicalPlan, Projection, Sort, SortExpr, ident,
};
use itertools::Itertools;

use super::scope::Scope;
use crate::Result;
use crate::meaning::casts::settled;
use crate::meaning::{Typed, logic};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Visibility {
    Shown,
    /// It can be named, but `*` leaves it out.
    Hidden,
    /// A key of `USING`, which only its table's name reaches.
    Qualified,
}

#[derive(Clone, Debug)]
pub(super) struct Named {
    pub table: Option<String>,
    /// See [`crate::meaning::Output`].
    pub name: String,
    pub label: String,
    /// A further name that it answers to.
    pub also: Option<String>,
    pub visibility: Visibility,
    /// Over the columns of the plan.
    pub value: Typed,
}

impl Named {
    pub fn new(name: &str, value: Typed) -> Self {
        let (name, label) = (name.into(), name.into());
        Self { table: None, name, label, also: None, visibility: Visibility::Shown, value }
    }

    pub fn rename(&mut self, name: String) {
        (self.label, self.name, self.also) = (name.clone(), name, None);
    }

    pub fn is_shown(&self) -> bool {
        self.visibility == Visibility::Shown
    }
}

/// The order that `array_agg`, `row_number` and their like see. The plan's rows are in no order until it is sorted.
#[derive(Clone, Debug, Default)]
pub(super) struct Order {
    pub keys: Vec<SortExpr>,
    /// How many of the keys an `ORDER BY` asked for. The others are the order of arrival.
    pub asked: usize,
    /// Whether no two rows tie, once the order of arrival is carried.
    pub is_complete: bool,
}

impl Order {
    pub fn by(key: Option<Expr>) -> Self {
        Self { keys: key.map(|key| key.sort(true, false)).into_iter().collect(), asked: 0, is_complete: true }
    }

    /// The order of pairs of rows.
    pub fn then(mut self, other: Self) -> Self {
        self.keys.extend(other.keys);
        Self { is_complete: self.is_complete && other.is_complete, ..self }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Relation {
    pub plan: LogicalPlan,
    pub columns: Vec<Named>,
    pub order: Order,
}

impl Relation {
    pub fn new(plan: LogicalPlan, columns: Vec<Named>) -> Self {
        Self { plan, columns, order: Order::default() }
    }

    pub fn one_row() -> Self {
        let row = EmptyRelation { produce_one_row: true, schema: Arc::new(DFSchema::empty()) };
        Self { plan: LogicalPlan::EmptyRelation(row), columns: Vec::new(), order: Order::by(None) }
    }

    pub fn values(&self) -> Vec<Typed> {
        self.columns.iter().map(|column| column.value.clone()).collect()
    }

    /// Keys by which only rows that look alike tie.
    pub fn total_order(&self) -> Vec<SortExpr> {
        let shown = self.columns.iter().filter(|column| !self.order.is_complete && column.is_shown());
        let values = shown.map(|column| &column.value).filter(|value| is_sortable(&value.kind.data));
        let values = values.map(|value| logic::comparable(value.clone()).expr.sort(true, false));
        useful(self.order.keys.iter().cloned().chain(values))
    }
}

pub(super) fn is_sortable(data: &arrow::datatypes::DataType) -> bool {
    !matches!(data, arrow::datatypes::DataType::Map(..))
}

/// Without the keys that cannot change an order.
pub(super) fn useful(keys: impl IntoIterator<Item = SortExpr>) -> Vec<SortExpr> {
    keys.into_iter().filter(|key| key.expr.as_literal().is_none()).unique_by(|key| key.expr.clone()).collect()
}

impl Scope<'_> {
    /// Gives a type to each column that has none yet.
    pub fn settle(&self, mut rows: Relation) -> Result<Relation> {
        for column in &mut rows.columns {
            column.value = settled(self.context, column.value.clone())?;
        }
        Ok(rows)
    }

    /// Computes the columns, so that each is a column of the plan, which has no others.
    pub fn close(&self, rows: Relation) -> Result<Relation> {
        self.compute(rows, false)
    }

    /// The same, under new names, so that the rows can be joined to themselves.
    pub fn copy(&self, rows: Relation) -> Result<Relation> {
        self.compute(rows, true)
    }

    fn compute(&self, rows: Relation, renames: bool) -> Result<Relation> {
        let Relation { plan, mut columns, mut order } = self.settle(rows)?;
        let (mut exprs, mut made) = (Vec::new(), HashMap::<Expr, Expr>::new());
        let values = columns.iter_mut().map(|column| (&mut column.value.expr, Some(column.name.as_str())));
        for (expr, name) in values.chain(order.keys.iter_mut().map(|key| (&mut key.expr, None))) {
            if let Some(known) = made.get(expr).filter(|_| !expr.is_volatile()) {
                *expr = known.clone();
                continue;
            }
            let column = match expr {
                Expr::Column(_) if !renames => {
                    exprs.push(expr.clone());
                    expr.clone()
                }
                _ => {
                    let name = self.resolver.fresh(name.unwrap_or("order"));
                    exprs.push(expr.clone().alias(&name));
                    ident(name)
                }
            };
            made.insert(std::mem::replace(expr, column.clone()), column);
        }
        Ok(Relation { plan: project(plan, exprs)?, columns, order })
    }

    /// Adds a column to a plan, and gives it.
    pub fn extend(&self, plan: &mut LogicalPlan, hint: &str, value: Expr) -> Result<Expr> {
        let name = self.resolver.fresh(hint);
        let exprs = columns_of(plan).into_iter().chain([value.alias(&name)]);
        *plan = project(std::mem::take(plan), exprs)?;
        Ok(ident(name))
    }
}

pub(super) fn columns_of(plan: &LogicalPlan) -> Vec<Expr> {
    plan.schema().columns().into_iter().map(Expr::Column).collect()
}

pub(super) fn project(input: LogicalPlan, exprs: impl IntoIterator<Item = Expr>) -> Result<LogicalPlan> {
    Ok(LogicalPlan::Projection(Projection::try_new(exprs.into_iter().collect(), Arc::new(input))?))
}

pub(super) fn filter(input: LogicalPlan, condition: Expr) -> Result<LogicalPlan> {
    if condition == Typed::literal(true).expr {
        return Ok(input);
    }
    Ok(LogicalPlan::Filter(Filter::try_new(condition, Arc::new(input))?))
}

pub(super) fn aggregate(input: LogicalPlan, keys: Vec<Expr>, calls: Vec<Expr>) -> Result<LogicalPlan> {
    Ok(LogicalPlan::Aggregate(Aggregate::try_new(Arc::new(input), keys, calls)?))
}

pub(super) fn sort(input: LogicalPlan, keys: Vec<SortExpr>) -> LogicalPlan {
    match keys.is_empty() {
        true => input,
        false => LogicalPlan::Sort(Sort { expr: keys, input: Arc::new(input), fetch: None }),
    }
}

/// The optimizer finds the keys in the condition.
pub(super) fn join(
    left: LogicalPlan,
    kind: JoinType,
    right: LogicalPlan,
    on: Option<Expr>,
) -> Result<LogicalPlan> {
    let always = Typed::literal(true).expr;
    let on = Some(on.unwrap_or_else(|| always.clone())).filter(|on| kind != JoinType::Inner || *on != always);
    let (left, right, nulls) = (Arc::new(left), Arc::new(right), NullEquality::NullEqualsNothing);
    Ok(LogicalPlan::Join(Join::try_new(left, right, Vec::new(), on, kind, JoinConstraint::On, nulls, false)?))
}

pub(super) fn has(expr: &Expr, test: impl Fn(&Expr) -> bool) -> bool {
    expr.exists(|expr| Ok(test(expr))).unwrap_or(false)
}

/// The arguments of `expr`, if it is a call of the function or marker `name`.
pub(super) fn arguments<'a>(expr: &'a Expr, name: &str) -> Option<&'a [Expr]> {
    match expr {
        Expr::ScalarFunction(call) if call.name() == name => Some(&call.args),
        _ => None,
    }
}

/// Replaces the outermost parts of an expression for which `by` has something.
pub(super) fn replace(expr: &mut Expr, mut by: impl FnMut(&Expr) -> Result<Option<Expr>>) -> Result<()> {
    let replaced = std::mem::take(expr).transform_down(|part| {
        Ok(by(&part)?
            .map_or(Transformed::no(part), |new| Transformed::new(new, true, TreeNodeRecursion::Jump)))
    });
    *expr = replaced?.data;
    Ok(())
}
