//! The rows of an aggregate that another operator consumes.
//!
//! State is a part of groups. An update finishes each touched group twice, without the change and with it:
//!
//! ```text
//! stored (de, sum 40)    change (de, sum +2)    ->    -(de, 40), +(de, 42)
//! ```
//!
//! A retraction must match its row to the last bit, and a float sum or a sketch may finish differently once its entries
//! have merged. For those, a further part remembers the rows that were given.

use std::ops::Range;

use itertools::Itertools;

use super::{Driver, Operator, Sink, Update, sift};
use crate::Result;
use crate::state::{Block, Change, KeyRange, Merger, Multiset, Stack, align};

pub(crate) struct Aggregate {
    pub part: usize,
    /// The part that remembers the rows, if they need it.
    pub given: Option<usize>,
    /// Of finished rows.
    pub rows: Multiset,
}

impl Aggregate {
    /// The rows of the groups in `blocks`, which have these `keys`. An error counts with `weight`.
    fn finish(
        &self,
        groups: &dyn Merger,
        (keys, blocks): (&[&[u8]], &[Block]),
        weight: i64,
        sink: &mut dyn Sink,
    ) -> Result<Vec<Change>> {
        let columns = (0..self.rows.layout().key_columns).collect_vec();
        let attempt = |chosen: Range<usize>| {
            if chosen.len() == keys.len() {
                return groups.rows(blocks, &columns);
            }
            let own: Vec<_> = blocks.iter().map(|block| block.select(&keys[chosen.clone()])).try_collect()?;
            groups.rows(&own, &columns)
        };
        let mut finished = Vec::new();
        sift(0..keys.len(), &attempt, &mut |_, rows| match rows {
            Ok(rows) => {
                finished.push(rows);
                Ok(())
            }
            Err(error) => sink.fail(error, weight),
        })?;
        Ok(finished)
    }
}

impl Operator for Aggregate {
    fn driver(&self) -> Option<Driver> {
        Some(Driver { part: self.part, together: None })
    }

    fn update(&self, update: Update, sink: &mut dyn Sink) -> Result<()> {
        let earlier = update.earlier[self.part].clone().seeded();
        let columns = (0..self.rows.layout().key_columns).collect_vec();
        for change in update.changed(self.part) {
            let change = change?;
            let keys = change.distinct_keys();
            let mut blocks = earlier.gather(&keys)?;
            let mut old = self.finish(&*earlier.merger, (&keys, &blocks), -1, sink)?;
            if let Some(given) = self.given {
                old = vec![self.rows.rows(&[update.earlier[given].fetch(&keys)?], &columns)?];
            }
            blocks.push(change.clone());
            let new = self.finish(&*earlier.merger, (&keys, &blocks), 1, sink)?;
            // A group that finishes as before cancels here.
            let both = old.into_iter().map(|old| Change::retracted(old.rows)).chain(new);
            let entries: Vec<_> = both.map(|change| self.rows.entries(&change)).try_collect()?;
            sink.give(self.rows.rows(&[self.rows.merge(&entries, false)?], &columns)?)?;
        }
        Ok(())
    }

    fn recompute(&self, complete: &[Stack], sink: &mut dyn Sink) -> Result<()> {
        let stack = complete[self.part].clone().seeded();
        for slice in align(stack.scans(&KeyRange::default())) {
            let blocks = slice?.into_iter().flatten().collect_vec();
            let keys = blocks.iter().map(Block::distinct_keys).kmerge().dedup().collect_vec();
            self.finish(&*stack.merger, (&keys, &blocks), 1, sink)?
                .into_iter()
                .try_for_each(|rows| sink.give(rows))?;
        }
        Ok(())
    }
}
