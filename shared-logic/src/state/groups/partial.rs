//! A partial aggregate: one aggregate function as state that merges and, where rows can be retracted, negates.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, UInt32Array, new_null_array};
use arrow::compute::kernels::numeric::neg;
use arrow::compute::take_arrays;
use arrow::datatypes::DataType;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use datafusion::physical_expr::GroupsAccumulatorAdapter;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use itertools::Itertools;

use super::collected::Collected;
use super::exact_floats::ExactFloats;
use crate::meaning::functions;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    /// The function's own state.
    Own,
    /// A sum of floats with no rounding, so that a retraction leaves no trace.
    ExactFloats,
    /// The values themselves, each with its weight. The function runs at the finish.
    Collected,
}

#[derive(Clone, Debug)]
pub(crate) struct Partial {
    pub function: Arc<AggregateFunctionExpr>,
    /// The types of the arguments, then of the sort keys.
    pub values: Vec<DataType>,
    /// Whether a boolean column for `FILTER` follows the values in the input.
    filtered: bool,
    form: Form,
    pub state: Vec<DataType>,
}

impl Partial {
    pub fn new(
        function: Arc<AggregateFunctionExpr>,
        values: Vec<DataType>,
        filtered: bool,
        retracts: bool,
    ) -> Result<Self> {
        let form = match (function.fun().name(), &values[..]) {
            ("min" | "max", [DataType::Struct(_)]) => {
                return Err(Error::invalid(
                    "min and max of a struct depend on the order of events where a field is NULL; \
                     write first_value(x ORDER BY …) instead",
                ));
            }
            _ if !merges_in_any_order(&function) => Form::Collected,
            _ if !retracts || functions::is_subtractable(&function) => Form::Own,
            ("sum" | "avg", [DataType::Float64]) => Form::ExactFloats,
            _ => Form::Collected,
        };
        let state = match form {
            Form::Own => function.state_fields()?.iter().map(|field| field.data_type().clone()).collect(),
            Form::ExactFloats => ExactFloats::state_types(),
            Form::Collected => {
                // A function that cannot run is refused now, and not by the first query.
                function.create_accumulator()?;
                Collected::state_types(&values)
            }
        };
        Ok(Self { function, values, filtered, form, state })
    }

    /// What it does with its input, in no words of the SQL.
    pub fn rules(&self) -> String {
        let function = &self.function;
        let order = function.order_bys().iter().map(|key| (key.options.descending, key.options.nulls_first));
        let flags = (function.is_distinct(), function.ignore_nulls(), self.filtered);
        format!(
            "{} of {} {:?} {flags:?} {:?}",
            function.fun().name(),
            self.values.len(),
            self.form,
            order.collect_vec()
        )
    }

    pub fn input_columns(&self) -> usize {
        self.values.len() + usize::from(self.filtered)
    }

    /// Whether its state is the number of rows, as long as its argument is never NULL.
    pub fn counts_rows(&self) -> bool {
        self.form == Form::Own && self.function.fun().name() == "count" && self.input_columns() == 1
    }

    /// Whether its state grows with the distinct values that it is given.
    pub fn keeps_values(&self) -> bool {
        self.form == Form::Collected
    }

    /// Whether the same rows always give the same bits, in whatever order their states merge.
    pub fn is_repeatable(&self) -> bool {
        self.form != Form::Own
            || functions::is_subtractable(&self.function)
            || matches!(self.function.fun().name(), "min" | "max" | "bool_and" | "bool_or")
    }

    /// The function that makes the value from the states of parts of a group, where a state is itself a value.
    pub fn combiner(&self) -> Option<&str> {
        match self.function.fun().name() {
            _ if self.form != Form::Own || self.state != [self.function.field().data_type().clone()] => None,
            "count" => Some("sum"),
            "sum" if self.function.field().data_type().is_floating() => Some("sum"),
            name @ ("min" | "max") => Some(name),
            _ => None,
        }
    }

