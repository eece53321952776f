//! The SQL functions that Dovetail adds to DataFusion's, or puts in their place.
//!
//! An aggregate's state is stored, and merged in any order. So sums must not wrap, and sketches must hash
//! alike in every release; DataFusion's own promise neither.

mod approx_distinct;
mod bounded;
mod registered;
mod sum;
#[cfg(test)]
mod tests;
mod windows;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, BooleanArray};
use arrow::buffer::NullBuffer;
pub use bounded::bound_results;
use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder};
use datafusion::logical_expr::{AggregateUDF, ScalarUDF, WindowUDF};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
pub(crate) use registered::Function;
pub use registered::Functions;

use crate::Result;

/// The functions that every environment has, by their names and aliases.
pub struct BuiltIns {
    pub scalars: HashMap<String, Arc<ScalarUDF>>,
    pub aggregates: HashMap<String, Arc<AggregateUDF>>,
    pub windows: HashMap<String, Arc<WindowUDF>>,
}

pub fn built_ins() -> &'static BuiltIns {
    static ALL: LazyLock<BuiltIns> = LazyLock::new(|| {
        let session = with_built_ins(SessionStateBuilder::new());
        BuiltIns {
            scalars: session.scalar_functions().clone(),
            aggregates: session.aggregate_functions().clone(),
            windows: session.window_functions().clone(),
        }
    });
    &ALL
}

/// A session with DataFusion's functions, Dovetail's, and those of JSON that Postgres does not have.
pub(crate) fn with_built_ins(builder: SessionStateBuilder) -> SessionState {
    let mut session = builder.with_default_features().build();
    register(&mut session).expect("registering a function only inserts it in a map");
    session
}

fn register(state: &mut SessionState) -> Result<()> {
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
pub(in crate::meaning) fn counted_rows(
    values: &dyn Array,
    filter: Option<&BooleanArray>,
) -> Option<NullBuffer> {
    let passed = filter.map(|filter| match filter.nulls() {
        Some(known) => NullBuffer::new(filter.values() & known.inner()),
        None => NullBuffer::new(filter.values().clone()),
    });
    NullBuffer::union(values.logical_nulls().as_ref(), passed.as_ref()).filter(|rows| rows.null_count() > 0)
}
