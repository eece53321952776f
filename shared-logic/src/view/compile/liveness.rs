//! Which steps of a plan are kept live, and which are left to each read.
//!
//! An update should cost what it changes. Where one event would change most of a result, as with a share of a grand total
//! or a `rank` with no limit, nothing is gained by keeping the result. Then the step's inputs are kept in its place.

use datafusion::catalog::cte_worktable::CteWorkTable;
use datafusion::common::tree_node::TreeNode;
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{Join, JoinType, LogicalPlan};

use super::join::threshold;
use super::order::{Limited, Ranked};
use super::window::reach;
use crate::plan::{AsOfJoin, Source};

pub(super) fn reads_streams(plan: &LogicalPlan) -> bool {
    let found =
        plan.exists(|plan| Ok(matches!(plan, LogicalPlan::TableScan(scan) if Source::of(scan).is_some())));
    found.unwrap_or(true)
}

/// Whether operators can keep all of `plan`.
#[recursive::recursive]
pub(super) fn is_live(plan: &LogicalPlan) -> bool {
    let is_own_live = match plan {
        LogicalPlan::Filter(filter) if let Some(ranked) = Ranked::of(filter) => {
            return is_live(&ranked.window.input);
        }
        LogicalPlan::TableScan(scan) => {
            source_as_provider(&scan.source).map_or(true, |table| !table.is::<CteWorkTable>())
        }
        LogicalPlan::Join(join) => is_worth_keeping(join),
        LogicalPlan::Limit(limit) => Limited::of(limit).is_some(),
        LogicalPlan::Window(window) => reach(window).is_some(),
        LogicalPlan::Sort(sort) => sort.fetch.is_none(),
        LogicalPlan::Projection(_)
        | LogicalPlan::Filter(_)
        | LogicalPlan::Unnest(_)
        | LogicalPlan::Union(_)
        | LogicalPlan::Aggregate(_)
        | LogicalPlan::Values(_)
        | LogicalPlan::EmptyRelation(_) => true,
        _ => AsOfJoin::of(plan).is_some(),
    };
    is_own_live && plan.inputs().into_iter().all(is_live)
}

fn is_worth_keeping(join: &Join) -> bool {
    let is_one_row = |side: &LogicalPlan| side.max_rows().is_some_and(|rows| rows <= 1);
    // A truth value, as for EXISTS or NOT IN, seldom changes.
    let is_total = |side: &LogicalPlan| {
        let has_numbers = side
            .schema()
            .fields()
            .iter()
            .any(|field| *field.data_type() != arrow::datatypes::DataType::Boolean);
        is_one_row(side) && has_numbers && reads_streams(side)
    };
    let spreads_total = [(&join.left, &join.right), (&join.right, &join.left)]
        .iter()
        .any(|(total, rows)| is_total(total) && !is_one_row(rows));
    !matches!(join.join_type, JoinType::LeftMark | JoinType::RightMark)
        && (!join.on.is_empty() || !spreads_total || threshold(join).is_some())
}

/// Whether a live step belongs in the finish all the same: it sorts, or does row-wise work above groups or an order.
#[recursive::recursive]
pub(super) fn is_cheap_to_read(plan: &LogicalPlan) -> bool {
    let is_base = |input: &LogicalPlan| match input {
        LogicalPlan::Aggregate(_) => true,
        LogicalPlan::Limit(limit) => matches!(*limit.input, LogicalPlan::Sort(_)),
        _ => is_cheap_to_read(input),
    };
    match plan {
        LogicalPlan::Sort(_) => true,
        LogicalPlan::Projection(_)
        | LogicalPlan::Filter(_)
        | LogicalPlan::Unnest(_)
        | LogicalPlan::Union(_) => plan.inputs().into_iter().any(is_base),
        _ => false,
    }
}
