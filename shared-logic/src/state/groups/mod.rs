//! A part that holds the partial aggregates of groups.
//!
//! An input row is the key, the event time if the groups are sessions, then each fold's input. An entry is
//! the key, the session's first and last time, each fold's state, the number of rows, and its effect on
//! older entries. A finished row is the key, the session's first time, then each fold's value.

mod collect;
mod collected;
mod fold;
mod grouping;
mod numbering;
mod retract;
mod rollup;
mod table;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, BooleanArray, Int8Array, Int64Array, RecordBatch, TimestampMicrosecondArray,
    UInt32Array, new_null_array,
};
use arrow::compute::{concat_batches, filter_record_batch, take, take_arrays};
use arrow::datatypes::{DataType, Int8Type, Int64Type, SchemaRef, TimestampMicrosecondType};
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
pub(crate) use fold::{Fold, Retraction};
use grouping::{DELETE, Grouping, MERGE, Span};
use itertools::Itertools;
pub(crate) use numbering::packed;

use super::{Block, Buffered, Collector, Keeper, Layout, Sorted, Stack, assemble, nullable_schema};
use crate::Result;
use crate::catalog::timestamp_type;

pub(crate) struct Groups {
    layout: Layout,
    finished: SchemaRef,
    /// The gap of the session window, in microseconds.
    gap: Option<i64>,
    folds: Vec<Placed>,
    seed: Option<Block>,
}

/// A fold, with its columns in an input row and in an entry.
struct Placed {
    fold: Fold,
    input: Range<usize>,
    state: Range<usize>,
}

impl Groups {
    /// `totals` holds the keys of the groups that exist with no input.
    pub fn new(
        keys: Vec<DataType>,
        gap: Option<i64>,
        folds: Vec<Fold>,
        totals: &[RecordBatch],
    ) -> Result<Self> {
        let key_columns = keys.len();
        let (mut entry, mut finished) = (keys.clone(), keys);
        if gap.is_some() {
            entry.extend([timestamp_type(), timestamp_type()]);
            finished.push(timestamp_type());
        }
        let (mut placed, mut input) = (Vec::new(), finished.len()..finished.len());
        for fold in folds {
            input = input.end..input.end + fold.input_columns();
            let state = entry.len()..entry.len() + fold.state.len();
            entry.extend(fold.state.iter().cloned());
            finished.push(fold.function.field().data_type().clone());
            placed.push(Placed { fold, input: input.clone(), state });
        }
        entry.extend([DataType::Int64, DataType::Int8]);
        let layout = Layout::new(entry, key_columns)?;
        let mut groups = Self { layout, finished: nullable_schema(finished), gap, folds: placed, seed: None };
        // Building the empty states also shows at once whether each function can accumulate its arguments.
        let empty =
            groups.folds.iter().map(|placed| placed.fold.empty_state()).collect::<Result<Vec<_>>>()?;
        let seeds = totals.iter().map(|key| {
            // The seed counts as a row, so that its group never looks emptied.
            let columns = [key.columns(), &empty.concat(), &bookkeeping(vec![1], vec![MERGE])].concat();
            groups.layout.block(columns, 1)
        });
        groups.seed =
            Some(groups.merge(&seeds.collect::<Result<Vec<_>>>()?, true)?).filter(|seed| !seed.is_empty());
        Ok(groups)
    }

