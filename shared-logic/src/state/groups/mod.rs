//! A part that holds the partial aggregates of groups.
//!
//! An input row is the key, the event time if the groups are sessions, then each aggregate's input. An entry is the key,
//! the session's first and last time, each aggregate's state, and the number of rows. A finished row is the key, the
//! session's first time, then each aggregate's value.
//!
//! Nothing is read in order to write. A retracted row gives an entry whose state is negated, and merging cancels it:
//!
//! ```text
//! stored    key a: sum 9, 2 rows
//! 4 → 5     key a: sum +1, 0 rows
//! ```

mod collect;
mod collected;
mod exact_floats;
mod grouping;
mod numbering;
mod partial;
mod rollup;
mod table;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, TimestampMicrosecondArray, UInt32Array,
};
use arrow::compute::{concat_batches, filter_record_batch, take, take_arrays};
use arrow::datatypes::{DataType, Int64Type, SchemaRef, TimestampMicrosecondType};
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use grouping::{Grouping, Span};
use itertools::Itertools;
pub(crate) use numbering::packed;
pub(crate) use partial::Partial;

use super::{Block, Buffered, Change, Collector, Layout, Merger, Sorted, assemble, nullable_schema};
use crate::Result;
use crate::catalog::timestamp_type;

pub(crate) struct Groups {
    layout: Layout,
    finished: SchemaRef,
    /// The gap of the session window, in microseconds. No row may be retracted from a session.
    gap: Option<i64>,
    slots: Vec<Slot>,
    seed: Option<Block>,
}

/// A partial aggregate, with its columns in an input row and in an entry.
struct Slot {
    partial: Partial,
    input: Range<usize>,
    state: Range<usize>,
}

impl Groups {
    /// `totals` holds the keys of the groups that exist with no input.
    pub fn new(
        keys: Vec<DataType>,
        gap: Option<i64>,
        partials: Vec<Partial>,
        totals: &[RecordBatch],
    ) -> Result<Self> {
        let key_columns = keys.len();
        let (mut entry, mut finished) = (keys.clone(), keys);
        if gap.is_some() {
            entry.extend([timestamp_type(), timestamp_type()]);
            finished.push(timestamp_type());
        }
        let (mut slots, mut input) = (Vec::new(), finished.len()..finished.len());
        for partial in partials {
            input = input.end..input.end + partial.input_columns();
            let state = entry.len()..entry.len() + partial.state.len();
            entry.extend(partial.state.iter().cloned());
            finished.push(partial.function.field().data_type().clone());
            slots.push(Slot { partial, input: input.clone(), state });
        }
        entry.push(DataType::Int64);
        let layout = Layout::new(entry, key_columns)?;
        let mut groups = Self { layout, finished: nullable_schema(finished), gap, slots, seed: None };
        // Building the empty states also shows at once whether each function can accumulate its arguments.
        let empty: Vec<_> = groups.slots.iter().map(|slot| slot.partial.empty_state()).try_collect()?;
        let seeds = totals.iter().map(|key| {
            // The seed counts as a row, so that its group never looks emptied.
            groups.layout.block([key.columns(), &empty.concat(), &[counts(vec![1])]].concat(), 1)
        });
        groups.seed =
            Some(groups.merge(&seeds.collect::<Result<Vec<_>>>()?, true)?).filter(|seed| !seed.is_empty());
        Ok(groups)
    }

    /// Whether the same rows always finish to the same bits, however their entries were merged.
    pub fn is_repeatable(&self) -> bool {
        self.slots.iter().all(|slot| slot.partial.is_repeatable())
    }

    /// Groups the entries of `blocks`, and returns them as one block.
    fn group(&self, blocks: &[Block]) -> Result<(Block, Grouping)> {
        let all = self.layout.concat(blocks)?;
        let (columns, first) = (all.entries.columns(), self.layout.key_columns);
        let spans = self.gap.map(|gap| (gap, spans(&columns[first], &columns[first + 1])));
        let sessions = spans.as_ref().map(|(gap, spans)| (*gap, &spans[..]));
        let grouping = Grouping::new(&Sorted::new(&all.keys), sessions);
        Ok((all, grouping))
    }

    /// Whether no entry merges with another or stands for a group that is gone. Sessions may merge even within a block.
    fn are_whole_groups(&self, blocks: &[Block]) -> bool {
        self.gap.is_none()
            && blocks.iter().all(|block| !block.is_empty())
            && blocks.iter().tuple_windows().all(|(a, b)| a.keys.value(a.len() - 1) < b.keys.value(0))
            && blocks.iter().all(|block| !row_counts(block).contains(&0))
    }

    /// The chosen columns of a finished row for each entry.
    fn finish_alone(&self, blocks: &[Block], columns: &[usize]) -> Result<RecordBatch> {
        let schema = Arc::new(self.finished.project(columns)?);
        let finish = |block: &Block| {
            let groups = (0..block.len()).collect_vec();
            let finish = |&column: &usize| match column.checked_sub(self.layout.key_columns) {
                None => Ok(block.entries.column(column).clone()),
                Some(slot) => {
                    Ok(self.slots[slot].merge(block, &groups, block.len())?.evaluate(EmitTo::All)?)
                }
            };
            assemble(&schema, columns.iter().map(finish).collect::<Result<_>>()?, block.len())
        };
        match blocks {
            [only] => finish(only),
            _ => Ok(concat_batches(&schema, &blocks.iter().map(finish).collect::<Result<Vec<_>>>()?)?),
        }
    }

