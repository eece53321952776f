//! The form of all view state, and how it merges.
//!
//! A view's state has one or more *parts*. A part is a [`Stack`] of *runs*, oldest first: files of the batch
//! view, then the delta's runs in memory. A run is a sequence of [`Block`]s of entries sorted by key. An entry
//! merges with the older entries of its key, replaces them or deletes them, and only the part's [`Keeper`]
//! knows how. So the layers store, stack and compact runs without knowing what kind of view they serve.

mod bag;
mod block;
mod groups;
mod latest;
mod run;
mod sorted;
mod stack;
mod tiers;

use arrow::array::RecordBatch;
pub(crate) use bag::Bag;
pub use block::{Block, KeyRange, Layout, seek};
pub(crate) use block::{assemble, nullable_schema};
pub(crate) use groups::{Fold, Groups, Retraction, packed};
pub(crate) use latest::Latest;
pub use run::{BlockList, Blocks, Fence, MemoryRun, Run};
pub(crate) use sorted::Sorted;
pub use stack::{Stack, align, in_blocks};
pub use tiers::{batch_tier, delta_tier, idle_tier};

use crate::{Error, Result};

/// Changes whenever stored state would be read differently: its columns, the compiler's choice of parts, what its
/// SQL means, or Arrow's row format, which orders keys. Batch views of another layout are rebuilt.
pub const LAYOUT_VERSION: u32 = 2;

/// The rules of one part. Wherever it is given several blocks, they are oldest first.
pub trait Keeper: Send + Sync {
    fn layout(&self) -> &Layout;

    /// Starts turning input rows into entries.
    fn collector(&self) -> Result<Box<dyn Collector + '_>>;

    /// Merges the entries of each key. With `oldest`, nothing precedes `blocks`, so tombstones go.
    fn merge(&self, blocks: &[Block], oldest: bool) -> Result<Block>;

    /// The chosen columns of the rows that `blocks` stand for. The key columns come first in a row.
    fn rows(&self, blocks: &[Block], columns: &[usize]) -> Result<RecordBatch>;

    /// Like [`Self::rows`], but a group may come in several pieces, which spares merging it.
    fn pieces(&self, blocks: &[Block], columns: &[usize]) -> Result<RecordBatch> {
        self.rows(blocks, columns)
    }

    /// The aggregate function, if any, that makes a column's value from those of its [`Self::pieces`].
    fn combiner(&self, _column: usize) -> Option<&str> {
        None
    }

    /// Like [`Self::rows`], with each aggregate's state in place of its value. A key may have several rows,
    /// which merge in any order.
    fn states(&self, _blocks: &[Block], _columns: &[usize]) -> Result<RecordBatch> {
        Err(Error::internal("only a part of groups has state to roll up"))
    }

    /// The entries that take the part from `earlier` to its state with the rows behind `added` and without
    /// those behind `removed`. The parts in `support` already hold both changes.
    fn retract(&self, added: Block, removed: Block, earlier: &Stack, support: &[Stack]) -> Result<Block>;

    /// Entries for the rows that exist with no input, such as a grand total.
    fn seed(&self) -> Option<&Block> {
        None
    }
}

pub trait Collector: Send {
    fn push(&mut self, rows: RecordBatch) -> Result<()>;

    fn memory(&self) -> usize;

    fn finish(self: Box<Self>) -> Result<Block>;
}

/// A collector that holds its rows, and makes entries of them all at once.
struct Buffered<F> {
    rows: Vec<RecordBatch>,
    memory: usize,
    entries: F,
}

impl<F: FnOnce(&[RecordBatch]) -> Result<Block> + Send> Buffered<F> {
    fn boxed<'a>(entries: F) -> Result<Box<dyn Collector + 'a>>
    where
        F: 'a,
    {
        Ok(Box::new(Self { rows: Vec::new(), memory: 0, entries }))
    }
}

impl<F: FnOnce(&[RecordBatch]) -> Result<Block> + Send> Collector for Buffered<F> {
    fn push(&mut self, rows: RecordBatch) -> Result<()> {
        // Sorting needs room for the encoded keys and for a second copy.
        self.memory += 3 * block::used_bytes(rows.columns());
        self.rows.push(rows);
        Ok(())
    }

    fn memory(&self) -> usize {
        self.memory
    }

    fn finish(self: Box<Self>) -> Result<Block> {
        (self.entries)(&self.rows)
    }
}