    fn row_counts<'a>(&self, block: &'a Block) -> &'a [i64] {
        block.entries.column(self.layout.schema.fields().len() - 2).as_primitive::<Int64Type>().values()
    }

    /// Groups the entries of `blocks`, and returns them as one block.
    fn group(&self, blocks: &[Block]) -> Result<(Block, Grouping)> {
        let all = self.layout.concat(blocks)?;
        let columns = all.entries.columns();
        let effects = columns[columns.len() - 1].as_primitive::<Int8Type>().values();
        let first = self.layout.key_columns;
        let spans = self.gap.map(|gap| (gap, spans(&columns[first], &columns[first + 1])));
        let sessions = spans.as_ref().map(|(gap, spans)| (*gap, &spans[..]));
        let grouping = Grouping::new(&Sorted::new(&all.keys), effects, sessions);
        Ok((all, grouping))
    }

    /// Whether no entry takes anything back from another.
    fn only_add(&self, blocks: &[Block]) -> bool {
        blocks.iter().all(|block| {
            let effects = block.entries.column(block.entries.num_columns() - 1).as_primitive::<Int8Type>();
            let entries = effects.values().iter().zip(self.row_counts(block));
            entries.fold(true, |adds, (&effect, &count)| adds & (effect == MERGE) & (count > 0))
        })
    }

    /// Whether no entry merges with another or stands for a group that is gone. No block is empty.
    fn are_whole_groups(&self, blocks: &[Block]) -> bool {
        blocks.iter().tuple_windows().all(|(a, b)| a.keys.value(a.len() - 1) < b.keys.value(0))
            && blocks.iter().all(|block| !self.row_counts(block).contains(&0))
    }

    /// Whether [`Self::finish_alone`] can take `blocks`. Sessions of one key may merge even within a block.
    fn can_finish_alone(&self, blocks: &[Block]) -> bool {
        self.gap.is_none() && blocks.iter().all(|block| !block.is_empty())
    }

    /// The chosen columns of a finished row for each entry.
    fn finish_alone(&self, blocks: &[Block], columns: &[usize]) -> Result<RecordBatch> {
        let schema = Arc::new(self.finished.project(columns)?);
        let finish = |block: &Block| {
            let total = block.len();
            let merging = Merging { entries: block.clone(), groups: (0..total).collect(), total };
            let finish = |&column: &usize| match column.checked_sub(self.layout.key_columns) {
                None => Ok(block.entries.column(column).clone()),
                Some(fold) => Ok(merging.fold(&self.folds[fold])?.evaluate(EmitTo::All)?),
            };
            assemble(&schema, columns.iter().map(finish).collect::<Result<_>>()?, total)
        };
        match blocks {
            [only] => finish(only),
            _ => Ok(concat_batches(&schema, &blocks.iter().map(finish).collect::<Result<Vec<_>>>()?)?),
        }
    }

    fn tombstones(&self, of: &Block) -> Result<Block> {
        let (rows, fields) = (of.len(), self.layout.schema.fields());
        let mut columns = of.entries.columns()[..self.layout.key_columns].to_vec();
        columns.extend(
            fields[columns.len()..fields.len() - 2].iter().map(|f| new_null_array(f.data_type(), rows)),
        );
        columns.extend(bookkeeping(vec![0; rows], vec![DELETE; rows]));
        self.layout.keyed(of.keys.clone(), columns)
    }

    /// `block` in key order. Entries of one key keep their order.
    fn sort(block: &Block) -> Result<Block> {
        block.take(&Sorted::new(&block.keys).rows.into())
    }
}

/// The last two columns of entries.
fn bookkeeping(row_counts: Vec<i64>, effects: Vec<i8>) -> [ArrayRef; 2] {
    [Arc::new(Int64Array::from(row_counts)), Arc::new(Int8Array::from(effects))]
}

fn spans(starts: &ArrayRef, ends: &ArrayRef) -> Vec<Span> {
    let [starts, ends] = [starts, ends].map(AsArray::as_primitive::<TimestampMicrosecondType>);
    starts.iter().zip(ends).map(|(start, end)| start.zip(end)).collect()
}

fn span_columns(spans: &[Span]) -> [ArrayRef; 2] {
    let column = |end: fn((i64, i64)) -> i64| -> ArrayRef {
        let times: TimestampMicrosecondArray = spans.iter().map(|span| span.map(end)).collect();
        Arc::new(times.with_data_type(timestamp_type()))
    };
    [column(|span| span.0), column(|span| span.1)]
}

/// The entries that count, with the group that each merges into.
struct Merging {
    entries: Block,
    groups: Vec<usize>,
    total: usize,
}

impl Merging {
    fn new(all: &Block, grouping: &Grouping) -> Result<Self> {
        let (rows, groups) = grouping.live();
        let entries = rows.map_or_else(|| Ok(all.clone()), |rows| all.take(&rows))?;
        Ok(Self { entries, groups, total: grouping.leaders.len() })
    }

    fn fold(&self, placed: &Placed) -> Result<Box<dyn GroupsAccumulator>> {
        let mut accumulator = placed.fold.accumulator()?;
        accumulator.merge_batch(
            &self.entries.entries.columns()[placed.state.clone()],
            &self.groups,
            self.total,
        )?;
        Ok(accumulator)
    }

