//! Taking rows back out of groups.
//!
//! Counts and exact sums subtract. Every other fold has a supporting [`Bag`] of its input by group, from
//! which the groups that lost rows are recomputed; their entries then replace the older ones. Sessions have
//! one bag of whole input rows, since a lost event can split a session.

use arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array, make_comparator};
use arrow::compute::kernels::numeric::neg;
use arrow::compute::{SortOptions, cast, interleave, take, take_arrays};
use datafusion::logical_expr::EmitTo;
use itertools::Itertools;

use super::grouping::{DELETE, REPLACE};
use super::{Groups, Placed, Retraction, bookkeeping};
use crate::state::{Bag, Block, Keeper, Stack};
use crate::{Error, Result};

impl Groups {
    /// The input columns of each supporting bag, in the order that `retract` expects them.
    pub fn support(&self) -> Vec<Vec<usize>> {
        let key = 0..self.layout.key_columns;
        if self.gap.is_some() {
            return vec![(0..self.folds.last().map_or(key.end + 1, |placed| placed.input.end)).collect()];
        }
        self.recomputed().map(|placed| key.clone().chain(placed.input.clone()).collect()).collect()
    }

    fn recomputed(&self) -> impl Iterator<Item = &Placed> {
        self.folds.iter().filter(|placed| placed.fold.retraction() != Retraction::Subtract)
    }

    pub(super) fn restate_sessions(
        &self,
        added: Block,
        removed: &Block,
        rows: &Stack,
        gap: i64,
    ) -> Result<Block> {
        let left = rows.fetch(&removed.distinct_keys())?;
        let input = (0..rows.keeper.layout().key_columns).collect_vec();
        let left: RecordBatch = rows.keeper.rows(&[left], &input)?;
        self.merge(&[added, self.tombstones(removed)?, self.sessions(&[left], gap)?], false)
    }

    pub(super) fn restate_groups(
        &self,
        added: Block,
        removed: &Block,
        earlier: &Stack,
        support: &[Stack],
    ) -> Result<Block> {
        let change = self.merge(&[added, self.negated(removed)?], false)?;
        if support.is_empty() {
            return Ok(change);
        }
        // One entry for each entry of `removed`. Its recomputed folds still include the removed rows.
        let keys = removed.distinct_keys();
        let mut blocks = earlier.gather(&keys)?;
        blocks.push(change.select(&keys)?);
        let whole = self.merge(&blocks, false)?;
        let row_counts = self.row_counts(&whole);
        let mut columns = whole.entries.columns().to_vec();
        for (placed, bag) in self.recomputed().zip(support) {
            let stale = stale(placed, &whole, removed)?.filter(|&group| row_counts[group] != 0).collect_vec();
            if stale.is_empty() {
                continue;
            }
            let mut picks = (0..whole.len()).map(|group| (0, group)).collect_vec();
            stale.iter().enumerate().for_each(|(place, &group)| picks[group] = (1, place));
            let fresh = self.recompute(placed, bag, &stale.iter().map(|&group| keys[group]).collect_vec())?;
            for (column, fresh) in columns[placed.state.clone()].iter_mut().zip(fresh) {
                *column = interleave(&[column, &cast(&fresh, column.data_type())?], &picks)?;
            }
        }
        let effects = row_counts.iter().map(|&count| if count == 0 { DELETE } else { REPLACE }).collect();
        columns.truncate(columns.len() - 2);
        columns.extend(bookkeeping(row_counts.to_vec(), effects));
        self.merge(&[change, self.layout.keyed(whole.keys.clone(), columns)?], false)
    }

    /// Entries that subtract `removed` where that is exact, and leave the other folds alone.
    fn negated(&self, removed: &Block) -> Result<Block> {
        let mut columns = removed.entries.columns().to_vec();
        let first_row = UInt32Array::from_value(0, removed.len());
        for placed in &self.folds {
            let state = &mut columns[placed.state.clone()];
            let negated: Vec<ArrayRef> = match placed.fold.retraction() {
                Retraction::Subtract => state.iter().map(|column| neg(column)).try_collect()?,
                _ => placed
                    .fold
                    .empty_state()?
                    .iter()
                    .map(|empty| take(empty, &first_row, None))
                    .try_collect()?,
            };
            state.clone_from_slice(&negated);
        }
        let row_counts = columns.len() - 2;
        columns[row_counts] = neg(&columns[row_counts])?;
        self.layout.keyed(removed.keys.clone(), columns)
    }

    /// One fold's state for each of the sorted `keys`, from its bag.
    fn recompute(&self, placed: &Placed, bag: &Stack, keys: &[&[u8]]) -> Result<Vec<ArrayRef>> {
        let found = bag.fetch(keys)?;
        let mut group_of = Vec::with_capacity(found.len());
        for (group, key) in keys.iter().enumerate() {
            let entries = found.find(group_of.len(), key);
            if entries.is_empty() {
                return Err(Error::internal("a group has rows that its supporting state lacks"));
            }
            group_of.resize(entries.end, group);
        }
        let rows = Bag::repeated(&found);
        let input = &found.entries.columns()[self.layout.key_columns..][..placed.input.len()];
        let group_of = rows.values().iter().map(|&row| group_of[row as usize]).collect_vec();
        let mut accumulator = placed.fold.accumulator()?;
        placed.fold.update(accumulator.as_mut(), &take_arrays(input, &rows, None)?, &group_of, keys.len())?;
        Ok(accumulator.state(EmitTo::All)?)
    }
}

/// The groups whose state for this fold may rest on a removed row.
fn stale(placed: &Placed, whole: &Block, removed: &Block) -> Result<impl Iterator<Item = usize>> {
    let chooses = placed.fold.retraction() == Retraction::RecomputeIfChosen;
    let comparators: Vec<_> = (placed.state.clone().filter(|_| chooses))
        .map(|c| make_comparator(whole.entries.column(c), removed.entries.column(c), SortOptions::default()))
        .try_collect()?;
    Ok((0..whole.len()).filter(move |&group| comparators.iter().all(|compare| compare(group, group).is_eq())))
}
