//! The accumulators of widened sums: for many groups, for one group or window, and for distinct values.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, ArrowNativeTypeOp, BooleanArray, Int64Array, PrimitiveArray};
use arrow::datatypes::{
    ArrowPrimitiveType, Decimal32Type, Decimal64Type, Decimal128Type, Decimal256Type, Int64Type, UInt64Type,
    i256,
};
use datafusion::common::cast::{as_list_array, as_primitive_array};
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};

use super::finish::Finish;
use crate::meaning::functions::counted_rows;

/// A type that is summed in a wider one.
pub(super) trait Input: ArrowPrimitiveType<Native: Hash + Eq> + Debug {
    type Wide: ArrowPrimitiveType + Debug;

    fn widen(value: Self::Native) -> Wide<Self>;
    fn widest(sum: Wide<Self>) -> i256;
    fn overflowing_add(sum: Wide<Self>, value: Wide<Self>) -> (Wide<Self>, bool);
}

type Wide<I> = <<I as Input>::Wide as ArrowPrimitiveType>::Native;

macro_rules! input {
    ($input:ty, $wide:ty, $widen:expr, $widest:expr) => {
        impl Input for $input {
            type Wide = $wide;

            fn widen(value: Self::Native) -> Wide<Self> {
                $widen(value)
            }

            fn widest(sum: Wide<Self>) -> i256 {
                $widest(sum)
            }

            fn overflowing_add(sum: Wide<Self>, value: Wide<Self>) -> (Wide<Self>, bool) {
                sum.overflowing_add(value)
            }
        }
    };
}

input!(Int64Type, Decimal128Type, i128::from, i256::from_i128);
input!(UInt64Type, Decimal128Type, i128::from, i256::from_i128);
input!(Decimal32Type, Decimal256Type, i256::from, i256::from);
input!(Decimal64Type, Decimal256Type, i256::from, i256::from);
input!(Decimal128Type, Decimal256Type, i256::from_i128, i256::from);
input!(Decimal256Type, Decimal256Type, i256::from, i256::from);

/// A sum and a count for each group.
#[derive(Debug)]
pub(super) struct GroupSums<I: Input> {
    finish: Finish,
    sums: Vec<Wide<I>>,
    counts: Vec<i64>,
}

impl<I: Input> GroupSums<I> {
    pub fn new(finish: Finish) -> Self {
        Self { finish, sums: Vec::new(), counts: Vec::new() }
    }

    /// Adds each `(group, sum, count)`.
    fn add(&mut self, groups: usize, terms: impl Iterator<Item = (usize, Wide<I>, i64)>) -> Result<()> {
        self.sums.resize(groups, Default::default());
        self.counts.resize(groups, 0);
        // Only decimals of over 38 digits, which have no wider type, can get this far.
        let mut overflowed = false;
        let (sums, counts) = (&mut self.sums[..groups], &mut self.counts[..groups]);
        for (group, sum, count) in terms {
            let (total, overflow) = I::overflowing_add(sums[group], sum);
            overflowed |= overflow;
            sums[group] = total;
            counts[group] += count;
        }
        if overflowed { Err(self.finish.overflow()) } else { Ok(()) }
    }

    fn merge(&mut self, states: &[ArrayRef], groups: usize, group_of: impl Fn(usize) -> usize) -> Result<()> {
        let sums = as_primitive_array::<I::Wide>(&states[0])?;
        let counts = as_primitive_array::<Int64Type>(&states[1])?;
        let rows = (0..sums.len()).filter(|row| sums.is_valid(*row));
        self.add(groups, rows.map(|row| (group_of(row), sums.value(row), counts.value(row))))
    }

    fn results(&self, sums: &[Wide<I>], counts: &[i64]) -> Result<ArrayRef> {
        self.finish.results(sums.iter().zip(counts).map(|(sum, count)| (I::widest(*sum), *count)))
    }

    fn columns(&self, sums: Vec<Wide<I>>, counts: Vec<i64>) -> Vec<ArrayRef> {
        let sums = PrimitiveArray::<I::Wide>::new(sums.into(), None).with_data_type(self.finish.wide.clone());
        vec![Arc::new(sums), Arc::new(Int64Array::from(counts))]
    }
}

