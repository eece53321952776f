//! A part that holds, for each key of a keyed stream, the one event that counts.
//!
//! An entry is the key, the columns that rank events, then the rest. A deletion stays as an entry, since it
//! must still outrank an older version that arrives later.

use std::cmp::Ordering;

use arrow::array::{DynComparator, RecordBatch, make_comparator};
use arrow::compute::SortOptions;
use arrow::datatypes::DataType;

use super::{Block, Buffered, Collector, Keeper, Layout, Sorted, Stack};
use crate::{Error, Result};

pub(crate) struct Latest {
    layout: Layout,
    ranking_columns: usize,
    highest_wins: bool,
}

impl Latest {
    pub fn new(
        types: Vec<DataType>,
        key_columns: usize,
        ranking_columns: usize,
        highest_wins: bool,
    ) -> Result<Self> {
        Ok(Self { layout: Layout::new(types, key_columns)?, ranking_columns, highest_wins })
    }

    /// Compares a row of `left` with a row of `right`. The one that counts is the greater.
    fn ranking(&self, left: &Block, right: &Block) -> Result<impl Fn(usize, usize) -> Ordering + use<>> {
        let options = SortOptions { descending: !self.highest_wins, nulls_first: true };
        let columns = (self.layout.key_columns..).take(self.ranking_columns);
        let by: Vec<DynComparator> = columns
            .map(|column| make_comparator(left.entries.column(column), right.entries.column(column), options))
            .collect::<Result<_, _>>()?;
        Ok(move |a, b| {
            by.iter().map(|compare| compare(a, b)).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
        })
    }

    /// The entries of `new` that count from now on, and those of `earlier` that they displace.
    pub fn displace(&self, earlier: &Stack, new: &Block) -> Result<(RecordBatch, RecordBatch)> {
        let old = earlier.fetch(&new.distinct_keys())?;
        let ranking = self.ranking(new, &old)?;
        let (mut winners, mut losers, mut rival) = (Vec::new(), Vec::new(), 0);
        for row in 0..new.len() {
            if rival == old.len() || old.keys.value(rival) != new.keys.value(row) {
                winners.push(row as u32);
                continue;
            }
            if ranking(row, rival).is_gt() {
                winners.push(row as u32);
                losers.push(rival as u32);
            }
            rival += 1;
        }
        Ok((new.take(&winners.into())?.entries, old.take(&losers.into())?.entries))
    }
}

impl Keeper for Latest {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn collector(&self) -> Result<Box<dyn Collector + '_>> {
        Buffered::boxed(|batches| {
            let blocks =
                batches.iter().map(|rows| self.layout.block(rows.columns().to_vec(), rows.num_rows()));
            self.merge(&blocks.collect::<Result<Vec<_>>>()?, false)
        })
    }

    fn merge(&self, blocks: &[Block], _oldest: bool) -> Result<Block> {
        let all = self.layout.concat(blocks)?;
        let ranking = self.ranking(&all, &all)?;
        let best = |rows: &[u32]| rows.iter().copied().max_by(|&a, &b| ranking(a as usize, b as usize));
        all.take(&Sorted::new(&all.keys).groups().filter_map(best).collect::<Vec<_>>().into())
    }

    fn rows(&self, blocks: &[Block], columns: &[usize]) -> Result<RecordBatch> {
        Ok(self.merge(blocks, true)?.entries.project(columns)?)
    }

    fn retract(&self, _: Block, _: Block, _: &Stack, _: &[Stack]) -> Result<Block> {
        Err(Error::internal("an event was taken back from a stream, which only grows"))
    }
}
