//! Snapshots, and the delta store through which the speed layer hands them to serving.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use arrow::array::BinaryArray;
use dovetail_shared_logic::catalog::{View, ViewId};
use dovetail_shared_logic::state::Stack;
use dovetail_shared_logic::view::CompiledView;
use dovetail_shared_logic::{Error, Position, Result};
use tokio::sync::watch;

use crate::manifest::{BatchView, Manifest};

/// The batch views and deltas of all views at one position. It never changes, and holding it keeps its
/// files from clean-up.
#[derive(Clone)]
pub struct Snapshot {
    pub manifest: Arc<Manifest>,
    pub position: Position,
    pub views: BTreeMap<ViewId, ViewState>,
}

impl Snapshot {
    /// The state of a materialized view, or the reason why it has none.
    pub fn kept(&self, view: &View) -> Result<&Kept> {
        let state = self
            .views
            .get(&view.id)
            .ok_or_else(|| Error::internal(format!("view {} has no state", view.name)))?;
        state
            .kept
            .as_ref()
            .map_err(|error| error.clone().within(format_args!("view {} has failed", view.name)))
    }
}

#[derive(Clone)]
pub struct ViewState {
    pub batch: Arc<BatchView>,
    pub kept: Result<Kept>,
}

impl ViewState {
    /// The entries of the view's results in its batch view.
    pub fn batch_rows(&self) -> u64 {
        self.kept.as_ref().map_or(0, |kept| result_entries(&kept.compiled, &kept.batch_stacks()))
    }

    /// The entries of the view's results in its delta. A key counts once for each run that holds it.
    pub fn speed_rows(&self) -> u64 {
        self.kept.as_ref().map_or(0, |kept| result_entries(&kept.compiled, &kept.stacks)) - self.batch_rows()
    }

    pub fn error(&self) -> Option<&Error> {
        self.kept.as_ref().err()
    }
}

fn result_entries(view: &CompiledView, stacks: &[Stack]) -> u64 {
    view.parts
        .iter()
        .zip(stacks)
        .filter(|(part, _)| part.result.is_some())
        .map(|(_, stack)| stack.entries())
        .sum()
}

/// A view's state.
#[derive(Clone)]
pub struct Kept {
    pub compiled: Arc<CompiledView>,
    /// For each part, the runs of the batch view and then those of the delta.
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

    pub fn batch_stacks(&self) -> Vec<Stack> {
        let mut stacks = self.stacks.clone();
        stacks.iter_mut().zip(&self.batch_runs).for_each(|(stack, &runs)| stack.runs.truncate(runs));
        stacks
    }

    pub fn memory(&self) -> usize {
        self.stacks.iter().map(Stack::memory).sum()
    }
}

/// The result keys that the latest updates of one delta touched, for the change feed.
#[derive(Clone, Default)]
pub struct Trail {
    /// Tells this delta from any other, whose updates are counted apart.
    delta: Arc<()>,
    updates: u64,
    keys: VecDeque<BinaryArray>,
}

impl Trail {
    const MAX_UPDATES: usize = 128;
    const MAX_BYTES: usize = 4 << 20;

    pub fn push(&mut self, keys: BinaryArray) {
        self.updates += 1;
        self.keys.push_back(keys);
        while self.keys.len() > Self::MAX_UPDATES
            || self.keys.iter().skip(1).map(|keys| keys.value_data().len()).sum::<usize>() > Self::MAX_BYTES
        {
            self.keys.pop_front();
        }
    }

    /// The keys touched since `earlier`, if it is of the same delta and recent enough.
    pub fn since(&self, earlier: &Self) -> Option<Vec<BinaryArray>> {
        let updates =
            self.updates.checked_sub(earlier.updates).filter(|_| Arc::ptr_eq(&self.delta, &earlier.delta))?;
        let first = self.keys.len().checked_sub(updates as usize)?;
        Some(self.keys.range(first..).cloned().collect())
    }
}

pub trait DeltaStore: Send + Sync {
    fn publish(&self, snapshot: Arc<Snapshot>);

    /// The newest snapshot. There is none until the speed layer has recovered.
    fn subscribe(&self) -> watch::Receiver<Option<Arc<Snapshot>>>;

    /// The backend's name, for status reports.
    fn name(&self) -> &'static str;
}

/// Deltas in the memory of the one process that runs both layers.
#[derive(Default)]
pub struct MemoryDeltas(watch::Sender<Option<Arc<Snapshot>>>);

impl DeltaStore for MemoryDeltas {
    fn publish(&self, snapshot: Arc<Snapshot>) {
        self.0.send_replace(Some(snapshot));
    }

    fn subscribe(&self) -> watch::Receiver<Option<Arc<Snapshot>>> {
        self.0.subscribe()
    }

    fn name(&self) -> &'static str {
        "embedded"
    }
}