impl<I: Input> GroupsAccumulator for GroupSums<I> {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        group_indices: &[usize],
        filter: Option<&BooleanArray>,
        groups: usize,
    ) -> Result<()> {
        let counted = counted_rows(&values[0], filter);
        let values = as_primitive_array::<I>(&values[0])?.values();
        let term = |(group, value): (&usize, &I::Native)| (*group, I::widen(*value), 1);
        match counted {
            None => self.add(groups, group_indices.iter().zip(values.iter()).map(term)),
            Some(rows) => {
                self.add(groups, rows.valid_indices().map(|row| term((&group_indices[row], &values[row]))))
            }
        }
    }

    fn merge_batch(&mut self, states: &[ArrayRef], group_indices: &[usize], groups: usize) -> Result<()> {
        self.merge(states, groups, |row| group_indices[row])
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let (sums, counts) = (emit.take_needed(&mut self.sums), emit.take_needed(&mut self.counts));
        self.results(&sums, &counts)
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        let (sums, counts) = (emit.take_needed(&mut self.sums), emit.take_needed(&mut self.counts));
        Ok(self.columns(sums, counts))
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let counted = counted_rows(&values[0], filter);
        let values = as_primitive_array::<I>(&values[0])?.values();
        let states = values.iter().enumerate().map(|(row, value)| match &counted {
            Some(rows) if rows.is_null(row) => (Default::default(), 0),
            _ => (I::widen(*value), 1),
        });
        let (sums, counts) = states.unzip();
        Ok(self.columns(sums, counts))
    }

    fn size(&self) -> usize {
        self.sums.capacity() * size_of::<Wide<I>>() + self.counts.capacity() * size_of::<i64>()
    }
}

/// The sum of a single group, or of a sliding window.
#[derive(Debug)]
pub(super) struct Sum<I: Input>(GroupSums<I>);

impl<I: Input> Sum<I> {
    pub fn new(finish: Finish) -> Self {
        Self(GroupSums { finish, sums: vec![Default::default()], counts: vec![0] })
    }

    fn insert(&mut self, values: impl Iterator<Item = I::Native>) -> Result<()> {
        self.0.add(1, values.map(|value| (0, I::widen(value), 1)))
    }

    fn remove(&mut self, values: impl Iterator<Item = I::Native>) -> Result<()> {
        self.0.add(1, values.map(|value| (0, I::widen(value).neg_wrapping(), -1)))
    }
}

impl<I: Input> Accumulator for Sum<I> {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let values = as_primitive_array::<I>(&values[0])?;
        match values.null_count() {
            0 => self.insert(values.values().iter().copied()),
            _ => self.insert(values.iter().flatten()),
        }
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.remove(as_primitive_array::<I>(&values[0])?.iter().flatten())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.0.merge(states, 1, |_| 0)
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        ScalarValue::try_from_array(&self.0.results(&self.0.sums, &self.0.counts)?, 0)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let columns = self.0.columns(self.0.sums.clone(), self.0.counts.clone());
        columns.iter().map(|column| ScalarValue::try_from_array(column, 0)).collect()
    }

    fn size(&self) -> usize {
        size_of_val(self) + self.0.size()
    }
}

/// The sum of distinct values. Its state is the list of them.
#[derive(Debug)]
pub(super) struct DistinctSum<I: Input> {
    sum: Sum<I>,
    /// How often each value was seen, so that a sliding window knows when the last one leaves.
    seen: HashMap<I::Native, usize>,
}

impl<I: Input> DistinctSum<I> {
    pub fn new(finish: Finish) -> Self {
        Self { sum: Sum::new(finish), seen: HashMap::new() }
    }
}

impl<I: Input> Accumulator for DistinctSum<I> {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let is_first = |value: &I::Native| *self.seen.entry(*value).and_modify(|n| *n += 1).or_insert(1) == 1;
        self.sum.insert(as_primitive_array::<I>(&values[0])?.iter().flatten().filter(is_first))
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let is_last = |value: &I::Native| match self.seen.entry(*value).and_modify(|n| *n -= 1) {
            Entry::Occupied(entry) if *entry.get() == 0 => {
                entry.remove();
                true
            }
            _ => false,
        };
        self.sum.remove(as_primitive_array::<I>(&values[0])?.iter().flatten().filter(is_last))
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        as_list_array(&states[0])?.iter().flatten().try_for_each(|values| self.update_batch(&[values]))
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        self.sum.evaluate()
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let values = PrimitiveArray::<I>::from_iter_values(self.seen.keys().copied());
        let values = values.with_data_type(self.sum.0.finish.input.clone());
        Ok(vec![SingleRowListArrayBuilder::new(Arc::new(values)).build_list_scalar()])
    }

    fn size(&self) -> usize {
        self.sum.size() + self.seen.capacity() * size_of::<(I::Native, usize)>()
    }
}
