//! Running the input stage: onto existing state for a micro-batch, or part by part for a recomputation.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};

use super::feed::{Origin, Sink};
use super::join::Join;
use super::{CompiledView, Part};
use crate::Result;
use crate::catalog::StreamId;
use crate::state::{Block, Latest, Stack};

/// Some events of each stream, in any order. A batch has at least the columns that the view reads.
pub type Events = BTreeMap<StreamId, Vec<RecordBatch>>;

/// A relation that is derived from parts.
pub(super) enum Derived {
    /// The event that counts for each key of a keyed stream.
    Current {
        part: usize,
        keeper: Arc<Latest>,
    },
    Join(Join),
}

#[derive(Default)]
struct Changes {
    added: Vec<RecordBatch>,
    removed: Vec<RecordBatch>,
}

impl Derived {
    fn rows(&self, stacks: &[Stack], sink: Sink) -> Result<()> {
        match self {
            Self::Current { part, keeper } => {
                keeper.current(stacks[*part].merge(0..stacks[*part].runs.len()), sink)
            }
            Self::Join(join) => join.rows(stacks, sink),
        }
    }

    fn changes(&self, earlier: &[Stack], entries: &[Block]) -> Result<Changes> {
        let Changes { mut added, mut removed } = Changes::default();
        match self {
            Self::Current { part, keeper } => {
                let (winners, losers) = keeper.displace(&earlier[*part], &entries[*part])?;
                added.push(winners);
                removed.push(losers);
            }
            Self::Join(join) => {
                join.changes(earlier, entries, &mut keep(&mut added), &mut keep(&mut removed))?
            }
        }
        Ok(Changes { added, removed })
    }
}

fn keep(batches: &mut Vec<RecordBatch>) -> impl FnMut(RecordBatch) -> Result<()> {
    |rows| {
        batches.push(rows);
        Ok(())
    }
}

impl Part {
    /// Gives the input rows that come straight from these events of `stream`.
    pub fn feed_events(
        &self,
        stream: StreamId,
        events: &RecordBatch,
        sink: &mut dyn FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        for feed in &self.feeds {
            if let Origin::Events { stream: read, columns } = &feed.origin
                && *read == stream
            {
                let places = columns.iter().map(|name| events.schema_ref().index_of(name));
                feed.run(events.project(&places.collect::<Result<Vec<_>, _>>()?)?, sink)?;
            }
        }
        Ok(())
    }
}

impl CompiledView {
    /// The entries, for each part, that add `events` to the state in `earlier`.
    pub fn update(&self, earlier: &[Stack], events: &Events) -> Result<Vec<Block>> {
        let mut entries: Vec<Block> = Vec::with_capacity(self.parts.len());
        let mut derived: BTreeMap<usize, Changes> = BTreeMap::new();
        for (part, stack) in self.parts.iter().zip(earlier) {
            let (mut added, mut removed) = (part.keeper.collector()?, None);
            for (&stream, batches) in events {
                for batch in batches {
                    part.feed_events(stream, batch, &mut |rows| added.push(rows))?;
                }
            }
            for feed in &part.feeds {
                let Origin::Derived(number) = feed.origin else { continue };
                let changes = match derived.entry(number) {
                    std::collections::btree_map::Entry::Occupied(known) => known.into_mut(),
                    std::collections::btree_map::Entry::Vacant(unknown) => {
                        unknown.insert(self.derived[number].changes(earlier, &entries)?)
                    }
                };
                for batch in &changes.added {
                    feed.run(batch.clone(), &mut |rows| added.push(rows))?;
                }
                for batch in &changes.removed {
                    feed.run(batch.clone(), &mut |rows| match &mut removed {
                        None => removed.insert(part.keeper.collector()?).push(rows),
                        Some(removed) => removed.push(rows),
                    })?;
                }
            }
            let mut block = added.finish()?;
            if let Some(removed) = removed {
                let current = |&support: &usize| {
                    let mut stack = earlier[support].clone();
                    stack.push(entries[support].clone());
                    stack
                };
                let support: Vec<Stack> = part.support.iter().map(current).collect();
                block = part.keeper.retract(block, removed.finish()?, stack, &support)?;
            }
            entries.push(block);
        }
        Ok(entries)
    }

    /// Gives the input rows of `part` that do not come straight from events. `complete` holds the finished
    /// state of every earlier part, so nothing has to be taken back.
    pub fn feed_derived(
        &self,
        part: usize,
        complete: &[Stack],
        sink: &mut dyn FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        for feed in &self.parts[part].feeds {
            if let Origin::Derived(number) = feed.origin {
                self.derived[number].rows(complete, &mut |rows| feed.run(rows, sink))?;
            }
        }
        Ok(())
    }

    /// The entries of a batch-mode view for some rows of its query, of which `first` came before.
    pub fn numbered(&self, first: i64, rows: &RecordBatch) -> Result<Block> {
        let count = rows.num_rows();
        let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values((first..).take(count)));
        let once: ArrayRef = Arc::new(Int64Array::from_value(1, count));
        self.parts[0].keeper.layout().block([&[numbers], rows.columns(), &[once]].concat(), count)
    }
}
