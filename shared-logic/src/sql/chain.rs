//! Short planning for the queries that dashboards send most.
//!
//! A *chain* reads one table in one partition, and only filters, projects, groups, sorts and limits it. Most
//! of DataFusion's rules cannot improve such a plan, yet trying them takes longer than running it.

use std::sync::Arc;

use datafusion::common::tree_node::TreeNode;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_optimizer::combine_partial_final_agg::CombinePartialFinalAggregate;
use datafusion::physical_optimizer::ensure_coop::EnsureCooperative;
use datafusion::physical_optimizer::sanity_checker::SanityCheckPlan;

use super::packed::PackAggregates;
use crate::plan::{Source, Table};

/// Whether an unbound plan is a chain on the state of a view.
pub fn is_chain(plan: &LogicalPlan) -> bool {
    let input = match plan {
        LogicalPlan::TableScan(scan) => {
            return matches!(Source::of(scan), Some(Source { table: Table::Part { .. }, .. }));
        }
        LogicalPlan::Filter(filter) => &filter.input,
        LogicalPlan::Projection(projection) => &projection.input,
        LogicalPlan::Aggregate(aggregate) => &aggregate.input,
        LogicalPlan::Sort(sort) => &sort.input,
        LogicalPlan::Limit(limit) => &limit.input,
        _ => return false,
    };
    !plan.expressions().iter().any(needs_more_rules) && is_chain(input)
}

/// These aggregates need their input sorted or grouped for them.
fn needs_more_rules(expr: &Expr) -> bool {
    let found = expr.exists(|expr| {
        Ok(match expr {
            Expr::AggregateFunction(call) => call.params.distinct || !call.params.order_by.is_empty(),
            _ => false,
        })
    });
    found.unwrap_or(true)
}

/// The session that plans chains.
pub(crate) fn chain_session(narrow: &SessionState) -> SessionState {
    let mut config = narrow.config().clone();
    config.options_mut().optimizer.max_passes = 1;
    SessionStateBuilder::new_from_existing(narrow.clone())
        .with_config(config)
        .with_physical_optimizer_rules(vec![
            Arc::new(CombinePartialFinalAggregate::new()),
            Arc::new(EnsureCooperative::new()),
            Arc::new(SanityCheckPlan::new()),
            Arc::new(PackAggregates),
        ])
        .build()
}
