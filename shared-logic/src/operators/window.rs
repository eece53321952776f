//! Window functions that see only a row's neighbours: `lag`, `lead`, bounded frames, and the start of a session.
//!
//! State is the input, sorted by partition and order. An update takes a *segment* around each change, twice as wide as a
//! frame, computes the function over it without the change and with it, and gives the rows that differ. For `lag(v)`:
//!
//! ```text
//! rows 3 5 9, insert 7      old (5, NULL) (9, 5)      new (5, NULL) (7, 5) (9, 7)     ->   +(7, 5), -(9, 5), +(9, 7)
//! ```
//!
//! A row at the segment's edge lacks some of its frame, like the 5 here. But that frame holds no change, so both results
//! are wrong alike, and cancel.

use std::ops::Range;

use arrow::array::{ArrayRef, UInt32Array, make_comparator, new_empty_array};
use arrow::compute::{SortOptions, cast, concat, interleave, take_arrays, take_record_batch};
use arrow::datatypes::DataType;
use itertools::Itertools;

use super::{Driver, Function, Operator, Sink, Update, batch};
use crate::Result;
use crate::state::{BATCH_ROWS, Change, Encoded, Layout, Multiset};

/// The function's value follows the columns of its rows.
pub(crate) struct Window {
    pub part: usize,
    pub partition_columns: usize,
    pub reach: Reach,
    pub function: Function,
    pub returns: DataType,
}

/// How far a segment goes beyond a change.
#[derive(Clone, Copy)]
pub(crate) enum Reach {
    Rows(usize),
    /// In the first column of the order, which is an integer of this many bytes.
    Distance {
        most: u128,
        bytes: usize,
    },
    /// For as long as no two neighbours are more than this many microseconds apart.
    Gap(u128),
}

/// A walk away from a changed row.
struct Walk {
    reach: Reach,
    /// Where the order starts in a key.
    offset: usize,
    rows: usize,
    origin: Option<u128>,
}

impl Walk {
    fn from(key: &[u8], offset: usize, reach: Reach) -> Self {
        let walk = Self { reach, offset, rows: 0, origin: None };
        Self { origin: walk.value(key), ..walk }
    }

    /// In Arrow's row format an integer is a 1 and then big-endian bytes, flipped in ways that keep distances.
    fn value(&self, key: &[u8]) -> Option<u128> {
        let bytes = match self.reach {
            Reach::Rows(_) => return None,
            Reach::Distance { bytes, .. } => bytes,
            Reach::Gap(_) => size_of::<i64>(),
        };
        let (&is_known, value) = key[self.offset..=self.offset + bytes].split_first()?;
        (is_known == 1).then(|| value.iter().fold(0, |value, &byte| value << 8 | u128::from(byte)))
    }

    fn reaches(&self, key: &[u8]) -> bool {
        match (self.reach, self.origin, self.value(key)) {
            (Reach::Rows(most), ..) => self.rows < most,
            (Reach::Distance { most, .. } | Reach::Gap(most), Some(origin), Some(value)) => {
                origin.abs_diff(value) <= most
            }
            // NULLs are peers.
            (_, origin, value) => origin == value,
        }
    }

    fn pass(&mut self, key: &[u8]) {
        self.rows += 1;
        if let Reach::Gap(_) = self.reach {
            self.origin = self.value(key);
        }
    }
}

/// Segments that are still encoded.
#[derive(Default)]
struct Segments {
    rows: Encoded,
    /// Of each row, without the change and with it.
    weights: Vec<[i64; 2]>,
    spans: Vec<Range<usize>>,
}

impl Segments {
    fn push(&mut self, key: &[u8], before: i64, after: i64) {
        self.rows.push(key, 1);
        self.weights.push([before, after]);
    }
}

impl Operator for Window {
    fn driver(&self) -> Option<Driver> {
        Some(Driver { part: self.part, together: Some(self.partition_columns) })
    }

