//! What `EXPLAIN VIEW` and drift reports call the columns of a plan.

use std::fmt::Display;

use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, LogicalPlan};
use itertools::Itertools;

pub(super) fn of_schema(schema: &DFSchema) -> String {
    listed(schema.fields().iter().map(|field| field.name()))
}

pub(super) fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    readable(items.into_iter().format(", "))
}

/// A name for each column that no other has: `item`, or `sum(sales.units)`.
pub(super) fn of_columns(plan: &LogicalPlan) -> Vec<String> {
    let mut names: Vec<_> = plan.schema().fields().iter().map(|field| readable(field.name())).collect();
    if let LogicalPlan::Aggregate(aggregate) = plan {
        names.truncate(names.len() - aggregate.aggr_expr.len());
        names.extend(aggregate.aggr_expr.iter().map(written));
    }
    for index in 1..names.len() {
        if names[..index].contains(&names[index]) {
            names[index] = format!("{} ({})", names[index], index + 1);
        }
    }
    names
}

pub(super) fn written(expr: &Expr) -> String {
    readable(expr.clone().unalias().schema_name()).replace("count(Int64(1))", "count(*)")
}

/// Text from a plan, without the numbers that keep its columns apart: `sum#3` is `sum`.
fn readable(text: impl ToString) -> String {
    let text = text.to_string();
    let mut parts = text.split('#');
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, part| match part.trim_start_matches(|c: char| c.is_ascii_digit()) {
        rest if rest.len() < part.len() => text + rest,
        _ => text + "#" + part,
    })
}
