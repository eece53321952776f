//! Snapshots: the state of every view at one position.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use dovetail_shared_logic::catalog::{Share, View, ViewId};
use dovetail_shared_logic::state::{KeyRange, Run, Stack, delta_tier};
use dovetail_shared_logic::view::{CompiledView, Events, Room, Spill};
use dovetail_shared_logic::{Error, ErrorKind, Position, Result};

use crate::Trail;
use crate::log::Log;
use crate::manifest::{BatchView, Manifest};

/// The batch views and deltas of all views at one position. It never changes, and holding it keeps its
/// files from clean-up.
#[derive(Clone)]
pub struct Snapshot {
    pub manifest: Arc<Manifest>,
    pub position: Position,
    pub views: States,
    /// A speed worker's own snapshot has only the partitions and the views of its share. Queries get whole ones.
    pub share: Arc<Share>,
}

pub type States = BTreeMap<ViewId, ViewState>;

impl Snapshot {
    /// Fails if the view reads a stream that has stopped at a gap.
    pub fn check_streams(&self, log: &dyn Log, view: &View) -> Result<()> {
        let kept = self.views.get(&view.id).and_then(|state| state.kept.as_ref().ok());
        kept.iter()
            .flat_map(|kept| kept.compiled.inputs.keys())
            .try_for_each(|&id| log.check(&self.manifest, id))
    }

    /// How many views have yet to catch up after the start. It never rises.
    pub fn recovering(&self) -> usize {
        self.views.values().filter(|state| state.is_recovering()).count()
    }

    /// The state of a materialized view, or the reason why it has none.
    pub fn kept(&self, view: &View) -> Result<&Kept> {
        let state = self
            .views
            .get(&view.id)
            .ok_or_else(|| Error::internal(format!("view {} has no state", view.name)))?;
        let kept = state.kept.as_ref().map_err(Clone::clone).and_then(|kept| kept.check().map(|()| kept));
        kept.map_err(|error| match error.kind {
            ErrorKind::Recovering => error,
            _ => error.within(format_args!("view {} has failed", view.name)),
        })
    }
}

#[derive(Clone)]
pub struct ViewState {
    pub batch: Arc<BatchView>,
    pub kept: Result<Kept>,
}

impl ViewState {
    /// What stands for a view from the start until it has caught up.
    pub fn recovering(view: &View, batch: Arc<BatchView>) -> Self {
        let message = format!("view {} is still catching up after the server's start", view.name);
        Self { batch, kept: Err(Error::new(ErrorKind::Recovering, message)) }
    }

    pub fn is_recovering(&self) -> bool {
        self.error().is_some_and(|error| error.kind == ErrorKind::Recovering)
    }

    /// The entries of the view's results in its batch view.
    pub fn batch_rows(&self) -> u64 {
        self.kept.as_ref().map_or(0, |kept| result_entries(&kept.compiled, &kept.batch_stacks()))
    }

    /// The entries of the view's results in its delta. A key counts once for each run that holds it.
    pub fn speed_rows(&self) -> u64 {
        self.kept.as_ref().map_or(0, |kept| result_entries(&kept.compiled, &kept.stacks)) - self.batch_rows()
    }

    /// The time that the speed layer has spent on its updates.
    pub fn work(&self) -> Duration {
        self.kept.as_ref().map_or(Duration::ZERO, |kept| kept.compiled.work.total())
    }

    /// What its delta holds in memory.
    pub fn memory(&self) -> usize {
        self.kept.as_ref().map_or(0, Kept::memory)
    }

    /// Why it cannot be read: it has no state, or its SQL fails on a row.
    pub fn failure(&self) -> Option<Error> {
        self.kept.as_ref().map_err(Clone::clone).and_then(Kept::check).err()
    }

    /// Why it has no state.
    pub fn error(&self) -> Option<&Error> {
        self.kept.as_ref().err()
    }
}

fn result_entries(view: &CompiledView, stacks: &[Stack]) -> u64 {
    view.parts
        .iter()
        .zip(stacks)
        .filter(|(part, _)| part.result().is_some())
        .map(|(_, stack)| stack.entries())
        .sum()
}

/// A view's state.
#[derive(Clone)]
pub struct Kept {
    pub compiled: Arc<CompiledView>,
    /// For each part, the runs of the batch view and then those of the delta. A replica has none for the parts that only operators read.
    pub stacks: Vec<Stack>,
    /// For each part, how many runs are the batch view's.
    pub batch_runs: Vec<usize>,
    pub trail: Trail,
}

