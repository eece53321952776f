//! Makes order-dependent aggregates deterministic.
//!
//! `first_value`, `array_agg` and their like depend on the order of their input, which differs between the
//! layers. Each gets the stored order of events as its last sort key. Where rows have no such order, or
//! several come from one event, the value itself decides.

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::Column;
use datafusion::common::tree_node::Transformed;
use datafusion::error::Result as DfResult;
use datafusion::functions_aggregate::first_last::first_value_udaf;
use datafusion::logical_expr::expr::{AggregateFunction, NullTreatment};
use datafusion::logical_expr::{Aggregate, Distinct, Expr, LogicalPlan, Projection, SubqueryAlias};
use datafusion::optimizer::OptimizerRule;
use datafusion::optimizer::replace_distinct_aggregate::ReplaceDistinctWithAggregate;

use super::{Optimizing, Source, Table, scan};
use crate::Result;
use crate::catalog::{hidden, hidden_field};

const ORDER_DEPENDENT: [&str; 6] =
    ["first_value", "last_value", "nth_value", "any_value", "array_agg", "string_agg"];

pub(super) fn break_ties(plan: LogicalPlan) -> Result<LogicalPlan> {
    // DISTINCT ON is first_value in disguise.
    let plan = plan.transform_up_with_subqueries(|plan| match plan {
        LogicalPlan::Distinct(Distinct::On(_)) => {
            ReplaceDistinctWithAggregate::new().rewrite(plan, &Optimizing::now())
        }
        _ => Ok(Transformed::no(plan)),
    })?;
    let plan = plan.data.transform_up_with_subqueries(|plan| match plan {
        LogicalPlan::Aggregate(aggregate)
            if aggregate.aggr_expr.iter().any(|e| order_dependent(e).is_some()) =>
        {
            Ok(Transformed::yes(ordered(aggregate)?))
        }
        _ => Ok(Transformed::no(plan)),
    })?;
    Ok(plan.data)
}

fn order_dependent(expr: &Expr) -> Option<&AggregateFunction> {
    match expr {
        Expr::Alias(alias) => order_dependent(&alias.expr),
        Expr::AggregateFunction(call) if ORDER_DEPENDENT.contains(&call.func.name()) => Some(call),
        _ => None,
    }
}

fn ordered(aggregate: Aggregate) -> DfResult<LogicalPlan> {
    let mut thread = Thread::default();
    let (input, by_value) = match thread.through(&aggregate.input)? {
        Some(input) => (Arc::new(input), thread.unnested),
        None => {
            thread.columns.clear();
            (aggregate.input, true)
        }
    };
    let stored = thread.columns.iter().map(|name| input.schema().qualified_field_with_unqualified_name(name));
    let stored = stored.map(|field| field.map(Expr::from)).collect::<DfResult<Vec<_>>>()?;
    let calls = aggregate.aggr_expr.into_iter().map(|expr| {
        let Some(mut call) = order_dependent(&expr).cloned() else { return expr };
        if call.func.name() == "any_value" {
            call.func = first_value_udaf();
            call.params.null_treatment = Some(NullTreatment::IgnoreNulls);
        }
        let params = &mut call.params;
        // A DISTINCT aggregate may be sorted by its argument alone.
        let stored = stored.iter().filter(|_| !params.distinct).cloned();
        let value = params.args.first().filter(|_| by_value || params.distinct).cloned();
        for key in stored.chain(value).collect::<Vec<_>>() {
            if !params.order_by.iter().any(|sort| sort.expr == key) {
                params.order_by.push(key.sort(true, false));
            }
        }
        let (relation, name) = expr.qualified_name();
        Expr::AggregateFunction(call).alias_qualified(relation, name)
    });
    Ok(LogicalPlan::Aggregate(Aggregate::try_new(input, aggregate.group_expr, calls.collect())?))
}

/// Carries the `_order` column of each scanned stream up through a row-wise plan.
#[derive(Default)]
struct Thread {
    columns: Vec<String>,
    unnested: bool,
}

impl Thread {
    /// `plan` with the order columns added, or `None` if its rows are not events.
    fn through(&mut self, plan: &LogicalPlan) -> DfResult<Option<LogicalPlan>> {
        let known = self.columns.len();
        let inputs = match plan {
            LogicalPlan::TableScan(table) => {
                let Some(source) = Source::of(table).filter(|s| !matches!(s.table, Table::Part { .. }))
                else {
                    return Ok(None);
                };
                let order = hidden_field(hidden::ORDER).map(Arc::new);
                let fields: Vec<_> = source.schema.fields().iter().cloned().chain(order).collect();
                let source = Source { table: source.table.clone(), schema: Arc::new(Schema::new(fields)) };
                let name = format!("{}_{known}", hidden::ORDER);
                let order =
                    Expr::from(Column::new(Some(table.table_name.clone()), hidden::ORDER)).alias(&name);
                self.columns.push(name);
                let columns = plan.schema().columns().into_iter().map(Expr::from).chain([order]);
                return Ok(Some(scan(table.table_name.clone(), source)?.project(columns)?.build()?));
            }
            LogicalPlan::Projection(_)
            | LogicalPlan::Filter(_)
            | LogicalPlan::SubqueryAlias(_)
            | LogicalPlan::Unnest(_)
            | LogicalPlan::Join(_) => plan.inputs(),
            _ => return Ok(None),
        };
        let inputs = inputs.into_iter().map(|input| self.through(input));
        let Some(mut inputs) = inputs.collect::<DfResult<Option<Vec<_>>>>()? else { return Ok(None) };
        self.unnested |= matches!(plan, LogicalPlan::Unnest(_));
        Ok(Some(match plan {
            LogicalPlan::Projection(projection) => {
                let input = Arc::new(inputs.remove(0));
                let mut columns = projection.expr.clone();
                for name in &self.columns[known..] {
                    columns.push(Expr::from(input.schema().qualified_field_with_unqualified_name(name)?));
                }
                LogicalPlan::Projection(Projection::try_new(columns, input)?)
            }
            LogicalPlan::SubqueryAlias(alias) => LogicalPlan::SubqueryAlias(SubqueryAlias::try_new(
                Arc::new(inputs.remove(0)),
                alias.alias.clone(),
            )?),
            _ => plan.with_new_exprs(plan.expressions(), inputs)?,
        }))
    }
}
