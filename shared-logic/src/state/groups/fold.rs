//! One aggregate function as mergeable state.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, new_null_array};
use arrow::datatypes::{DataType, Field};
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use datafusion::physical_expr::GroupsAccumulatorAdapter;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;

use super::collected::Collected;
use crate::{Error, Result, functions};

/// What it takes to get a row back out of an aggregate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Retraction {
    /// Merging the negated state is exact.
    Subtract,
    /// The state is that of one of the rows, so the group is recomputed only when that row goes.
    RecomputeIfChosen,
    Recompute,
}

#[derive(Clone, Debug)]
pub(crate) struct Fold {
    pub function: Arc<AggregateFunctionExpr>,
    /// The types of the arguments, then of the sort keys.
    values: Vec<DataType>,
    /// Whether a boolean column for `FILTER` follows the values in the input.
    filtered: bool,
    /// Whether the state is the values themselves.
    collected: bool,
    pub state: Vec<DataType>,
}

impl Fold {
    pub fn new(function: Arc<AggregateFunctionExpr>, values: Vec<DataType>, filtered: bool) -> Result<Self> {
        // These functions' own state merges only if every batch arrives sorted, or holds one set for each
        // group on the heap. Their values are kept instead, and the function runs at the finish.
        let needs_sorted_input = !function.order_bys().is_empty()
            && !function.order_sensitivity().is_beneficial()
            && !function.fun().supports_within_group_clause();
        let collected = needs_sorted_input || function.is_distinct();
        if collected {
            // A function that cannot run is refused now, and not by the first query.
            function.create_accumulator()?;
        }
        if matches!((function.fun().name(), &values[..]), ("min" | "max", [DataType::Struct(_)])) {
            return Err(Error::invalid(
                "min and max of a struct depend on the order of events where a field is NULL; \
                 write first_value(x ORDER BY …) instead",
            ));
        }
        let state = if collected {
            values
                .iter()
                .map(|kind| DataType::List(Arc::new(Field::new_list_field(kind.clone(), true))))
                .collect()
        } else {
            function.state_fields()?.iter().map(|field| field.data_type().clone()).collect()
        };
        Ok(Self { function, values, filtered, collected, state })
    }

    pub fn input_columns(&self) -> usize {
        self.values.len() + usize::from(self.filtered)
    }

    pub fn retraction(&self) -> Retraction {
        match self.function.fun().name() {
            _ if self.collected => Retraction::Recompute,
            _ if functions::is_subtractable(&self.function) => Retraction::Subtract,
            "min" | "max" | "first_value" | "last_value" => Retraction::RecomputeIfChosen,
            _ => Retraction::Recompute,
        }
    }

    /// The function that makes the fold's value from its values on parts of a group. An exact sum has none, since
    /// it could overflow on a part and not on the whole.
    pub fn combiner(&self) -> Option<&str> {
        match self.function.fun().name() {
            _ if self.collected => None,
            "count" => Some("sum"),
            "sum" if self.function.field().data_type().is_floating() => Some("sum"),
            name @ ("min" | "max") => Some(name),
            _ => None,
        }
    }

    /// Each call on the accumulator must bring a row for every group that it adds: DataFusion's accumulators
    /// take a group that they were told of, with no filter, to have had a value.
    pub fn accumulator(&self) -> Result<Box<dyn GroupsAccumulator>> {
        if self.collected {
            return Ok(Box::new(Collected::new(self.function.clone(), self.values.clone())));
        }
        Ok(own_accumulator(&self.function)?)
    }

    pub fn update(
        &self,
        accumulator: &mut dyn GroupsAccumulator,
        input: &[ArrayRef],
        groups: &[usize],
        total: usize,
    ) -> Result<()> {
        let (values, filter) = input.split_at(self.values.len());
        Ok(accumulator.update_batch(values, groups, filter.first().map(AsArray::as_boolean), total)?)
    }

    /// The state of one group that has had no rows.
    pub fn empty_state(&self) -> Result<Vec<ArrayRef>> {
        let mut accumulator = self.accumulator()?;
        let values: Vec<_> = self.values.iter().map(|kind| new_null_array(kind, 1)).collect();
        accumulator.update_batch(&values, &[0], Some(&BooleanArray::from(vec![false])), 1)?;
        Ok(accumulator.state(EmitTo::All)?)
    }
}

pub(super) fn own_accumulator(
    function: &Arc<AggregateFunctionExpr>,
) -> datafusion::error::Result<Box<dyn GroupsAccumulator>> {
    if function.groups_accumulator_supported() {
        return function.create_groups_accumulator();
    }
    let function = function.clone();
    Ok(Box::new(GroupsAccumulatorAdapter::new(move || function.create_accumulator())))
}