impl Kept {
    /// The state of a batch view, with an empty delta.
    pub fn new(compiled: Arc<CompiledView>, stacks: Vec<Stack>) -> Self {
        Self {
            compiled,
            batch_runs: stacks.iter().map(|stack| stack.runs.len()).collect(),
            stacks,
            trail: Trail::default(),
        }
    }

    /// Fails while the view's SQL does on any row.
    pub fn check(&self) -> Result<()> {
        self.stacks.last().map_or(Ok(()), CompiledView::check)
    }

    /// Adds events to the delta, then compacts the tiers that hold at most `compact_bytes`.
    pub fn update(&mut self, events: &Events, room: Room, compact_bytes: usize) -> Result<()> {
        for (part, run) in self.compiled.update(&self.stacks, events, room)?.into_iter().enumerate() {
            match run {
                Some(file) if file.memory() == 0 => {
                    // Files come first in a delta. And the trail cannot tell of this change, so it starts anew.
                    self.spill(part, room.files)?;
                    self.stacks[part].runs.push(file);
                    if self.compiled.parts[part].is_served() {
                        self.trail = Trail::default();
                    }
                }
                Some(run) => self.add(part, run, compact_bytes)?,
                None => {}
            }
        }
        Ok(())
    }

    /// Adds a run in memory to the delta of a part, and compacts likewise.
    pub fn add(&mut self, part: usize, run: Arc<dyn Run>, compact_bytes: usize) -> Result<()> {
        let own = &self.compiled.parts[part];
        if own.is_served() {
            for entries in run.clone().scan(&KeyRange::default()) {
                self.trail.push(part, &entries?, own.result().is_some());
            }
        }
        let (in_files, stack) = (self.in_files(part), &mut self.stacks[part]);
        stack.runs.push(run);
        while let Some(tier) = delta_tier(&stack.runs, in_files)
            && stack.runs[tier.clone()].iter().map(|run| run.memory()).sum::<usize>() <= compact_bytes
        {
            let merged = stack.compacted(tier.clone())?;
            stack.runs.splice(tier, [merged]);
        }
        Ok(())
    }

    /// Moves what a part's delta has in memory to a file, and merges the tiers of its files that are then due.
    /// A failure loses nothing.
    pub fn spill(&mut self, part: usize, files: &dyn Spill) -> Result<()> {
        let mut due = Some(self.in_files(part)..self.stacks[part].runs.len());
        let stack = &mut self.stacks[part];
        due = due.filter(|runs| !runs.is_empty()).or_else(|| delta_tier(&stack.runs, self.batch_runs[part]));
        while let Some(runs) = due {
            let file = files.spill(&self.compiled, &self.compiled.parts[part], stack.merge(runs.clone()))?;
            stack.runs.splice(runs, file);
            due = delta_tier(&stack.runs, self.batch_runs[part]);
        }
        Ok(())
    }

    /// Likewise for every part that holds any memory.
    pub fn spill_all(&mut self, files: &dyn Spill) -> Result<()> {
        let parts: Vec<_> = (0..self.stacks.len()).filter(|&part| self.stacks[part].memory() > 0).collect();
        parts.into_iter().try_for_each(|part| self.spill(part, files))
    }

    pub fn has_spilled(&self) -> bool {
        self.batch_runs.iter().enumerate().any(|(part, &runs)| self.in_files(part) > runs)
    }

    /// How many runs of a part are files: those of the batch view, and then those that the delta has spilled.
    pub(super) fn in_files(&self, part: usize) -> usize {
        let (first, runs) = (self.batch_runs[part], &self.stacks[part].runs);
        let spilled = runs[first..].iter().rposition(|run| run.memory() == 0 && run.entries() > 0);
        first + spilled.map_or(0, |last| last + 1)
    }

    pub fn batch_stacks(&self) -> Vec<Stack> {
        let mut stacks = self.stacks.clone();
        stacks.iter_mut().zip(&self.batch_runs).for_each(|(stack, &runs)| stack.runs.truncate(runs));
        stacks
    }

    pub fn memory(&self) -> usize {
        self.stacks.iter().map(Stack::memory).sum()
    }
}
