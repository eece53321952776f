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

    /// As [`Merger::merge`], for the blocks of a [`KeyRun`]. The result may be one of them.
    pub(super) fn merge_keys(&self, blocks: &[Block]) -> Result<Block> {
        // Where keys grow with time, runs hardly overlap, and most stretches are of one run alone.
        if let [only] = blocks {
            return Ok(only.clone());
        }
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

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use itertools::Itertools;

    use super::*;
    use crate::state::{Cursor, KeyRange, Stack, assemble};

    fn change(multiset: &Multiset, rows: &[(i64, i64)]) -> Change {
        let (values, weights): (Vec<_>, Vec<_>) = rows.iter().copied().unzip();
        let values = vec![Arc::new(Int64Array::from(values)) as _];
        Change::weighted(assemble(&multiset.layout.key_schema, values, rows.len()).unwrap(), weights)
    }

    /// Runs of weighted numbers that overlap a little, as those of a key that grows with time, and their sum.
    fn overlapping() -> (Arc<Multiset>, Stack, BTreeMap<i64, i64>) {
        let multiset = Arc::new(Multiset::new(vec![DataType::Int64], &[]).unwrap());
        let (mut stack, mut sum) = (Stack::new(multiset.clone()), BTreeMap::new());
        for (values, weight) in [(0..20_000, 2), (19_000..39_000, 1), (5..8, -2), (38_990..39_020, -1)] {
            let rows = values.map(|value| (3 * value, weight)).collect_vec();
            rows.iter().for_each(|&(value, weight)| *sum.entry(value).or_default() += weight);
            stack.push(multiset.entries(&change(&multiset, &rows)).unwrap());
        }
        sum.retain(|_, weight| *weight != 0);
        (multiset, stack, sum)
    }

    #[test]
    fn a_merged_run_has_the_sum_of_its_inputs_and_keeps_none_of_them_alive() {
        let (_, stack, sum) = overlapping();
        let merged = stack.compacted(0..stack.runs.len()).unwrap();
        let mut rows = Vec::new();
        for block in merged.clone().scan(&KeyRange::default()).map(Result::unwrap) {
            let values = block.entries.column(0).as_primitive::<Int64Type>().values();
            rows.extend(values.iter().copied().zip(Multiset::weights(&block).values().iter().copied()));
        }
        assert_eq!(rows, Vec::from_iter(sum));
        // A key of 9 bytes, its offset, a weight and room for a filter.
        assert!(merged.memory() < 24 * rows.len(), "{}", merged.memory());
    }

    #[test]
    fn lookups_find_the_same_weights_before_runs_have_filters_and_after() {
        let (multiset, mut stack, sum) = overlapping();
        stack.runs.splice(0..2, [stack.compacted(0..2).unwrap()]);
        for (step, is_filtered) in [(9_000, false), (1, true), (9_000, true)] {
            let values = (-9_000..120_000).step_by(step).map(|value| (value, 1)).collect_vec();
            let keys = multiset.entries(&change(&multiset, &values)).unwrap().keys;
            let expected = values.iter().map(|(value, _)| sum.get(value).copied().unwrap_or(0));
            assert_eq!(Cursor::new(&[&stack], None).weights(&keys).unwrap(), expected.collect_vec());
            assert_eq!(stack.runs[0].bloom(0).is_some(), is_filtered);
        }
    }
}
