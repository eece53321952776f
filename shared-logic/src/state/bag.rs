//! A part that holds rows, each with the number of times that it is present.
//!
//! The whole row is the key, so rows are found by their leading columns. A negative count takes rows out.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, UInt32Array};
use arrow::compute::kernels::numeric::neg;
use arrow::compute::take_arrays;
use arrow::datatypes::{DataType, Int64Type};

use super::{Block, Buffered, Collector, Keeper, Layout, Sorted, Stack, assemble};
use crate::Result;

pub(crate) struct Bag {
    layout: Layout,
}

impl Bag {
    pub fn new(mut types: Vec<DataType>) -> Result<Self> {
        let columns = types.len();
        types.push(DataType::Int64);
        Ok(Self { layout: Layout::new(types, columns)? })
    }

    pub fn counts(block: &Block) -> &[i64] {
        block.entries.column(block.entries.num_columns() - 1).as_primitive::<Int64Type>().values()
    }

    /// Each entry's number, as often as its row is present.
    pub fn repeated(block: &Block) -> UInt32Array {
        let times = Self::counts(block).iter().map(|&count| usize::try_from(count).unwrap_or(0));
        UInt32Array::from_iter_values(
            (0..).zip(times).flat_map(|(row, times)| std::iter::repeat_n(row, times)),
        )
    }

    fn counted(&self, rows: &Block, counts: ArrayRef) -> Result<Block> {
        let columns = rows.entries.columns()[..self.layout.key_columns].iter().cloned().chain([counts]);
        self.layout.keyed(rows.keys.clone(), columns.collect())
    }
}

impl Keeper for Bag {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn collector(&self) -> Result<Box<dyn Collector + '_>> {
        Buffered::boxed(|batches| {
            let once_each = |rows: &RecordBatch| {
                let ones: ArrayRef = Arc::new(Int64Array::from_value(1, rows.num_rows()));
                self.layout.block(rows.columns().iter().cloned().chain([ones]).collect(), rows.num_rows())
            };
            self.merge(&batches.iter().map(once_each).collect::<Result<Vec<_>>>()?, false)
        })
    }

    fn merge(&self, blocks: &[Block], _oldest: bool) -> Result<Block> {
        let all = self.layout.concat(blocks)?;
        let counts = Self::counts(&all);
        let (rows, totals): (Vec<u32>, Vec<i64>) = Sorted::new(&all.keys)
            .groups()
            .map(|rows| (rows[0], rows.iter().map(|&row| counts[row as usize]).sum::<i64>()))
            .filter(|&(_, total)| total != 0)
            .unzip();
        self.counted(&all.take(&rows.into())?, Arc::new(Int64Array::from(totals)))
    }

    fn rows(&self, blocks: &[Block], columns: &[usize]) -> Result<RecordBatch> {
        let merged = match blocks {
            [only] => only.clone(),
            _ => self.merge(blocks, true)?,
        };
        let (chosen, rows) = (merged.entries.project(columns)?, Self::repeated(&merged));
        assemble(chosen.schema_ref(), take_arrays(chosen.columns(), &rows, None)?, rows.len())
    }

    fn retract(&self, added: Block, removed: Block, _: &Stack, _: &[Stack]) -> Result<Block> {
        let negated = neg(removed.entries.column(self.layout.key_columns))?;
        self.merge(&[added, self.counted(&removed, negated)?], false)
    }
}
