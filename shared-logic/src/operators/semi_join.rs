//! Semi and anti joins: the rows that have a *witness*, or those that have none.
//!
//! State is the rows and the witnesses, each sorted by a key that they share. Only a key's first witness matters. So an
//! update reads rows only where that has changed, and for a comparison only those between the old and the new one. For
//! `hour <= (SELECT max(hour) …)`, with both sorted downwards:
//!
//! ```text
//! rows 14 13 | 12 11    the first witness goes from 12 to 14    ->    +14, +13
//! ```
//!
//! An outer join is an inner join and the anti join of each side that it keeps. Under any other condition than these,
//! the witnesses are the rows themselves, each weighing as much as it has matches.

use arrow::array::{Array, BooleanArray};

use super::{Driver, Operator, Sink, Update, without_nulls};
use crate::Result;
use crate::state::{Change, Encoded, Multiset};

pub(crate) struct SemiJoin {
    pub rows: usize,
    pub witnesses: usize,
    pub key_columns: usize,
    pub nulls_match: bool,
    pub test: Test,
    pub is_anti: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Test {
    /// Any witness of the key will do.
    Exists,
    /// A witness is the key and one value, and the row's next value must sort after that.
    After,
    AtOrAfter,
}

impl SemiJoin {
    fn is_witnessed(&self, row: &[u8], first: Option<&[u8]>) -> bool {
        first.is_some_and(|first| match self.test {
            Test::Exists => true,
            Test::After => row > first && !row.starts_with(first),
            Test::AtOrAfter => row >= first,
        })
    }

    /// Restates the earlier rows whose witnesses have changed.
    fn follow_witnesses(&self, update: Update, sink: &mut dyn Sink) -> Result<()> {
        let (mut rows, layout) = (update.before(self.rows), update.layout(self.rows));
        if rows.is_empty() {
            return Ok(());
        }
        let (mut before, mut after) = (update.before(self.witnesses), update.after(self.witnesses));
        let (mut changed, mut last) = (Encoded::default(), None::<Vec<u8>>);
        for block in update.changed(self.witnesses) {
            let block = block?;
            let keys = update.layout(self.witnesses).prefixes(&block, self.key_columns)?;
            let known =
                without_nulls(&block.entries.columns()[..self.key_columns]).filter(|_| !self.nulls_match);
            for row in (0..block.len()).filter(|&row| known.as_ref().is_none_or(|known| known.is_valid(row)))
            {
                let key = keys.value(row);
                if last.as_deref() == Some(key) {
                    continue;
                }
                key.clone_into(last.get_or_insert_default());
                let (old, new) = (before.first(key, key)?, after.first(key, key)?);
                if old == new || self.test == Test::Exists && old.is_some() == new.is_some() {
                    continue;
                }
                let witnessed = |row: &[u8]| [old, new].map(|first| self.is_witnessed(row, first));
                rows.seek(|row| row < key || row.starts_with(key) && witnessed(row) == [false; 2])?;
                while let Some(row) = rows.next(|row| row.starts_with(key) && witnessed(row) != [true; 2])? {
                    let is_added = self.is_witnessed(row.key, new) != self.is_anti;
                    changed.push(row.key, if is_added { row.after } else { -row.after });
                    if changed.is_full() {
                        sink.give(changed.decode(layout)?.1)?;
                    }
                }
            }
            sink.give(changed.decode(layout)?.1)?;
        }
        Ok(())
    }
}

impl Operator for SemiJoin {
    fn driver(&self) -> Option<Driver> {
        Some(Driver { part: self.rows, together: None })
    }

    fn shared_key(&self) -> usize {
        self.key_columns
    }

    fn update(&self, update: Update, sink: &mut dyn Sink) -> Result<()> {
        self.follow_witnesses(update, sink)?;
        let (mut witnesses, layout) = (update.after(self.witnesses), update.layout(self.rows));
        for block in update.changed(self.rows) {
            let block = block?;
            let keys = layout.prefixes(&block, self.key_columns)?;
            let known =
                without_nulls(&block.entries.columns()[..self.key_columns]).filter(|_| !self.nulls_match);
            let (mut kept, mut first) = (Vec::with_capacity(keys.len()), None);
            for row in 0..block.len() {
                let key = keys.value(row);
                if row == 0 || key != keys.value(row - 1) {
                    let can_match = known.as_ref().is_none_or(|known| known.is_valid(row));
                    first = if can_match { witnesses.first(key, key)? } else { None };
                }
                kept.push(self.is_witnessed(block.keys.value(row), first) != self.is_anti);
            }
            let rows = block.entries.project(&Vec::from_iter(0..layout.key_columns))?;
            let change = Change::weighted(rows, Multiset::weights(&block).clone());
            sink.give(change.filter(&BooleanArray::from(kept))?)?;
        }
        Ok(())
    }
}
