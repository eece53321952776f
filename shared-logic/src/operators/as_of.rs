//! As-of join: each left row with the nearest right row of its key.
//!
//! State is both sides, sorted by key and then by time in the direction of the search. So a left row's match is the first
//! right row from its own time on. A right row that changes restates the left rows back to the right row before it. For
//! `usage.ts >= price.since`, where later times come first:
//!
//! ```text
//! usage    20  15      10      2
//! price           (12)     5           a price since 12 arrives: 20 and 15 leave the price since 5
//! ```

use arrow::array::UInt32Array;
use arrow::compute::take_arrays;

use super::{Driver, Operator, Sink, Update, batch};
use crate::Result;
use crate::state::{Change, Cursor, Encoded, Multiset, reaches};

/// Its rows have the left side's columns, and then the right side's. No right row has a NULL key or time, and a left
/// row with no time sorts last.
pub(crate) struct AsOf {
    pub left: usize,
    pub right: usize,
    /// The time follows these.
    pub key_columns: usize,
    /// Whether a right row of the very same time is no match.
    pub is_strict: bool,
    /// Whether a left row with no match gives a row.
    pub is_outer: bool,
}

/// Pairs that are still encoded.
struct Pairs<'a> {
    join: &'a AsOf,
    update: Update<'a>,
    left: Encoded,
    right: Encoded,
    /// For each left row, the index of its right row.
    matches: Vec<Option<u32>>,
}

impl Pairs<'_> {
    fn push(&mut self, left: &[u8], right: Option<&[u8]>, weight: i64, sink: &mut dyn Sink) -> Result<()> {
        if right.is_some() || self.join.is_outer {
            self.left.push(left, weight);
            self.matches.push(right.map(|_| self.right.len() as u32));
            right.into_iter().for_each(|right| self.right.push(right, 1));
        }
        if self.left.is_full() || self.right.is_full() { self.give(sink) } else { Ok(()) }
    }

    fn give(&mut self, sink: &mut dyn Sink) -> Result<()> {
        let (_, Change { rows, weights }) = self.left.decode(self.update.layout(self.join.left))?;
        let (_, right) = self.right.decode(self.update.layout(self.join.right))?;
        let right =
            take_arrays(right.rows.columns(), &UInt32Array::from(std::mem::take(&mut self.matches)), None)?;
        sink.give(Change { rows: batch([rows.columns(), &right].concat(), rows.num_rows())?, weights })
    }
}

impl AsOf {
    /// Restates the earlier left rows for each time at which the right side changes, in order. So at each step the
    /// right side is the new one before that time, and the old one after it.
    fn follow_right(&self, update: Update, pairs: &mut Pairs, sink: &mut dyn Sink) -> Result<()> {
        let (mut left, layout) = (update.before(self.left), update.layout(self.right));
        if left.is_empty() {
            return Ok(());
        }
        let (mut before, mut after) = (update.before(self.right), update.after(self.right));
        let mut last = None::<Vec<u8>>;
        for block in update.changed(self.right) {
            let block = block?;
            let (keys, times) =
                (layout.prefixes(&block, self.key_columns)?, layout.prefixes(&block, self.key_columns + 1)?);
            for (key, time) in keys.iter().flatten().zip(times.iter().flatten()) {
                if last.replace(time.to_vec()).as_deref() == Some(time) {
                    continue;
                }
                let old = before.first(key, time)?.map(<[u8]>::to_vec);
                let new = match after.first(time, time)? {
                    Some(new) => Some(new.to_vec()),
                    None => first_after(&mut before, key, time)?.map(<[u8]>::to_vec),
                };
                if old == new {
                    continue;
                }
                after.seek(|row| row < time)?;
                let previous = after.previous(|row| row.starts_with(key))?;
                let previous =
                    previous.map(|row| layout.prefix(row.key, self.key_columns + 1)).transpose()?;
                // Whether a left row's search starts no later than a right row of this time.
                let finds =
                    |row: &[u8], time: &[u8]| if self.is_strict { row < time } else { reaches(time, row) };
                left.seek(|row| previous.as_ref().map_or(row < key, |previous| finds(row, previous)))?;
                while let Some(row) = left.next(|row| finds(row, time))? {
                    pairs.push(row.key, old.as_deref(), -row.after, sink)?;
                    pairs.push(row.key, new.as_deref(), row.after, sink)?;
                }
            }
            pairs.give(sink)?;
        }
        Ok(())
    }
}

fn first_after<'a>(rows: &'a mut Cursor, key: &[u8], time: &[u8]) -> Result<Option<&'a [u8]>> {
    rows.seek(|row| reaches(time, row))?;
    Ok(rows.next(|row| row.starts_with(key))?.map(|row| row.key))
}

impl Operator for AsOf {
    fn driver(&self) -> Option<Driver> {
        Some(Driver { part: self.left, together: None })
    }

    fn shared_key(&self) -> usize {
        self.key_columns
    }

    fn update(&self, update: Update, sink: &mut dyn Sink) -> Result<()> {
        let (left, right, matches) = Default::default();
        let mut pairs = Pairs { join: self, update, left, right, matches };
        self.follow_right(update, &mut pairs, sink)?;
        let (mut right, layout) = (update.after(self.right), update.layout(self.left));
        for block in update.changed(self.left) {
            let block = block?;
            let (keys, times) =
                (layout.prefixes(&block, self.key_columns)?, layout.prefixes(&block, self.key_columns + 1)?);
            for (row, &weight) in Multiset::weights(&block).values().iter().enumerate() {
                let (key, time) = (keys.value(row), times.value(row));
                let found = if self.is_strict {
                    first_after(&mut right, key, time)?
                } else {
                    right.first(key, time)?
                };
                pairs.push(block.keys.value(row), found, weight, sink)?;
            }
            pairs.give(sink)?;
        }
        Ok(())
    }
}
