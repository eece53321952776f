//! Choosing between a view's own key and its indexes.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::LogicalPlan;

use crate::part_table::PartTable;

/// How far the filters of a bound plan [narrow](PartTable::narrowness) its reads of state.
pub fn narrowness(plan: &LogicalPlan) -> usize {
    let mut ends = 0;
    let _ = plan.apply(|step| {
        if let LogicalPlan::TableScan(scan) = step
            && let Ok(table) = source_as_provider(&scan.source)
            && let Some(part) = table.downcast_ref::<PartTable>()
        {
            ends += part.narrowness(&scan.filters);
        }
        Ok(TreeNodeRecursion::Continue)
    });
    ends
}