    fn finish(&self, blocks: &[Block], columns: &[usize]) -> Result<RecordBatch> {
        if self.are_whole_groups(blocks) {
            return self.finish_alone(blocks, columns);
        }
        let schema = Arc::new(self.finished.project(columns)?);
        let (all, grouping) = self.group(blocks)?;
        if grouping.leaders.is_empty() {
            return Ok(RecordBatch::new_empty(schema));
        }
        let counts = grouping.totals(row_counts(&all));
        let leaders = UInt32Array::from(grouping.leaders);
        let first_slot = self.finished.fields().len() - self.slots.len();
        let finish = |&column: &usize| -> Result<ArrayRef> {
            // A session's leader is its earliest entry, so the start is read like a key.
            Ok(match column.checked_sub(first_slot) {
                None => take(all.entries.column(column), &leaders, None)?,
                Some(slot) => {
                    self.slots[slot].merge(&all, &grouping.group_of, leaders.len())?.evaluate(EmitTo::All)?
                }
            })
        };
        let rows = assemble(&schema, columns.iter().map(finish).collect::<Result<_>>()?, leaders.len())?;
        Ok(if counts.contains(&0) { filter_record_batch(&rows, &has_rows(&counts))? } else { rows })
    }
}

impl Slot {
    fn merge(&self, entries: &Block, groups: &[usize], total: usize) -> Result<Box<dyn GroupsAccumulator>> {
        let mut accumulator = self.partial.accumulator()?;
        accumulator.merge_batch(&entries.entries.columns()[self.state.clone()], groups, total)?;
        Ok(accumulator)
    }
}

fn row_counts(block: &Block) -> &[i64] {
    block.entries.column(block.entries.num_columns() - 1).as_primitive::<Int64Type>().values()
}

fn counts(row_counts: Vec<i64>) -> ArrayRef {
    Arc::new(Int64Array::from(row_counts))
}

fn has_rows(row_counts: &[i64]) -> BooleanArray {
    row_counts.iter().map(|&count| Some(count != 0)).collect()
}

/// Whether every entry leaves its group with more rows, so that each group is sure to exist.
fn only_adds(block: &Block) -> bool {
    // Signs can be gathered many at a time, where comparisons cannot.
    row_counts(block).iter().fold(0, |signs, &count| signs | count | count.wrapping_sub(1)) >= 0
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

impl Merger for Groups {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn rules(&self) -> String {
        format!(
            "groups, gap {:?}: {}",
            self.gap,
            self.slots.iter().map(|slot| slot.partial.rules()).join(", ")
        )
    }

    fn holds_rows(&self) -> bool {
        false
    }

    fn functions(&self) -> Vec<&str> {
        self.slots.iter().map(|slot| slot.partial.function.fun().name()).collect()
    }

    fn collector(&self) -> Result<Box<dyn Collector + '_>> {
        match self.gap {
            Some(gap) => Buffered::boxed(move |changes| self.sessions(&changes, gap)),
            None => Ok(Box::new(collect::Signed::new(self)?)),
        }
    }

    fn merge(&self, blocks: &[Block], oldest: bool) -> Result<Block> {
        let (all, grouping) = self.group(blocks)?;
        if grouping.leaders.is_empty() {
            return Ok(self.layout.empty());
        }
        let totals = grouping.totals(row_counts(&all));
        let live = (oldest && totals.contains(&0)).then(|| has_rows(&totals));
        let leaders = UInt32Array::from(grouping.leaders);
        let mut columns = take_arrays(&all.entries.columns()[..self.layout.key_columns], &leaders, None)?;
        if self.gap.is_some() {
            columns.extend(span_columns(&grouping.spans));
        }
        for slot in &self.slots {
            columns.extend(slot.merge(&all, &grouping.group_of, leaders.len())?.state(EmitTo::All)?);
        }
        columns.push(counts(totals));
        let merged = self.layout.keyed(take(&all.keys, &leaders, None)?.as_binary().clone(), columns)?;
        live.map_or_else(|| Ok(merged.clone()), |live| merged.filter(&live))
    }

    fn rows(&self, blocks: &[Block], columns: &[usize]) -> Result<Change> {
        self.finish(blocks, columns).map(Change::added)
    }

    fn pieces(&self, block: &Block, columns: &[usize]) -> Option<Vec<ArrayRef>> {
        let stored = |&column: &usize| match column.checked_sub(self.layout.key_columns) {
            None => Some(block.entries.column(column).clone()),
            Some(slot) => {
                self.combiner(column).map(|_| block.entries.column(self.slots[slot].state.start).clone())
            }
        };
        let has_pieces = self.gap.is_none() && only_adds(block);
        has_pieces.then(|| columns.iter().map(stored).collect())?
    }

    fn combiner(&self, column: usize) -> Option<&str> {
        let slot = column.checked_sub(self.layout.key_columns).filter(|_| self.gap.is_none())?;
        self.slots[slot].partial.combiner()
    }

    fn states(&self, blocks: &[Block], columns: &[usize]) -> Result<RecordBatch> {
        self.live_states(blocks, columns)
    }

    fn seed(&self) -> Option<&Block> {
        self.seed.as_ref()
    }
}
