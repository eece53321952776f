//! From weighted input rows to the entries of groups.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, Int64Array, UInt32Array};
use arrow::compute::kernels::numeric::neg;
use arrow::compute::{take, take_arrays};
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use itertools::Itertools;

use super::grouping::Grouping;
use super::numbering::{Numbering, numbering};
use super::{Groups, Slot, counts, span_columns, spans};
use crate::Result;
use crate::state::{Block, Change, Collector, Merger, Sorted};

/// Accumulators only add, so retracted rows are aggregated apart, and negated in the end.
pub(super) struct Signed<'a> {
    added: Hashed<'a>,
    retracted: Option<Hashed<'a>>,
}

impl<'a> Signed<'a> {
    pub fn new(groups: &'a Groups) -> Result<Self> {
        Ok(Self { added: Hashed::new(groups)?, retracted: None })
    }

    fn held(&self) -> usize {
        self.added.memory() + self.retracted.as_ref().map_or(0, Hashed::memory)
    }
}

impl Collector for Signed<'_> {
    fn push(&mut self, change: Change) -> Result<()> {
        let retracts = |weights: &&Int64Array| weights.values().iter().any(|&weight| weight < 0);
        let Some(weights) = change.weights.as_ref().filter(retracts) else { return self.added.push(&change) };
        self.added.push(&change.filter(&BooleanArray::from_unary(weights, |weight| weight > 0))?)?;
        let Change { rows, weights } =
            change.filter(&BooleanArray::from_unary(weights, |weight| weight < 0))?;
        let retracted = Change { rows, weights: weights.map(|weights| weights.unary(|weight| -weight)) };
        match &mut self.retracted {
            Some(table) => table.push(&retracted),
            None => self.retracted.insert(Hashed::new(self.added.groups)?).push(&retracted),
        }
    }

    fn memory(&self) -> usize {
        self.held() + self.scratch()
    }

    /// Sorting the groups encodes their keys, and makes a second copy.
    fn scratch(&self) -> usize {
        2 * self.held()
    }

    fn finish(self: Box<Self>) -> Result<Block> {
        let groups = self.added.groups;
        let added = self.added.entries()?;
        let Some(retracted) = self.retracted else {
            return added.take(&Sorted::new(&added.keys).rows.into());
        };
        let Block { keys, entries } = retracted.entries()?;
        let mut columns = entries.columns()[..groups.layout.key_columns].to_vec();
        for slot in &groups.slots {
            columns.extend(slot.partial.negate(&entries.columns()[slot.state.clone()])?);
        }
        columns.push(neg(entries.column(columns.len()))?);
        groups.merge(&[added, groups.layout.keyed(keys, columns)?], false)
    }
}

/// Aggregates through a hash table, so that only the groups are sorted.
struct Hashed<'a> {
    groups: &'a Groups,
    /// `None` when there is no key, and so one group.
    keys: Option<Box<dyn Numbering>>,
    /// `None` for a count that has so far been that of the rows.
    accumulators: Vec<Option<Box<dyn GroupsAccumulator>>>,
    row_counts: Vec<i64>,
    group_of: Vec<usize>,
}

impl<'a> Hashed<'a> {
    fn new(groups: &'a Groups) -> Result<Self> {
        let layout = &groups.layout;
        let accumulator = |slot: &Slot| (!slot.partial.counts_rows()).then(|| slot.partial.accumulator());
        Ok(Self {
            groups,
            keys: (layout.key_columns > 0).then(|| numbering(Arc::clone(&layout.key_schema))).transpose()?,
            accumulators: groups.slots.iter().map(|slot| accumulator(slot).transpose()).try_collect()?,
            row_counts: Vec::new(),
            group_of: Vec::new(),
        })
    }

    /// Every weight is positive.
    fn push(&mut self, change: &Change) -> Result<()> {
        if change.is_empty() {
            return Ok(());
        }
        let columns = change.rows.columns();
        for (slot, accumulator) in self.groups.slots.iter().zip(&mut self.accumulators) {
            if accumulator.is_none() && columns[slot.input.start].logical_null_count() > 0 {
                let (so_far, groups) =
                    (counts(self.row_counts.clone()), (0..self.row_counts.len()).collect_vec());
                accumulator.insert(slot.partial.accumulator()?).merge_batch(
                    &[so_far],
                    &groups,
                    groups.len(),
                )?;
            }
        }
        let total = match &mut self.keys {
            Some(keys) => keys.number(&columns[..self.groups.layout.key_columns], &mut self.group_of)?,
            None => {
                self.group_of.resize(change.len(), 0);
                1
            }
        };
        self.row_counts.resize(total, 0);
        let weights = change.weights.as_ref().map(|weights| &weights.values()[..]);
        match weights {
            None => self.group_of.iter().for_each(|&group| self.row_counts[group] += 1),
            Some(weights) => {
                self.group_of
                    .iter()
                    .zip(weights)
                    .for_each(|(&group, weight)| self.row_counts[group] += weight);
            }
        }
        for (slot, accumulator) in self.groups.slots.iter().zip(&mut self.accumulators) {
            let Some(accumulator) = accumulator else { continue };
            let input = &columns[slot.input.clone()];
            slot.partial.update(accumulator.as_mut(), input, weights, &self.group_of, total)?;
        }
        Ok(())
    }

    fn memory(&self) -> usize {
        let states: usize = self.accumulators.iter().flatten().map(|accumulator| accumulator.size()).sum();
        states + self.keys.as_ref().map_or(0, |keys| keys.memory()) + 8 * self.row_counts.len()
    }

    /// In no order.
    fn entries(mut self) -> Result<Block> {
        let total = self.row_counts.len();
        if total == 0 {
            return Ok(self.groups.layout.empty());
        }
        let mut columns = self.keys.map(|keys| keys.keys()).transpose()?.unwrap_or_default();
        let row_counts = counts(self.row_counts);
        for accumulator in &mut self.accumulators {
            match accumulator {
                Some(accumulator) => columns.extend(accumulator.state(EmitTo::All)?),
                None => columns.push(row_counts.clone()),
            }
        }
        columns.push(row_counts);
        self.groups.layout.block(columns, total)
    }
}

impl Groups {
    /// The sessions among some input rows.
    pub(super) fn sessions(&self, changes: &[Change], gap: i64) -> Result<Block> {
        let Some(first) = changes.iter().find(|change| !change.is_empty()) else {
            return Ok(self.layout.empty());
        };
        let all = Change::concat(first.rows.schema_ref(), changes)?;
        let (key, rest) = all.rows.columns().split_at(self.layout.key_columns);
        let keys = self.layout.encode(key, all.len())?;
        let grouping = Grouping::new(&Sorted::new(&keys), Some((gap, &spans(&rest[0], &rest[0]))));
        let row_counts = grouping.totals(&(0..all.len()).map(|row| all.weight(row)).collect_vec());
        let leaders = UInt32Array::from(grouping.leaders);
        let mut columns = take_arrays(key, &leaders, None)?;
        columns.extend(span_columns(&grouping.spans));
        let weights = all.weights.as_ref().map(|weights| &weights.values()[..]);
        for slot in &self.slots {
            let (mut accumulator, input) =
                (slot.partial.accumulator()?, &all.rows.columns()[slot.input.clone()]);
            slot.partial.update(accumulator.as_mut(), input, weights, &grouping.group_of, leaders.len())?;
            columns.extend(accumulator.state(EmitTo::All)?);
        }
        columns.push(counts(row_counts));
        self.layout.keyed(take(&keys, &leaders, None)?.as_binary().clone(), columns)
    }
}
