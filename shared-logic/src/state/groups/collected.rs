//! State that is simply a group's values, each with its weight: a list for each column, and one of weights.
//!
//! It serves aggregates that need sorted or distinct input, and those whose own state cannot give a row back.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Int64Array, ListArray, UInt32Array, new_empty_array,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::kernels::numeric::neg;
use arrow::compute::{concat, filter, take_arrays};
use arrow::datatypes::{DataType, Field, Int64Type};
use arrow::row::{RowConverter, SortField};
use datafusion::common::utils::normalize_float_zero;
use datafusion::common::{ScalarValue, internal_err};
use datafusion::error::Result;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use itertools::Itertools;

use super::Partial;
use crate::state::Sorted;
use crate::state::block::used_bytes;

pub(super) struct Collected {
    partial: Partial,
    /// The chunks of each column.
    chunks: Vec<Vec<ArrayRef>>,
    /// The group and the weight of each row.
    groups: Vec<u32>,
    weights: Vec<i64>,
    total: usize,
    memory: usize,
}

/// Distinct rows, sorted by group and then as the function asks.
struct Merged {
    columns: Vec<ArrayRef>,
    weights: Vec<i64>,
    /// Each group's stretch of them.
    offsets: OffsetBuffer<i32>,
}

fn list(items: ArrayRef, offsets: &OffsetBuffer<i32>) -> Result<ArrayRef> {
    let item = Arc::new(Field::new_list_field(items.data_type().clone(), true));
    Ok(Arc::new(ListArray::try_new(item, offsets.clone(), items, None)?))
}

impl Collected {
    pub fn new(partial: Partial) -> Self {
        let chunks = partial.values.iter().map(|kind| vec![new_empty_array(kind)]).collect();
        Self { partial, chunks, groups: Vec::new(), weights: Vec::new(), total: 0, memory: 0 }
    }

    pub fn state_types(values: &[DataType]) -> Vec<DataType> {
        values.iter().chain([&DataType::Int64]).map(|kind| DataType::new_list(kind.clone(), true)).collect()
    }

    pub fn negate(states: &[ArrayRef]) -> crate::Result<Vec<ArrayRef>> {
        let mut states = states.to_vec();
        if let Some(weights) = states.last_mut() {
            let lists = weights.as_list::<i32>();
            *weights = list(neg(lists.values())?, lists.offsets())?;
        }
        Ok(states)
    }

    fn append(&mut self, columns: Vec<ArrayRef>, total: usize) {
        self.total = total;
        self.memory += 3 * used_bytes(&columns);
        for (chunks, column) in self.chunks.iter_mut().zip(columns) {
            chunks.push(column);
        }
    }

    fn merged(&self, emit: EmitTo) -> Result<Merged> {
        if emit != EmitTo::All {
            return internal_err!("collected values are emitted all at once");
        }
        let whole = |chunks: &Vec<ArrayRef>| concat(&chunks.iter().map(AsRef::as_ref).collect_vec());
        let columns: Vec<ArrayRef> = self.chunks.iter().map(whole).try_collect()?;
        let sort_keys = self.partial.function.order_bys();
        let (arguments, keys) = columns.split_at(columns.len() - sort_keys.len());
        let mut by: Vec<ArrayRef> = vec![Arc::new(UInt32Array::from(self.groups.clone()))];
        let mut fields = vec![SortField::new(DataType::UInt32)];
        for (column, key) in keys.iter().zip(sort_keys) {
            fields.push(SortField::new_with_options(column.data_type().clone(), key.options));
            by.push(normalize_float_zero(column));
        }
        for column in arguments {
            fields.push(SortField::new(column.data_type().clone()));
            by.push(normalize_float_zero(column));
        }
        let sorted = Sorted::new(&RowConverter::new(fields)?.convert_columns(&by)?.try_into_binary()?);
        let (rows, weights): (Vec<u32>, Vec<i64>) = sorted
            .groups()
            .map(|rows| (rows[0], rows.iter().map(|&row| self.weights[row as usize]).sum::<i64>()))
            .filter(|&(_, weight)| weight != 0)
            .unzip();
        let mut lengths = vec![0; self.total];
        for &row in &rows {
            lengths[self.groups[row as usize] as usize] += 1;
        }
        let columns = take_arrays(&columns, &UInt32Array::from(rows), None)?;
        Ok(Merged { columns, weights, offsets: OffsetBuffer::from_lengths(lengths) })
    }
}

impl GroupsAccumulator for Collected {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        keep: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        let kept =
            |&(row, _): &(usize, &usize)| keep.is_none_or(|keep| keep.is_valid(row) && keep.value(row));
        self.groups.extend(groups.iter().enumerate().filter(kept).map(|(_, &group)| group as u32));
        self.weights.resize(self.groups.len(), 1);
        let values = match keep {
            Some(keep) => values.iter().map(|column| filter(column, keep)).try_collect()?,
            None => values.to_vec(),
        };
        self.append(values, total);
        Ok(())
    }

    fn merge_batch(&mut self, state: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        let lengths = state[0].as_list::<i32>().offsets().lengths();
        self.groups
            .extend(groups.iter().zip(lengths).flat_map(|(&group, n)| std::iter::repeat_n(group as u32, n)));
        let items = |lists: &ArrayRef| {
            let lists = lists.as_list::<i32>();
            let (first, end) = (lists.offsets()[0] as usize, lists.offsets()[lists.len()] as usize);
            lists.values().slice(first, end - first)
        };
        let (values, weights) = state.split_at(self.chunks.len());
        self.weights.extend(items(&weights[0]).as_primitive::<Int64Type>().values());
        self.append(values.iter().map(items).collect(), total);
        Ok(())
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        let Merged { mut columns, weights, offsets } = self.merged(emit)?;
        columns.push(Arc::new(Int64Array::from(weights)));
        columns.into_iter().map(|items| list(items, &offsets)).collect()
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let (Merged { columns, weights, offsets }, function) = (self.merged(emit)?, &self.partial.function);
        let spans = offsets.windows(2).map(|pair| pair[0] as usize..pair[1] as usize);
        if let Some(own) = self.partial.with_own_state() {
            let groups = spans.enumerate().flat_map(|(group, rows)| rows.map(move |_| group)).collect_vec();
            let mut accumulator = own.empty_groups(self.total)?;
            if !groups.is_empty() {
                own.update(accumulator.as_mut(), &columns, Some(&weights), &groups, self.total)?;
            }
            return accumulator.evaluate(EmitTo::All);
        }
        let finish = |rows: std::ops::Range<usize>| {
            let copies = |row: usize| if function.is_distinct() { 1 } else { weights[row].max(0) as usize };
            let rows = rows.flat_map(|row| std::iter::repeat_n(row as u32, copies(row)));
            let (rows, mut accumulator) =
                (UInt32Array::from(rows.collect_vec()), function.create_accumulator()?);
            if !rows.is_empty() {
                accumulator.update_batch(&take_arrays(&columns, &rows, None)?)?;
            }
            accumulator.evaluate()
        };
        ScalarValue::iter_to_array(spans.map(finish).collect::<Result<Vec<_>>>()?)
    }

    fn convert_to_state(&self, values: &[ArrayRef], keep: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let (mut fresh, rows) = (Self::new(self.partial.clone()), values[0].len());
        fresh.update_batch(values, &(0..rows).collect_vec(), keep, rows)?;
        fresh.state(EmitTo::All)
    }

    fn size(&self) -> usize {
        self.memory + 56 * self.groups.len()
    }
}
