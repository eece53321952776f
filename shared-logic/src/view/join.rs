//! Equi-joins that are kept exact as either side changes.
//!
//! Each side is a [`Bag`] whose rows begin with the join key. A window join puts a time bucket before the
//! key. Buckets are as wide as the window, and the left side's are shifted by its start, so that a left row
//! in bucket `b` can match only right rows in `b` and `b + 1`.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BinaryArray, Int64Array, RecordBatch, UInt32Array};
use arrow::buffer::NullBuffer;
use arrow::compute::kernels::numeric::add;
use arrow::compute::take_arrays;
use arrow::datatypes::SchemaRef;
use datafusion::physical_expr::PhysicalExpr;

use super::feed::{Sink, evaluate_filter};
use crate::Result;
use crate::state::{Bag, Block, Layout, Sorted, Stack, assemble};

/// How many pairs are held at a time.
const PAIRS: usize = 16_384;

pub(super) struct Join {
    /// The parts of the left and the right side.
    pub parts: [usize; 2],
    /// The number of leading columns, the bucket included, that are the join key.
    pub key_columns: usize,
    pub bucketed: bool,
    pub nulls_match: bool,
    /// Whether a left row with no match gives a row.
    pub outer: bool,
    /// The rest of the condition, over `schema`.
    pub filter: Option<Arc<dyn PhysicalExpr>>,
    /// The left side's columns after the key, then the right side's.
    pub schema: SchemaRef,
}

/// Rows of one side, with the key prefixes under which their matches lie.
struct Probe<'a> {
    rows: &'a Block,
    /// One array for each bucket to look in.
    prefixes: Vec<BinaryArray>,
    /// Marks the rows that cannot match because their key has a NULL.
    unmatchable: Option<NullBuffer>,
}

impl Probe<'_> {
    fn can_match(&self, row: usize) -> bool {
        self.unmatchable.as_ref().is_none_or(|nulls| nulls.is_valid(row))
    }

    fn distinct_prefixes(&self) -> Vec<&[u8]> {
        let rows = || (0..self.rows.len()).filter(|&row| self.can_match(row));
        let mut all: Vec<_> =
            self.prefixes.iter().flat_map(|keys| rows().map(|row| keys.value(row))).collect();
        all.sort();
        all.dedup();
        all
    }
}

impl Join {
    /// Gives every row of the join.
    pub fn rows(&self, stacks: &[Stack], sink: Sink) -> Result<()> {
        let [left, right] = self.parts.map(|part| &stacks[part]);
        left.merge(0..left.runs.len()).try_for_each(|rows| {
            let rows = rows?;
            let probe = self.probe(&rows, right.keeper.layout(), 1)?;
            self.joined(&probe, &right.fetch(&probe.distinct_prefixes())?, sink)
        })
    }

    /// Gives the rows that the join gains and loses when the `changes` are added to the sides in `earlier`.
    ///
    /// Arriving left rows meet the new right side, leaving ones the old, and those that stay meet only the
    /// right side's changes. So no row is formed that is in neither the old nor the new result.
    pub fn changes(&self, earlier: &[Stack], changes: &[Block], added: Sink, removed: Sink) -> Result<()> {
        let [left, right] = self.parts.map(|part| &earlier[part]);
        let [left_change, right_change] = self.parts.map(|part| &changes[part]);
        let right_layout = right.keeper.layout();
        let new_right = |prefixes: &[&[u8]]| {
            let mut blocks = right.gather(prefixes)?;
            blocks.push(right_change.select(prefixes)?);
            right.keeper.merge(&blocks, true)
        };
        let [arriving, leaving] = by_sign(left_change)?;
        let probe = self.probe(&arriving, right_layout, 1)?;
        self.joined(&probe, &new_right(&probe.distinct_prefixes())?, added)?;
        let probe = self.probe(&leaving, right_layout, 1)?;
        self.joined(&probe, &right.fetch(&probe.distinct_prefixes())?, removed)?;
        if right_change.is_empty() {
            return Ok(());
        }

        let from_right = self.probe(right_change, left.keeper.layout(), -1)?;
        let prefixes = from_right.distinct_prefixes();
        let mut blocks = left.gather(&prefixes)?;
        blocks.push(leaving.select(&prefixes)?);
        let staying = left.keeper.merge(&blocks, true)?;
        let probe = self.probe(&staying, right_layout, 1)?;
        let [gained, lost] = by_sign(right_change)?;
        let gains = self.pairs(&probe, &gained, added)?;
        let losses = self.pairs(&probe, &lost, removed)?;
        if !self.outer {
            return Ok(());
        }

        // A row that stays has its unmatched form exactly while its number of matches is zero.
        let touched: Vec<u32> =
            (0..staying.len()).filter(|&row| gains[row] != losses[row]).map(|row| row as u32).collect();
        let rows = staying.take(&touched.clone().into())?;
        let probe = self.probe(&rows, right_layout, 1)?;
        let old_right = right.fetch(&probe.distinct_prefixes())?;
        let before = self.pairs(&probe, &old_right, &mut |_| Ok(()))?;
        let after = |row: usize| before[row] + gains[touched[row] as usize] - losses[touched[row] as usize];
        self.unmatched(&rows, &old_right, |row| before[row] == 0, removed)?;
        self.unmatched(&rows, &old_right, |row| after(row) == 0, added)
    }

