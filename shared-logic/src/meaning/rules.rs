//! The optimizer's rules. Each is here because it is known to keep answers; DataFusion's others are left out.
//!
//! Those left out simplify `x IN (3) AND x IN (4)` to false where it is NULL, move casts off columns and lose their
//! rounding, or trust a key that an outer join or `unnest` has ended. Constants are folded, and subqueries become
//! joins, before any rule runs.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::{conjunction, merge_schema, split_conjunction_owned};
use datafusion::logical_expr::{Expr, Filter, LogicalPlan};
use datafusion::optimizer::common_subexpr_eliminate::CommonSubexprEliminate;
use datafusion::optimizer::eliminate_cross_join::EliminateCrossJoin;
use datafusion::optimizer::eliminate_filter::EliminateFilter;
use datafusion::optimizer::eliminate_limit::EliminateLimit;
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::optimizer::optimize_unions::OptimizeUnions;
use datafusion::optimizer::push_down_filter::PushDownFilter;
use datafusion::optimizer::push_down_limit::PushDownLimit;
use datafusion::optimizer::{ApplyOrder, Optimizer, OptimizerConfig, OptimizerRule};

use super::{cannot_fail, guard, tidy};
use crate::plan::Barrier;

type Rule = Arc<dyn OptimizerRule + Send + Sync>;

/// Physical rules that are left out.
///
/// The first merges filters across a fence, and has nothing else to do here. The next two can cut off rows that a
/// window function or a group with NULLs still needs. The last computes a select list on the rows that `WHERE` rejects.
pub(crate) const UNSOUND: [&str; 4] =
    ["FilterPushdown", "LimitPushPastWindows", "LimitAggregation", "ProjectionPushdown"];

/// For a view, before it is split into stages: these find join keys, and move filters and projections down.
pub(crate) fn for_views() -> Optimizer {
    Optimizer::with_rules(vec![
        Arc::new(OptimizeUnions::new()),
        Arc::new(ExtractEquijoinPredicate::new()),
        Arc::new(EliminateCrossJoin::new()),
        Arc::new(SoundPushDown),
        Arc::new(OptimizeProjections::new()),
    ])
}

pub(crate) fn for_queries() -> Optimizer {
    let mut rules = for_views().rules;
    let more: [Rule; 4] = [
        Arc::new(EliminateFilter::new()),
        Arc::new(EliminateLimit::new()),
        Arc::new(PushDownLimit::new()),
        Arc::new(CommonSubexprEliminate::new()),
    ];
    rules.splice(rules.len() - 1..rules.len() - 1, more);
    Optimizer::with_rules(rules)
}

/// For a query that reads one table, and only filters, projects, groups, sorts and limits it.
pub(crate) fn for_chains() -> Optimizer {
    Optimizer::with_rules(vec![
        Arc::new(EliminateFilter::new()),
        Arc::new(EliminateLimit::new()),
        Arc::new(PushDownLimit::new()),
        Arc::new(SoundPushDown),
        Arc::new(OptimizeProjections::new()),
    ])
}

/// The last step of optimizing: see [`super::guards`].
pub(crate) fn guard_conditions(plan: LogicalPlan) -> Result<LogicalPlan> {
    let guarded = plan.transform_up(|plan| {
        // A scan runs only those of its filters that cannot fail.
        if plan.inputs().is_empty() {
            return Ok(Transformed::no(plan));
        }
        let (schema, names) = (merge_schema(&plan.inputs()), NamePreserver::new(&plan));
        plan.map_expressions(|expr| {
            let name = names.save(&expr);
            Ok(guard(expr, &schema)?.update_data(|expr| name.restore(expr)))
        })
    });
    Ok(guarded?.data)
}

/// DataFusion's rule, kept from two mistakes. It would move a filter below a grand total, which has its row even with
/// no input. And it takes `1 = x AND x = 1` to be false. It also decides what passes a [`Barrier`].
#[derive(Debug)]
struct SoundPushDown;

impl OptimizerRule for SoundPushDown {
    fn name(&self) -> &str {
        "sound_push_down_filter"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let LogicalPlan::Filter(mut filter) = plan else {
            return PushDownFilter::new().rewrite(plan, config);
        };
        while let LogicalPlan::Filter(inner) = filter.input.as_ref() {
            filter = Filter::try_new(inner.predicate.clone().and(filter.predicate), inner.input.clone())?;
        }
        filter.predicate = tidy(filter.predicate)?;
        if let Some(secured) = Barrier::below_policy(&filter.input) {
            let (safe, risky): (Vec<_>, Vec<_>) =
                split_conjunction_owned(filter.predicate.clone()).into_iter().partition(cannot_fail);
            let Some(safe) = conjunction(safe) else {
                return Ok(Transformed::no(LogicalPlan::Filter(filter)));
            };
            let below =
                Barrier::above_policy(LogicalPlan::Filter(Filter::try_new(safe, Arc::new(secured.clone()))?));
            let above = conjunction(risky)
                .map(|risky| Filter::try_new(risky, Arc::new(below.clone())))
                .transpose()?;
            return Ok(Transformed::yes(above.map_or(below, LogicalPlan::Filter)));
        }
        let has_total = matches!(filter.input.as_ref(), LogicalPlan::Aggregate(aggregate)
            if matches!(aggregate.group_expr[..], [] | [Expr::GroupingSet(_)]));
        match has_total {
            true => Ok(Transformed::no(LogicalPlan::Filter(filter))),
            false => PushDownFilter::new().rewrite(LogicalPlan::Filter(filter), config),
        }
    }
}
