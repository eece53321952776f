//! Key lookups, answered straight from a view's state.
//!
//! Optimizing and running a plan takes several times as long as finding one key. So a query that only picks
//! columns of one part, and fixes its whole key, needs neither. Anything else is left to DataFusion.

use arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::logical_expr::{FetchType, LogicalPlan};
use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::ViewId;
use dovetail_shared_logic::state::{Block, Change, KeyRange, Stack};
use itertools::Itertools;

use crate::picked::Picked;

/// The rows of an unbound `plan`, if it is a key lookup.
pub fn look_up(
    plan: &LogicalPlan,
    stack: impl Fn(ViewId, usize) -> Result<Stack>,
) -> Result<Option<RecordBatch>> {
    let (input, limit) = match plan {
        LogicalPlan::Limit(limit) if limit.skip.is_none() => match limit.get_fetch_type() {
            Ok(FetchType::Literal(rows)) => (&*limit.input, rows),
            _ => return Ok(None),
        },
        _ => (plan, None),
    };
    let Some(Picked { view, part, columns, mut fixed, .. }) =
        Picked::of(input).filter(|picked| picked.tested.is_none())
    else {
        return Ok(None);
    };
    let stack = stack(view, part)?.seeded();
    let layout = stack.merger.layout();
    fixed.sort_by_key(|(column, _)| *column);
    if !fixed.iter().map(|(column, _)| *column).eq(0..layout.key_columns) {
        return Ok(None);
    }
    let key: Vec<_> = fixed.iter().map(|(_, value)| value.to_array()).try_collect()?;
    let key = layout.encode(&key, 1)?.value(0).to_vec();
    let entries = stack.scans(&KeyRange { low: key.clone(), high: key }).into_iter().flatten();
    let entries: Vec<Block> = entries.filter_ok(|block| !block.is_empty()).try_collect()?;
    let Change { rows, weights: None } = stack.merger.rows(&entries, &columns)? else { return Ok(None) };
    let rows = rows.slice(0, rows.num_rows().min(limit.unwrap_or(usize::MAX)));
    let options = RecordBatchOptions::new().with_row_count(Some(rows.num_rows()));
    Ok(Some(RecordBatch::try_new_with_options(
        plan.schema().inner().clone(),
        rows.columns().to_vec(),
        &options,
    )?))
}
