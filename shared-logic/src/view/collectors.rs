//! Running a view: rows flow into a collector for each part, within a bound on memory.
//!
//! Events go first. Then the parts are closed in order, each after the operators that lead into it have run on the parts
//! before it. Whenever the collectors outgrow their room, the largest becomes a sorted run in a file. So neither an
//! update nor a recomputation ever holds an operator's whole output.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use itertools::Itertools;

use super::{CompiledView, Node, Part};
use crate::catalog::StreamId;
use crate::operators::pipeline::{Parts, Pipeline};
use crate::operators::{Driver, Sink, Update};
use crate::state::{
    BATCH_ROWS, Block, Blocks, Change, Collector, MemoryRun, Run, Slice, Stack, assemble, delta_tier,
};
use crate::{Error, Result};

/// Some events of each stream, in any order. A batch has at least the columns that the view reads.
pub type Events = BTreeMap<StreamId, Vec<RecordBatch>>;

pub trait Spill: Sync {
    /// Writes a run of `part` out of memory. An empty one needs no file.
    fn spill(&self, view: &CompiledView, part: &Part, blocks: Blocks) -> Result<Option<Arc<dyn Run>>>;
}

/// What one view's work may use.
#[derive(Clone, Copy)]
pub struct Room<'a> {
    /// For its collectors. The changes of an update may hold as much again.
    pub bytes: usize,
    pub files: &'a dyn Spill,
    /// Asked between batches. It fails if the work must stop.
    pub check: &'a (dyn Fn() -> Result<()> + Sync),
}

/// An operator, as a step of a recomputation that tasks share.
pub struct Stage {
    /// The first part that its rows reach. Every earlier one must be complete.
    pub part: usize,
    /// Those of the earlier parts that it reads.
    pub inputs: Vec<usize>,
    pub takes_slices: bool,
}

pub struct Collectors<'a> {
    view: &'a CompiledView,
    room: Room<'a>,
    open: Vec<Option<Box<dyn Collector + 'a>>>,
    /// The runs that each part has gained: files first.
    gained: Vec<Stack>,
    /// What each part holds in memory, and their sum.
    sizes: Vec<usize>,
    memory: usize,
    errors: Vec<(String, i64)>,
}

impl<'a> Collectors<'a> {
    pub fn new(view: &'a CompiledView, room: Room<'a>) -> Self {
        let (open, sizes) = view.parts.iter().map(|_| (None, 0)).unzip();
        Self { view, room, open, gained: view.empty(), sizes, memory: 0, errors: Vec::new() }
    }

    pub fn add_events(&mut self, stream: StreamId, events: &RecordBatch) -> Result<()> {
        self.view
            .events
            .get(&stream)
            .map_or(Ok(()), |pipeline| pipeline.run(Change::added(events.clone()), self))
    }

    /// Adds what `part` draws from operators, given the finished state of every earlier part.
    pub fn recompute(&mut self, part: usize, complete: &[Stack]) -> Result<()> {
        self.view.leading_to(part).try_for_each(|node| {
            node.operator.recompute(complete, &mut Flow { pipeline: &node.pipeline, collectors: self })
        })
    }

    /// Adds one slice of the rows of one of the view's [stages](CompiledView::stages).
    pub fn recompute_slice(&mut self, stage: usize, slice: Slice, mut complete: Vec<Stack>) -> Result<()> {
        let view = self.view;
        let node =
            view.staged().nth(stage).ok_or_else(|| Error::internal("the view has no such operator"))?.1;
        if let Some((part, together)) = view.driver(node) {
            complete[part] = slice.cut(&complete[part], together)?;
        }
        node.operator.recompute(&complete, &mut Flow { pipeline: &node.pipeline, collectors: self })
    }

    pub fn memory(&self) -> usize {
        self.memory
    }

    /// How much of [`Self::memory`] is needed only while its parts are closed.
    pub fn scratch(&self) -> usize {
        self.open.iter().flatten().map(|open| open.scratch()).sum()
    }

    /// Frees most of what the largest part holds.
    pub fn relieve(&mut self) -> Result<()> {
        let Some(part) = self.sizes.iter().position_max() else { return Ok(()) };
        let before = self.sizes[part];
        self.seal(part)?;
        // Rows that have merged into few entries need no file.
        if self.gained[part].memory() > before / 4 {
            let stack = &mut self.gained[part];
            let files = stack.runs.iter().take_while(|run| run.memory() == 0).count();
            let mut due = Some(files..stack.runs.len());
            while let Some(runs) = due {
                let chosen = Stack { runs: stack.runs[runs.clone()].to_vec(), ..stack.clone() };
                let file = self.room.files.spill(self.view, &self.view.parts[part], chosen.merge_change())?;
                stack.runs.splice(runs, file);
                due = delta_tier(&stack.runs, 0);
            }
        }
        self.resize(part);
        Ok(())
    }

    /// The runs that a part has gained. They are no state by themselves, so only all together may be merged into one.
    pub fn close(&mut self, part: usize) -> Result<Stack> {
        if part == self.view.errors_part() {
            self.collect_errors()?;
        }
        self.seal(part)?;
        let runs = std::mem::take(&mut self.gained[part].runs);
        self.resize(part);
        Ok(Stack { runs, ..self.gained[part].clone() })
    }

