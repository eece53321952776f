//! The form of all view state, and how it merges.
//!
//! A view's state has one or more *parts*. A part is a [`Stack`] of *sorted runs*, oldest first: the files of the batch
//! view, then the delta's. A run is a sequence of [`Block`]s of entries, sorted by key. The entries of one key merge,
//! and only the part's [`Merger`] knows how. For `count(*)` by country:
//!
//! ```text
//! batch view   de 40   fr 7
//! delta        de +2          it +1
//! delta                fr -7
//! read as      de 42          it 1
//! ```
//!
//! So the layers store, stack and compact runs without knowing what kind of view they serve.

mod block;
mod bloom;
mod change;
mod concatenation;
mod cursor;
mod groups;
mod key_run;
mod latest;
mod multiset;
mod run;
mod slices;
mod sorted;
mod stack;
mod tiers;

use arrow::array::{ArrayRef, RecordBatch};
pub use block::{Block, KeyRange, Layout, seek, used_bytes};
pub(crate) use block::{assemble, nullable_schema, reaches};
pub use bloom::Bloom;
pub use change::Change;
pub use concatenation::Concatenation;
pub(crate) use cursor::{Cursor, Encoded};
pub(crate) use groups::{Groups, Partial, packed};
pub(crate) use latest::Latest;
pub use multiset::Multiset;
pub use run::{BlockList, Blocks, Fence, Leaf, MemoryRun, Run};
pub use slices::Slice;
pub(crate) use sorted::Sorted;
pub use stack::{BLOCK_BYTES, Stack, align, in_blocks};
pub use tiers::{batch_tier, delta_tier, idle_tier};

use crate::{Error, Result};

/// Changes whenever stored state would be read differently in a way that no fingerprint shows: how entries merge, what
/// SQL means, or Arrow's row format, which orders keys. Batch views of another layout are rebuilt.
pub const LAYOUT_VERSION: u32 = 4;

/// About how many rows are worked on at a time.
pub(crate) const BATCH_ROWS: usize = 8192;

/// The rules of one part. Entries merge to the same result in any order.
pub trait Merger: Send + Sync {
    fn layout(&self) -> &Layout;

    /// All that decides what its entries mean, beside their types. Stored recipes hold a hash of it.
    fn rules(&self) -> String;

    /// The registered aggregate functions whose state it may hold.
    fn functions(&self) -> Vec<&str> {
        Vec::new()
    }

    /// Whether an entry is a row that went in, and not a summary of some.
    fn holds_rows(&self) -> bool {
        true
    }

    /// How many leading columns an entry has in common with the rows that went into it.
    fn row_columns(&self) -> usize {
        self.layout().key_columns
    }

    /// Starts turning input rows into entries.
    fn collector(&self) -> Result<Box<dyn Collector + '_>>;

    /// Merges the entries of each key. With `oldest`, they are all that their keys had at some position, so the keys
    /// that are left with no rows go.
    fn merge(&self, blocks: &[Block], oldest: bool) -> Result<Block>;

    /// Itself, if it is a multiset whose keys give back every bit of its rows.
    fn by_keys(&self) -> Option<&Multiset> {
        None
    }

    /// The chosen columns of the rows that `blocks` stand for. The key columns come first in a row.
    fn rows(&self, blocks: &[Block], columns: &[usize]) -> Result<Change>;

    /// The chosen columns of each entry as if it were a whole group, unless some entry retracts rows. They are keys, or
    /// have a [`Self::combiner`].
    fn pieces(&self, _block: &Block, _columns: &[usize]) -> Option<Vec<ArrayRef>> {
        None
    }

    /// The aggregate function, if any, that makes a column's value from those of its [`Self::pieces`].
    fn combiner(&self, _column: usize) -> Option<&str> {
        None
    }

    /// What a roll-up reads: groups with each aggregate's state in place of its value, or each row of a multiset once.
    /// A group may have several rows, which merge in any order.
    fn states(&self, _blocks: &[Block], _columns: &[usize]) -> Result<RecordBatch> {
        Err(Error::internal("this part has no state to roll up"))
    }

    /// Entries for the rows that exist with no input, such as a grand total.
    fn seed(&self) -> Option<&Block> {
        None
    }
}

pub trait Collector: Send {
    fn push(&mut self, change: Change) -> Result<()>;

    /// The most that it needs from here to its finish, if it gets no more rows.
    fn memory(&self) -> usize;

    /// How much of that it needs only while it finishes.
    fn scratch(&self) -> usize {
        0
    }

    fn finish(self: Box<Self>) -> Result<Block>;
}

/// A collector that holds its rows, and makes entries of them all at once.
struct Buffered<F> {
    changes: Vec<Change>,
    memory: usize,
    entries: F,
}

impl<F: FnOnce(Vec<Change>) -> Result<Block> + Send> Buffered<F> {
    fn boxed<'a>(entries: F) -> Result<Box<dyn Collector + 'a>>
    where
        F: 'a,
    {
        Ok(Box::new(Self { changes: Vec::new(), memory: 0, entries }))
    }
}

impl<F: FnOnce(Vec<Change>) -> Result<Block> + Send> Collector for Buffered<F> {
    fn push(&mut self, change: Change) -> Result<()> {
        /// The key's offset, the weight and the sort's own entry, and what a batch holds beside its values.
        const ROW_BYTES: usize = 64;
        const COLUMN_BYTES: usize = 256;
        // Sorting needs room for the encoded keys, and for a second copy of both.
        self.memory += 4 * used_bytes(change.rows.columns())
            + ROW_BYTES * change.len()
            + COLUMN_BYTES * change.rows.num_columns();
        self.changes.push(change);
        Ok(())
    }

    fn memory(&self) -> usize {
        self.memory
    }

    fn finish(self: Box<Self>) -> Result<Block> {
        (self.entries)(self.changes)
    }
}
