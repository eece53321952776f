//! Merging the large tiers of deltas beside the updates, one at a time.

use std::sync::Arc;

use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::ViewId;
use dovetail_shared_logic::state::{Run, delta_tier};
use dovetail_storage::deltas::Snapshot;
use dovetail_tables::update::isolated;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

#[derive(Default)]
pub struct Compactions {
    running: Option<JoinHandle<Merged>>,
}

pub struct Merged {
    view: ViewId,
    part: usize,
    inputs: Vec<Arc<dyn Run>>,
    output: Result<Arc<dyn Run>>,
}

impl Compactions {
    /// Starts on the tier with the most runs, unless a merge is under way.
    pub fn start(&mut self, snapshot: &Snapshot, runtime: &Handle) {
        if self.running.is_some() {
            return;
        }
        let kept = snapshot.views.iter().filter_map(|(&view, state)| Some((view, state.kept.as_ref().ok()?)));
        let due = kept.flat_map(|(view, kept)| {
            let parts = kept.stacks.iter().zip(&kept.batch_runs).enumerate();
            parts.filter_map(move |(part, (stack, &first))| {
                Some((view, part, stack, delta_tier(&stack.runs, first)?))
            })
        });
        if let Some((view, part, stack, tier)) = due.max_by_key(|(.., tier)| tier.len()) {
            let stack = stack.clone();
            self.running = Some(runtime.spawn_blocking(move || Merged {
                view,
                part,
                inputs: stack.runs[tier.clone()].to_vec(),
                output: isolated(|| stack.compacted(tier)),
            }));
        }
    }

    /// Waits for the merge under way, or for ever if there is none.
    pub async fn next(&mut self) -> Merged {
        if let Some(running) = &mut self.running
            && let Ok(merged) = running.await
        {
            self.running = None;
            return merged;
        }
        self.running = None;
        std::future::pending().await
    }
}

impl Merged {
    /// Puts the merged run in place of its inputs, unless a handoff or another merge has taken them.
    pub fn apply(self, snapshot: &mut Snapshot) {
        let Some(state) = snapshot.views.get_mut(&self.view) else { return };
        let Ok(kept) = &mut state.kept else { return };
        let runs = &mut kept.stacks[self.part].runs;
        let are_inputs =
            |runs: &[Arc<dyn Run>]| runs.iter().zip(&self.inputs).all(|(a, b)| Arc::ptr_eq(a, b));
        match (runs.windows(self.inputs.len()).position(are_inputs), self.output) {
            (Some(first), Ok(output)) => drop(runs.splice(first..first + self.inputs.len(), [output])),
            (Some(_), Err(error)) => state.kept = Err(error),
            (None, _) => {}
        }
    }
}
