//! The plan that stands in for a routed aggregate.
//!
//! Two inputs give rows of the same columns: the query's keys, then for each call its state. One is the
//! view's groups. The other is the events of the edges, folded as the view folds its own. An aggregate on
//! top merges them by the query's keys.

use std::ops::Range;

use datafusion::common::{ScalarValue, TableReference};
use datafusion::logical_expr::utils::{conjunction, disjunction, grouping_set_to_exprlist};
use datafusion::logical_expr::{
    Aggregate, Expr, ExprSchemable, GroupingSet, LogicalPlan, LogicalPlanBuilder, ident, lit,
};
use itertools::Itertools;

use super::fit::{Call, Fit};
use super::grid::ALWAYS;
use super::shape::Shape;
use crate::sql::{self, Source, Table};
use crate::{Error, Result};

pub(super) fn roll_up(aggregate: &Aggregate, query: &Shape, fit: &Fit) -> Result<LogicalPlan> {
    let mut states = groups(fit)?;
    if !fit.edges.is_empty() {
        states = states.union(edges(query, fit)?)?;
    }
    let calls = fit.calls.iter().enumerate().map(|(number, call)| {
        let input = vec![ident(call_name(number))];
        match call {
            Call::Folded(fold) => fit.candidate.summary.folds[*fold].0.to_value().call(input),
            Call::OnKeys(call, _) => {
                let mut call = call.clone();
                call.params.args = input;
                Expr::AggregateFunction(call)
            }
        }
    });
    let merged = Aggregate::try_new(states.build()?.into(), group_by(aggregate)?, calls.collect())?;

    // What stands above finds the columns that it was planned with.
    let (found, wanted) = (merged.schema.columns(), &aggregate.schema);
    if found.len() != wanted.fields().len() {
        return Err(Error::internal("a roll-up has other columns than the aggregate that it replaces"));
    }
    let mut columns = Vec::new();
    for (column, (table, field)) in found.into_iter().zip(wanted.iter()) {
        let column = Expr::from(column).cast_to(field.data_type(), &merged.schema)?;
        columns.push(column.alias_qualified(table.cloned(), field.name()));
    }
    Ok(LogicalPlanBuilder::from(LogicalPlan::Aggregate(merged)).project(columns)?.build()?)
}

fn key_name(number: usize) -> String {
    format!("key_{number}")
}

fn call_name(number: usize) -> String {
    format!("call_{number}")
}

/// The aggregate's `GROUP BY` on the key columns. Their order stays, and with it the ids of grouping sets.
fn group_by(aggregate: &Aggregate) -> Result<Vec<Expr>> {
    let keys = grouping_set_to_exprlist(&aggregate.group_expr)?;
    let column =
        |key: &Expr| keys.iter().position(|&known| known == key).map(|number| ident(key_name(number)));
    let columns = |set: &Vec<Expr>| set.iter().filter_map(column).collect_vec();
    let sets = match aggregate.group_expr.first() {
        Some(Expr::GroupingSet(GroupingSet::GroupingSets(sets))) => {
            GroupingSet::GroupingSets(sets.iter().map(columns).collect())
        }
        _ => return Ok((0..keys.len()).map(|number| ident(key_name(number))).collect()),
    };
    Ok(vec![Expr::GroupingSet(sets)])
}

fn filtered(rows: LogicalPlanBuilder, conditions: Vec<Expr>) -> Result<LogicalPlanBuilder> {
    Ok(match conjunction(conditions) {
        Some(condition) => rows.filter(condition)?,
        None => rows,
    })
}

fn named_keys(keys: &[Expr]) -> impl Iterator<Item = Expr> {
    keys.iter().enumerate().map(|(number, key)| key.clone().alias(key_name(number)))
}

fn groups(fit: &Fit) -> Result<LogicalPlanBuilder> {
    let candidate = fit.candidate;
    let table = Table::State { view: candidate.view.view.id, part: candidate.part };
    let rows = sql::scan(candidate.table(), Source { table, schema: candidate.summary.states.clone() })?;
    let first_fold = candidate.stack.keeper.layout().key_columns;
    let calls = fit.calls.iter().enumerate().map(|(number, call)| match call {
        Call::Folded(fold) => candidate.column(first_fold + fold).alias(call_name(number)),
        Call::OnKeys(_, argument) => argument.as_ref().clone().alias(call_name(number)),
    });
    Ok(filtered(rows, fit.conditions.clone())?.project(named_keys(&fit.keys).chain(calls))?)
}

fn edges(query: &Shape, fit: &Fit) -> Result<LogicalPlan> {
    let source = Source { table: Table::Events(query.stream.clone()), schema: query.schema.inner().clone() };
    let time = ident(query.stream.event_time());
    let in_edges = disjunction(fit.edges.iter().filter_map(|edge| during(&time, edge)));
    let conditions = in_edges.into_iter().chain(query.conjuncts.iter().cloned()).collect();
    let events = filtered(sql::scan(TableReference::bare(query.stream.name.as_str()), source)?, conditions)?;

    let (mut inputs, mut states) = (named_keys(&query.keys).collect_vec(), Vec::new());
    let mut keys = (0..query.keys.len()).map(key_name).collect_vec();
    for (number, call) in fit.calls.iter().enumerate() {
        match call {
            Call::Folded(fold) => {
                let (fold, input) = &fit.candidate.summary.folds[*fold];
                let names = (0..input.len()).map(|place| format!("input_{number}_{place}")).collect_vec();
                inputs.extend(input.iter().zip(&names).map(|(value, name)| value.clone().alias(name)));
                states.push(fold.to_state().call(names.iter().map(ident).collect()).alias(call_name(number)));
            }
            Call::OnKeys(call, _) => {
                inputs.extend(call.params.args.iter().map(|value| value.clone().alias(call_name(number))));
                keys.push(call_name(number));
            }
        }
    }
    let folded = Aggregate::try_new(
        events.project(inputs)?.build()?.into(),
        keys.iter().map(ident).collect(),
        states,
    )?;
    let columns = (0..query.keys.len()).map(key_name).chain((0..fit.calls.len()).map(call_name));
    Ok(LogicalPlanBuilder::from(LogicalPlan::Aggregate(folded)).project(columns.map(ident))?.build()?)
}

fn during(time: &Expr, range: &Range<i64>) -> Option<Expr> {
    let at = |micros| lit(ScalarValue::TimestampMicrosecond(Some(micros), Some("UTC".into())));
    let from = (range.start != ALWAYS.start).then(|| time.clone().gt_eq(at(range.start)));
    let until = (range.end != ALWAYS.end).then(|| time.clone().lt(at(range.end)));
    conjunction(from.into_iter().chain(until))
}
