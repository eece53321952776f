//! A sorted run of a multiset in memory, as its keys and weights alone.
//!
//! The key of a multiset is the whole row, so a [`Block`] holds each row twice. Merged runs, which are most of a delta, keep
//! only the keys. Operators step through those as they are, and a scan decodes the rows that it reads.

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, Int64Array, RecordBatch};

use super::{Block, Blocks, Bloom, KeyRange, Leaf, MemoryRun, Merger, Run};
use crate::Result;

pub(super) struct KeyRun {
    /// Its entries have no column but the weight.
    keys: Arc<dyn Run>,
    merger: Arc<dyn Merger>,
}

impl KeyRun {
    pub fn new(blocks: Vec<Block>, merger: Arc<dyn Merger>) -> Arc<Self> {
        Arc::new(Self { keys: MemoryRun::new(blocks), merger })
    }

    /// A block as such a run holds it.
    pub fn block(keys: BinaryArray, weights: Int64Array) -> Result<Block> {
        Ok(Block { keys, entries: RecordBatch::try_from_iter([("weight", Arc::new(weights) as ArrayRef)])? })
    }

    /// Any run of a multiset in such blocks.
    pub fn blocks_of(run: Arc<dyn Run>) -> Blocks {
        Box::new((0..run.leaves()).map(move |number| {
            let Leaf { keys, weights } = run.leaf(number)?;
            Self::block(keys, Int64Array::new(weights, None))
        }))
    }

    fn decode(&self, Block { keys, entries }: Block) -> Result<Block> {
        let layout = self.merger.layout();
        let columns = [&layout.decode(&keys)?, entries.columns()].concat();
        layout.keyed(keys, columns)
    }
}

impl Run for KeyRun {
    fn entries(&self) -> u64 {
        self.keys.entries()
    }

    fn memory(&self) -> usize {
        self.keys.memory()
    }

    fn scan(self: Arc<Self>, range: &KeyRange) -> Blocks {
        let blocks = self.keys.clone().scan(range).filter(|block| !block.as_ref().is_ok_and(Block::is_empty));
        Box::new(blocks.map(move |block| self.decode(block?)))
    }

    fn is_at_hand(&self, _: &KeyRange) -> bool {
        true
    }

    fn fetch(&self, prefixes: &[&[u8]]) -> Result<Vec<Block>> {
        self.keys.fetch(prefixes)?.into_iter().map(|block| self.decode(block)).collect()
    }

    fn bloom(&self, lookups: usize) -> Option<&Bloom> {
        self.keys.bloom(lookups)
    }

    fn leaves(&self) -> usize {
        self.keys.leaves()
    }

    fn first_key(&self, leaf: usize) -> &[u8] {
        self.keys.first_key(leaf)
    }

    fn leaves_behind(&self, behind: &dyn Fn(&[u8]) -> bool) -> usize {
        self.keys.leaves_behind(behind)
    }

    fn leaf(&self, number: usize) -> Result<Leaf> {
        self.keys.leaf(number)
    }
}
