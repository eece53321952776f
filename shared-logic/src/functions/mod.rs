//! The SQL functions that Dovetail adds to DataFusion's, or puts in their place.
//!
//! An aggregate's state is stored, and merged in any order. So sums must not wrap, and sketches must hash
//! alike in every release; DataFusion's own promise neither.

mod approx_distinct;
mod arithmetic;
mod bounded;
mod date_bin;
mod date_trunc;
mod distinct_zero;
mod fence;
mod sum;
#[cfg(test)]
mod tests;
mod to_timestamp;
mod windows;

use std::sync::Arc;

pub use arithmetic::CheckedArithmetic;
use arrow::array::{Array, BooleanArray};
use arrow::buffer::NullBuffer;
pub use bounded::bound_results;
use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
pub(crate) use fence::fence;

use crate::Result;

/// Registers the functions, and the JSON functions and operators. [`CheckedArithmetic`] is left to the
/// caller, who knows where in the analysis it belongs.
pub fn register(state: &mut SessionState) -> Result<()> {
    let mut rules: Vec<_> = state.optimizers().iter().cloned().map(sum::guard_rule).collect();
    rules.push(Arc::new(distinct_zero::DistinctZero));
    let physical_rules = state.physical_optimizers().iter().filter(|rule| !fence::is_leapt_by(rule.name()));
    *state = SessionStateBuilder::new_from_existing(state.clone())
        .with_optimizer_rules(rules)
        .with_physical_optimizer_rules(physical_rules.cloned().collect())
        .build();

    datafusion_functions_json::register_all(state)?;
    state.register_udaf(Arc::new(sum::Exact::sum().into()))?;
    state.register_udaf(Arc::new(sum::Exact::avg().into()))?;
    state.register_udaf(Arc::new(approx_distinct::ApproxDistinct::default().into()))?;
    state.register_udf(Arc::new(date_bin::DateBin::default().into()))?;
    state.register_udf(Arc::new(date_trunc::DateTrunc::default().into()))?;
    let conversions =
        state.scalar_functions().values().filter(|function| function.name().starts_with("to_timestamp"));
    for function in conversions.cloned().collect::<Vec<_>>() {
        state.register_udf(Arc::new(to_timestamp::Zoned(function).into()))?;
    }
    state.register_udf(Arc::new(windows::Hop::default().into()))?;
    state.register_udf(Arc::new(windows::Session::default().into()))?;
    bound_results(state)
}

/// Whether rows can be taken out of the aggregate exactly, by negating every column of their state and
/// merging that.
pub fn is_subtractable(aggregate: &AggregateFunctionExpr) -> bool {
    !aggregate.is_distinct() && (aggregate.fun().name() == "count" || sum::is_widened(aggregate))
}

/// The rows that an aggregate takes in: those that are not NULL and pass its `FILTER`. `None` means all.
fn counted_rows(values: &dyn Array, filter: Option<&BooleanArray>) -> Option<NullBuffer> {
    let passed = filter.map(|filter| match filter.nulls() {
        Some(known) => NullBuffer::new(filter.values() & known.inner()),
        None => NullBuffer::new(filter.values().clone()),
    });
    NullBuffer::union(values.logical_nulls().as_ref(), passed.as_ref()).filter(|rows| rows.null_count() > 0)
}
