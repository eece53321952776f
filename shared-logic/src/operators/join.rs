//! Inner join: the pairs of rows with equal keys that meet a condition.
//!
//! State is each side, sorted by its key and then by any value that the condition bounds, such as a time. A row that
//! changes reads only the other side's rows of its key within its bounds. A pair weighs the product of its rows:
//!
//! ```text
//! change of the join  =  left as it was  x  change of right   +   change of left  x  right as it now is
//! ```

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, BinaryArray, UInt32Array};
use arrow::buffer::NullBuffer;
use arrow::compute::take;
use datafusion::physical_expr::PhysicalExpr;
use itertools::Itertools;

use super::pipeline::holds;
use super::{Driver, Operator, Sink, Update, batch, sift, without_nulls};
use crate::state::{BATCH_ROWS, Block, Change, Cursor, Encoded, Layout, Multiset, reaches, seek};
use crate::{Error, ErrorKind, Result};

/// About how many bytes of pairs are made at a time.
const BATCH_BYTES: usize = 4 << 20;

/// Its rows have the left side's columns, and then the right side's.
pub(crate) struct Join {
    pub sides: [Side; 2],
    /// How many leading columns of each side are the key.
    pub key_columns: usize,
    pub nulls_match: bool,
    pub condition: Option<Condition>,
}

pub(crate) struct Side {
    pub part: usize,
    /// From a row of this side, the least and the greatest value that a match can have after its key.
    pub bounds: [Option<Arc<dyn PhysicalExpr>>; 2],
}

/// What a pair must meet beside equal keys. It implies the bounds, which only spare work.
pub(crate) struct Condition {
    pub test: Arc<dyn PhysicalExpr>,
    /// The columns of a pair over which `test` is.
    pub columns: Vec<usize>,
}

/// Changed rows of one side, each with the range of keys in which its matches lie.
struct Probes {
    side: usize,
    block: Block,
    lows: BinaryArray,
    highs: BinaryArray,
}

impl Operator for Join {
    fn driver(&self) -> Option<Driver> {
        Some(Driver { part: self.sides[0].part, together: None })
    }

    fn shared_key(&self) -> usize {
        self.key_columns
    }

    fn update(&self, update: Update, sink: &mut dyn Sink) -> Result<()> {
        self.probe(update, 1, update.before(self.sides[0].part), sink)?;
        self.probe(update, 0, update.after(self.sides[1].part), sink)
    }
}

impl Join {
    /// Pairs the change of `side` with the rows under `others`.
    fn probe(&self, update: Update, side: usize, mut others: Cursor, sink: &mut dyn Sink) -> Result<()> {
        if others.is_empty() {
            return Ok(());
        }
        let (layout, mut found) = (update.layout(self.sides[1 - side].part), Encoded::default());
        for block in update.changed(self.sides[side].part) {
            let (probes, rows) = self.probes(side, block?, layout)?;
            let (low, high) =
                (|row: u32| probes.lows.value(row as usize), |row: u32| probes.highs.value(row as usize));
            // The rows from `open` on may have matches that are found and not yet paired.
            let (mut open, mut first) = (0, 0);
            while first < rows.len() {
                // Ranges that overlap are read once.
                let (mut end, mut last) = (first + 1, high(rows[first]));
                while end < rows.len() && reaches(last, low(rows[end])) {
                    (last, end) = (last.max(high(rows[end])), end + 1);
                }
                others.seek(|key| key < low(rows[first]))?;
                while let Some(other) = others.next(|key| reaches(last, key))? {
                    found.push(other.key, other.after);
                    if found.is_full() {
                        self.pair(&probes, &rows[open..end], found.decode(layout)?, sink)?;
                        open = first;
                    }
                }
                first = end;
            }
            self.pair(&probes, &rows[open..], found.decode(layout)?, sink)?;
        }
        Ok(())
    }