    fn seal(&mut self, part: usize) -> Result<()> {
        if let Some(collector) = self.open[part].take() {
            self.gained[part].push(collector.finish()?);
        }
        Ok(())
    }

    fn resize(&mut self, part: usize) {
        let size = self.gained[part].memory() + self.open[part].as_ref().map_or(0, |open| open.memory());
        self.memory = self.memory + size - std::mem::replace(&mut self.sizes[part], size);
    }

    fn collect_errors(&mut self) -> Result<()> {
        if self.errors.is_empty() {
            return Ok(());
        }
        let (messages, weights): (Vec<_>, Vec<_>) = self.errors.drain(..).unzip();
        let (part, count) = (self.view.errors_part(), messages.len());
        let schema = &self.view.parts[part].merger.layout().key_schema;
        let rows = assemble(schema, vec![Arc::new(StringArray::from(messages))], count)?;
        self.push(part, Change::weighted(rows, weights))
    }
}

impl Parts for Collectors<'_> {
    fn push(&mut self, part: usize, change: Change) -> Result<()> {
        match &mut self.open[part] {
            Some(open) => open.push(change)?,
            closed => closed.insert(self.view.parts[part].merger.collector()?).push(change)?,
        }
        self.resize(part);
        while self.memory > self.room.bytes {
            self.relieve()?;
        }
        Ok(())
    }

    fn push_error(&mut self, error: Error, weight: i64) -> Result<()> {
        self.errors.push((error.message, weight));
        if self.errors.len() < BATCH_ROWS { Ok(()) } else { self.collect_errors() }
    }
}

/// Takes an operator's rows through its pipeline.
struct Flow<'a, 'b> {
    pipeline: &'a Pipeline,
    collectors: &'a mut Collectors<'b>,
}

impl Sink for Flow<'_, '_> {
    fn give(&mut self, change: Change) -> Result<()> {
        (self.collectors.room.check)()?;
        self.pipeline.run(change, self.collectors)
    }

    fn fail(&mut self, error: Error, weight: i64) -> Result<()> {
        self.collectors.push_error(error, weight)
    }
}

impl CompiledView {
    fn leading_to(&self, part: usize) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(move |node| node.first_reached == Some(part))
    }

    fn staged(&self) -> impl Iterator<Item = (usize, &Node)> {
        self.nodes.iter().filter_map(|node| Some((node.first_reached?, node)))
    }

    /// The part whose slices the operator takes, and how many leading columns keep its entries together.
    fn driver(&self, node: &Node) -> Option<(usize, usize)> {
        let Driver { part, together } = node.operator.driver()?;
        let merger = &self.parts[part].merger;
        let together = together.unwrap_or(merger.layout().key_columns);
        // Every slice would give the seed's rows.
        (together > 0 && merger.seed().is_none()).then_some((part, together))
    }

    pub fn stages(&self) -> Vec<Stage> {
        let stage = |(part, node): (usize, &Node)| Stage {
            part,
            inputs: node.inputs.iter().copied().filter(|&input| input < part).collect(),
            takes_slices: self.driver(node).is_some(),
        };
        self.staged().map(stage).collect()
    }

    /// For each part, the run that adds `events` to its state in `earlier`, if they change it.
    pub fn update(
        &self,
        earlier: &[Stack],
        events: &Events,
        room: Room,
    ) -> Result<Vec<Option<Arc<dyn Run>>>> {
        let mut collectors = Collectors::new(self, room);
        for (&stream, batches) in events {
            batches.iter().try_for_each(|events| collectors.add_events(stream, events))?;
        }
        let (mut changes, mut held) = (Vec::<Stack>::with_capacity(self.parts.len()), 0);
        for (number, part) in self.parts.iter().enumerate() {
            for node in self.leading_to(number) {
                if node.inputs.iter().any(|&input| !changes[input].runs.is_empty()) {
                    let mut flow = Flow { pipeline: &node.pipeline, collectors: &mut collectors };
                    node.operator.update(Update { earlier, changes: &changes }, &mut flow)?;
                }
            }
            let mut change = collectors.close(number)?;
            let fits = held + change.memory() <= room.bytes && change.runs.iter().all(|run| run.memory() > 0);
            if !fits && (change.runs.len() > 1 || change.memory() > 0) {
                change.runs = Vec::from_iter(room.files.spill(self, part, change.merge_change())?);
            } else if change.runs.len() > 1 {
                let run: Arc<dyn Run> = MemoryRun::new(change.merge_change().try_collect()?);
                change.runs = Vec::from_iter(Some(run).filter(|run| run.entries() > 0));
            }
            held += change.memory();
            changes.push(change);
        }
        Ok(changes.into_iter().map(|mut change| change.runs.pop()).collect())
    }

    /// The entries of a batch-mode view for some rows of its query, of which `first` came before.
    pub fn numbered(&self, first: i64, rows: &RecordBatch) -> Result<Block> {
        let count = rows.num_rows();
        let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values((first..).take(count)));
        let once: ArrayRef = Arc::new(Int64Array::from_value(1, count));
        self.parts[0].merger.layout().block([&[numbers], rows.columns(), &[once]].concat(), count)
    }
}
