//! `EXPLAIN` of a view: what it keeps, and what an update costs.

use itertools::Itertools;

use super::CompiledView;
use crate::catalog::Mode;

#[derive(Clone)]
pub(super) struct Explanation {
    pub holds: String,
    pub cost: String,
}

impl CompiledView {
    /// The explanation, a line at a time.
    pub fn explain(&self) -> Vec<String> {
        let mode = match self.view.mode.unwrap_or_default() {
            Mode::Lambda => "lambda: kept current, and recomputed by each full run",
            Mode::Kappa => "kappa: kept current, and recomputed only by a run that names it",
            Mode::Batch => "batch: recomputed by each full run, and not kept current in between",
        };
        let mut lines = vec![format!("{} is in mode {mode}", self.view.name)];
        for (number, part) in self.parts.iter().enumerate() {
            lines.push(format!("part {number} holds {}", part.explanation.holds));
            lines.push(format!("  update cost: {}", part.explanation.cost));
        }
        lines.push("each query merges the parts that it reads, then runs:".into());
        lines.extend(
            self.finish.display_indent().to_string().lines().map(|line| format!("  {line}")).collect_vec(),
        );
        lines
    }
}