    /// Also returns the rows that can match, by the start of their range.
    fn probes(&self, side: usize, block: Block, others: &Layout) -> Result<(Probes, Vec<u32>)> {
        let key = &block.entries.columns()[..self.key_columns];
        let mut matchable = without_nulls(key).filter(|_| !self.nulls_match);
        let mut bound = |end: usize| {
            // A bound that cannot be computed is none. The condition decides whether that is an error.
            let bound = self.sides[side].bounds[end].as_ref();
            let values =
                bound.and_then(|bound| bound.evaluate(&block.entries).ok()?.into_array(block.len()).ok());
            matchable = NullBuffer::union(matchable.as_ref(), without_nulls(values.as_slice()).as_ref());
            others.encode(&[key, values.as_slice()].concat(), block.len())
        };
        let (lows, highs) = (bound(0)?, bound(1)?);
        let can_match = |row: &u32| matchable.as_ref().is_none_or(|known| known.is_valid(*row as usize));
        let rows = (0..block.len() as u32)
            .filter(can_match)
            .sorted_by_key(|&row| lows.value(row as usize))
            .collect();
        Ok((Probes { side, block, lows, highs }, rows))
    }

    fn pair(
        &self,
        probes: &Probes,
        rows: &[u32],
        (keys, others): (BinaryArray, Change),
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let width = |keys: &BinaryArray| {
            let offsets = keys.value_offsets();
            (offsets[keys.len()] - offsets[0]) as usize / keys.len().max(1)
        };
        let most = (BATCH_BYTES / (1 + width(&keys) + width(&probes.block.keys))).clamp(1, BATCH_ROWS);
        let (mut pairs, mut start) = (Vec::new(), 0);
        for &row in rows {
            start = seek(&keys, start, |key| key < probes.lows.value(row as usize));
            for other in start..seek(&keys, start, |key| reaches(probes.highs.value(row as usize), key)) {
                pairs.push((row, other as u32));
                if pairs.len() == most {
                    self.give(probes, &others, &pairs, sink)?;
                    pairs.clear();
                }
            }
        }
        self.give(probes, &others, &pairs, sink)
    }

    /// Gives the pairs that meet the condition.
    fn give(
        &self,
        probes: &Probes,
        others: &Change,
        pairs: &[(u32, u32)],
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let own = &probes.block.entries.columns()[..probes.block.entries.num_columns() - 1];
        let mut columns = own.iter().map(|column| (column, 0)).collect_vec();
        columns.extend(others.rows.columns().iter().map(|column| (column, 1)));
        columns.rotate_left(probes.side * own.len());
        let rows = |pairs: &[(u32, u32)], chosen: &[usize]| {
            let taken: [UInt32Array; 2] = [
                UInt32Array::from_iter_values(pairs.iter().map(|pair| pair.0)),
                UInt32Array::from_iter_values(pairs.iter().map(|pair| pair.1)),
            ];
            let chosen = chosen.iter().map(|&index| take(columns[index].0, &taken[columns[index].1], None));
            batch(chosen.try_collect()?, pairs.len())
        };
        let own_weights = Multiset::weights(&probes.block);
        let weight = |&(row, other): &(u32, u32)| {
            let weight = own_weights.value(row as usize).checked_mul(others.weight(other as usize));
            weight.ok_or_else(|| Error::new(ErrorKind::TooLarge, "a join has more rows than can be counted"))
        };
        let whole = |pairs: &[(u32, u32)]| -> Result<Change> {
            let weights: Vec<i64> = pairs.iter().map(weight).try_collect()?;
            Ok(Change::weighted(rows(pairs, &(0..columns.len()).collect_vec())?, weights))
        };
        let Some(condition) = self.condition.as_ref().filter(|_| !pairs.is_empty()) else {
            return sink.give(whole(pairs)?);
        };
        let attempt = |some: Range<usize>| holds(&condition.test, &rows(&pairs[some], &condition.columns)?);
        sift(0..pairs.len(), &attempt, &mut |some, passes| match passes {
            Ok(passes) => {
                let passed = pairs[some].iter().zip(&passes).filter(|(_, passes)| *passes == Some(true));
                sink.give(whole(&passed.map(|(&pair, _)| pair).collect_vec())?)
            }
            Err(error) => sink.fail(error, weight(&pairs[some.start])?),
        })
    }
}
