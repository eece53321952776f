//! The functions, settings and rules that every plan in the process shares.

use std::sync::{Arc, LazyLock};

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::empty::EmptyTable;
use datafusion::datasource::provider_as_source;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::{LogicalPlan, TableScan};
use datafusion::optimizer::{Optimizer, OptimizerContext};
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::prelude::SessionConfig;

use super::{Source, chain_session};
use crate::meaning::rules;
use crate::{Result, functions};

/// Building a session takes longer than a small query, so there is one, and it holds no tables.
pub fn session() -> &'static SessionState {
    static SESSION: LazyLock<SessionState> = LazyLock::new(|| {
        let mut config = SessionConfig::new().with_create_default_catalog_and_schema(false);
        let options = config.options_mut();
        options.execution.time_zone = Some("UTC".into());
        // Stored columns are all nullable, whatever a plan has inferred.
        options.execution.skip_physical_aggregate_schema_check = true;
        let mut physical = PhysicalOptimizer::new().rules;
        physical.retain(|rule| !rules::UNSOUND.iter().any(|unsound| rule.name().starts_with(unsound)));
        let mut session = SessionStateBuilder::new()
            .with_config(config)
            .with_default_features()
            .with_physical_optimizer_rules(physical)
            .build();
        functions::register(&mut session).expect("registering a function only inserts it in a map");
        session
    });
    &SESSION
}

/// Checks the types of a plan, and coerces those of the parts that were not made from SQL.
pub(crate) fn analyze(plan: LogicalPlan) -> Result<LogicalPlan> {
    Ok(session().analyzer().execute_and_check(plan, session().config_options(), |_, _| ())?)
}

fn apply(optimizer: &Optimizer, session: &SessionState, plan: LogicalPlan) -> Result<LogicalPlan> {
    let context = OptimizerContext::new_with_config_options(Arc::clone(session.config_options()));
    Ok(optimizer.optimize(analyze(plan)?, &context, |_, _| ())?)
}

/// Makes a bound plan ready for physical planning.
pub fn optimize(plan: LogicalPlan) -> Result<LogicalPlan> {
    static OPTIMIZER: LazyLock<Optimizer> = LazyLock::new(rules::for_queries);
    Ok(rules::guard_conditions(apply(&OPTIMIZER, session(), plan)?)?)
}

/// As [`optimize`], for a plan that was a chain before it was bound.
pub fn optimize_chain(plan: LogicalPlan) -> Result<LogicalPlan> {
    static OPTIMIZER: LazyLock<Optimizer> = LazyLock::new(rules::for_chains);
    Ok(rules::guard_conditions(apply(&OPTIMIZER, chain_session(), plan)?)?)
}

/// Prepares a view's plan for being split into stages.
pub(crate) fn optimize_view(plan: LogicalPlan) -> Result<LogicalPlan> {
    apply(&rules::for_views(), session(), plan)
}

/// Plans to the end, over empty tables, so that a view that is accepted can be read.
pub(crate) fn check_runnable(plan: LogicalPlan) -> Result<()> {
    let bound = super::expand(plan)?.transform_up(|plan| match &plan {
        LogicalPlan::TableScan(scan) if let Some(source) = Source::of(scan) => {
            let source = provider_as_source(Arc::new(EmptyTable::new(source.schema.clone())));
            Ok(Transformed::yes(LogicalPlan::TableScan(TableScan { source, ..scan.clone() })))
        }
        _ => Ok(Transformed::no(plan)),
    })?;
    let plan = optimize(bound.data)?;
    // With no table to ask, planning never waits.
    futures::executor::block_on(session().query_planner().create_physical_plan(&plan, session()))?;
    Ok(())
}
