//! The functions, settings and rules that every plan in the process shares.

use std::sync::{Arc, LazyLock};

use chrono::{DateTime, Utc};
use datafusion::common::alias::AliasGenerator;
use datafusion::config::ConfigOptions;
use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder};
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::OptimizerConfig;
use datafusion::prelude::SessionConfig;

use super::chain;
use crate::{Result, functions};

/// Building a session takes longer than a small query, so there is one, and it holds no tables.
pub fn session() -> &'static SessionState {
    static SESSION: LazyLock<SessionState> = LazyLock::new(|| {
        let mut config = SessionConfig::new().with_create_default_catalog_and_schema(false);
        let options = config.options_mut();
        options.sql_parser.map_string_types_to_utf8view = false;
        options.sql_parser.collect_spans = true;
        options.execution.time_zone = Some("UTC".into());
        // Stored columns are all nullable, whatever a plan has inferred.
        options.execution.skip_physical_aggregate_schema_check = true;
        let mut session = SessionStateBuilder::new()
            .with_config(config)
            .with_default_features()
            .with_analyzer_rule(Arc::new(functions::CheckedArithmetic))
            .build();
        register(&mut session).expect("registering a function only inserts it in a map");
        session
    });
    &SESSION
}

fn register(session: &mut SessionState) -> Result<()> {
    // Functions such as `to_timestamp` fix their result's time zone when they are made.
    let options = session.config_options().clone();
    let functions = session.scalar_functions().values();
    for function in functions.filter_map(|f| f.inner().with_updated_config(&options)).collect::<Vec<_>>() {
        session.register_udf(Arc::new(function))?;
    }
    functions::register(session)
}

/// The optimizer's context for one plan, which fixes `now()`.
pub struct Optimizing {
    started: DateTime<Utc>,
    aliases: Arc<AliasGenerator>,
    options: &'static Arc<ConfigOptions>,
}

impl Optimizing {
    pub fn now() -> Self {
        Self { started: Utc::now(), aliases: Arc::default(), options: session().config_options() }
    }

    /// As [`optimize`], at this context's moment.
    pub fn optimize(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        Ok(session().optimizer().optimize(analyze(plan)?, self, |_, _| ())?)
    }

    /// As [`Self::optimize`], for a plan that was a chain before it was bound.
    pub fn optimize_chain(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let options = chain::chain_session().config_options();
        let context = Self { started: self.started, aliases: self.aliases.clone(), options };
        Ok(chain::optimizer().optimize(analyze(plan)?, &context, |_, _| ())?)
    }
}

impl OptimizerConfig for Optimizing {
    fn query_execution_start_time(&self) -> Option<DateTime<Utc>> {
        Some(self.started)
    }

    fn alias_generator(&self) -> &Arc<AliasGenerator> {
        &self.aliases
    }

    fn options(&self) -> Arc<ConfigOptions> {
        self.options.clone()
    }

    fn function_registry(&self) -> Option<&dyn FunctionRegistry> {
        Some(session())
    }
}

/// Checks and coerces the types of a plan.
pub(crate) fn analyze(plan: LogicalPlan) -> Result<LogicalPlan> {
    Ok(session().analyzer().execute_and_check(plan, session().config_options(), |_, _| ())?)
}

/// Makes a bound plan ready for physical planning.
pub fn optimize(plan: LogicalPlan) -> Result<LogicalPlan> {
    Optimizing::now().optimize(plan)
}
