//! Seeking and stepping through a multiset, as the bytes of its keys.
//!
//! A cursor stands between two rows, and merges the runs as it moves either way. It reads one leaf of each run for a
//! seek, and decodes nothing, so an operator pays only for the rows that it passes. It can hold a change apart from
//! the state that the change applies to:
//!
//! ```text
//! state    a 1   b 2
//! change         b -2   c 1
//! steps    a 1→1   b 2→0   c 0→1
//! ```

use std::cell::LazyCell;
use std::cmp::Ordering;

use arrow::array::{Array, ArrayBuilder, BinaryArray, BinaryBuilder};

use super::{BATCH_ROWS, Bloom, Change, Layout, Leaf, Run, Stack, assemble, seek};
use crate::Result;

/// A row, with its weights without the change and with it.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub key: &'a [u8],
    pub before: i64,
    pub after: i64,
}

pub(crate) struct Cursor<'a> {
    gaps: Vec<Gap<'a>>,
    /// The key of the last step, and the gaps whose runs have it.
    key: Vec<u8>,
    holders: Vec<usize>,
}

/// Where a cursor stands in one run.
struct Gap<'a> {
    run: &'a dyn Run,
    leaves: usize,
    is_change: bool,
    leaf: Option<(usize, Leaf)>,
    /// How many rows of the leaf lie behind.
    index: usize,
}

impl<'a> Cursor<'a> {
    /// Over the sum of `state`, with `change` held apart. It must seek before it steps.
    pub fn new(state: &[&'a Stack], change: Option<&'a Stack>) -> Self {
        let stacks = state.iter().map(|&stack| (stack, false)).chain(change.map(|stack| (stack, true)));
        let gaps = stacks.flat_map(|(stack, is_change)| {
            stack.runs.iter().map(move |run| Gap {
                run: &**run,
                leaves: run.leaves(),
                is_change,
                leaf: None,
                index: 0,
            })
        });
        Self { gaps: gaps.filter(|gap| gap.leaves > 0).collect(), key: Vec::new(), holders: Vec::new() }
    }

    /// Whether there is no run to read, so that every search would be in vain.
    pub fn is_empty(&self) -> bool {
        self.gaps.is_empty()
    }

    /// Moves past the keys that are `behind`, which must be the first ones.
    pub fn seek(&mut self, behind: impl Fn(&[u8]) -> bool) -> Result<()> {
        self.gaps.iter_mut().try_for_each(|gap| gap.seek(&behind))
    }

    /// The first row from `start` on, if it is under `prefix`.
    pub fn first(&mut self, prefix: &[u8], start: &[u8]) -> Result<Option<&[u8]>> {
        self.seek(|key| key < start)?;
        Ok(self.next(|key| key.starts_with(prefix))?.map(|entry| entry.key))
    }

    /// The weight of each of the sorted `keys`, with the change. It must then seek before it steps.
    pub fn weights(&mut self, keys: &BinaryArray) -> Result<Vec<i64>> {
        let hashes = LazyCell::new(|| Vec::from_iter(keys.iter().flatten().map(Bloom::hash)));
        let mut weights = vec![0; keys.len()];
        for gap in &mut self.gaps {
            let bloom = gap.run.bloom(keys.len()).map(|bloom| (bloom, &hashes[..]));
            for (row, total) in weights.iter_mut().enumerate() {
                if bloom.is_none_or(|(bloom, hashes)| bloom.may_hold(hashes[row])) {
                    *total += gap.weight(keys.value(row))?;
                }
            }
        }
        Ok(weights)
    }

    /// Steps over the next row, unless it is not `within` what is wanted.
    pub fn next(&mut self, within: impl Fn(&[u8]) -> bool) -> Result<Option<Entry<'_>>> {
        self.step::<true>(within)
    }

