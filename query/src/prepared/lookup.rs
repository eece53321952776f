//! Key lookups, answered straight from a view's state.
//!
//! Even starting a plan that is ready takes longer than finding one key. So a shape that only picks columns needs none
//! when its condition fixes the whole key.

use arrow::array::RecordBatch;
use datafusion::logical_expr::{Expr, FetchType, LogicalPlan};
use dovetail_shared_logic::Result;
use dovetail_shared_logic::state::{Block, Change, used_bytes};
use itertools::Itertools;

use crate::part_table::PartTable;
use crate::picked::Picked;

/// The most state that is finished on a thread that must not be held up.
const AT_ONCE_BYTES: usize = 64 << 10;

pub(super) struct Lookup {
    columns: Vec<usize>,
    limit: usize,
}

impl Lookup {
    /// `None` unless the unbound `plan` only picks columns.
    pub fn of(plan: &LogicalPlan) -> Option<Self> {
        let (input, limit) = match plan {
            LogicalPlan::Limit(limit) if limit.skip.is_none() => match limit.get_fetch_type() {
                Ok(FetchType::Literal(rows)) => (&*limit.input, rows),
                _ => return None,
            },
            _ => (plan, None),
        };
        let Picked { columns, tested: None, .. } = Picked::of(input)? else { return None };
        Some(Self { columns, limit: limit.unwrap_or(usize::MAX) })
    }

    /// The rows, if `filters` name one key. With `at_once`, only if that reads no file and takes a moment.
    pub fn rows(&self, table: &PartTable, filters: &[Expr], at_once: bool) -> Result<Option<RecordBatch>> {
        let Some(key) = table.one_key(filters)? else { return Ok(None) };
        let stack = table.stack.clone().seeded();
        if at_once && !stack.runs.iter().all(|run| run.is_at_hand(&key)) {
            return Ok(None);
        }
        let entries: Vec<Block> =
            stack.scans(&key).into_iter().flatten().filter_ok(|block| !block.is_empty()).try_collect()?;
        if at_once
            && entries.iter().map(|block| used_bytes(block.entries.columns())).sum::<usize>() > AT_ONCE_BYTES
        {
            return Ok(None);
        }
        let Change { rows, weights: None } = stack.merger.rows(&entries, &self.columns)? else {
            return Ok(None);
        };
        Ok(Some(rows.slice(0, rows.num_rows().min(self.limit))))
    }
}
