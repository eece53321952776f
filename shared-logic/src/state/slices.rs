//! Slices: ranges of a part's keys that hold about as many entries each, so that tasks can share the work on it.
//!
//! The bounds are quantiles of the keys with which the runs' leaves begin. Those are in memory, and the same for whoever
//! opens the same files, so each task finds its bounds alone:
//!
//! ```text
//! run 1     a   d   k   p
//! run 2       b   f   m   x
//! slices    |   0   |   1   |      of 2, which meet at k
//! ```

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Block, Blocks, KeyRange, Leaf, Run, Stack};
use crate::Result;

/// Of one run.
const MOST_SAMPLES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slice {
    pub number: usize,
    pub of: usize,
}

impl Slice {
    pub fn all(of: usize) -> impl Iterator<Item = Self> {
        (0..of).map(move |number| Self { number, of })
    }

    /// The stack whose scans give only this slice. Its lookups and cursors still see every entry. Entries that agree
    /// in their first `together` columns are in one slice.
    pub fn cut(self, stack: &Stack, together: usize) -> Result<Stack> {
        let mut samples = Vec::new();
        for run in stack.runs.iter().filter(|run| run.leaves() > 0) {
            let leaves = (0..run.leaves()).step_by(run.leaves().div_ceil(MOST_SAMPLES));
            let entries = run.entries() / leaves.len() as u64;
            samples.extend(leaves.map(|leaf| (run.first_key(leaf), entries)));
        }
        samples.sort_unstable();
        let (layout, total) =
            (stack.merger.layout(), samples.iter().map(|(_, entries)| entries).sum::<u64>());
        let start_of = |number: usize| {
            let mut before = 0;
            let reached = samples.iter().take_while(|(_, entries)| {
                before += entries;
                before - entries <= total * number as u64 / self.of as u64
            });
            match reached.last().filter(|_| number > 0) {
                Some((key, _)) if together < layout.key_columns => layout.prefix(key, together),
                sample => Ok(sample.map(|(key, _)| key.to_vec()).unwrap_or_default()),
            }
        };
        let (start, end) = (
            start_of(self.number)?,
            (self.number + 1 < self.of).then(|| start_of(self.number + 1)).transpose()?,
        );
        let cut = |run: &Arc<dyn Run>| {
            Arc::new(Cut { run: run.clone(), start: start.clone(), end: end.clone() }) as _
        };
        Ok(Stack { merger: stack.merger.clone(), runs: stack.runs.iter().map(cut).collect() })
    }
}

struct Cut {
    run: Arc<dyn Run>,
    start: Vec<u8>,
    /// The first key that is not in it.
    end: Option<Vec<u8>>,
}

impl Run for Cut {
    fn scan(self: Arc<Self>, range: &KeyRange) -> Blocks {
        if self.end.as_ref().is_some_and(|end| *end <= self.start) {
            return Box::new(std::iter::empty());
        }
        let (own, range) =
            (KeyRange { low: self.start.clone(), high: self.end.clone().unwrap_or_default() }, range.clone());
        Box::new(self.run.clone().scan(&own).map(move |block| {
            let block = block?.within(&range);
            Ok(block.slice(0..block.seek(0, |key| self.end.as_deref().is_none_or(|end| key < end))))
        }))
    }

    fn entries(&self) -> u64 {
        self.run.entries()
    }

    fn memory(&self) -> usize {
        self.run.memory()
    }

    fn fetch(&self, prefixes: &[&[u8]]) -> Result<Vec<Block>> {
        self.run.fetch(prefixes)
    }

    fn leaves(&self) -> usize {
        self.run.leaves()
    }

    fn first_key(&self, leaf: usize) -> &[u8] {
        self.run.first_key(leaf)
    }

    fn leaves_behind(&self, behind: &dyn Fn(&[u8]) -> bool) -> usize {
        self.run.leaves_behind(behind)
    }

    fn leaf(&self, number: usize) -> Result<Leaf> {
        self.run.leaf(number)
    }
}