    /// Changes are applied in order. So a segment has the new rows behind it, and the old ones ahead.
    fn update(&self, update: Update, sink: &mut dyn Sink) -> Result<()> {
        let (mut behind, mut ahead) = (update.after(self.part), update.before(self.part));
        let (layout, mut segments, mut context) = (update.layout(self.part), Segments::default(), Vec::new());
        for block in update.changed(self.part) {
            let block = block?;
            let (partitions, weights) =
                (layout.prefixes(&block, self.partition_columns)?, Multiset::weights(&block));
            let mut row = 0;
            while row < block.len() {
                let (partition, first, start) =
                    (partitions.value(row), block.keys.value(row), segments.rows.len());
                let mut walk = Walk::from(first, partition.len(), self.reach);
                behind.seek(|key| key < first)?;
                while let Some(entry) =
                    behind.previous(|key| key.starts_with(partition) && walk.reaches(key))?
                {
                    walk.pass(entry.key);
                    context.push((entry.key.to_vec(), entry.after));
                }
                context.drain(..).rev().for_each(|(key, weight)| segments.push(&key, weight, weight));
                ahead.seek(|key| key < first)?;
                let (mut changed, most) = (Some(first), segments.rows.len() + BATCH_ROWS);
                while let Some(key) = changed {
                    let before = ahead.next(|old| old == key)?.map_or(0, |old| old.after);
                    segments.push(key, before, before + weights.value(row));
                    row += 1;
                    let goes_on =
                        row < block.len() && partitions.value(row) == partition && segments.rows.len() < most;
                    let next = goes_on.then(|| block.keys.value(row));
                    let mut walk = Walk::from(key, partition.len(), self.reach);
                    while let Some(entry) = ahead.next(|key| {
                        key.starts_with(partition) && walk.reaches(key) && next.is_none_or(|next| key < next)
                    })? {
                        walk.pass(entry.key);
                        segments.push(entry.key, entry.after, entry.after);
                    }
                    changed = next.filter(|next| walk.reaches(next));
                }
                segments.spans.push(start..segments.rows.len());
                if segments.rows.is_full() || row == block.len() {
                    self.give(std::mem::take(&mut segments), layout, sink)?;
                }
            }
        }
        Ok(())
    }
}

impl Window {
    fn give(&self, segments: Segments, layout: &Layout, sink: &mut dyn Sink) -> Result<()> {
        let Segments { mut rows, weights, spans } = segments;
        let rows = rows.decode(layout)?.1.rows;
        // Each copy of a row has its own place in the order, and so its own value.
        let values = |side: usize| -> Result<ArrayRef> {
            let copies = |row: usize| weights[row][side].max(0) as usize;
            let repeated = (0..weights.len()).flat_map(|row| std::iter::repeat_n(row as u32, copies(row)));
            let repeated = take_record_batch(&rows, &UInt32Array::from(repeated.collect_vec()))?;
            let (mut values, mut start) = (vec![new_empty_array(&self.returns)], 0);
            for length in spans.iter().map(|span| span.clone().map(copies).sum()).filter(|&length| length > 0)
            {
                values.push(cast(&self.function.evaluate(&repeated.slice(start, length))?, &self.returns)?);
                start += length;
            }
            Ok(concat(&values.iter().map(AsRef::as_ref).collect_vec())?)
        };
        let (old, new) = (values(0)?, values(1)?);
        let compare = make_comparator(&old, &new, SortOptions::default())?;
        let (mut taken, mut picked, mut next) = (Vec::new(), Vec::new(), [0; 2]);
        for (row, weights) in weights.iter().enumerate() {
            for copy in 0..weights[0].max(weights[1]) {
                let is_same =
                    weights.iter().all(|&weight| copy < weight) && compare(next[0], next[1]).is_eq();
                for side in (0..2).filter(|&side| copy < weights[side]) {
                    if !is_same {
                        taken.push(row as u32);
                        picked.push((side, next[side]));
                    }
                    next[side] += 1;
                }
            }
        }
        let mut columns = take_arrays(rows.columns(), &UInt32Array::from(taken), None)?;
        columns.push(interleave(&[&old, &new], &picked)?);
        let weights = picked.iter().map(|&(side, _)| if side == 0 { -1 } else { 1 }).collect_vec();
        sink.give(Change::weighted(batch(columns, picked.len())?, weights))
    }
}
