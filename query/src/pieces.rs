//! Aggregates on a view that need not wait for its groups to be merged.
//!
//! The sum of a view's counts is the sum of the counts in its batch view and in its delta. So if a query tells rows
//! apart only by their keys, and combines each value as the view would, it can take every entry as a row.

use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan};
use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::ViewId;
use dovetail_shared_logic::state::Stack;

use crate::picked::Picked;

/// Whether an unbound chain gives the same rows if it reads groups in pieces.
pub fn takes_pieces(chain: &LogicalPlan, stack: &dyn Fn(ViewId, usize) -> Result<Stack>) -> bool {
    matches!(chain, LogicalPlan::Aggregate(aggregate) if combines(aggregate, stack) == Some(true))
        || chain.inputs().iter().any(|input| takes_pieces(input, stack))
}

fn combines(aggregate: &Aggregate, stack: &dyn Fn(ViewId, usize) -> Result<Stack>) -> Option<bool> {
    let (picked, named) = (Picked::of(&aggregate.input)?, aggregate.input.schema());
    let merger = stack(picked.view, picked.part).ok()?.merger;
    let mut read = picked.tested.clone().unwrap_or_default();
    for key in &aggregate.group_expr {
        read.extend(picked.inputs(key, named)?);
    }
    let is_combiner = |expr: &Expr| {
        let Expr::AggregateFunction(call) = expr.clone().unalias() else { return false };
        let ([value], None) = (&call.params.args[..], &call.params.filter) else { return false };
        picked.index(value, named).and_then(|column| merger.combiner(column)) == Some(call.func.name())
    };
    Some(
        read.iter().all(|&column| column < merger.layout().key_columns)
            && aggregate.aggr_expr.iter().all(is_combiner),
    )
}
