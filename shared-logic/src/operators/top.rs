//! Top-N: the first rows of each partition.
//!
//! State is the input, sorted by partition and order. An update walks each touched partition until both the old and the
//! new top are complete, and gives only the rows that differ. With two rows wanted, and the prices 9, 7 | 4:
//!
//! ```text
//! insert 8  ->  +8, -7
//! delete 9  ->  -9, +4
//! ```
//!
//! It also serves `min` and `max` where rows can be retracted.

use std::sync::Arc;

use arrow::array::{ArrayRef, UInt64Array};

use super::{Driver, Operator, Sink, Update, batch};
use crate::Result;
use crate::state::{Change, Cursor, Encoded, Layout};

pub(crate) struct Top {
    pub part: usize,
    pub partition_columns: usize,
    /// The rows with numbers above the first and up to the second are wanted.
    pub skipped: i64,
    pub last: i64,
    pub numbering: Numbering,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Numbering {
    /// Rows are counted, and their numbers not shown.
    Hidden,
    /// The number of a row follows its columns.
    Rows,
    /// Likewise, but rows that agree in this many leading columns share their number.
    Ranks { peer_columns: usize, is_dense: bool },
}

#[derive(Default)]
struct Output {
    rows: Encoded,
    numbers: Vec<u64>,
}

impl Output {
    fn push(&mut self, key: &[u8], number: i64, weight: i64) {
        if weight != 0 {
            self.rows.push(key, weight);
            self.numbers.push(number as u64);
        }
    }
}

impl Top {
    /// Counts each side's rows from `seen` on: the old side's first.
    fn by_rows(
        &self,
        rows: &mut Cursor,
        partition: &[u8],
        mut seen: [i64; 2],
        output: &mut Output,
    ) -> Result<()> {
        while seen.iter().any(|&seen| seen < self.last)
            && let Some(row) = rows.next(|key| key.starts_with(partition))?
        {
            let [old, new] = [(0, row.before), (1, row.after)].map(|(side, weight)| {
                let first = seen[side].max(self.skipped);
                seen[side] = seen[side].saturating_add(weight);
                first + 1..seen[side].min(self.last).max(first) + 1
            });
            if self.numbering == Numbering::Hidden {
                output.push(row.key, 0, (new.end - new.start) - (old.end - old.start));
            } else {
                old.clone()
                    .filter(|number| !new.contains(number))
                    .for_each(|gone| output.push(row.key, gone, -1));
                new.filter(|number| !old.contains(number)).for_each(|come| output.push(row.key, come, 1));
            }
        }
        Ok(())
    }

    /// Ties have no bound, so this gives rows on its way.
    fn by_ranks(
        &self,
        (rows, layout): (&mut Cursor, &Layout),
        partition: &[u8],
        mut seen: [i64; 2],
        (output, sink): (&mut Output, &mut dyn Sink),
    ) -> Result<()> {
        let Numbering::Ranks { peer_columns, is_dense } = self.numbering else { return Ok(()) };
        let (mut peers, mut ranks) = (None::<Vec<u8>>, [0; 2]);
        loop {
            let is_peer = |key: &[u8]| peers.as_ref().is_some_and(|peers| key.starts_with(peers));
            let has_room = seen.iter().any(|&seen| seen < self.last);
            let Some(row) = rows.next(|key| is_peer(key) || has_room && key.starts_with(partition))? else {
                return Ok(());
            };
            if !is_peer(row.key) {
                (peers, ranks) = (Some(layout.prefix(row.key, peer_columns)?), seen.map(|seen| seen + 1));
            }
            let [old, new] = [(0, row.before), (1, row.after)].map(|(side, weight)| {
                seen[side] = if is_dense && weight > 0 { ranks[side] } else { seen[side] + weight };
                if ranks[side] <= self.last { weight } else { 0 }
            });
            if ranks[0] == ranks[1] {
                output.push(row.key, ranks[0], new - old);
            } else {
                output.push(row.key, ranks[0], -old);
                output.push(row.key, ranks[1], new);
            }
            if output.rows.is_full() {
                self.give(output, layout, sink)?;
            }
        }
    }

    fn give(&self, output: &mut Output, layout: &Layout, sink: &mut dyn Sink) -> Result<()> {
        let (_, Change { mut rows, weights }) = output.rows.decode(layout)?;
        let numbers: ArrayRef = Arc::new(UInt64Array::from(std::mem::take(&mut output.numbers)));
        if self.numbering != Numbering::Hidden {
            rows = batch([rows.columns(), &[numbers]].concat(), rows.num_rows())?;
        }
        sink.give(Change { rows, weights })
    }
}

impl Operator for Top {
    fn driver(&self) -> Option<Driver> {
        Some(Driver { part: self.part, together: Some(self.partition_columns) })
    }

    fn update(&self, update: Update, sink: &mut dyn Sink) -> Result<()> {
        let (mut rows, layout) = (update.both(self.part), update.layout(self.part));
        // With no earlier rows, the old top is complete from the start.
        let seen = [if update.before(self.part).is_empty() { self.last } else { 0 }, 0];
        let (mut output, mut last) = (Output::default(), None::<Vec<u8>>);
        for block in update.changed(self.part) {
            for partition in layout.prefixes(&block?, self.partition_columns)?.iter().flatten() {
                if last.as_deref() == Some(partition) {
                    continue;
                }
                partition.clone_into(last.get_or_insert_default());
                rows.seek(|key| key < partition)?;
                match self.numbering {
                    Numbering::Ranks { .. } => {
                        self.by_ranks((&mut rows, layout), partition, seen, (&mut output, sink))?
                    }
                    _ => self.by_rows(&mut rows, partition, seen, &mut output)?,
                }
                if output.rows.is_full() {
                    self.give(&mut output, layout, sink)?;
                }
            }
            self.give(&mut output, layout, sink)?;
        }
        Ok(())
    }
}