    /// `towards` is the other bucket in which a row's matches may lie, relative to its own.
    fn probe<'a>(&self, rows: &'a Block, other_side: &Layout, towards: i64) -> Result<Probe<'a>> {
        let mut key = rows.entries.columns()[..self.key_columns].to_vec();
        let strict = if self.nulls_match { usize::from(self.bucketed) } else { key.len() };
        let unmatchable = key[..strict]
            .iter()
            .fold(None, |nulls, c| NullBuffer::union(nulls.as_ref(), c.logical_nulls().as_ref()));
        let mut prefixes = vec![other_side.encode(&key, rows.len())?];
        if self.bucketed {
            key[0] = add(&key[0], &Int64Array::new_scalar(towards))?;
            prefixes.push(other_side.encode(&key, rows.len())?);
        }
        Ok(Probe { rows, prefixes, unmatchable })
    }

    fn joined(&self, left: &Probe, right: &Block, sink: Sink) -> Result<()> {
        let matches = self.pairs(left, right, sink)?;
        self.unmatched(left.rows, right, |row| self.outer && matches[row] == 0, sink)
    }

    /// Gives the matching pairs, and returns the number of matches of each left row.
    fn pairs(&self, left: &Probe, right: &Block, sink: Sink) -> Result<Vec<u64>> {
        let mut matches = vec![0; left.rows.len()];
        let mut candidates = Vec::new();
        for prefixes in left.prefixes.iter().filter(|_| !right.is_empty()) {
            let mut next = 0;
            for rows in Sorted::new(prefixes).groups().filter(|rows| left.can_match(rows[0] as usize)) {
                let found = right.find(next, prefixes.value(rows[0] as usize));
                next = found.end;
                for &row in rows {
                    candidates.extend(found.clone().map(|other| (row, other as u32)));
                    if candidates.len() >= PAIRS {
                        self.check(left.rows, right, std::mem::take(&mut candidates), &mut matches, sink)?;
                    }
                }
            }
        }
        self.check(left.rows, right, candidates, &mut matches, sink)?;
        Ok(matches)
    }

    /// Gives the candidates that pass the filter, each as often as both its rows are present.
    fn check(
        &self,
        left: &Block,
        right: &Block,
        mut pairs: Vec<(u32, u32)>,
        matches: &mut [u64],
        sink: Sink,
    ) -> Result<()> {
        let unzip = |pairs: &[(u32, u32)]| {
            (pairs.iter().map(|pair| pair.0).collect(), pairs.iter().map(|pair| pair.1).collect())
        };
        if let Some(filter) = self.filter.as_ref().filter(|_| !pairs.is_empty()) {
            let passes = evaluate_filter(filter, &self.side_by_side(left, right, unzip(&pairs))?)?;
            let mut passes = passes.iter();
            pairs.retain(|_| passes.next() == Some(Some(true)));
        }
        let (left_counts, right_counts) = (Bag::counts(left), Bag::counts(right));
        let mut repeated = Vec::with_capacity(pairs.len());
        for pair in pairs {
            let times = right_counts[pair.1 as usize].unsigned_abs();
            matches[pair.0 as usize] += times;
            for _ in 0..times * left_counts[pair.0 as usize].unsigned_abs() {
                repeated.push(pair);
                if repeated.len() == PAIRS {
                    sink(self.side_by_side(left, right, unzip(&repeated))?)?;
                    repeated.clear();
                }
            }
        }
        if repeated.is_empty() { Ok(()) } else { sink(self.side_by_side(left, right, unzip(&repeated))?) }
    }

    /// Gives the chosen left rows, with NULL for the right side's columns.
    fn unmatched(
        &self,
        left: &Block,
        right: &Block,
        chosen: impl Fn(usize) -> bool,
        sink: Sink,
    ) -> Result<()> {
        let counts = Bag::counts(left);
        let repeat = |row: usize| std::iter::repeat_n(row as u32, counts[row].unsigned_abs() as usize);
        let rows = UInt32Array::from_iter_values((0..left.len()).filter(|&row| chosen(row)).flat_map(repeat));
        let nothing = UInt32Array::new_null(rows.len());
        if rows.is_empty() { Ok(()) } else { sink(self.side_by_side(left, right, (rows, nothing))?) }
    }

    fn side_by_side(
        &self,
        left: &Block,
        right: &Block,
        rows: (UInt32Array, UInt32Array),
    ) -> Result<RecordBatch> {
        let payload = |side: &Block, rows: &UInt32Array| -> Result<Vec<ArrayRef>> {
            let columns = side.entries.columns();
            Ok(take_arrays(&columns[self.key_columns..columns.len() - 1], rows, None)?)
        };
        assemble(&self.schema, [payload(left, &rows.0)?, payload(right, &rows.1)?].concat(), rows.0.len())
    }
}

/// The entries of a bag that add rows, and those that take rows out.
fn by_sign(change: &Block) -> Result<[Block; 2]> {
    let side =
        |adds: bool| change.filter(&Bag::counts(change).iter().map(|&n| Some((n > 0) == adds)).collect());
    Ok([side(true)?, side(false)?])
}
