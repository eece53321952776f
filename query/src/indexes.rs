//! Choosing between a view's own key and its indexes.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::LogicalPlan;

use crate::part_table::PartTable;

/// How far the filters of a bound plan narrow its reads of state: two for each leading key column that they fix, and one
/// for a range on the next.
pub fn narrowness(plan: &LogicalPlan) -> usize {
    let mut ends = 0;
    let _ = plan.apply(|step| {
        if let LogicalPlan::TableScan(scan) = step
            && let Ok(table) = source_as_provider(&scan.source)
            && let Some(part) = table.downcast_ref::<PartTable>()
        {
            let bounds = part.key_bounds(&scan.filters);
            ends += bounds.iter().map(|bounds| 1 + usize::from(bounds.is_fixed())).sum::<usize>();
        }
        Ok(TreeNodeRecursion::Continue)
    });
    ends
}
