//! `EXPLAIN` of a view: what it keeps, and what an update costs.

use arrow::array::IntervalMonthDayNanoArray;
use arrow::datatypes::IntervalMonthDayNano;
use arrow::util::display::array_value_to_string;
use itertools::Itertools;

use super::{CompiledView, Part};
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
        for (number, part) in self.parts[..self.errors_part()].iter().enumerate() {
            lines.push(format!("part {number} holds {}", part.explanation.holds));
            lines.push(format!("  update cost: {}", part.explanation.cost));
        }
        lines.push("each query merges the parts that it reads, then runs:".into());
        lines.extend(self.finish.plan.display_indent().to_string().lines().map(|line| format!("  {line}")));
        lines.iter().map(|line| with_sql_intervals(line)).collect()
    }

    /// In what form expired events live on in a part.
    pub fn explain_history(&self, part: usize) -> String {
        let Part { merger, explanation, .. } = &self.parts[part];
        let form = if merger.holds_rows() { "as rows" } else { "only in its groups" };
        with_sql_intervals(&format!("{form}, in part {part}, which holds {}", explanation.holds))
    }
}

/// DataFusion prints an interval as a Rust struct, even within the names of columns.
fn with_sql_intervals(line: &str) -> String {
    const OPENING: &str = "IntervalMonthDayNano(\"IntervalMonthDayNano { ";
    let in_sql = |piece: &str| {
        let (fields, rest) = piece.split_once(" }\")")?;
        let values = fields.split(", ").filter_map(|field| Some(field.split_once(": ")?.1));
        let (months, days, nanos) = values.collect_tuple()?;
        let interval =
            IntervalMonthDayNano::new(months.parse().ok()?, days.parse().ok()?, nanos.parse().ok()?);
        let text = array_value_to_string(&IntervalMonthDayNanoArray::from(vec![interval]), 0).ok()?;
        Some(format!("INTERVAL '{text}'{rest}"))
    };
    let mut pieces = line.split(OPENING);
    let start = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(start, |done, piece| done + &in_sql(piece).unwrap_or_else(|| format!("{OPENING}{piece}")))
}