    /// Steps back over the last row, unless it is not `within` what is wanted.
    pub fn previous(&mut self, within: impl Fn(&[u8]) -> bool) -> Result<Option<Entry<'_>>> {
        self.step::<false>(within)
    }

    fn step<const FORWARD: bool>(&mut self, within: impl Fn(&[u8]) -> bool) -> Result<Option<Entry<'_>>> {
        loop {
            self.gaps.iter_mut().try_for_each(Gap::turn_leaf::<FORWARD>)?;
            let mut nearest = None::<&[u8]>;
            for (number, gap) in self.gaps.iter().enumerate() {
                let Some((key, _)) = gap.beside::<FORWARD>() else { continue };
                match nearest.map(|nearest| if FORWARD { key.cmp(nearest) } else { nearest.cmp(key) }) {
                    Some(Ordering::Greater) => continue,
                    Some(Ordering::Equal) => {}
                    Some(Ordering::Less) | None => self.holders.clear(),
                }
                nearest = Some(key);
                self.holders.push(number);
            }
            let Some(key) = nearest.filter(|key| within(key)) else { return Ok(None) };
            key.clone_into(&mut self.key);
            let (mut before, mut after) = (0, 0);
            for &number in &self.holders {
                let gap = &mut self.gaps[number];
                let weight = gap.beside::<FORWARD>().map_or(0, |(_, weight)| weight);
                before += if gap.is_change { 0 } else { weight };
                after += weight;
                gap.index = if FORWARD { gap.index + 1 } else { gap.index - 1 };
            }
            if (before, after) != (0, 0) {
                return Ok(Some(Entry { key: &self.key, before, after }));
            }
        }
    }
}

impl Gap<'_> {
    fn open(&mut self, number: usize) -> Result<()> {
        if self.leaf.as_ref().is_none_or(|(open, _)| *open != number) {
            (self.leaf, self.index) = (Some((number, self.run.leaf(number)?)), 0);
        }
        Ok(())
    }

    fn seek(&mut self, behind: &impl Fn(&[u8]) -> bool) -> Result<()> {
        // Seeks mostly come in order, and end in the same leaf.
        if let Some((number, Leaf { keys, .. })) = &self.leaf {
            let is_behind = |row: usize| behind(keys.value(row));
            if self.index.checked_sub(1).map_or(*number == 0, is_behind) {
                self.index = seek(keys, self.index, behind);
                if self.index < keys.len() || number + 1 == self.leaves {
                    return Ok(());
                }
            }
        }
        self.open(self.run.leaves_behind(behind).saturating_sub(1))?;
        self.index = self.leaf.as_ref().map_or(0, |(_, leaf)| seek(&leaf.keys, 0, behind));
        Ok(())
    }

    fn weight(&mut self, key: &[u8]) -> Result<i64> {
        self.seek(&|other| other <= key)?;
        Ok(self.beside::<false>().filter(|&(last, _)| last == key).map_or(0, |(_, weight)| weight))
    }

    fn turn_leaf<const FORWARD: bool>(&mut self) -> Result<()> {
        let Some((number, rows)) = self.leaf.as_ref().map(|(number, leaf)| (*number, leaf.keys.len())) else {
            return Ok(());
        };
        if FORWARD && self.index == rows && number + 1 < self.leaves {
            self.open(number + 1)?;
        } else if !FORWARD && self.index == 0 && number > 0 {
            self.open(number - 1)?;
            self.index = self.leaf.as_ref().map_or(0, |(_, leaf)| leaf.keys.len());
        }
        Ok(())
    }

    fn beside<const FORWARD: bool>(&self) -> Option<(&[u8], i64)> {
        let (_, leaf) = self.leaf.as_ref()?;
        let row = if FORWARD { self.index } else { self.index.checked_sub(1)? };
        leaf.weights.get(row).map(|&weight| (leaf.keys.value(row), weight))
    }
}

/// Rows of a multiset that an operator has picked, to be decoded together.
#[derive(Default)]
pub(crate) struct Encoded {
    keys: BinaryBuilder,
    weights: Vec<i64>,
}

impl Encoded {
    const MOST_BYTES: usize = 2 << 20;

    pub fn push(&mut self, key: &[u8], weight: i64) {
        self.keys.append_value(key);
        self.weights.push(weight);
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn is_full(&self) -> bool {
        self.len() >= BATCH_ROWS || self.keys.values_slice().len() >= Self::MOST_BYTES
    }

    /// The keys that were pushed since the last call, and their rows.
    pub fn decode(&mut self, layout: &Layout) -> Result<(BinaryArray, Change)> {
        let keys = self.keys.finish();
        let rows = assemble(&layout.key_schema, layout.decode(&keys)?, keys.len())?;
        Ok((keys, Change::weighted(rows, std::mem::take(&mut self.weights))))
    }
}
