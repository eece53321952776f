//! State that is simply a group's values, for any aggregate with `DISTINCT` or a need for sorted input.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Int64Array, ListArray, UInt32Array, new_empty_array,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{concat, filter, take_arrays};
use arrow::datatypes::{DataType, Field};
use arrow::row::{RowConverter, SortField};
use datafusion::common::utils::normalize_float_zero;
use datafusion::common::{ScalarValue, internal_err};
use datafusion::error::Result;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use itertools::Itertools;

use crate::state::Sorted;
use crate::state::block::used_bytes;

pub(super) struct Collected {
    function: Arc<AggregateFunctionExpr>,
    types: Vec<DataType>,
    /// The chunks of each column.
    chunks: Vec<Vec<ArrayRef>>,
    /// The group of each row.
    groups: Vec<u32>,
    total: usize,
    memory: usize,
}

impl Collected {
    pub fn new(function: Arc<AggregateFunctionExpr>, types: Vec<DataType>) -> Self {
        let chunks = types.iter().map(|kind| vec![new_empty_array(kind)]).collect();
        Self { function, types, chunks, groups: Vec::new(), total: 0, memory: 0 }
    }

    fn append(&mut self, columns: Vec<ArrayRef>, total: usize) {
        self.total = total;
        self.memory += 3 * used_bytes(&columns);
        for (chunks, column) in self.chunks.iter_mut().zip(columns) {
            chunks.push(column);
        }
    }

    /// Every row, sorted by group and then as the function asks, with each group's stretch of them.
    fn sorted(&self, emit: EmitTo) -> Result<(Vec<ArrayRef>, OffsetBuffer<i32>)> {
        if emit != EmitTo::All {
            return internal_err!("collected values are emitted all at once");
        }
        let whole = |chunks: &Vec<ArrayRef>| concat(&chunks.iter().map(AsRef::as_ref).collect_vec());
        let columns: Vec<ArrayRef> = self.chunks.iter().map(whole).try_collect()?;
        let sort_keys = self.function.order_bys();
        let (arguments, keys) = columns.split_at(columns.len() - sort_keys.len());
        let mut by: Vec<ArrayRef> = vec![Arc::new(UInt32Array::from(self.groups.clone()))];
        let mut fields = vec![SortField::new(DataType::UInt32)];
        for (column, key) in keys.iter().zip(sort_keys) {
            fields.push(SortField::new_with_options(column.data_type().clone(), key.options));
            by.push(normalize_float_zero(column));
        }
        let distinct = self.function.is_distinct();
        for column in arguments.iter().filter(|_| distinct) {
            fields.push(SortField::new(column.data_type().clone()));
            by.push(normalize_float_zero(column));
        }
        let sorted = Sorted::new(&RowConverter::new(fields)?.convert_columns(&by)?.try_into_binary()?);
        let rows = if distinct { sorted.groups().map(|rows| rows[0]).collect() } else { sorted.rows };
        let mut lengths = vec![0; self.total];
        for &row in &rows {
            lengths[self.groups[row as usize] as usize] += 1;
        }
        Ok((take_arrays(&columns, &UInt32Array::from(rows), None)?, OffsetBuffer::from_lengths(lengths)))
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
        self.append(state.iter().map(items).collect(), total);
        Ok(())
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        let (columns, offsets) = self.sorted(emit)?;
        let lists = columns.into_iter().zip(&self.types).map(|(items, kind)| {
            let item = Arc::new(Field::new_list_field(kind.clone(), true));
            Ok(Arc::new(ListArray::try_new(item, offsets.clone(), items, None)?) as ArrayRef)
        });
        lists.collect()
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let (columns, offsets) = self.sorted(emit)?;
        let spans = offsets.windows(2).map(|pair| (pair[0] as usize, (pair[1] - pair[0]) as usize));
        // The values are distinct already, so counting them needs no set.
        if let ("count", [column]) = (self.function.fun().name(), &columns[..]) {
            let nulls = column.logical_nulls();
            let count = |(first, n)| n - nulls.as_ref().map_or(0, |nulls| nulls.slice(first, n).null_count());
            return Ok(Arc::new(Int64Array::from_iter_values(spans.map(|span| count(span) as i64))));
        }
        let finish = |(first, n)| {
            let mut accumulator = self.function.create_accumulator()?;
            if n > 0 {
                accumulator
                    .update_batch(&columns.iter().map(|column| column.slice(first, n)).collect_vec())?;
            }
            accumulator.evaluate()
        };
        ScalarValue::iter_to_array(spans.map(finish).collect::<Result<Vec<_>>>()?)
    }

    fn convert_to_state(&self, values: &[ArrayRef], keep: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let (mut fresh, rows) = (Self::new(self.function.clone(), self.types.clone()), values[0].len());
        fresh.update_batch(values, &(0..rows).collect_vec(), keep, rows)?;
        fresh.state(EmitTo::All)
    }

    fn size(&self) -> usize {
        self.memory + 48 * self.groups.len()
    }
}
