//! A part that holds rows, each with the number of times that it is present.
//!
//! The whole row is the key, so rows are found by their leading columns, and the weight follows it.

use std::sync::Arc;

use arrow::array::{AsArray, BinaryArray, Int64Array, RecordBatch, UInt32Array};
use arrow::compute::{SortOptions, take};
use arrow::datatypes::{DataType, Int64Type};

use super::key_run::KeyRun;
use super::{Block, Buffered, Change, Collector, Layout, Merger, Sorted};
use crate::Result;

pub struct Multiset {
    layout: Layout,
    order: Vec<SortOptions>,
    /// How many leading columns make a partition, and how many of its first rows are worth keeping.
    heads: Option<(usize, i64)>,
}

impl Multiset {
    /// The leading columns sort as `order` says, and the others upwards with NULL first.
    pub fn new(mut types: Vec<DataType>, order: &[SortOptions]) -> Result<Self> {
        let columns = types.len();
        types.push(DataType::Int64);
        Ok(Self { layout: Layout::ordered(types, columns, order)?, order: order.to_vec(), heads: None })
    }

    /// Lets merging drop all but the first `rows` of each partition. No row may ever be retracted then.
    pub(crate) fn keeping_heads(self, partition_columns: usize, rows: i64) -> Self {
        Self { heads: Some((partition_columns, rows)), ..self }
    }

    pub fn weights(block: &Block) -> &Int64Array {
        block.entries.column(block.entries.num_columns() - 1).as_primitive::<Int64Type>()
    }

    /// The entries of some rows, neither sorted nor merged.
    pub fn entries(&self, change: &Change) -> Result<Block> {
        self.layout.block(change.columns(), change.len())
    }

    /// As [`Merger::merge`], for the blocks of a [`KeyRun`].
    pub(super) fn merge_keys(&self, blocks: &[Block]) -> Result<Block> {
        let all = Block::concat(blocks)?;
        let (rows, totals) = self.totals(&all, |columns| self.layout.prefixes_of(&all.keys, columns))?;
        KeyRun::block(take(&all.keys, &rows, None)?.as_binary().clone(), totals)
    }

    /// One entry of each row that is kept, in order, with the sum of its weights. `prefixes` gives the bytes of so many
    /// leading columns.
    fn totals(
        &self,
        all: &Block,
        prefixes: impl FnOnce(usize) -> Result<BinaryArray>,
    ) -> Result<(UInt32Array, Int64Array)> {
        let weights = Self::weights(all).values();
        let mut totals: Vec<(u32, i64)> = Vec::with_capacity(all.len());
        let sorted = Sorted::new(&all.keys);
        let sums = sorted.groups().map(|rows| (rows[0], rows.iter().map(|&row| weights[row as usize]).sum()));
        totals.extend(sums.filter(|&(_, total)| total != 0));
        if let Some((columns, most)) = self.heads {
            let partitions = prefixes(columns)?;
            let (mut last, mut kept) = (None, 0);
            totals.retain(|&(row, total)| {
                let partition = Some(partitions.value(row as usize));
                let before = if std::mem::replace(&mut last, partition) == partition { kept } else { 0 };
                kept = before + total;
                before < most
            });
        }
        let (rows, totals): (Vec<u32>, Vec<i64>) = totals.into_iter().unzip();
        Ok((rows.into(), totals.into()))
    }

    fn merged(&self, blocks: &[Block]) -> Result<Block> {
        match blocks {
            [only] => Ok(only.clone()),
            _ => self.merge(blocks, true),
        }
    }
}

impl Merger for Multiset {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn rules(&self) -> String {
        let order = self.order.iter().map(|order| (order.descending, order.nulls_first));
        format!("rows by {:?}, heads {:?}", Vec::from_iter(order), self.heads)
    }

    fn collector(&self) -> Result<Box<dyn Collector + '_>> {
        Buffered::boxed(|changes| {
            let blocks: Vec<_> =
                changes.into_iter().map(|change| self.entries(&change)).collect::<Result<_>>()?;
            let all = self.layout.concat(&blocks)?;
            drop(blocks);
            self.merge(&[all], false)
        })
    }

    fn merge(&self, blocks: &[Block], _oldest: bool) -> Result<Block> {
        let all = self.layout.concat(blocks)?;
        let (rows, totals) = self.totals(&all, |columns| self.layout.prefixes(&all, columns))?;
        let Block { keys, entries } = all.take(&rows)?;
        let mut columns = entries.columns().to_vec();
        columns[self.layout.key_columns] = Arc::new(totals);
        self.layout.keyed(keys, columns)
    }

    fn by_keys(&self) -> Option<&Multiset> {
        // A key has 0 in place of -0.
        let mut types = self.layout.key_schema.fields().iter().map(|field| field.data_type());
        types.all(|kind| !kind.is_floating() && !kind.is_nested()).then_some(self)
    }

    fn rows(&self, blocks: &[Block], columns: &[usize]) -> Result<Change> {
        let merged = self.merged(blocks)?;
        Ok(Change::weighted(merged.entries.project(columns)?, Self::weights(&merged).clone()))
    }

    fn states(&self, blocks: &[Block], columns: &[usize]) -> Result<RecordBatch> {
        Ok(self.merged(blocks)?.entries.project(columns)?)
    }
}
