//! The plan that stands in for a routed aggregate.
//!
//! Several inputs give rows of the same columns: the query's keys, then for each call its state, or a value for a
//! distinct call. They are the view's groups, its parts of distinct values, and the events of the edges, aggregated as
//! the view's own are. An aggregate on top merges them by the query's keys.

use std::ops::Range;

use arrow::datatypes::DataType;
use datafusion::common::{ScalarValue, TableReference};
use datafusion::logical_expr::utils::{conjunction, disjunction, grouping_set_to_exprlist};
use datafusion::logical_expr::{
    Aggregate, Expr, ExprFunctionExt, ExprSchemable, GroupingSet, LogicalPlan, LogicalPlanBuilder, ident, lit,
};
use itertools::Itertools;

use super::fit::{Call, Fit};
use super::grid::ALWAYS;
use super::shape::{Held, Shape};
use crate::plan::{Source, Table, scan};
use crate::state::nullable_schema;
use crate::{Error, Result};

pub(super) fn roll_up(aggregate: &Aggregate, query: &Shape, fit: &Fit) -> Result<LogicalPlan> {
    let held = |call: &Call| {
        if let Call::Held(number) = call { Some(&fit.candidate.summary.calls[*number]) } else { None }
    };
    let value_parts = fit.calls.iter().filter_map(|call| match held(call)? {
        Held::Values { part, kind, .. } => Some((*part, kind)),
        Held::State(..) => None,
    });
    let value_parts = value_parts.unique().collect_vec();
    let mut states = stored(fit, None)?;
    for &values in &value_parts {
        states = states.union(stored(fit, Some(values))?.build()?)?;
    }
    if !fit.edges.is_empty() {
        states = states.union(edges(query, fit)?)?;
    }
    let calls = fit.calls.iter().enumerate().map(|(number, call)| {
        let input = ident(call_name(number));
        match (call, held(call)) {
            (_, Some(Held::State(partial, _))) if value_parts.is_empty() => {
                Ok(partial.to_value().call(vec![input]))
            }
            (_, Some(Held::State(partial, _))) => {
                Ok(partial.to_value().call(vec![input.clone()]).filter(input.is_not_null()).build()?)
            }
            (Call::OnKeys(call, _), _) | (_, Some(Held::Values { call, .. })) => {
                let mut call = call.clone();
                call.params.args = vec![input];
                Ok(Expr::AggregateFunction(call))
            }
            (Call::Held(_), None) => Err(Error::internal("a roll-up has a call that its view lacks")),
        }
    });
    let merged = Aggregate::try_new(states.build()?.into(), group_by(aggregate)?, calls.try_collect()?)?;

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

/// The rows from the view's groups, or from one part of distinct values of a type.
fn stored(fit: &Fit, values: Option<(usize, &DataType)>) -> Result<LogicalPlanBuilder> {
    let (candidate, states) = (fit.candidate, &fit.candidate.summary.states);
    let key_columns = candidate.stack.merger.layout().key_columns;
    let (part, schema) = values.map_or((candidate.part, states.clone()), |(part, kind)| {
        let keys = states.fields()[..key_columns].iter().map(|key| key.data_type());
        (part, nullable_schema(keys.chain([kind]).cloned()))
    });
    let rows = scan(
        candidate.table(),
        Source { table: Table::State { view: candidate.view.view.id, part }, schema },
    )?;
    let null = |kind: &DataType| ScalarValue::try_new_null(kind).map(lit);
    let calls = fit.calls.iter().enumerate().map(|(number, call)| {
        let column = match *call {
            Call::OnKeys(_, ref argument) => argument.as_ref().clone(),
            Call::Held(own) => match &candidate.summary.calls[own] {
                Held::State(..) if values.is_none() => candidate.column(key_columns + own),
                Held::State(..) => null(states.field(key_columns + own).data_type())?,
                Held::Values { part: holder, .. } if *holder == part => candidate.column(key_columns),
                Held::Values { kind, .. } => null(kind)?,
            },
        };
        Ok(column.alias(call_name(number)))
    });
    let columns = named_keys(&fit.keys).chain(calls.collect::<Result<Vec<_>>>()?);
    Ok(filtered(rows, fit.conditions.clone())?.project(columns)?)
}

fn edges(query: &Shape, fit: &Fit) -> Result<LogicalPlan> {
    let source = Source { table: Table::Events(query.stream.clone()), schema: query.schema.inner().clone() };
    let time = ident(query.stream.event_time());
    let in_edges = disjunction(fit.edges.iter().filter_map(|edge| during(&time, edge)));
    let conditions = in_edges.into_iter().chain(query.conjuncts.iter().cloned()).collect();
    let events = filtered(scan(TableReference::bare(query.stream.name.as_str()), source)?, conditions)?;

    let (mut inputs, mut states) = (named_keys(&query.keys).collect_vec(), Vec::new());
    let mut keys = (0..query.keys.len()).map(key_name).collect_vec();
    for (number, call) in fit.calls.iter().enumerate() {
        let value = match call {
            Call::OnKeys(call, _) => &call.params.args[0],
            Call::Held(own) => match &fit.candidate.summary.calls[*own] {
                Held::Values { value, .. } => value,
                Held::State(partial, input) => {
                    let names = (0..input.len()).map(|index| format!("input_{number}_{index}")).collect_vec();
                    inputs.extend(input.iter().zip(&names).map(|(value, name)| value.clone().alias(name)));
                    states.push(
                        partial.to_state().call(names.iter().map(ident).collect()).alias(call_name(number)),
                    );
                    continue;
                }
            },
        };
        inputs.push(value.clone().alias(call_name(number)));
        keys.push(call_name(number));
    }
    let partial = Aggregate::try_new(
        events.project(inputs)?.build()?.into(),
        keys.iter().map(ident).collect(),
        states,
    )?;
    let columns = (0..query.keys.len()).map(key_name).chain((0..fit.calls.len()).map(call_name));
    Ok(LogicalPlanBuilder::from(LogicalPlan::Aggregate(partial)).project(columns.map(ident))?.build()?)
}

fn during(time: &Expr, range: &Range<i64>) -> Option<Expr> {
    let at = |micros| lit(ScalarValue::TimestampMicrosecond(Some(micros), Some("UTC".into())));
    let from = (range.start != ALWAYS.start).then(|| time.clone().gt_eq(at(range.start)));
    let until = (range.end != ALWAYS.end).then(|| time.clone().lt(at(range.end)));
    conjunction(from.into_iter().chain(until))
}
