//! A part that finds, for each key of a keyed stream, the one event that counts.
//!
//! Offsets order the events of one partition, and only times can compare those of two. Together they make no
//! total order, so the part keeps each key's best event in each partition, and the best of those counts:
//!
//! ```text
//! partition 0   offset 7 at 12:10, offset 8 at 12:00   ->  offset 8
//! partition 1   offset 3 at 12:05                      ->  offset 3, which counts
//! ```
//!
//! An entry is the key, `_partition`, any version, `_order`, then the rest. A deletion stays as an entry, since it
//! must still outrank an older version that arrives later.

use std::cmp::Ordering;
use std::collections::HashSet;

use arrow::array::{
    AsArray, BinaryArray, BooleanArray, DynComparator, Int32Array, RecordBatch, make_comparator,
};
use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use itertools::Itertools;

use super::{Block, Blocks, Buffered, Change, Collector, Layout, Merger, Sorted, Stack};
use crate::{Partition, Result};

/// The bytes of `_partition` at the end of an encoded key, and those of the time at the start of `_order`.
const PARTITION_BYTES: usize = 1 + size_of::<i32>();
const TIME_BYTES: usize = size_of::<i64>();

pub(crate) struct Latest {
    layout: Layout,
    ranking_columns: usize,
    highest_wins: bool,
}

/// Compares the entries of one block. The one that counts is the greater.
struct Ranking<'a> {
    version: Option<DynComparator>,
    partitions: &'a Int32Array,
    orders: &'a BinaryArray,
    highest_wins: bool,
}

impl Ranking<'_> {
    fn compare(&self, a: usize, b: usize) -> Ordering {
        // The offsets of loads start again with each, so there the time decides.
        let partition = Partition(self.partitions.value(a));
        let by_offset = partition.is_logged() && partition.0 == self.partitions.value(b);
        let order = |row| &self.orders.value(row)[if by_offset { TIME_BYTES } else { 0 }..];
        let by_version = self.version.as_ref().map_or(Ordering::Equal, |compare| compare(a, b));
        let ordering = by_version.then_with(|| order(a).cmp(order(b)));
        if self.highest_wins { ordering } else { ordering.reverse() }
    }

    /// `rows` must be all of one partition, or each of another.
    fn best(&self, rows: impl Iterator<Item = usize>) -> Option<u32> {
        rows.max_by(|&a, &b| self.compare(a, b)).map(|row| row as u32)
    }
}

/// The stream's key in an entry, which is a prefix of the entry's own.
fn stream_key(block: &Block, row: usize) -> &[u8] {
    let key = block.keys.value(row);
    &key[..key.len() - PARTITION_BYTES]
}

impl Latest {
    /// `key_columns` are those of the stream's key.
    pub fn new(
        types: Vec<DataType>,
        key_columns: usize,
        ranking_columns: usize,
        highest_wins: bool,
    ) -> Result<Self> {
        Ok(Self { layout: Layout::new(types, key_columns + 1)?, ranking_columns, highest_wins })
    }

