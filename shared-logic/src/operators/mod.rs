//! Operators: the steps of a view that look at more than one row.
//!
//! An operator reads parts of the view's state, and gives weighted rows, which flow through a [`pipeline`] into later
//! parts. It writes nothing itself. For the three best customers of a keyed stream of orders:
//!
//! ```text
//! events ─► part 0 ─► Current ─► part 1 ─► Aggregate ─► part 2 ─► Top ─► part 3
//!           by id                by customer            by total         the result
//! ```
//!
//! Each has two faces. The batch layer has it *recompute* its rows from complete parts. The speed layer has it *update*
//! them from the parts as they were and their changes. One law binds the two: updates, however the events are split
//! and ordered, add up to the recomputation. Rows come in batches of bounded size, and a row may be given and
//! retracted again within one update.

mod aggregate;
mod as_of;
mod constant;
mod current;
mod distinct;
mod frames;
mod join;
pub(crate) mod pipeline;
mod semi_join;
mod top;
mod window;

use std::ops::Range;

pub(crate) use aggregate::Aggregate;
use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::NullBuffer;
pub(crate) use as_of::AsOf;
pub(crate) use constant::Constant;
pub(crate) use current::Current;
pub(crate) use distinct::Distinct;
pub(crate) use frames::Function;
pub(crate) use join::{Condition, Join, Side};
pub(crate) use semi_join::{SemiJoin, Test};
pub(crate) use top::{Numbering, Top};
pub(crate) use window::{Reach, Window};

use crate::state::{Blocks, Change, Cursor, KeyRange, Layout, Stack, assemble, in_blocks, nullable_schema};
use crate::{Error, ErrorKind, Result};

pub(crate) trait Operator: Send + Sync {
    /// Gives what its rows gain and lose by an update of its parts.
    fn update(&self, update: Update, sink: &mut dyn Sink) -> Result<()>;

    /// How many leading columns of its two parts are equal wherever their rows meet.
    fn shared_key(&self) -> usize {
        0
    }

    /// The part whose scan drives a recomputation, if its slices give the operator's rows between them.
    fn driver(&self) -> Option<Driver>;

    /// Gives all its rows. For most operators that is the update from nothing.
    fn recompute(&self, complete: &[Stack], sink: &mut dyn Sink) -> Result<()> {
        let nothing: Vec<_> = complete.iter().map(|stack| Stack::new(stack.merger.clone())).collect();
        self.update(Update { earlier: &nothing, changes: complete }, sink)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Driver {
    pub part: usize,
    /// Entries that agree in this many leading columns must be in one slice. `None` stands for the whole key.
    pub together: Option<usize>,
}

pub(crate) trait Sink {
    /// Takes some rows, or fails if the work must stop. Long work that finds none should still give its empty batches.
    fn give(&mut self, change: Change) -> Result<()>;

    /// Takes an error in place of a row. The view fails for as long as that row would be there.
    fn fail(&mut self, error: Error, weight: i64) -> Result<()>;
}

/// The parts of a view before an update, and what the update adds to them.
#[derive(Clone, Copy)]
pub(crate) struct Update<'a> {
    pub earlier: &'a [Stack],
    pub changes: &'a [Stack],
}

impl<'a> Update<'a> {
    fn layout(self, part: usize) -> &'a Layout {
        self.earlier[part].merger.layout()
    }

    /// The change of a part, in key order.
    fn changed(self, part: usize) -> Blocks {
        match &self.changes[part].runs[..] {
            [only] => Box::new(in_blocks(only.clone().scan(&KeyRange::default()))),
            _ => self.changes[part].merge_change(),
        }
    }

    fn before(self, part: usize) -> Cursor<'a> {
        Cursor::new(&[&self.earlier[part]], None)
    }

    fn after(self, part: usize) -> Cursor<'a> {
        Cursor::new(&[&self.earlier[part], &self.changes[part]], None)
    }

    fn both(self, part: usize) -> Cursor<'a> {
        Cursor::new(&[&self.earlier[part]], Some(&self.changes[part]))
    }
}

/// Gives `outcome` the result of `attempt` on some rows. Where the rows are at fault they are halved, until each error
/// has one row. So a view never depends on how its events were batched.
fn sift<T>(
    rows: Range<usize>,
    attempt: &impl Fn(Range<usize>) -> Result<T>,
    outcome: &mut impl FnMut(Range<usize>, Result<T>) -> Result<()>,
) -> Result<()> {
    match attempt(rows.clone()) {
        Err(error) if !matches!(error.kind, ErrorKind::Invalid | ErrorKind::TooLarge) => Err(error),
        Err(_) if rows.len() > 1 => {
            let middle = rows.start.midpoint(rows.end);
            sift(rows.start..middle, attempt, outcome)?;
            sift(middle..rows.end, attempt, outcome)
        }
        result => outcome(rows, result),
    }
}

/// Marks the rows in which no column is NULL.
fn without_nulls(columns: &[ArrayRef]) -> Option<NullBuffer> {
    columns.iter().fold(None, |all, column| NullBuffer::union(all.as_ref(), column.logical_nulls().as_ref()))
}

fn batch(columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    assemble(&nullable_schema(columns.iter().map(|column| column.data_type().clone())), columns, rows)
}
