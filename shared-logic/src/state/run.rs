//! Sorted runs: entries sorted by key, wherever they are held.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow::array::BinaryArray;
use arrow::buffer::ScalarBuffer;

use super::{Block, Bloom, KeyRange, Multiset};
use crate::Result;

pub type Blocks = Box<dyn Iterator<Item = Result<Block>> + Send>;

pub trait Run: Send + Sync {
    fn entries(&self) -> u64;

    /// The memory that the entries hold, which is none for a file.
    fn memory(&self) -> usize;

    /// The entries within `range`, in order.
    fn scan(self: Arc<Self>, range: &KeyRange) -> Blocks;

    /// Whether it is sure that a scan of `range` would read no file.
    fn is_at_hand(&self, _range: &KeyRange) -> bool {
        false
    }

    /// The entries under the sorted, distinct `prefixes`, in order.
    fn fetch(&self, prefixes: &[&[u8]]) -> Result<Vec<Block>>;

    /// A filter of its keys, if it has one or so many `lookups` are worth making one.
    fn bloom(&self, _lookups: usize) -> Option<&Bloom> {
        None
    }

    /// The number of its leaves, which are the least that it can read at a time. None is empty.
    fn leaves(&self) -> usize;

    fn first_key(&self, leaf: usize) -> &[u8];

    /// How many leaves begin with a key that is `behind`.
    fn leaves_behind(&self, behind: &dyn Fn(&[u8]) -> bool) -> usize;

    /// One leaf of a run of a [`Multiset`].
    fn leaf(&self, number: usize) -> Result<Leaf>;
}

/// Consecutive rows of a multiset, not decoded.
pub struct Leaf {
    pub keys: BinaryArray,
    pub weights: ScalarBuffer<i64>,
}

/// The first and last key of a block.
#[derive(Clone, Debug)]
pub struct Fence {
    pub first: Vec<u8>,
    pub last: Vec<u8>,
}

impl Fence {
    /// `block` must not be empty.
    pub fn around(block: &Block) -> Self {
        Self { first: block.keys.value(0).to_vec(), last: block.keys.value(block.len() - 1).to_vec() }
    }
}

/// A run that is read a whole block at a time.
pub trait BlockList: Send + Sync + 'static {
    fn entries(&self) -> u64;

    fn memory(&self) -> usize;

    fn fences(&self) -> &[Fence];

    fn block(&self, number: usize) -> Result<Block>;

    /// Whether it is sure that the block is in memory.
    fn holds(&self, _number: usize) -> bool {
        false
    }

    /// As [`Run::bloom`].
    fn bloom(&self, _lookups: usize) -> Option<&Bloom> {
        None
    }
}

/// The blocks that may have keys of `range`.
fn meeting(fences: &[Fence], range: &KeyRange) -> Range<usize> {
    fences.partition_point(|fence| fence.last < range.low)
        ..fences.partition_point(|fence| range.reaches(&fence.first))
}

impl<T: BlockList> Run for T {
    fn entries(&self) -> u64 {
        BlockList::entries(self)
    }

    fn memory(&self) -> usize {
        BlockList::memory(self)
    }

    fn scan(self: Arc<Self>, range: &KeyRange) -> Blocks {
        let (blocks, range) = (meeting(self.fences(), range), range.clone());
        Box::new(blocks.map(move |number| Ok(self.block(number)?.within(&range))))
    }

    fn is_at_hand(&self, range: &KeyRange) -> bool {
        meeting(self.fences(), range).all(|number| self.holds(number))
    }

    fn fetch(&self, mut prefixes: &[&[u8]]) -> Result<Vec<Block>> {
        let mut found = Vec::new();
        for (number, fence) in self.fences().iter().enumerate() {
            let passed = |prefix: &&[u8]| *prefix < &fence.first[..] && !fence.first.starts_with(prefix);
            prefixes = &prefixes[prefixes.partition_point(passed)..];
            let inside = &prefixes[..prefixes.partition_point(|prefix| *prefix <= &fence.last[..])];
            if !inside.is_empty() {
                found.push(self.block(number)?.select(inside)?);
            }
        }
        Ok(found)
    }

    fn bloom(&self, lookups: usize) -> Option<&Bloom> {
        BlockList::bloom(self, lookups)
    }

    fn leaves(&self) -> usize {
        self.fences().len()
    }

    fn first_key(&self, leaf: usize) -> &[u8] {
        &self.fences()[leaf].first
    }

    fn leaves_behind(&self, behind: &dyn Fn(&[u8]) -> bool) -> usize {
        self.fences().partition_point(|fence| behind(&fence.first))
    }

    fn leaf(&self, number: usize) -> Result<Leaf> {
        let block = self.block(number)?;
        Ok(Leaf { weights: Multiset::weights(&block).values().clone(), keys: block.keys })
    }
}

pub struct MemoryRun {
    blocks: Vec<Block>,
    fences: Vec<Fence>,
    entries: u64,
    memory: usize,
    bloom: OnceLock<Bloom>,
}

impl MemoryRun {
    pub fn new(mut blocks: Vec<Block>) -> Arc<Self> {
        blocks.retain(|block| !block.is_empty());
        Arc::new(Self {
            fences: blocks.iter().map(Fence::around).collect(),
            entries: blocks.iter().map(|block| block.len() as u64).sum(),
            // Room for a filter counts from the start, so that a run's size never changes.
            memory: blocks.iter().map(|block| block.memory() + Bloom::BYTES_FOR_A_KEY * block.len()).sum(),
            blocks,
            bloom: OnceLock::new(),
        })
    }
}

impl BlockList for MemoryRun {
    fn entries(&self) -> u64 {
        self.entries
    }

    fn memory(&self) -> usize {
        self.memory
    }

    fn fences(&self) -> &[Fence] {
        &self.fences
    }

    fn block(&self, number: usize) -> Result<Block> {
        Ok(self.blocks[number].clone())
    }

    fn holds(&self, _: usize) -> bool {
        true
    }

    fn bloom(&self, lookups: usize) -> Option<&Bloom> {
        /// The update that makes a filter waits for it, so a small one must not make a large one.
        const ENTRIES_FOR_A_LOOKUP: u64 = 256;
        match self.entries <= ENTRIES_FOR_A_LOOKUP * lookups as u64 {
            true => Some(self.bloom.get_or_init(|| Bloom::of(&self.blocks))),
            false => self.bloom.get(),
        }
    }
}
