//! One sorted run from several that follow one another, as the [slices](super::Slice) of a part do.

use std::sync::Arc;

use super::{Block, Blocks, KeyRange, Leaf, Run};
use crate::Result;

pub struct Concatenation {
    runs: Vec<Arc<dyn Run>>,
    /// How many leaves come before each run, and then how many there are.
    leaves_before: Vec<usize>,
}

impl Concatenation {
    /// No run may be empty, and each must have later keys than the one before.
    pub fn of(runs: Vec<Arc<dyn Run>>) -> Arc<dyn Run> {
        if let [only] = &runs[..] {
            return only.clone();
        }
        let mut leaves_before = vec![0];
        runs.iter().for_each(|run| leaves_before.push(leaves_before[leaves_before.len() - 1] + run.leaves()));
        Arc::new(Self { runs, leaves_before })
    }

    /// The last run that begins with a key that is `behind`, or else the first.
    fn last_behind(&self, behind: impl Fn(&[u8]) -> bool) -> usize {
        self.runs.partition_point(|run| behind(run.first_key(0))).saturating_sub(1)
    }

    /// The run that has a leaf, and the leaf's number in it.
    fn locate(&self, leaf: usize) -> (&dyn Run, usize) {
        let run = self.leaves_before.partition_point(|&before| before <= leaf) - 1;
        (&*self.runs[run], leaf - self.leaves_before[run])
    }
}

impl Run for Concatenation {
    fn entries(&self) -> u64 {
        self.runs.iter().map(|run| run.entries()).sum()
    }

    fn memory(&self) -> usize {
        self.runs.iter().map(|run| run.memory()).sum()
    }

    fn scan(self: Arc<Self>, range: &KeyRange) -> Blocks {
        let runs = self.last_behind(|key| key <= &range.low[..])..=self.last_behind(|key| range.reaches(key));
        let range = range.clone();
        Box::new(runs.flat_map(move |run| self.runs[run].clone().scan(&range)))
    }

    fn is_at_hand(&self, range: &KeyRange) -> bool {
        self.runs.iter().all(|run| run.is_at_hand(range))
    }

    fn fetch(&self, mut prefixes: &[&[u8]]) -> Result<Vec<Block>> {
        let mut found = Vec::new();
        for (number, run) in self.runs.iter().enumerate() {
            let first = run.first_key(0);
            prefixes =
                &prefixes[prefixes.partition_point(|prefix| *prefix < first && !first.starts_with(prefix))..];
            let next = self.runs.get(number + 1).map(|next| next.first_key(0));
            let inside = prefixes.partition_point(|prefix| next.is_none_or(|next| *prefix < next));
            if inside > 0 {
                found.extend(run.fetch(&prefixes[..inside])?);
            }
        }
        Ok(found)
    }

    fn leaves(&self) -> usize {
        self.leaves_before[self.runs.len()]
    }

    fn first_key(&self, leaf: usize) -> &[u8] {
        let (run, leaf) = self.locate(leaf);
        run.first_key(leaf)
    }

    fn leaves_behind(&self, behind: &dyn Fn(&[u8]) -> bool) -> usize {
        let run = self.last_behind(behind);
        self.leaves_before[run] + self.runs[run].leaves_behind(behind)
    }

    fn leaf(&self, number: usize) -> Result<Leaf> {
        let (run, leaf) = self.locate(number);
        run.leaf(leaf)
    }
}
