//! The SQL functions that Dovetail adds to DataFusion's, or puts in their place.
//!
//! An aggregate's state is stored, and merged in any order. So sums must not wrap, and sketches must hash
//! alike in every release; DataFusion's own promise neither.

mod approx_distinct;
mod bounded;
mod fence;
mod sum;
#[cfg(test)]
mod tests;
mod windows;

use std::sync::Arc;

use arrow::array::{Array, BooleanArray};
use arrow::buffer::NullBuffer;
pub use bounded::bound_results;
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
pub(crate) use fence::fence;

use crate::Result;

/// Registers the functions, and those of JSON that Postgres does not have.
pub fn register(state: &mut SessionState) -> Result<()> {
    datafusion_functions_json::register_all(state)?;
    state.register_udaf(Arc::new(sum::Exact::sum().into()))?;
    state.register_udaf(Arc::new(sum::Exact::avg().into()))?;
    state.register_udaf(Arc::new(approx_distinct::ApproxDistinct::default().into()))?;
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
