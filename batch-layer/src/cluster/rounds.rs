//! The rounds in which tasks finish one large view, each on a [slice](Slice) of a part's keys.
//!
//! Parts are merged, and then the operators that read them run, until every part is complete. For an aggregate of a
//! join, with two slices:
//!
//! ```text
//! round 1   merge part 0 [a-k] [l-z]    merge part 1 [a-m] [n-z]
//! round 2   join [a-k] of part 0, [l-z] of part 0, each with all of part 1
//! round 3   merge part 2 [a-f] [g-z]
//! round 4   seal
//! ```
//!
//! The slices of a merged part stay files of their own, and together are one run.

use std::collections::VecDeque;
use std::ops::Range;

use dovetail_shared_logic::state::Slice;
use dovetail_shared_logic::view::CompiledView;
use itertools::Itertools;

use super::Cluster;
use super::task::{PartFiles, SplitStep};

enum Round {
    Recall,
    Merge(Range<usize>),
    /// The operators whose rows first reach this part.
    Operate(usize),
    Seal,
}

pub struct Rounds(VecDeque<Round>);

impl Rounds {
    pub fn new(view: &CompiledView, has_history: bool) -> Self {
        let (mut rounds, mut merged) = (VecDeque::from_iter(has_history.then_some(Round::Recall)), 0);
        for part in view.stages().iter().map(|stage| stage.part).sorted().dedup() {
            rounds.extend([Round::Merge(merged..part), Round::Operate(part)]);
            merged = part;
        }
        rounds.extend([Round::Merge(merged..view.parts.len()), Round::Seal]);
        Self(rounds)
    }

    /// The steps of the next round that has any, each with its files. Those that are to be merged leave `files`.
    pub fn next(
        &mut self,
        cluster: &Cluster,
        view: &CompiledView,
        files: &mut PartFiles,
    ) -> Vec<(SplitStep, PartFiles)> {
        let only = |files: &PartFiles, parts: &[usize]| -> PartFiles {
            (0..files.len())
                .map(|part| if parts.contains(&part) { files[part].clone() } else { Vec::new() })
                .collect()
        };
        let mut steps = Vec::new();
        while steps.is_empty()
            && let Some(round) = self.0.pop_front()
        {
            match round {
                Round::Recall => steps.push((SplitStep::Recall, PartFiles::new())),
                Round::Merge(parts) => {
                    for part in parts.filter(|&part| files[part].len() > 1).collect_vec() {
                        let read = only(files, &[part]);
                        let slices = Slice::all(slices(cluster, &read));
                        steps.extend(slices.map(|slice| (SplitStep::Merge { part, slice }, read.clone())));
                        files[part].clear();
                    }
                }
                Round::Operate(part) => {
                    for (stage, own) in
                        view.stages().into_iter().enumerate().filter(|(_, stage)| stage.part == part)
                    {
                        let read = only(files, &own.inputs);
                        let slices = Slice::all(if own.takes_slices { slices(cluster, &read) } else { 1 });
                        steps.extend(slices.map(|slice| (SplitStep::Operate { stage, slice }, read.clone())));
                    }
                }
                Round::Seal => steps.push((SplitStep::Seal, files.clone())),
            }
        }
        steps
    }
}

/// How many tasks share the work on these files.
pub fn slices(cluster: &Cluster, files: &PartFiles) -> usize {
    let rows: u64 = files.iter().flatten().map(|file| file.rows).sum();
    (rows.div_ceil(cluster.task_rows) as usize).clamp(1, cluster.most_tasks)
}
