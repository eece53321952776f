//! The environment: the functions, settings and rules from which plans are made.
//!
//! Building one takes longer than a small query, so a program makes one when it opens its storage, and passes it on.
//! It holds no tables.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::empty::EmptyTable;
use datafusion::datasource::provider_as_source;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::{LogicalPlan, TableScan};
use datafusion::optimizer::{Optimizer, OptimizerContext};
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::prelude::SessionConfig;

use super::chain::chain_session;
use crate::Result;
use crate::meaning::functions::{self, Functions};
use crate::meaning::query::Callable;
use crate::meaning::rules;
use crate::plan::{self, Barrier, Source};

#[derive(Clone)]
pub struct Environment(Arc<Shared>);

struct Shared {
    functions: Functions,
    wide: SessionState,
    narrow: SessionState,
    chains: SessionState,
    query_rules: Optimizer,
    chain_rules: Optimizer,
}

impl Default for Environment {
    /// With the built-in functions alone.
    fn default() -> Self {
        Self::new(Functions::default())
    }
}

impl Environment {
    pub fn new(functions: Functions) -> Self {
        let mut config = SessionConfig::new().with_create_default_catalog_and_schema(false);
        let options = config.options_mut();
        options.execution.time_zone = Some("UTC".into());
        // Stored columns are all nullable, whatever a plan has inferred.
        options.execution.skip_physical_aggregate_schema_check = true;
        let mut physical = PhysicalOptimizer::new().rules;
        physical.retain(|rule| !rules::UNSOUND.iter().any(|unsound| rule.name().starts_with(unsound)));
        let builder = SessionStateBuilder::new().with_config(config).with_physical_optimizer_rules(physical);
        let wide = functions::with_built_ins(builder);
        let mut narrow = wide.clone();
        *narrow.config_mut() = wide.config().clone().with_target_partitions(1);
        Self(Arc::new(Shared {
            functions,
            chains: chain_session(&narrow),
            wide,
            narrow,
            query_rules: rules::for_queries(),
            chain_rules: rules::for_chains(),
        }))
    }

    /// Those that the host program has registered.
    pub fn functions(&self) -> &Functions {
        &self.0.functions
    }

    pub(super) fn callable(&self) -> Callable<'_> {
        Callable { registered: self.functions(), session: self.session() }
    }

    /// The session for plans that use every core.
    pub fn session(&self) -> &SessionState {
        &self.0.wide
    }

    /// For plans that read only views: those are small, and one thread answers sooner than several.
    pub fn narrow_session(&self) -> &SessionState {
        &self.0.narrow
    }

    /// For [chains](super::is_chain).
    pub fn chain_session(&self) -> &SessionState {
        &self.0.chains
    }

    /// Checks the types of a plan, and coerces those of the parts that were not made from SQL.
    pub(crate) fn analyze(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let session = self.session();
        Ok(session.analyzer().execute_and_check(plan, session.config_options(), |_, _| ())?)
    }

    fn apply(&self, rules: &Optimizer, session: &SessionState, plan: LogicalPlan) -> Result<LogicalPlan> {
        let context = OptimizerContext::new_with_config_options(Arc::clone(session.config_options()));
        Ok(rules.optimize(self.analyze(plan)?, &context, |_, _| ())?)
    }

    /// Makes a bound plan ready for physical planning.
    pub fn optimize(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        Ok(rules::guard_conditions(Barrier::remove_all(self.apply(
            &self.0.query_rules,
            self.session(),
            plan,
        )?)?)?)
    }

    /// As [`Self::optimize`], for a plan that was a chain before it was bound.
    pub fn optimize_chain(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        Ok(rules::guard_conditions(self.apply(&self.0.chain_rules, self.chain_session(), plan)?)?)
    }

    /// Prepares a view's plan for being compiled into operators.
    pub(crate) fn optimize_view(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        Ok(Barrier::remove_all(self.apply(&rules::for_views(), self.session(), plan)?)?)
    }

    /// Plans to the end, over empty tables, so that a view that is accepted can be read.
    pub(crate) fn check_runnable(&self, plan: LogicalPlan) -> Result<()> {
        let bound = plan::expand(Barrier::remove_all(plan)?)?.transform_up(|plan| match &plan {
            LogicalPlan::TableScan(scan) if let Some(source) = Source::of(scan) => {
                let source = provider_as_source(Arc::new(EmptyTable::new(source.schema.clone())));
                Ok(Transformed::yes(LogicalPlan::TableScan(TableScan { source, ..scan.clone() })))
            }
            _ => Ok(Transformed::no(plan)),
        })?;
        let (plan, session) = (self.optimize(bound.data)?, self.session());
        // With no table to ask, planning never waits.
        futures::executor::block_on(session.query_planner().create_physical_plan(&plan, session))?;
        Ok(())
    }
}
