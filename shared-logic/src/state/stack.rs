//! The sorted runs of one part, read as one.

use std::ops::Range;
use std::sync::Arc;

use super::key_run::KeyRun;
use super::{Block, Blocks, KeyRange, MemoryRun, Merger, Run};
use crate::Result;

/// About how many entries are merged at a time, and how many a merged block holds.
const BLOCK_ENTRIES: usize = 8192;
/// Large entries, such as sketches, fill a block sooner.
pub const BLOCK_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct Stack {
    pub merger: Arc<dyn Merger>,
    /// Oldest first.
    pub runs: Vec<Arc<dyn Run>>,
}

impl Stack {
    pub fn new(merger: Arc<dyn Merger>) -> Self {
        Self { merger, runs: Vec::new() }
    }

    pub fn push(&mut self, entries: Block) {
        if !entries.is_empty() {
            self.runs.push(MemoryRun::new(vec![entries]));
        }
    }

    pub fn entries(&self) -> u64 {
        self.runs.iter().map(|run| run.entries()).sum()
    }

    pub fn memory(&self) -> usize {
        self.runs.iter().map(|run| run.memory()).sum()
    }

    /// The stack as a reader sees it. The seed goes on top, after every merge that could drop it.
    pub fn seeded(mut self) -> Self {
        if let Some(seed) = self.merger.seed().cloned() {
            self.push(seed);
        }
        self
    }

    /// Each run's entries within `range`.
    pub fn scans(&self, range: &KeyRange) -> Vec<Blocks> {
        self.runs.iter().map(|run| run.clone().scan(range)).collect()
    }

    /// The entries under the sorted, distinct `prefixes`, not yet merged.
    pub fn gather(&self, prefixes: &[&[u8]]) -> Result<Vec<Block>> {
        let mut blocks = Vec::new();
        for run in &self.runs {
            blocks.extend(run.fetch(prefixes)?.into_iter().filter(|block| !block.is_empty()));
        }
        Ok(blocks)
    }

    /// The merged entries under the sorted, distinct `prefixes`.
    pub fn fetch(&self, prefixes: &[&[u8]]) -> Result<Block> {
        self.merger.merge(&self.gather(prefixes)?, true)
    }

    /// The blocks of the one run that can stand for the chosen ones.
    pub fn merge(&self, runs: Range<usize>) -> Blocks {
        self.merged(runs.clone(), runs.start == 0)
    }

    /// The same for all its runs, when they are a change of some other state.
    pub fn merge_change(&self) -> Blocks {
        self.merged(0..self.runs.len(), false)
    }

    fn merged(&self, runs: Range<usize>, oldest: bool) -> Blocks {
        let merger = self.merger.clone();
        let scans = self.runs[runs].iter().map(|run| run.clone().scan(&KeyRange::default())).collect();
        Box::new(merge_scans(scans, move |blocks| merger.merge(blocks, oldest)))
    }

    /// Merges the chosen runs into one in memory.
    pub fn compacted(&self, runs: Range<usize>) -> Result<Arc<dyn Run>> {
        let Some(multiset) = self.merger.by_keys() else {
            return Ok(MemoryRun::new(self.merge(runs).collect::<Result<_>>()?));
        };
        let scans = self.runs[runs].iter().cloned().map(KeyRun::blocks_of).collect();
        let blocks = merge_scans(scans, |blocks| multiset.merge_keys(blocks));
        Ok(KeyRun::new(blocks.map(|block| block?.owned()).collect::<Result<_>>()?, self.merger.clone()))
    }
}

/// What `merge` makes of each stretch of keys, in blocks of the usual size.
fn merge_scans(
    scans: Vec<Blocks>,
    merge: impl Fn(&[Block]) -> Result<Block>,
) -> impl Iterator<Item = Result<Block>> {
    let mut slices = align(scans);
    let mut next = move || {
        let (mut merged, mut entries, mut bytes) = (Vec::new(), 0, 0);
        while entries < BLOCK_ENTRIES / 2
            && (entries == 0 || bytes < BLOCK_BYTES / 2)
            && let Some(slice) = slices.next()
        {
            let block = merge(&Vec::from_iter(slice?.into_iter().flatten()))?;
            (entries, bytes) = (entries + block.len(), bytes + block.memory());
            merged.push(block);
        }
        (entries > 0).then(|| Block::concat(&merged)).transpose()
    };
    std::iter::from_fn(move || next().transpose())
}

/// A sorted scan in blocks of the usual size.
pub fn in_blocks(scan: Blocks) -> impl Iterator<Item = Result<Block>> {
    align(vec![scan]).filter_map(|slice| slice.map(|mut blocks| blocks.pop().flatten()).transpose())
}

/// Cuts sorted scans at the same keys. Each item holds, for each scan, its entries of one stretch of keys.
pub fn align(scans: Vec<Blocks>) -> impl Iterator<Item = Result<Vec<Option<Block>>>> + Send {
    let mut cursors: Vec<_> =
        scans.into_iter().map(|rest| Cursor { current: None, rest: rest.fuse() }).collect();
    let mut next = move || {
        for cursor in &mut cursors {
            cursor.fill()?;
        }
        // Every scan has all its entries up to this key at hand, since no key spans two blocks.
        let current = cursors.iter().filter_map(|cursor| cursor.current.as_ref());
        let end_after = |entries: usize| {
            current.clone().map(|block| block.keys.value(block.len().min(entries) - 1)).min()
        };
        let mut end = end_after(BLOCK_ENTRIES);
        // Many runs over the same keys are cut shorter, or their merge would outgrow the processor's cache.
        let entries: usize = current.clone().map(|block| block.seek(0, |key| Some(key) <= end)).sum();
        if entries > 2 * BLOCK_ENTRIES {
            end = end_after((BLOCK_ENTRIES * BLOCK_ENTRIES).div_ceil(entries));
        }
        let end = end.map(<[u8]>::to_vec);
        Ok(end.map(|end| cursors.iter_mut().map(|cursor| cursor.take_through(&end)).collect()))
    };
    std::iter::from_fn(move || next().transpose())
}

struct Cursor {
    /// Never an empty block.
    current: Option<Block>,
    rest: std::iter::Fuse<Blocks>,
}

impl Cursor {
    fn fill(&mut self) -> Result<()> {
        while self.current.is_none()
            && let Some(block) = self.rest.next()
        {
            self.current = Some(block?).filter(|block| !block.is_empty());
        }
        Ok(())
    }

    fn take_through(&mut self, end: &[u8]) -> Option<Block> {
        let block = self.current.as_ref()?;
        match block.seek(0, |key| key <= end) {
            0 => None,
            all if all == block.len() => self.current.take(),
            some => {
                let taken = block.slice(0..some);
                self.current = Some(block.slice(some..block.len()));
                Some(taken)
            }
        }
    }
}
