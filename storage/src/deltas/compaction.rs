//! Merging a large tier of a delta beside the updates, which the speed layer and replicas both do.

use std::ops::Range;
use std::sync::Arc;

use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::ViewId;
use dovetail_shared_logic::state::{Run, Stack, delta_tier, idle_tier};

use crate::snapshot::{Snapshot, ViewState};

/// Merging a tier of this size adds about a millisecond to a write. Larger ones are merged beside the updates.
pub const INLINE_COMPACTION_BYTES: usize = 512 << 10;

pub struct Compaction {
    pub view: ViewId,
    part: usize,
    stack: Stack,
    tier: Range<usize>,
}

impl Compaction {
    /// The tier with the most runs, if any is due.
    pub fn due<'a>(views: impl Iterator<Item = (&'a ViewId, &'a ViewState)>) -> Option<Self> {
        Self::all(views, delta_tier).max_by_key(|compaction| compaction.tier.len())
    }

    /// The smallest merge that is worth doing while no events arrive.
    pub fn idle<'a>(views: impl Iterator<Item = (&'a ViewId, &'a ViewState)>) -> Option<Self> {
        let entries = |runs: &[Arc<dyn Run>]| runs.iter().map(|run| run.entries()).sum::<u64>();
        Self::all(views, idle_tier).min_by_key(|merge| entries(&merge.stack.runs[merge.tier.clone()]))
    }

    fn all<'a>(
        views: impl Iterator<Item = (&'a ViewId, &'a ViewState)>,
        tier: impl Fn(&[Arc<dyn Run>], usize) -> Option<Range<usize>> + Copy,
    ) -> impl Iterator<Item = Self> {
        let kept = views.filter_map(|(&view, state)| Some((view, state.kept.as_ref().ok()?)));
        kept.flat_map(move |(view, kept)| {
            kept.stacks.iter().enumerate().filter_map(move |(part, stack)| {
                tier(&stack.runs, kept.in_files(part)).map(|tier| Self {
                    view,
                    part,
                    stack: stack.clone(),
                    tier,
                })
            })
        })
    }

    pub fn merge(&self) -> Result<Arc<dyn Run>> {
        self.stack.compacted(self.tier.clone())
    }

    /// Puts the merged run in place of its inputs, unless a handoff or another merge has taken them.
    pub fn apply(self, merged: Result<Arc<dyn Run>>, snapshot: &mut Snapshot) {
        let Some(state) = snapshot.views.get_mut(&self.view) else { return };
        let Ok(kept) = &mut state.kept else { return };
        let (runs, inputs) = (&mut kept.stacks[self.part].runs, &self.stack.runs[self.tier]);
        let are_inputs = |runs: &[Arc<dyn Run>]| runs.iter().zip(inputs).all(|(a, b)| Arc::ptr_eq(a, b));
        match (runs.windows(inputs.len()).position(are_inputs), merged) {
            (Some(first), Ok(merged)) => drop(runs.splice(first..first + inputs.len(), [merged])),
            (Some(_), Err(error)) => state.kept = Err(error),
            (None, _) => {}
        }
    }
}