    fn ranking<'a>(&self, block: &'a Block) -> Result<Ranking<'a>> {
        let (columns, first) = (block.entries.columns(), self.layout.key_columns);
        let version = (self.ranking_columns > 1)
            .then(|| make_comparator(&columns[first], &columns[first], SortOptions::default()));
        Ok(Ranking {
            version: version.transpose()?,
            partitions: columns[first - 1].as_primitive(),
            orders: columns[first + self.ranking_columns - 1].as_binary(),
            highest_wins: self.highest_wins,
        })
    }

    /// The entries that count once `new` is added, and those that counted in their place.
    pub fn displace(&self, earlier: &Stack, new: &Block) -> Result<(RecordBatch, RecordBatch)> {
        let keys = (0..new.len()).map(|row| stream_key(new, row)).dedup().collect_vec();
        let old = earlier.fetch(&keys)?;
        let all = self.layout.concat(&[old.clone(), new.clone()])?;
        let ranking = self.ranking(&all)?;
        let (mut olds, mut news) = ((0..old.len()).peekable(), (old.len()..all.len()).peekable());
        let (mut winners, mut losers, mut rivals) = (Vec::new(), Vec::new(), Vec::new());
        for key in keys {
            let has_key = |row: &usize| stream_key(&all, *row) == key;
            rivals.clear();
            rivals.extend(olds.peeking_take_while(has_key));
            let before = ranking.best(rivals.iter().copied());
            for row in news.peeking_take_while(has_key) {
                let partition = ranking.partitions.value(row);
                match rivals.iter_mut().find(|rival| ranking.partitions.value(**rival) == partition) {
                    Some(rival) if ranking.compare(row, *rival).is_gt() => *rival = row,
                    Some(_) => {}
                    None => rivals.push(row),
                }
            }
            let after = ranking.best(rivals.iter().copied());
            if after != before {
                winners.extend(after);
                losers.extend(before);
            }
        }
        Ok((all.take(&winners.into())?.entries, all.take(&losers.into())?.entries))
    }

    /// Marks those of `events` that count in `stack`, which holds them all. They have the columns of entries.
    pub fn count_in(&self, stack: &Stack, events: &RecordBatch) -> Result<BooleanArray> {
        let events = self.layout.block(events.columns().to_vec(), events.num_rows())?;
        let keys = (0..events.len()).map(|row| stream_key(&events, row)).sorted().dedup().collect_vec();
        let winners = self.winners(&stack.fetch(&keys)?)?;
        let order = self.layout.key_columns + self.ranking_columns - 1;
        let winners: HashSet<_> = winners.column(order).as_binary::<i32>().iter().collect();
        let orders = events.entries.column(order).as_binary::<i32>();
        Ok(orders.iter().map(|order| Some(winners.contains(&order))).collect())
    }

    /// Gives the entries of one merged run in blocks that each hold all of their stream's keys.
    pub fn by_whole_keys(&self, run: Blocks, sink: &mut dyn FnMut(&Block) -> Result<()>) -> Result<()> {
        // The entries of a block's last key may go on in the next.
        let (mut run, mut open) = (run.peekable(), None);
        while let Some(block) = run.next() {
            let block = self.layout.concat(&open.take().into_iter().chain([block?]).collect_vec())?;
            let mut closed = block.len();
            if run.peek().is_some() && !block.is_empty() {
                closed = block.seek(0, |key| key < stream_key(&block, block.len() - 1));
                open = Some(block.slice(closed..block.len()));
            }
            sink(&block.slice(0..closed))?;
        }
        Ok(())
    }

    /// The entries that count among merged ones.
    pub fn winners(&self, merged: &Block) -> Result<RecordBatch> {
        let ranking = self.ranking(merged)?;
        let keys = (0..merged.len()).chunk_by(|&row| stream_key(merged, row));
        let winners = keys.into_iter().filter_map(|(_, rows)| ranking.best(rows)).collect_vec();
        if winners.len() == merged.len() {
            return Ok(merged.entries.clone());
        }
        Ok(merged.take(&winners.into())?.entries)
    }
}

impl Merger for Latest {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn rules(&self) -> String {
        format!("latest by {}, highest {}", self.ranking_columns, self.highest_wins)
    }

    fn row_columns(&self) -> usize {
        self.layout.schema.fields().len()
    }

    fn collector(&self) -> Result<Box<dyn Collector + '_>> {
        Buffered::boxed(|changes| {
            let blocks = changes
                .iter()
                .map(|Change { rows, .. }| self.layout.block(rows.columns().to_vec(), rows.num_rows()));
            self.merge(&blocks.collect::<Result<Vec<_>>>()?, false)
        })
    }

    fn merge(&self, blocks: &[Block], _oldest: bool) -> Result<Block> {
        let all = self.layout.concat(blocks)?;
        let ranking = self.ranking(&all)?;
        let best = |rows: &[u32]| ranking.best(rows.iter().map(|&row| row as usize));
        all.take(&Vec::from_iter(Sorted::new(&all.keys).groups().filter_map(best)).into())
    }

    fn rows(&self, blocks: &[Block], columns: &[usize]) -> Result<Change> {
        Ok(Change::added(self.winners(&self.merge(blocks, true)?)?.project(columns)?))
    }
}