    fn row_counts(&self, groups: &Groups) -> Vec<i64> {
        let mut totals = vec![0; self.total];
        for (&group, count) in self.groups.iter().zip(groups.row_counts(&self.entries)) {
            totals[group] += count;
        }
        totals
    }
}

impl Keeper for Groups {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn collector(&self) -> Result<Box<dyn Collector + '_>> {
        match self.gap {
            Some(gap) => Buffered::boxed(move |rows| self.sessions(rows, gap)),
            None => Ok(Box::new(collect::Hashed::new(self)?)),
        }
    }

    fn merge(&self, blocks: &[Block], oldest: bool) -> Result<Block> {
        let (all, mut grouping) = self.group(blocks)?;
        let mut merged = self.layout.empty();
        if !grouping.leaders.is_empty() {
            let merging = Merging::new(&all, &grouping)?;
            let leaders = UInt32Array::from(std::mem::take(&mut grouping.leaders));
            let mut columns = take_arrays(&all.entries.columns()[..self.layout.key_columns], &leaders, None)?;
            if self.gap.is_some() {
                columns.extend(span_columns(&grouping.spans));
            }
            for placed in &self.folds {
                columns.extend(merging.fold(placed)?.state(EmitTo::All)?);
            }
            columns.extend(bookkeeping(merging.row_counts(self), grouping.effects));
            merged = self.layout.keyed(take(&all.keys, &leaders, None)?.as_binary().clone(), columns)?;
        }
        if oldest {
            let counts = self.row_counts(&merged);
            if counts.contains(&0) {
                merged = merged.filter(&counts.iter().map(|&count| Some(count != 0)).collect())?;
            }
        } else if !grouping.tombstones.is_empty() {
            merged = Self::sort(&self.layout.concat(&[merged, all.take(&grouping.tombstones.into())?])?)?;
        }
        Ok(merged)
    }

    fn rows(&self, blocks: &[Block], columns: &[usize]) -> Result<RecordBatch> {
        if self.can_finish_alone(blocks) && self.are_whole_groups(blocks) {
            return self.finish_alone(blocks, columns);
        }
        let schema = Arc::new(self.finished.project(columns)?);
        let (all, grouping) = self.group(blocks)?;
        if grouping.leaders.is_empty() {
            return Ok(RecordBatch::new_empty(schema));
        }
        let merging = Merging::new(&all, &grouping)?;
        let leaders = UInt32Array::from(grouping.leaders);
        let first_fold = self.finished.fields().len() - self.folds.len();
        let finish = |&column: &usize| -> Result<ArrayRef> {
            // A session's leader is its earliest entry, so the start is read like a key.
            Ok(match column.checked_sub(first_fold) {
                None => take(all.entries.column(column), &leaders, None)?,
                Some(fold) => merging.fold(&self.folds[fold])?.evaluate(EmitTo::All)?,
            })
        };
        let rows = assemble(&schema, columns.iter().map(finish).collect::<Result<_>>()?, leaders.len())?;
        let counts = merging.row_counts(self);
        if !counts.contains(&0) {
            return Ok(rows);
        }
        Ok(filter_record_batch(
            &rows,
            &counts.iter().map(|&count| Some(count != 0)).collect::<BooleanArray>(),
        )?)
    }

    fn pieces(&self, blocks: &[Block], columns: &[usize]) -> Result<RecordBatch> {
        if self.can_finish_alone(blocks) && self.only_add(blocks) {
            self.finish_alone(blocks, columns)
        } else {
            self.rows(blocks, columns)
        }
    }

    fn combiner(&self, column: usize) -> Option<&str> {
        let fold = column.checked_sub(self.layout.key_columns).filter(|_| self.gap.is_none())?;
        self.folds[fold].fold.combiner()
    }

    fn states(&self, blocks: &[Block], columns: &[usize]) -> Result<RecordBatch> {
        self.live_states(blocks, columns)
    }

    fn retract(&self, added: Block, removed: Block, earlier: &Stack, support: &[Stack]) -> Result<Block> {
        match self.gap {
            Some(gap) => self.restate_sessions(added, &removed, &support[0], gap),
            None => self.restate_groups(added, &removed, earlier, support),
        }
    }

    fn seed(&self) -> Option<&Block> {
        self.seed.as_ref()
    }
}
