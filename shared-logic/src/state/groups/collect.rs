//! From input rows to the entries of groups.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take, take_arrays};
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use itertools::Itertools;

use super::grouping::{Grouping, MERGE};
use super::numbering::{Numbering, numbering};
use super::{Groups, bookkeeping, span_columns, spans};
use crate::Result;
use crate::state::{Block, Collector, Sorted};

/// Aggregates through a hash table, so that only the groups are sorted.
pub(super) struct Hashed<'a> {
    groups: &'a Groups,
    /// `None` when there is no key, and so one group.
    keys: Option<Box<dyn Numbering>>,
    accumulators: Vec<Box<dyn GroupsAccumulator>>,
    row_counts: Vec<i64>,
    group_of: Vec<usize>,
}

impl<'a> Hashed<'a> {
    pub fn new(groups: &'a Groups) -> Result<Self> {
        let layout = &groups.layout;
        let key = Arc::new(layout.schema.project(&(0..layout.key_columns).collect_vec())?);
        Ok(Self {
            groups,
            keys: (layout.key_columns > 0).then(|| numbering(key)).transpose()?,
            accumulators: groups.folds.iter().map(|placed| placed.fold.accumulator()).try_collect()?,
            row_counts: Vec::new(),
            group_of: Vec::new(),
        })
    }
}

impl Collector for Hashed<'_> {
    fn push(&mut self, rows: RecordBatch) -> Result<()> {
        if rows.num_rows() == 0 {
            return Ok(());
        }
        let total = match &mut self.keys {
            Some(keys) => {
                keys.number(&rows.columns()[..self.groups.layout.key_columns], &mut self.group_of)?
            }
            None => {
                self.group_of.resize(rows.num_rows(), 0);
                1
            }
        };
        self.row_counts.resize(total, 0);
        for &group in &self.group_of {
            self.row_counts[group] += 1;
        }
        for (placed, accumulator) in self.groups.folds.iter().zip(&mut self.accumulators) {
            placed.fold.update(
                accumulator.as_mut(),
                &rows.columns()[placed.input.clone()],
                &self.group_of,
                total,
            )?;
        }
        Ok(())
    }

    fn memory(&self) -> usize {
        let states: usize = self.accumulators.iter().map(|accumulator| accumulator.size()).sum();
        // Sorting the groups makes a second copy.
        2 * (states + self.keys.as_ref().map_or(0, |keys| keys.memory()) + 8 * self.row_counts.len())
    }

    fn finish(mut self: Box<Self>) -> Result<Block> {
        let total = self.row_counts.len();
        if total == 0 {
            return Ok(self.groups.layout.empty());
        }
        let mut columns = self.keys.map(|keys| keys.keys()).transpose()?.unwrap_or_default();
        for accumulator in &mut self.accumulators {
            columns.extend(accumulator.state(EmitTo::All)?);
        }
        columns.extend(bookkeeping(self.row_counts, vec![MERGE; total]));
        Groups::sort(&self.groups.layout.block(columns, total)?)
    }
}

impl Groups {
    /// The sessions among some input rows.
    pub(super) fn sessions(&self, batches: &[RecordBatch], gap: i64) -> Result<Block> {
        let Some(first) = batches.iter().find(|rows| rows.num_rows() > 0) else {
            return Ok(self.layout.empty());
        };
        let rows = concat_batches(first.schema_ref(), batches)?;
        let (key, rest) = rows.columns().split_at(self.layout.key_columns);
        let keys = self.layout.encode(key, rows.num_rows())?;
        let effects = vec![MERGE; rows.num_rows()];
        let grouping = Grouping::new(&Sorted::new(&keys), &effects, Some((gap, &spans(&rest[0], &rest[0]))));
        let (_, group_of) = grouping.live();
        let leaders = UInt32Array::from(grouping.leaders);
        let mut columns = take_arrays(key, &leaders, None)?;
        columns.extend(span_columns(&grouping.spans));
        for placed in &self.folds {
            let mut accumulator = placed.fold.accumulator()?;
            placed.fold.update(
                accumulator.as_mut(),
                &rows.columns()[placed.input.clone()],
                &group_of,
                leaders.len(),
            )?;
            columns.extend(accumulator.state(EmitTo::All)?);
        }
        let mut row_counts = vec![0; leaders.len()];
        group_of.iter().for_each(|&group| row_counts[group] += 1);
        columns.extend(bookkeeping(row_counts, grouping.effects));
        self.layout.keyed(take(&keys, &leaders, None)?.as_binary().clone(), columns)
    }
}