    /// Each call on the accumulator must bring a row for every group that it adds: DataFusion's accumulators
    /// take a group that they were told of, with no filter, to have had a value.
    pub fn accumulator(&self) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(match self.form {
            Form::Collected => Box::new(Collected::new(self.clone())),
            Form::ExactFloats => Box::new(ExactFloats::new(self.function.fun().name() == "avg")),
            Form::Own if self.function.groups_accumulator_supported() => {
                self.function.create_groups_accumulator()?
            }
            Form::Own => {
                let function = self.function.clone();
                Box::new(GroupsAccumulatorAdapter::new(move || function.create_accumulator()))
            }
        })
    }

    /// The same function with its own state and no `FILTER`, if that can take rows in any order.
    pub(super) fn with_own_state(&self) -> Option<Self> {
        merges_in_any_order(&self.function).then(|| Self { filtered: false, form: Form::Own, ..self.clone() })
    }

    /// Adds each row as often as its weight, which is positive.
    pub fn update(
        &self,
        accumulator: &mut dyn GroupsAccumulator,
        input: &[ArrayRef],
        weights: Option<&[i64]>,
        groups: &[usize],
        total: usize,
    ) -> Result<()> {
        let (values, filter) = input.split_at(self.values.len());
        accumulator.update_batch(values, groups, filter.first().map(AsArray::as_boolean), total)?;
        let ignores_repeats = self.form == Form::Own
            && matches!(self.function.fun().name(), "min" | "max" | "first_value" | "last_value");
        let Some(weights) = weights.filter(|_| !ignores_repeats) else { return Ok(()) };
        let repeated = weights.iter().positions(|&weight| weight > 1).collect_vec();
        if repeated.is_empty() {
            return Ok(());
        }
        let (mut alone, own) = (self.accumulator()?, (0..repeated.len()).collect_vec());
        self.update(alone.as_mut(), &pick(input, &repeated)?, None, &own, own.len())?;
        let copies = repeated.iter().map(|&row| (groups[row], weights[row] - 1)).collect();
        self.merge_copies(accumulator, alone.state(EmitTo::All)?, copies, total)
    }

    /// Merges some copies of each state into a group. Doubling takes the logarithm of their number.
    fn merge_copies(
        &self,
        accumulator: &mut dyn GroupsAccumulator,
        mut states: Vec<ArrayRef>,
        mut copies: Vec<(usize, i64)>,
        total: usize,
    ) -> Result<()> {
        loop {
            let odd = copies.iter().positions(|(_, copies)| copies % 2 == 1).collect_vec();
            if !odd.is_empty() {
                let groups = odd.iter().map(|&row| copies[row].0).collect_vec();
                accumulator.merge_batch(&pick(&states, &odd)?, &groups, total)?;
            }
            let left = copies.iter().positions(|&(_, copies)| copies > 1).collect_vec();
            if left.is_empty() {
                return Ok(());
            }
            copies = left.iter().map(|&row| (copies[row].0, copies[row].1 / 2)).collect();
            let (mut doubled, half, own) =
                (self.accumulator()?, pick(&states, &left)?, (0..left.len()).collect_vec());
            doubled.merge_batch(&half, &own, own.len())?;
            doubled.merge_batch(&half, &own, own.len())?;
            states = doubled.state(EmitTo::All)?;
        }
    }

    /// The states that cancel these.
    pub(super) fn negate(&self, states: &[ArrayRef]) -> Result<Vec<ArrayRef>> {
        match self.form {
            Form::Collected => Collected::negate(states),
            Form::ExactFloats => ExactFloats::negate(states),
            Form::Own if functions::is_subtractable(&self.function) => {
                states.iter().map(|column| Ok(neg(column)?)).collect()
            }
            Form::Own => Err(Error::internal("a row was retracted from an aggregate that only adds")),
        }
    }

    /// An accumulator that has `total` groups, none with a row.
    pub(super) fn empty_groups(&self, total: usize) -> Result<Box<dyn GroupsAccumulator>> {
        let mut accumulator = self.accumulator()?;
        let values = self.values.iter().map(|kind| new_null_array(kind, total)).collect_vec();
        let none = BooleanArray::from(vec![false; total]);
        accumulator.update_batch(&values, &(0..total).collect_vec(), Some(&none), total)?;
        Ok(accumulator)
    }

    /// The state of one group that has had no rows.
    pub fn empty_state(&self) -> Result<Vec<ArrayRef>> {
        Ok(self.empty_groups(1)?.state(EmitTo::All)?)
    }
}

/// The own state of the others merges only if every batch arrives sorted, or holds one set for each group on the heap.
fn merges_in_any_order(function: &AggregateFunctionExpr) -> bool {
    let needs_sorted_input = !function.order_bys().is_empty()
        && !function.order_sensitivity().is_beneficial()
        && !function.fun().supports_within_group_clause();
    !needs_sorted_input && !function.is_distinct()
}

fn pick(columns: &[ArrayRef], rows: &[usize]) -> Result<Vec<ArrayRef>> {
    Ok(take_arrays(columns, &UInt32Array::from_iter_values(rows.iter().map(|&row| row as u32)), None)?)
}
